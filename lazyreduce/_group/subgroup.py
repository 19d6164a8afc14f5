"""One Gloo group of the private channel."""

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import gloo
from .tree import Place

_REASON_BYTES = 4096
_REASON_TAG = 0x1A2B3C4E


class Subgroup:
    """A member that gives up sends the others its reason, which one that dies cannot.

    So they tell the two apart, and pass the reason on, even if the store has gone too.
    """

    def __init__(self, place: Place, store: dist.Store, options: Any) -> None:
        self.place = place
        store = dist.PrefixStore(place.name, store)
        backend: Any = dist.ProcessGroupGloo(store, place.position, len(place.members), options)
        self.backend = backend
        self._reasons = {peer: ctypes.create_string_buffer(_REASON_BYTES) for peer in place.peers}
        # Gloo sends only once the receiver has asked, and forgets a request that nobody holds.
        self._requests = [
            self.backend.recv([torch.frombuffer(buffer, dtype=torch.uint8)], peer, _REASON_TAG)
            for peer, buffer in self._reasons.items()
        ]
        self.backend.barrier().wait()

    def departed(self) -> dict[int, str]:
        """The reason of each group rank whose connection has closed; empty if it sent none."""
        closed = gloo.disconnected(self.backend, self.place.peers)
        # One that was cut short lacks its last line break.
        texts = {peer: self._reasons[peer].value.rpartition(b"\n")[0] for peer in closed}
        return {self.place.members[peer]: text.decode() for peer, text in texts.items()}

    def send_reason(self, line: str) -> None:
        data = bytearray(f"{line}\n".encode().ljust(_REASON_BYTES, b"\0"))
        # Only a roll call makes it longer, and then the store works, and carries the reason.
        if len(data) > _REASON_BYTES:
            return
        tensor, sends = torch.frombuffer(data, dtype=torch.uint8), []
        for peer in self.place.peers:
            with contextlib.suppress(RuntimeError):
                sends.append(self.backend.send([tensor], peer, _REASON_TAG))
        for send in sends:
            with contextlib.suppress(RuntimeError):
                send.wait(timedelta(seconds=5 * gloo.TICK_SECONDS))

    def abort(self) -> None:
        gloo.abort(self.backend, self.place.peers)
