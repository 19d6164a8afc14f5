"""Gives every rank every rank's message, as a rule in one round trip."""

import ctypes
import marshal
import struct
import time
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import gloo
from .link import Link

_HEADER = struct.Struct("<4sQ")
_MAGIC = b"lzr1"
_LEAST_ROOM = 244
# Long enough for loops that alternate between models, or between `lockstep` and `sync`.
_MEMORY = 8


def to_bytes(contiguous: Tensor) -> bytes:
    """The memory of a CPU tensor. torch offers no buffer without NumPy."""
    start, nbytes, step = contiguous.data_ptr(), contiguous.nbytes, 1 << 30  # It takes a C int.
    pieces = range(0, nbytes, step)
    return b"".join([ctypes.string_at(start + at, min(step, nbytes - at)) for at in pieces])


def from_bytes(data: bytes | bytearray, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


class Channel:
    """Gloo checks no sizes, so a frame's size follows from earlier exchanges alone.

    A message that does not fit goes in a second round.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._recent = deque([_LEAST_ROOM], maxlen=_MEMORY)
        self.bytes_sent = 0

    @property
    def device(self) -> torch.device:
        """Where a tensor must be to travel as the messages do."""
        return torch.device("cpu" if self._link.private is not None else self._link.device_type)

    def exchange(self, message: Any, *, recurring: bool) -> list[Any]:
        """`message` is made of plain built-in values. Only a recurring one sizes later frames."""
        body = marshal.dumps(message, 2)
        room = max(self._recent) if recurring else _LEAST_ROOM
        header = _HEADER.pack(_MAGIC, len(body))
        frames = self._gather(header + body[:room], _HEADER.size + room)
        headers = [_HEADER.unpack_from(frame) for frame in frames]
        if any(magic != _MAGIC for magic, _ in headers):
            raise self._link.failure(
                RuntimeError("a collective of your own was paired with lazyreduce's agreement")
            )
        bodies: list[Any] = [frame[_HEADER.size :] for frame in frames]
        longest = max(length for _, length in headers)
        if longest > room:
            tails = self._gather(body[room:], longest - room)
            bodies = [b"".join(parts) for parts in zip(bodies, tails)]
        if recurring:
            self._recent.append(max(longest, _LEAST_ROOM))
        return [marshal.loads(body) for body in bodies]

    def _gather(self, data: bytes, size: int) -> list[memoryview]:
        link = self._link
        self.bytes_sent += size
        frame = bytearray(data.ljust(size, b"\0"))
        received = bytearray(size * link.size)
        output = torch.frombuffer(received, dtype=torch.uint8)
        if link.private is not None:
            self._gather_on_gloo(link.private, frame, output)
        elif link.backend_names.get("cpu") == "gloo":
            self._gather_on_gloo(link.group, frame, output)
        else:
            self._gather_on_other(frame, output)
        view = memoryview(received)
        return [view[start : start + size] for start in range(0, len(received), size)]

    def _gather_on_gloo(self, backend: Any, frame: bytearray, output: Tensor) -> None:
        # One hop, where Gloo's all-gather takes one for each rank.
        options = dist.AllToAllOptions()
        options.timeout = gloo.NEVER
        copies = torch.frombuffer(frame * self._link.size, dtype=torch.uint8)
        self._link.wait_for_gloo(backend.alltoall_base(output, copies, [], [], options))

    def _gather_on_other(self, frame: bytearray, output: Tensor) -> None:
        link = self._link
        gathered = torch.empty_like(output, device=self.device)
        mine = from_bytes(frame).to(self.device)
        work: Any = dist.all_gather(list(gathered.chunk(link.size)), mine, link.group, True)

        def completes() -> bool:
            # NCCL's wait() returns at once, and the copy below could not be interrupted.
            deadline = time.monotonic() + gloo.TICK_SECONDS
            while not work.is_completed():
                if time.monotonic() > deadline:
                    return False
                time.sleep(5e-5)
            work.wait()
            return True

        link.wait(completes)
        output.copy_(gathered)
