"""Chooses how each kind of tensor travels: through shared memory, a communicator, or the tree."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._errors import logger
from .communicator import FINISHED, Communicator, Route, Transport, Work
from .gloo import Place
from .group import Group
from .link import Link
from .shm import SharedMemoryTransport, SharedMemoryUnavailable

_NO_OVERLAP = (
    "lazyreduce cannot overlap gradients on %s with backward, and syncs them after it. That needs "
    "its private channel, and a backend such as Gloo or NCCL of which it can open a second."
)


class Transports:
    """Opens a group's transports when they are first needed. `choice` is the `transport` option."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # A string says why shared memory is not available. None means that it has not been tried.
        self._shared_memory: SharedMemoryTransport | str | None = None
        self._second: dict[str, Communicator | None] = {}  # None where opening one has failed.

    def choose(self, device_types: Iterable[str], choice: str) -> dict[str, Transport]:
        """Returns a transport for each device type; none if the rank is alone.

        Every rank must call this, since it may open a transport.
        """
        link = self._group.link
        return {kind: self._choose(link, kind, choice) for kind in device_types} if link else {}

    def second(self, device: torch.device, choice: str) -> Communicator | None:
        """Returns the communicator for transfers while backward runs, or None if there is none.

        Every rank must call this, at a point where no collective of the program's is under way.
        Tensors that go through shared memory get none. That transport keeps a core busy, so
        running it beside backward would save no time.
        """
        link = self._group.link
        if link is None or not isinstance(self._choose(link, device.type, choice), Communicator):
            return None
        if device.type not in self._second:
            token = self._group.shared_token()
            self._second[device.type] = link.open_second_communicator(device, token)
            if self._second[device.type] is None:
                logger.warning(_NO_OVERLAP, device.type)
        return self._second[device.type]

    def close(self) -> None:
        self._second.clear()
        if isinstance(self._shared_memory, SharedMemoryTransport):
            self._shared_memory.close()
            self._shared_memory = "it was closed"

    def _choose(self, link: Link, device_type: str, choice: str) -> Transport:
        if choice != "collective":
            shared = self._open_shared_memory() if device_type == "cpu" else None
            if isinstance(shared, SharedMemoryTransport):
                return shared
            if choice == "shm":
                raise self._group.on_all_ranks(
                    RuntimeError(
                        "transport='shm' needs CPU tensors and all ranks on one Linux host, but "
                        f"here: {shared or f'tensors on {device_type}'}. Use transport='auto'."
                    )
                )
        if communicator := link.communicator_for(device_type):
            return communicator
        if device_type == "cpu" and link.levels:
            return TreeTransport(link.levels, link.rank)
        raise self._group.on_all_ranks(
            RuntimeError(
                f"the process group has no backend for tensors on {device_type}. Move or exclude "
                "them, or create the group with one, such as backend='cpu:gloo,cuda:nccl'."
            )
        )

    def _open_shared_memory(self) -> SharedMemoryTransport | str:
        if self._shared_memory is None:
            try:
                self._shared_memory = shared = SharedMemoryTransport(self._group)
                if self._group.channel and self._group.has_fast_channel:
                    self._group.channel.shortcut = shared.swap
            except SharedMemoryUnavailable as reason:
                self._shared_memory = str(reason)
                logger.info("lazyreduce does not use shared memory: %s", self._shared_memory)
        return self._shared_memory


class TreeTransport:
    """Moves CPU tensors over the private channel's tree, in a large group that has only NCCL.

    Whatever the route, it sums up the tree and hands the sum down. That needs no new connection.
    """

    def __init__(self, levels: dict[Place, Communicator], rank: int) -> None:
        self._levels, self._rank = levels, rank

    def start(self, flat: Tensor, route: Route, scale: float) -> Work:
        sends = route.starts_at(self._rank)
        if sends and scale != 1:
            flat.mul_(scale)
        if route.source is not None:
            flat = flat.view(torch.uint8)  # Adding zeros to bytes keeps every bit.
            if not sends:
                flat.zero_()
        for place, communicator in self._levels.items():
            (communicator.all_reduce(flat) if place.is_top else communicator.reduce(flat, 0)).wait()
        for place, communicator in reversed(self._levels.items()):
            if not place.is_top:
                communicator.broadcast(flat, 0).wait()
        return FINISHED
