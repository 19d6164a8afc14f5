"""How the active ranks tell the joined ones what comes next."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from ...._errors import MismatchError
from ...._options import Options
from ...._pipeline.agree.agreement import agree_on
from ...._pipeline.agree.records import DIFFERENT, same_unless_empty
from ...._pipeline.call import call

_ONE_BACKWARD = (
    "beside joinables other than lazyreduce's class and ZeroRedundancyOptimizer, each forward that "
    "syncs needs exactly one backward pass. Validate under torch.no_grad(), add the losses up, or "
    "leave the other joinables out."
)


class News(NamedTuple):
    event: Annotated[Any, same_unless_empty] = ()  # Its kind, and the position of its follower.
    first_active_rank: Annotated[float, min] = math.inf
    some_have_joined: Annotated[bool, any] = False
    is_doubtful: Annotated[bool, any] = False  # A pass that may be the work of one rank alone.
    reached_outputs: Annotated[bool, any] = False


NO_NEWS = News()


class Announcer:
    """For one entry into a `Join`."""

    def __init__(self, options: Options, throws: bool, depth: int) -> None:
        self.followers: list[Callable[[str, News], None]] = []
        self.has_joined = False
        self._options, self._throws = options, throws
        self._terms = {"throw_on_early_termination": throws, "nested joins (use one Join)": depth}
        self._has_followed, self._forwards_since_event = False, 0

    @property
    def progress(self) -> tuple[bool, int]:
        """It is greatest on the ranks that joined last."""
        return not self._has_followed, self._forwards_since_event

    def before_forward(self, position: int) -> None:
        if self._throws:  # The forward may have collectives of its own.
            self.announce("forward", position)
        self._forwards_since_event += 1

    def after_forward(self, position: int, awaits_backward: bool) -> None:
        pass

    def before_backward(self) -> None:
        pass

    def announce(self, kind: str, position: int, **facts: bool) -> News | None:
        """None for a doubtful pass that the others do not share."""
        self._forwards_since_event = 0
        return self._exchange(News((kind, position), **facts))

    def follow_next(self) -> str | None:
        """On a joined rank. Returns the kind of event, or None once all ranks have joined."""
        self.has_joined = True
        news = self._exchange(News(some_have_joined=True))
        if news is None or not news.event:
            return None
        (kind, position), self._has_followed = news.event, True
        self.followers[position](kind, news)
        return str(kind)

    def _exchange(self, mine: News) -> News | None:
        with call("join", {}, self._options) as state:
            group = state.group
            mine = mine._replace(first_active_rank=group.rank) if mine.event else mine
            news = agree_on(group, "join", self._terms, mine)
            while news.is_doubtful and (news.reached_outputs or news.event is DIFFERENT):
                if mine.is_doubtful:
                    return None
                news = agree_on(group, "join", self._terms, mine)
            if news.event is DIFFERENT:
                raise MismatchError(
                    "inside join, the ranks that still have data are at different points; no "
                    "gradient was changed. Run the same passes and steps on each of them."
                )
            if self._throws and news.event and news.some_have_joined:
                error = RuntimeError(
                    "a rank has exhausted its inputs, so throw_on_early_termination stops them all."
                )
                raise group.on_all_ranks(error)
            return news


class RoundAnnouncer(Announcer):
    """For one model in torch's own loop, which runs every joinable's hook once for each forward.

    The model's round begins with a forward, and ends with its sync if it has one.
    """

    def __init__(self, options: Options, depth: int, notify: Callable[[], None]) -> None:
        super().__init__(options, False, depth)  # torch's loop throws.
        self._notify, self._is_in_round = notify, False

    def before_forward(self, position: int) -> None:
        if not self._is_in_round:
            self._notify()
            self._is_in_round = True

    def after_forward(self, position: int, awaits_backward: bool) -> None:
        if self._is_in_round and not awaits_backward:
            self.announce("forward", position)

    def before_backward(self) -> None:
        if not self._is_in_round:
            raise RuntimeError(_ONE_BACKWARD)

    def announce(self, kind: str, position: int, **facts: bool) -> News | None:
        self.before_forward(position)
        news = super().announce(kind, position, **facts)
        self._is_in_round = news is None or kind == "buffers"
        return news

    def follow_round(self) -> None:
        while (kind := self.follow_next()) == "buffers":
            pass
        if kind == "exit":
            raise RuntimeError(_ONE_BACKWARD)

    def before_exit(self) -> None:
        """Joined ranks may still be waiting for a backward pass."""
        if self._is_in_round and (news := self.announce("exit", 0)) and news.some_have_joined:
            raise RuntimeError(_ONE_BACKWARD)
