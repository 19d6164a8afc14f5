"""Builds the Gloo groups of the private channel, and polls, probes and aborts Gloo backends.

Gloo connects every pair of a group's ranks. So a few ranks share one Gloo group, and many form a
tree of subgroups. Consecutive ranks, which are usually on one host, make a subgroup whose first
rank leads it. The leaders form the next level in the same way, up to one subgroup at the top.
"""

import contextlib
import ctypes
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .background import TICK_SECONDS

FAN_OUT = 8  # The most ranks in a subgroup.
# The timeout that we give Gloo. The watchdog keeps the real one, since Gloo's error names no rank.
NEVER = timedelta(days=20)
# Older versions ignore a collective's timeout, and keep to the one that the group was made with.
TAKES_TIMEOUT_PER_CALL = torch.__version__ >= "2.10"

_TICK = timedelta(seconds=TICK_SECONDS)
_UNUSED_TAG = 0x1A2B3C4D
_REASON_TAG = 0x1A2B3C4E
_REASON_BYTES = 4096


def finishes(work: Any) -> bool:
    """Waits one tick for a collective, which goes on running. Raises if the collective failed."""
    try:
        work.wait(_TICK)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def disconnected(backend: Any, peers: Iterable[int]) -> list[int]:
    """Returns the peers whose connection has closed. Gloo refuses a receive from those at once."""
    closed = []
    for peer in peers:
        try:
            _receive_nothing(backend, peer)
        except RuntimeError:
            closed.append(peer)
    return closed


def abort(backend: Any, peers: Iterable[int]) -> None:
    """Makes the backend's pending collectives fail, here and on the peers."""
    for peer in peers:
        # Gloo closes all of a group's connections when a receive times out.
        with contextlib.suppress(RuntimeError):
            _receive_nothing(backend, peer).wait(timedelta(milliseconds=1))
    keep_forever(backend)


def _receive_nothing(backend: Any, peer: int) -> Any:
    """Starts a receive for which no send will ever come."""
    return backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)


def keep_forever(backend: Any) -> None:
    """Leaks an object. A backend's destructor joins threads that may never wake, blocking exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


class Place(NamedTuple):
    """A rank's place in one subgroup of the tree. `members` are group ranks."""

    members: range
    position: int  # The index of this rank in `members`. The leader's is 0.
    is_top: bool

    @property
    def name(self) -> str:
        """The subgroup's prefix in the store."""
        return f"{self.members.step}-{self.members.start}"

    @property
    def peers(self) -> list[int]:
        """The positions of the other members."""
        return [other for other in range(len(self.members)) if other != self.position]


def needs_tree(size: int) -> bool:
    return size > FAN_OUT


def places_of(rank: int, size: int) -> list[Place]:
    """Returns the subgroups that a rank is in, bottom up. It leads all but perhaps the last."""
    places, stride = [], 1
    while stride < size and rank % stride == 0:
        span = stride * FAN_OUT
        first = rank - rank % span
        members = range(first, min(first + span, size), stride)
        if len(members) > 1:
            places.append(Place(members, members.index(rank), is_top=span >= size))
        stride = span
    return places


class Subgroup:
    """One Gloo group of the private channel. Creating it blocks until all members have connected.

    A member that gives up sends the others its reason before it disconnects, which one that dies
    cannot. So the others can tell the two apart, and pass the reason on, even without the store.
    """

    def __init__(self, place: Place, store: dist.Store, options: Any) -> None:
        self.place = place
        store = dist.PrefixStore(place.name, store)
        backend: Any = dist.ProcessGroupGloo(store, place.position, len(place.members), options)
        self.backend = backend
        self._reasons = {peer: ctypes.create_string_buffer(_REASON_BYTES) for peer in place.peers}
        # Start to receive each peer's reason now, since Gloo sends only to a posted receive. Keep
        # the handles, since Gloo drops a receive whose handle is freed.
        self._requests = [
            self.backend.recv([torch.frombuffer(buffer, dtype=torch.uint8)], peer, _REASON_TAG)
            for peer, buffer in self._reasons.items()
        ]
        self.backend.barrier().wait()

    def departed(self) -> dict[int, str]:
        """Returns the reason of each group rank whose connection has closed; "" if it sent none."""
        closed = disconnected(self.backend, self.place.peers)
        # A reason that arrived only in part lacks its final line break, and is dropped.
        texts = {peer: self._reasons[peer].value.rpartition(b"\n")[0] for peer in closed}
        return {self.place.members[peer]: text.decode() for peer, text in texts.items()}

    def send_reason(self, line: str) -> None:
        """Tells the other members why this rank gives up. They read it in `departed`."""
        data = bytearray(f"{line}\n".encode().ljust(_REASON_BYTES, b"\0"))
        # A reason this long lists absent ranks, which were read from the store. So the store works,
        # and the others will find the reason there.
        if len(data) > _REASON_BYTES:
            return
        tensor, sends = torch.frombuffer(data, dtype=torch.uint8), []
        for peer in self.place.peers:
            with contextlib.suppress(RuntimeError):
                sends.append(self.backend.send([tensor], peer, _REASON_TAG))
        for send in sends:
            with contextlib.suppress(RuntimeError):
                send.wait(5 * _TICK)
