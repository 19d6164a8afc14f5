"""Merges all ranks' messages: in one round trip if they are few, or up and down a tree."""

import marshal
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from . import gloo
from .link import Link

_HEADER = struct.Struct("<4sQ")
_MAGIC = b"lzr1"
_LEAST_ROOM = 244
_SLACK = 64  # A message that grows a little, as by a checksum, must not need a second round.
# Long enough for loops that alternate between models, or between `lockstep` and `sync`.
_MEMORY = 8


def _encode(message: Any) -> bytes:
    return marshal.dumps(message, 4)  # This version sends an object that occurs twice only once.


class _Frames:
    """A frame to and from each rank, both as bytes and as a tensor."""

    def __init__(self, size: int, ranks: int) -> None:
        self.size = size
        memory = memoryview(bytearray(2 * ranks * size))
        frames = [memory[start : start + size] for start in range(0, len(memory), size)]
        self.sent, self.received = frames[:ranks], frames[ranks:]
        self.input, self.output = torch.frombuffer(memory, dtype=torch.uint8).chunk(2)


class _Hop:
    """Gloo checks no sizes, so a frame's size follows from earlier messages on this hop alone.

    A message that does not fit goes in a second round.
    """

    def __init__(self, link: Link, senders: int, move: Callable[[_Frames], None]) -> None:
        self._link, self._senders, self._move = link, senders, move
        self._recent = deque([_LEAST_ROOM], maxlen=_MEMORY)
        self._usual = _Frames(_HEADER.size + _LEAST_ROOM, senders)
        self.bytes_sent = 0

    def cross(self, message: Any, recurring: bool) -> list[Any]:
        """The message of each sender. Only a recurring one sizes later frames."""
        body = _encode(message)
        room = max(self._recent) if recurring else _LEAST_ROOM
        frames = self._usual
        if frames.size != _HEADER.size + room:
            frames = _Frames(_HEADER.size + room, self._senders)
            self._usual = frames if recurring else self._usual
        self._send(frames, _HEADER.pack(_MAGIC, len(body)) + body[:room])
        magics, lengths = zip(*map(_HEADER.unpack_from, frames.received))
        if magics.count(_MAGIC) < len(magics):
            raise self._link.failure(
                RuntimeError("a collective of your own was paired with lazyreduce's agreement")
            )
        bodies: list[Any] = [frame[_HEADER.size :] for frame in frames.received]
        longest = max(lengths)
        if longest > room:
            tails = _Frames(longest - room, self._senders)
            self._send(tails, body[room:])
            bodies = [b"".join(parts) for parts in zip(bodies, tails.received)]
        if recurring:
            self._recent.append(max((longest // _SLACK + 2) * _SLACK, _LEAST_ROOM))
        return list(map(marshal.loads, bodies))  # `loads` ignores a frame's padding.

    def _send(self, frames: _Frames, data: bytes) -> None:
        self.bytes_sent += frames.size
        for frame in frames.sent:
            frame[: len(data)] = data
        self._move(frames)


class Channel:
    def __init__(self, link: Link) -> None:
        self._link = link
        # Both from the bottom of the tree up. A small group has one hop, which is upward.
        self._upward: list[_Hop] = []
        self._downward: list[tuple[_Hop, bool]] = []  # And whether this rank sends on it.
        # A faster way than a small group's hop: gives every rank's bytes, or None on all ranks.
        self.shortcut: Callable[[bytes], list[Any] | None] | None = None

    @property
    def bytes_sent(self) -> int:
        """Counts a frame once, however many ranks it goes to."""
        downward = [hop for hop, leads in self._downward if leads]
        return sum(hop.bytes_sent for hop in self._upward + downward)

    def merge(self, message: Any, combine: Callable[[list[Any]], Any], *, recurring: bool) -> Any:
        """Ranks that pass another kind of `message` or `combine` still exchange equal frames."""
        if not self._upward:
            self._open()
        if self.shortcut and (bodies := self.shortcut(_encode(message))):
            return combine(list(map(marshal.loads, bodies)))
        for hop in self._upward:
            message = combine(hop.cross(message, recurring))
        for hop, leads in reversed(self._downward):
            (message,) = hop.cross(message if leads else None, recurring)
        return message

    def _open(self) -> None:
        link = self._link
        link.connect()
        to_all, from_leader = dist.AllToAllOptions(), dist.ScatterOptions()
        from_leader.rootRank = 0
        to_all.timeout = from_leader.timeout = gloo.NEVER
        for level, place in enumerate([sub.place for sub in link.connections.subgroups]):
            move = partial(_swap, link, level, to_all)
            self._upward.append(_Hop(link, len(place.members), move))
            if not place.is_top:
                hop = _Hop(link, 1, partial(_hand_down, link, level, from_leader))
                self._downward.append((hop, place.position == 0))
        if not self._upward:
            on_gloo = link.backend_names.get("cpu") == "gloo"
            move = partial(_swap, link, None, to_all) if on_gloo else partial(_gather, link)
            self._upward.append(_Hop(link, link.size, move))


def _swap(link: Link, level: int | None, options: Any, frames: _Frames) -> None:
    """One hop, where Gloo's all-gather takes one for each rank."""
    backend = link.group if level is None else link.connections.subgroups[level].backend
    link.wait_for_gloo(backend.alltoall_base(frames.output, frames.input, [], [], options))


def _hand_down(link: Link, level: int, options: Any, frames: _Frames) -> None:
    """One hop, where Gloo's broadcast takes three for eight ranks."""
    subgroup = link.connections.subgroups[level]
    place = subgroup.place
    inputs = [[frames.input] * len(place.members)] if place.position == 0 else []
    link.wait_for_gloo(subgroup.backend.scatter([frames.output], inputs, options))


def device_in_group(link: Link) -> torch.device:
    """Where bytes must be to travel over the process group itself."""
    for device in (link.preferred_device, link.group.bound_device_id):
        if device is not None and device.type == link.device_type:
            return device
    return torch.device(link.device_type)


def _gather(link: Link, frames: _Frames) -> None:
    """Over a backend such as NCCL. The host must wait for the device to read the answer."""
    device = device_in_group(link)
    link.wait_for_device()
    gathered = torch.empty_like(frames.output, device=device)
    mine = frames.input[: frames.size].to(device)
    launch = partial(dist.all_gather, list(gathered.chunk(link.size)), mine, link.group, True)
    link.wait_for_queued(link.launch("all_gather", mine, launch))
    frames.output.copy_(gathered)
