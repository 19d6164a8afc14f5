"""A process group, as the pipeline sees it: who is in it, and how to hear from them."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import MismatchError, PeerError
from . import gloo
from .channel import Channel
from .link import Link

Error = TypeVar("Error", bound=BaseException)


class Group:
    """With one rank it has no link, and an exchange returns the rank's own message.

    Messages are made of plain built-in values. Only a `recurring` one sizes later frames.
    """

    def __init__(self, link: Link | None = None, own_rank: int = 0) -> None:
        self.link = link
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)
        self.ranks = link.ranks if link else [own_rank]
        self.channel = Channel(link) if link else None
        self._raised_by_all: int | None = None

    def begin(self, timeout: float | None = None) -> None:
        """Raises if the group is unusable."""
        self._raised_by_all = None
        if link := self.link:
            if link.failure_reason is not None:
                raise PeerError(f"an earlier call on this group failed: {link.failure_reason}")
            link.timeout = link.default_timeout if timeout is None else timeout

    def end_with(self, error: BaseException) -> bool:
        """Releases the other ranks, unless all raise `error`. Returns whether it had to."""
        if not self.link or isinstance(error, MismatchError) or id(error) == self._raised_by_all:
            return False
        self.link.leave(error)
        return True

    def on_all_ranks(self, error: Error) -> Error:
        """Marks an error that every rank raises at the same point, so the group stays usable."""
        self._raised_by_all = id(error)
        return error

    def merge(self, message: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """All ranks' messages as one, the same on every rank.

        `combine` makes one message of several that come in the order of their ranks. It must be
        associative, since it may be given its own results.
        """
        return combine(self.exchange(message, recurring=True))

    def exchange(self, message: Any, *, recurring: bool = False) -> list[Any]:
        """Every rank's message, in the order of the group's ranks."""
        if self.link is None or self.channel is None:
            return [message]
        if not self.link.connected:
            self.link.connect()
        return self.channel.exchange(message, recurring=recurring)

    def failures(self, reason: str | None) -> dict[int, str]:
        """Why each rank that has failed did, by global rank."""
        return {rank: why for rank, why in zip(self.ranks, self.exchange(reason)) if why}

    @property
    def has_fast_channel(self) -> bool:
        """Whether CPU data would take the same way as the messages."""
        return self.link is not None and self.link.carries_cpu_privately

    def close(self) -> None:
        if self.link:
            self.link.close()

    def disown(self) -> None:
        """For a forked child, such as a data loader's worker."""
        if self.link and self.link.private is not None:
            gloo.keep_forever(self.link.private)
