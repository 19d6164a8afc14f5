"""One Gloo group of the private channel."""

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import gloo
from .tree import Place

_FAREWELL_BYTES = 4096
_FAREWELL_TAG = 0x1A2B3C4E


class Subgroup:
    """A member that gives up bids the others farewell, which one that dies cannot.

    So they tell the two apart, and pass the cause on, even if the store has gone too.
    """

    def __init__(self, place: Place, store: dist.Store, options: Any) -> None:
        self.place = place
        store = dist.PrefixStore(place.name, store)
        backend: Any = dist.ProcessGroupGloo(store, place.position, len(place.members), options)
        self.backend = backend
        self._farewells = {
            peer: ctypes.create_string_buffer(_FAREWELL_BYTES) for peer in place.peers
        }
        # Gloo sends only once the receiver has asked, and forgets a request that nobody holds.
        self._requests = [
            self.backend.recv([torch.frombuffer(buffer, dtype=torch.uint8)], peer, _FAREWELL_TAG)
            for peer, buffer in self._farewells.items()
        ]
        self.backend.barrier().wait()

    def departed(self) -> dict[int, str]:
        """The farewell, perhaps empty, of each group rank whose connection has closed."""
        closed = gloo.disconnected(self.backend, self.place.peers)
        # One that was cut short lacks its last line break.
        texts = {peer: self._farewells[peer].value.rpartition(b"\n")[0] for peer in closed}
        return {self.place.members[peer]: text.decode() for peer, text in texts.items()}

    def bid_farewell(self, line: str) -> None:
        data = bytearray(f"{line}\n".encode().ljust(_FAREWELL_BYTES, b"\0"))
        if (
            len(data) > _FAREWELL_BYTES
        ):  # Only a roll call makes it so long, and that needs a store.
            return
        tensor, sends = torch.frombuffer(data, dtype=torch.uint8), []
        for peer in self.place.peers:
            with contextlib.suppress(RuntimeError):
                sends.append(self.backend.send([tensor], peer, _FAREWELL_TAG))
        for send in sends:
            with contextlib.suppress(RuntimeError):
                send.wait(timedelta(seconds=5 * gloo.TICK_SECONDS))

    def abort(self) -> None:
        gloo.abort(self.backend, self.place.peers)
