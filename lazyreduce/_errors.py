"""The errors and the warning, and the wording that keeps their messages short."""

import logging
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

logger = logging.getLogger("lazyreduce")

_MOST_SHOWN = 6

Value = TypeVar("Value", bound=Hashable)


class MismatchError(RuntimeError):
    """The ranks disagree, or their replicas differ. The group still works.

    Every rank raises it, and nothing was changed, unless the message says otherwise.
    """

    __module__ = "lazyreduce"


class PeerError(RuntimeError):
    """A rank died or timed out. The gradients are undefined and the group is unusable.

    `ranks` are the global ranks known to be lost: they died, left a call, or gave no sign until
    the timeout. The message says whether this rank's weights are intact.
    """

    __module__ = "lazyreduce"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class DriftWarning(UserWarning):
    """The replicas differ, or were trained on unsynced gradients, and `verify` is "warn"."""

    __module__ = "lazyreduce"


def warn_and_log(message: str, category: type[Warning]) -> None:
    """Warns, and also logs the message, since many scripts turn Python's warnings off."""
    logger.warning(message)
    warnings.warn(message, category, stacklevel=3)


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns words such as 'rank 3' or 'ranks 0-2, 5'."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:_MOST_SHOWN])
    if len(runs) > _MOST_SHOWN:
        text += f" and {sum(b - a + 1 for a, b in runs[_MOST_SHOWN:])} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def ranks_by_value(ranks: Iterable[int], values: Iterable[Value]) -> dict[Value, list[int]]:
    grouped: dict[Value, list[int]] = {}
    for rank, value in zip(ranks, values):
        grouped.setdefault(value, []).append(rank)
    return grouped


def abridge(items: Sequence[str], most: int = _MOST_SHOWN, total: int | None = None) -> list[str]:
    """Returns the first `most` items, and a last one that counts the rest of `total`."""
    shown = list(items[:most])
    rest = (len(items) if total is None else total) - len(shown)
    return [*shown, f"... and {rest} more"] if rest else shown


def shorten(text: str, most: int = 300) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def compose(headline: str, details: Iterable[str], cure: str) -> str:
    """Lays out an error: a headline, indented details, and what to do about it."""
    return "\n".join([headline, *(f"  {line}" for line in details), cure])
