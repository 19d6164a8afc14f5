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


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _Frames:
    """A frame to and from each rank, both as bytes and as a tensor."""

    def __init__(self, size: int, ranks: int) -> None:
        self.size = size
        memory = memoryview(bytearray(2 * ranks * size))
        frames = [memory[start : start + size] for start in range(0, len(memory), size)]
        self.sent, self.received = frames[:ranks], frames[ranks:]
        self.input, self.output = torch.frombuffer(memory, dtype=torch.uint8).chunk(2)


class Channel:
    """Gloo checks no sizes, so a frame's size follows from earlier exchanges alone.

    A message that does not fit goes in a second round.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._recent = deque([_LEAST_ROOM], maxlen=_MEMORY)
        self._usual = _Frames(_HEADER.size + _LEAST_ROOM, link.size)
        self._gloo_options = dist.AllToAllOptions()
        self._gloo_options.timeout = gloo.NEVER
        self.bytes_sent = 0

    @property
    def device(self) -> torch.device:
        """Where a tensor must be to travel as the messages do."""
        return torch.device("cpu" if self._link.private is not None else self._link.device_type)

    def exchange(self, message: Any, *, recurring: bool) -> list[Any]:
        """`message` is made of plain built-in values. Only a recurring one sizes later frames."""
        body = marshal.dumps(message, 2)
        room = max(self._recent) if recurring else _LEAST_ROOM
        frames = self._usual
        if frames.size != _HEADER.size + room:
            frames = _Frames(_HEADER.size + room, self._link.size)
            self._usual = frames if recurring else self._usual
        self._gather(frames, _HEADER.pack(_MAGIC, len(body)) + body[:room])
        magics, lengths = zip(*map(_HEADER.unpack_from, frames.received))
        if magics.count(_MAGIC) < len(magics):
            raise self._link.failure(
                RuntimeError("a collective of your own was paired with lazyreduce's agreement")
            )
        bodies: list[Any] = [frame[_HEADER.size :] for frame in frames.received]
        longest = max(lengths)
        if longest > room:
            tails = _Frames(longest - room, self._link.size)
            self._gather(tails, body[room:])
            bodies = [b"".join(parts) for parts in zip(bodies, tails.received)]
        if recurring:
            self._recent.append(max(longest, _LEAST_ROOM))
        return list(map(marshal.loads, bodies))  # It ignores what follows a message.

    def _gather(self, frames: _Frames, data: bytes) -> None:
        link = self._link
        self.bytes_sent += frames.size
        for frame in frames.sent:
            frame[: len(data)] = data
        if link.private is None and link.backend_names.get("cpu") != "gloo":
            self._gather_on_other(frames.input[: frames.size], frames.output)
            return
        # One hop, where Gloo's all-gather takes one for each rank.
        backend = link.group if link.private is None else link.private
        work = backend.alltoall_base(frames.output, frames.input, [], [], self._gloo_options)
        link.wait_for_gloo(work)

    def _gather_on_other(self, frame: Tensor, output: Tensor) -> None:
        link = self._link
        gathered = torch.empty_like(output, device=self.device)
        mine = frame.to(self.device)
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
