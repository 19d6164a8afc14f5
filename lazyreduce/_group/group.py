"""A process group, as the pipeline sees it: who is in it, and how to hear from them."""

import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .. import _torch
from .._errors import MismatchError, PeerError
from . import gloo, queued
from .background import in_background
from .channel import Channel
from .link import Link

Error = TypeVar("Error", bound=BaseException)
Result = TypeVar("Result")


def _concatenate(lists: list[list[Any]]) -> list[Any]:
    return [item for items in lists for item in items]


class Group:
    """With one rank it has no link, and an exchange returns the rank's own message.

    Messages are made of plain built-in values. Only those of `merge`, which serves every step, set
    the size of later frames.
    """

    def __init__(self, link: Link | None = None, own_rank: int = 0) -> None:
        self.link = link
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)
        self.ranks = link.ranks if link else [own_rank]
        self.channel = Channel(link) if link else None
        self._raised_by_all: int | None = None
        self._talk_ended: threading.Event | None = None

    def begin(self, timeout: float | None = None) -> None:
        """Raises if the group is unusable."""
        if self._talk_ended is not None:
            self._talk_ended.wait()
            self._talk_ended = None
        self._raised_by_all = None
        if link := self.link:
            if link.failure_reason is not None:
                message = f"an earlier call on this group failed: {link.failure_reason}"
                raise PeerError(message, link.lost_ranks)
            link.overwrites_weights = False
            link.timeout = link.default_timeout if timeout is None else timeout

    def end_with(self, error: BaseException) -> bool:
        """Releases the other ranks, unless all raise `error`. Returns whether it had to."""
        if not self.link or isinstance(error, MismatchError) or id(error) == self._raised_by_all:
            self.note_heard(error)
            return False
        self.link.leave(error)
        return True

    def note_heard(self, error: BaseException) -> None:
        """All ranks know of it, so telling them again would put this one a message ahead."""
        vars(error).setdefault("_heard_by", set()).add(id(self))

    def has_heard(self, error: BaseException) -> bool:
        return id(self) in vars(error).get("_heard_by", ())

    def talk_in_background(self, talk: Callable[[], Result]) -> "Future[Result]":
        """`talk` has the channel to itself: the next call waits for it."""
        ended = self._talk_ended = threading.Event()

        def run() -> Result:
            try:
                return talk()
            except Exception as error:
                self.end_with(error)
                raise
            finally:
                ended.set()

        return in_background(run)

    def falls_silent_within(self, seconds: float) -> bool:
        return self._talk_ended is None or self._talk_ended.wait(seconds)

    def on_all_ranks(self, error: Error) -> Error:
        """Marks an error that every rank raises at the same point, so the group stays usable."""
        self._raised_by_all = id(error)
        return error

    def prefer_device(self, device: torch.device) -> None:
        """Says where the parameters are. Without a private channel, messages travel there."""
        if self.link and device.type != "cpu" and device.type in self.link.backend_names:
            self.link.preferred_device = device

    def queues_on(self, device: torch.device) -> bool:
        """Whether that device's tensors travel to other ranks on a backend such as NCCL."""
        names = self.link.backend_names if self.link else {}
        return queued.is_queueing(names.get(device.type, "gloo"))

    @contextmanager
    def overwriting_weights(self) -> Iterator[None]:
        """Inside, a PeerError does not say that the weights are intact."""
        if self.link is None:
            yield
            return
        self.link.overwrites_weights = True
        yield
        # After an error it stays set, for the rank that is about to leave the call.
        self.link.overwrites_weights = False

    def merge(self, message: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """All ranks' messages as one, the same on every rank.

        `combine` makes one message of several that come in the order of their ranks. It must be
        associative, since it may be given its own results, and these must be plain values too.
        """
        return self._merge(message, combine, recurring=True)

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, in the order of the group's ranks. All must enter it together."""
        messages: list[Any] = self._merge([message], _concatenate, recurring=False)
        return messages

    def shared_token(self) -> str:
        """A new random name, the same on every rank."""
        return str(self.merge(secrets.token_hex(16), lambda tokens: tokens[0]))

    def failures(self, reason: str | None) -> dict[int, str]:
        """Why each rank that has failed did, by global rank."""
        own = [(self.ranks[self.rank], reason)] if reason else []
        return dict(self._merge(own, _concatenate, recurring=False))

    @property
    def is_in_use(self) -> bool:
        """Whether it has several ranks, and the program has not destroyed it."""
        group = self.link.group if self.link else None
        return group is not None and _torch.group_store(group) is not None

    @property
    def has_fast_channel(self) -> bool:
        """Whether CPU data would take the same way as the messages."""
        return self.link is not None and self.link.carries_cpu_privately

    @property
    def may_have_private_channel(self) -> bool:
        link = self.link
        return link is not None and (not link.connected or bool(link.connections.subgroups))

    def close(self) -> None:
        if self.link:
            self.link.close()

    def disown(self) -> None:
        """For a forked child, such as a data loader's worker."""
        if self.link:
            gloo.keep_forever([*self.link.connections.subgroups, *self.link.connections.separate])

    def _merge(self, message: Any, combine: Callable[[list[Any]], Any], recurring: bool) -> Any:
        if self.channel is None:
            return combine([message])
        return self.channel.merge(message, combine, recurring=recurring)
