"""What the stages of `python -m lazyreduce.check` share: gathering values, and printing them.

Values are gathered through torch alone, since lazyreduce is what the check tests.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch.distributed as dist

from .._errors import abridge, name_ranks, ranks_by_value

_MOST_LISTED = 8


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: Any) -> list[Any]:
    values = [value] * count_ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def say(*lines: str) -> None:
    if own_rank() == 0:
        print(*lines, sep="\n", flush=True)


def summarize(values: Sequence[Hashable]) -> list[str]:
    """Returns a line for each distinct value with the ranks that have it, but only a few lines."""
    holders = ranks_by_value(range(len(values)), values)
    if len(holders) == 1:
        return [str(values[0])]
    lines = [f"{value} ({name_ranks(ranks)})" for value, ranks in holders.items()]
    return abridge(lines, _MOST_LISTED)
