"""Merges a small message from every rank: in one round trip, or up and down the tree.

Gloo checks no sizes, and aborts or delivers garbage if they differ between ranks. So a message
travels in a frame whose size follows only from earlier messages, which all ranks have seen. What
does not fit the frame goes in a second round.
"""

import ctypes
import marshal
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .communicator import Communicator
from .failure import Watchdog
from .link import Link

_HEADER = struct.Struct("<4sQ")  # The magic bytes, and the length of the whole message.
_MAGIC = b"lzr1"
_LEAST_ROOM = 244  # The bytes of a message that the smallest frame holds, after its header.
_SLACK = 64  # Spare bytes, so that a message that grows a little needs no second round.
# A frame fits the longest of this many recent messages. That is enough for loops that alternate
# between models, or between `lockstep` and `sync`.
_REMEMBERED_MESSAGES = 8


def to_bytes(contiguous: Tensor) -> bytes:
    """Returns a CPU tensor's memory as bytes, which torch offers only through NumPy."""
    start, nbytes, step = contiguous.data_ptr(), contiguous.nbytes, 1 << 30  # A size is a C int.
    pieces = range(0, nbytes, step)
    return b"".join([ctypes.string_at(start + at, min(step, nbytes - at)) for at in pieces])


def _encode(message: Any) -> bytes:
    return marshal.dumps(message, 4)  # This version sends an object that occurs twice only once.


class _Frames:
    """The memory for a frame to and from each rank, both as bytes and as tensors."""

    def __init__(self, size: int, ranks: int) -> None:
        self.size = size
        memory = memoryview(bytearray(2 * ranks * size))
        frames = [memory[start : start + size] for start in range(0, len(memory), size)]
        self.sent, self.received = frames[:ranks], frames[ranks:]
        self.input, self.output = torch.frombuffer(memory, dtype=torch.uint8).chunk(2)


class _Hop:
    """One step of a merge, in which this rank gets a message from each of some `senders`."""

    def __init__(self, watchdog: Watchdog, senders: int, move: Callable[[_Frames], None]) -> None:
        self._watchdog, self._senders, self._move = watchdog, senders, move
        self._recent_room = deque([_LEAST_ROOM], maxlen=_REMEMBERED_MESSAGES)
        self._usual_frames = _Frames(_HEADER.size + _LEAST_ROOM, senders)

    def exchange(self, message: Any, recurring: bool) -> list[Any]:
        """Sends `message`, and returns that of each sender.

        Only a `recurring` message changes the size of later frames.
        """
        body = _encode(message)
        room = max(self._recent_room) if recurring else _LEAST_ROOM
        frames = self._usual_frames
        if frames.size != _HEADER.size + room:
            frames = _Frames(_HEADER.size + room, self._senders)
            self._usual_frames = frames if recurring else self._usual_frames
        self._send(frames, _HEADER.pack(_MAGIC, len(body)) + body[:room])
        magics, lengths = zip(*map(_HEADER.unpack_from, frames.received))
        if magics.count(_MAGIC) < len(magics):
            self._watchdog.blame(
                RuntimeError("a collective of your own was paired with lazyreduce's agreement")
            )
        bodies: list[Any] = [frame[_HEADER.size :] for frame in frames.received]
        longest = max(lengths)
        if longest > room:
            tails = _Frames(longest - room, self._senders)
            self._send(tails, body[room:])
            bodies = [b"".join(parts) for parts in zip(bodies, tails.received)]
        if recurring:
            self._recent_room.append(max((longest // _SLACK + 2) * _SLACK, _LEAST_ROOM))
        return list(map(marshal.loads, bodies))  # `loads` ignores a frame's padding.

    def _send(self, frames: _Frames, data: bytes) -> None:
        for frame in frames.sent:
            frame[: len(data)] = data
        self._move(frames)


class Channel:
    """Carries a group's messages: over the private channel, or else over the process group."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # Both lists go from the bottom of the tree up. A small group has a single, upward hop.
        self._upward: list[_Hop] = []
        self._downward: list[tuple[_Hop, bool]] = []  # The flag is set if this rank sends.
        # Exchanges messages through shared memory, once that transport is open. The function
        # returns every rank's bytes, or None on all ranks if a message is too long for it.
        self.shortcut: Callable[[bytes], list[Any] | None] | None = None

    def merge(self, message: Any, combine: Callable[[list[Any]], Any], *, recurring: bool) -> Any:
        """Implements `Group.merge`. Ranks in different calls still exchange frames of one size."""
        if not self._upward:
            self._open()
        if self.shortcut and (bodies := self.shortcut(_encode(message))):
            return combine(list(map(marshal.loads, bodies)))
        for hop in self._upward:
            message = combine(hop.exchange(message, recurring))
        for hop, leads in reversed(self._downward):
            (message,) = hop.exchange(message if leads else None, recurring)
        return message

    def _open(self) -> None:
        link, watchdog = self._link, self._link.watchdog
        link.connect()
        for place, communicator in link.levels.items():
            self._upward.append(_Hop(watchdog, communicator.size, partial(_swap, communicator)))
            if not place.is_top:
                hop = _Hop(watchdog, 1, partial(_hand_down, communicator))
                self._downward.append((hop, place.position == 0))
        if not link.levels:
            communicator, device = link.communicator_for_bytes()
            can_swap = communicator.is_gloo and device.type == "cpu"
            move = partial(_swap, communicator) if can_swap else partial(_relay, link)
            self._upward.append(_Hop(watchdog, link.size, move))


def _swap(communicator: Communicator, frames: _Frames) -> None:
    """Sends our frame to all ranks in one round. Gloo's all-gather takes a round for each rank."""
    communicator.all_to_all(frames.output, frames.input).wait()


def _hand_down(communicator: Communicator, frames: _Frames) -> None:
    """Sends the leader's frame in one round, where Gloo's broadcast takes three for eight ranks."""
    communicator.scatter_from_first(frames.output, frames.input).wait()


def _relay(link: Link, frames: _Frames) -> None:
    """Swaps frames by way of the device, for NCCL. The host must wait to read the answer."""
    communicator, device = link.communicator_for_bytes()
    communicator.wait_for_device()
    gathered = torch.empty_like(frames.output, device=device)
    mine = frames.input[: frames.size].to(device)
    communicator.all_gather(list(gathered.chunk(link.size)), mine).wait()
    frames.output.copy_(gathered)
