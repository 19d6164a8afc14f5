"""A process group as the rest of lazyreduce sees it: who is in it, and how to hear from them."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .._errors import MismatchError, PeerError
from . import gloo, nccl
from .channel import Channel, to_bytes
from .heartbeat import EarlyStarts
from .link import Link

Error = TypeVar("Error", bound=BaseException)

_GATHER_ROUND_BYTES = 64 << 20  # What the first rank receives at a time in `gather_bytes`.


class Group:
    """Exchanges messages, which are made of plain built-in values, between a group's ranks.

    Every rank must make the same exchanges in the same order. A rank that is alone has no link,
    and gets its own message back.
    """

    def __init__(self, link: Link | None = None, own_rank: int = 0) -> None:
        self.link = link
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)
        self.ranks = link.ranks if link else [own_rank]  # The global rank of each group rank.
        self.channel = Channel(link) if link else None
        self._raised_by_all: int | None = None  # The id of the error from `on_all_ranks`.
        # The `EarlyTransfers` that overlap starts during backward. In each agreement, a rank that
        # has started fewer of them than another catches up.
        self.early: Any = None
        self._merges_beside_early = 0  # The same number on all ranks.

    # Messages

    def merge(self, message: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Returns all ranks' messages as one, the same on every rank.

        `combine` makes one message of several that come in the order of their ranks. It must be
        associative, since it may be given its own results, and these must be plain values too.
        This is the exchange for every step: later frames are sized to fit its messages.
        """
        return self._merge(message, combine, recurring=True)

    def merge_beside_early_transfers(
        self, message: Any, combine: Callable[[list[Any]], Any]
    ) -> Any:
        """Like `merge`, but a long wait catches up with a rank that is stuck on its way here.

        Freeing CUDA memory waits for all kernels, and so for the early transfers that this rank has
        yet to start. That rank's heartbeat says how many it has started.
        """
        assert self.link is not None
        watchdog, number = self.link.watchdog, self._merges_beside_early

        def catch_up() -> None:
            if self.early.started < len(self.early.buckets):
                posted = watchdog.heartbeat.early_starts_of_stuck_rank()
                if posted and posted.merges == number:
                    self.early.catch_up(posted.started)

        watchdog.in_long_wait = catch_up
        try:
            return self.merge(message, combine)
        finally:
            watchdog.in_long_wait, watchdog.heartbeat.early_starts = None, None
            self._merges_beside_early += 1

    def note_early_starts(self, started: int) -> None:
        """Has the heartbeat post this count if the rank gets stuck before its next agreement."""
        assert self.link is not None
        self.link.watchdog.heartbeat.early_starts = EarlyStarts(self._merges_beside_early, started)

    def exchange(self, message: Any) -> list[Any]:
        """Returns every rank's message, in the order of the group's ranks."""
        messages: list[Any] = self._merge([message], _concatenate, recurring=False)
        return messages

    def failures(self, reason: str | None) -> dict[int, str]:
        """Returns each failed rank's reason, by global rank. The other ranks pass None."""
        own = [(self.ranks[self.rank], reason)] if reason else []
        return dict(self._merge(own, _concatenate, recurring=False))

    def shared_token(self) -> str:
        """Returns a new random name, the same on every rank."""
        return str(self.merge(secrets.token_hex(16), lambda tokens: tokens[0]))

    def _merge(self, message: Any, combine: Callable[[list[Any]], Any], recurring: bool) -> Any:
        if self.channel is None:
            return combine([message])
        return self.channel.merge(message, combine, recurring=recurring)

    # The beginning and the end of a call to lazyreduce

    def begin(self, timeout: float | None = None) -> None:
        """Begins a call with this timeout. Raises PeerError if the group is unusable."""
        self._raised_by_all = None
        if self.link:
            watchdog = self.link.watchdog
            if (failure := watchdog.failure) is not None:
                message = f"an earlier call on this group failed: {failure.reason}"
                raise PeerError(message, failure.lost)
            watchdog.overwrites_weights = False
            watchdog.timeout = watchdog.default_timeout if timeout is None else timeout

    def end_with(self, error: BaseException) -> bool:
        """Ends a call that has raised. Returns whether that has made the group unusable.

        Unless every rank raises this error, the others are still in the call, and are released
        from it with a PeerError.
        """
        if not self.link or self.is_raised_by_all(error):
            self.note_heard(error)
            return False
        self.link.watchdog.leave(error)
        return True

    def on_all_ranks(self, error: Error) -> Error:
        """Marks an error that every rank raises at the same point, so the group stays usable."""
        self._raised_by_all = id(error)
        return error

    def is_raised_by_all(self, error: BaseException) -> bool:
        return isinstance(error, MismatchError) or id(error) == self._raised_by_all

    def note_heard(self, error: BaseException) -> None:
        """Marks an error that all ranks know of, so that no rank waits to tell them of it again.

        The mark lies on the error and outlasts the call, unlike that of `on_all_ranks`. It does not
        say that the other ranks raise the same error.
        """
        vars(error).setdefault("_heard_by", set()).add(id(self))

    def has_heard(self, error: BaseException) -> bool:
        return id(self) in vars(error).get("_heard_by", ())

    @contextmanager
    def overwriting_weights(self) -> Iterator[None]:
        """Marks a block that writes to the parameters.

        A PeerError inside the block warns that they may be partly overwritten.
        """
        if self.link is None:
            yield
            return
        self.link.watchdog.overwrites_weights = True
        yield
        # After an error the flag stays set, since `end_with` has yet to word the message.
        self.link.watchdog.overwrites_weights = False

    # Backends

    def prefer_device(self, device: torch.device) -> None:
        """Records the parameters' device. Without a private channel, messages travel on it."""
        if self.link and device.type != "cpu" and device.type in self.link.backends.names:
            self.link.backends.device = device

    def backend_for(self, device: torch.device) -> str | None:
        """Names the process group's backend for the device. Returns None if the rank is alone."""
        return self.link.backends.names.get(device.type) if self.link else None

    def uses_nccl_for(self, device: torch.device) -> bool:
        return nccl.is_like_nccl(self.backend_for(device) or "gloo")

    @property
    def is_in_use(self) -> bool:
        """Whether the group has several ranks, and the program has not destroyed it."""
        return self.link is not None and self.link.backends.process_group_exists()

    @property
    def has_fast_channel(self) -> bool:
        """Whether CPU tensors use the private channel, so that a message may carry small ones."""
        return self.link is not None and self.link.carries_cpu_privately

    @property
    def is_usable(self) -> bool:
        """Whether the group has several ranks, and no call on it has failed."""
        return self.link is not None and self.link.watchdog.failure is None

    def close(self) -> None:
        if self.link:
            self.link.close()

    def disown(self) -> None:
        """In a forked child, keeps our backends from being destroyed, as their threads are gone."""
        if self.link:
            backends = self.link.backends
            gloo.keep_forever([*backends.subgroups, *backends.second_gloo, *backends.second_nccl])


def _concatenate(lists: list[list[Any]]) -> list[Any]:
    return [item for items in lists for item in items]


def gather_bytes(group: Group, data: memoryview) -> list[bytearray]:
    """Returns every rank's data on the first rank, and an empty list on the others."""
    lengths = group.exchange(len(data))
    if group.link is None:
        return [bytearray(data)]
    communicator, device = group.link.communicator_for_bytes()
    communicator.wait_for_device()
    room = min(max(lengths), max(1 << 16, _GATHER_ROUND_BYTES // group.size))
    received = [bytearray() for _ in lengths] if group.rank == 0 else []
    for start in range(0, max(lengths), room):
        padded = bytearray(data[start : start + room]).ljust(room, b"\0")
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        pieces = [torch.empty_like(mine) for _ in received]
        communicator.gather_to_first(pieces, mine).wait()
        for whole, piece, length in zip(received, pieces, lengths):
            whole += to_bytes(piece[: max(0, length - start)].cpu())
    return received
