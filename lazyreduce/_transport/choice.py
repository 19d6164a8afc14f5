"""Picks a transport for each kind of device."""

from collections.abc import Iterable

import torch

from .._errors import logger
from .._group.group import Group
from .._group.link import Link
from .collective import CollectiveTransport
from .route import Transport
from .separate import open_separate
from .shm import SharedMemoryTransport, SharedMemoryUnavailable
from .tree import TreeTransport

_NO_OVERLAP = (
    "lazyreduce cannot overlap gradients on %s with backward, and syncs them after it. That needs "
    "its private channel, and a backend such as Gloo or NCCL of which it can open a second."
)


class Transports:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._shared_memory: SharedMemoryTransport | str | None = None  # Or why there is none.
        self._separate: dict[str, Transport | None] = {}

    def choose(self, device_types: Iterable[str], choice: str) -> dict[str, Transport]:
        """All ranks ask together, and get the same answer. A rank that is alone needs none."""
        link = self._group.link
        return {kind: self._choose(link, kind, choice) for kind in device_types} if link else {}

    def open_separate(self, devices: Iterable[torch.device], choice: str) -> None:
        """All ranks call it together, where no collective of the user's can be under way."""
        for device in devices:
            if device.type in self._separate or (link := self._group.link) is None:
                continue
            if isinstance(self._choose(link, device.type, choice), CollectiveTransport):
                self._separate[device.type] = open_separate(self._group, device)
                if self._separate[device.type] is None:
                    logger.warning(_NO_OVERLAP, device.type)

    def separate(self, devices: Iterable[torch.device], choice: str) -> dict[str, Transport]:
        """Those that are open, for a second thread.

        Shared memory has none: it keeps a core busy, and hides nothing.
        """
        is_shared = choice != "collective" and isinstance(
            self._shared_memory, SharedMemoryTransport
        )
        kinds = [device.type for device in devices if device.type != "cpu" or not is_shared]
        return {kind: transport for kind in kinds if (transport := self._separate.get(kind))}

    def close(self) -> None:
        self._separate.clear()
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
        if device_type in link.backend_names or (device_type == "cpu" and link.private):
            return CollectiveTransport(link)
        if device_type == "cpu" and link.connections.subgroups:
            return TreeTransport(link)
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
                logger.info("lazyreduce does not use shared memory: %s", reason)
        return self._shared_memory
