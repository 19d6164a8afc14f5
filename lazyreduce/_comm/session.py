"""All that lazyreduce keeps for one process group, from its first call until it is destroyed."""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _internals
from .._errors import MismatchError, PeerError, logger
from . import gloo
from .channel import Channel
from .collective import CollectiveTransport
from .link import Link
from .shm import SharedMemoryTransport, SharedMemoryUnavailable
from .transport import Transport

Error = TypeVar("Error", bound=BaseException)


class Session:
    """With one rank it has no link, and an exchange returns the rank's own message."""

    def __init__(self, link: Link | None = None, own_rank: int = 0) -> None:
        self._link = link
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)
        self.ranks = link.ranks if link else [own_rank]
        self.channel = Channel(link) if link else None
        self._shared_memory: SharedMemoryTransport | str | None = None  # Or why there is none.
        self._raised_by_all: int | None = None

    def begin(self, timeout: float | None = None) -> None:
        """Raises if the group is spent."""
        self._raised_by_all = None
        if link := self._link:
            if link.verdict is not None:
                raise PeerError(f"an earlier call on this group failed: {link.verdict}")
            link.timeout = link.default_timeout if timeout is None else timeout

    def end_with(self, error: BaseException) -> None:
        """Unless all ranks raise it, they are out of step, and the others must be released."""
        if self._link and not isinstance(error, MismatchError) and id(error) != self._raised_by_all:
            self._link.leave(error)
            self._close_shared_memory()

    def on_all_ranks(self, error: Error) -> Error:
        """Marks an error that every rank raises at the same point, so the group stays usable."""
        self._raised_by_all = id(error)
        return error

    def exchange(self, message: Any, *, recurring: bool = False) -> list[Any]:
        """Every rank's message, in the order of the group's ranks."""
        if self._link is None or self.channel is None:
            return [message]
        if not self._link.connected:
            self._link.connect()
        return self.channel.exchange(message, recurring=recurring)

    @property
    def has_fast_channel(self) -> bool:
        """Whether CPU data would take the same way as the messages."""
        return self._link is not None and self._link.carries_cpu_privately

    def transports(self, device_types: Iterable[str], choice: str) -> dict[str, Transport]:
        """A transport for each device type. All ranks ask together, and get the same answer."""
        if self._link is None:
            return {}
        return {kind: self._transport(self._link, kind, choice) for kind in device_types}

    def _transport(self, link: Link, device_type: str, choice: str) -> Transport:
        if choice != "collective":
            shared = self._open_shared_memory(link) if device_type == "cpu" else None
            if isinstance(shared, SharedMemoryTransport):
                return shared
            if choice == "shm":
                raise self.on_all_ranks(
                    RuntimeError(
                        "transport='shm' needs CPU tensors and all ranks on one Linux host, but "
                        f"here: {shared or f'tensors on {device_type}'}. Use transport='auto'."
                    )
                )
        if device_type in link.backend_names or (device_type == "cpu" and link.private):
            return CollectiveTransport(link)
        raise self.on_all_ranks(
            RuntimeError(
                f"the process group has no backend for tensors on {device_type}. Move or exclude "
                "them, or create the group with one, such as backend='cpu:gloo,cuda:nccl'."
            )
        )

    def _open_shared_memory(self, link: Link) -> SharedMemoryTransport | str:
        if self._shared_memory is None:
            assert self.channel is not None
            try:
                self._shared_memory = SharedMemoryTransport(link, self.channel)
            except SharedMemoryUnavailable as reason:
                self._shared_memory = str(reason)
                logger.info("lazyreduce does not use shared memory: %s", reason)
        return self._shared_memory

    def _close_shared_memory(self) -> None:
        if isinstance(self._shared_memory, SharedMemoryTransport):
            self._shared_memory.close()
            self._shared_memory = "it was closed"

    def close(self) -> None:
        self._close_shared_memory()
        if self._link:
            self._link.close()

    def disown(self) -> None:
        """For a forked child, such as a data loader's worker, which would hide a rank's death."""
        self._close_shared_memory()
        if self._link and self._link.private is not None:
            gloo.keep_forever(self._link.private)


_ALONE = Session()
_sessions: "weakref.WeakKeyDictionary[Any, tuple[Session, weakref.finalize[Any, Any]]]" = (
    weakref.WeakKeyDictionary()
)
_inherited_worlds: "weakref.WeakSet[Any]" = weakref.WeakSet()


def session_of(group: Any) -> Session:
    """The session of `group`, or of the world for None. It does not communicate."""
    if group is None:
        if not dist.is_initialized():
            _warn_if_launched()
            return _ALONE
        group = dist.group.WORLD
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in group=. Call lazyreduce only on the group's ranks.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}.")
    store = _internals.group_store(group)
    if store is None:
        raise ValueError("group was destroyed, or never registered. Get one from dist.new_group.")
    if group not in _sessions:
        if group.size() > 1 and dist.group.WORLD in _inherited_worlds:
            raise RuntimeError(
                "this process was forked from a rank, as a DataLoader's worker is, and cannot use "
                "its process group. Call lazyreduce in the rank: put lockstep around the loader."
            )
        _close_destroyed()
        link = Link(group, store) if group.size() > 1 else None
        session = Session(link, dist.get_rank())
        _sessions[group] = session, weakref.finalize(group, session.close)
    return _sessions[group][0]


@functools.cache
def _warn_if_launched() -> None:
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        logger.warning(
            "WORLD_SIZE is set but there is no process group, so lazyreduce runs this rank alone. "
            "Call lazyreduce.init() first."
        )


def _close_destroyed() -> None:
    """Something else may keep a destroyed group alive; our threads and sockets need not stay."""
    for group in [group for group in _sessions if _internals.group_store(group) is None]:
        _sessions.pop(group)[1]()


def _disown_all() -> None:
    for session, finalizer in _sessions.values():
        finalizer.detach()
        session.disown()
    _sessions.clear()
    if dist.is_initialized():
        _inherited_worlds.add(dist.group.WORLD)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
