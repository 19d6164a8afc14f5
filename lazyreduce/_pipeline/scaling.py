"""How many times each rank's gradient counts."""

import math
from typing import Annotated, NamedTuple

import torch

from .._options import Options


class Weights(NamedTuple):
    """The ranks' shares, not the model's parameters."""

    total: Annotated[float, sum]
    ranks: Annotated[int, sum]  # How many have one above 0.
    first_rank: Annotated[float, min]  # Of those.

    @staticmethod
    def of(rank: int, weight: float) -> "Weights":
        return Weights(weight, 1, rank) if weight else Weights(0.0, 0, math.inf)


class Scaling(NamedTuple):
    """A rank's gradient counts `before(its weight) * after` times.

    The factors before the sum add up to 1, so the sum is no larger than its largest term.
    """

    weights: Weights
    by_weight: bool
    after: float

    def before(self, weight: float) -> float:
        if not weight:
            return 0.0
        return weight / self.weights.total if self.by_weight else 1 / self.weights.ranks


def scaling_of(weights: Weights, options: Options, dtypes: list[torch.dtype]) -> Scaling:
    """Raises ValueError, alike on all ranks, if gradients of these dtypes cannot be scaled so."""
    by_weight = options.loss_reduction == "mean"
    if not weights.ranks:
        return Scaling(weights, by_weight, 1.0)
    after = (weights.total if by_weight else weights.ranks) / (options.divisor or weights.total)
    if after != 1 or math.isinf(weights.total):
        is_double = {torch.float64, torch.complex128}.issuperset(dtypes)
        limits = torch.finfo(torch.float64 if is_double else torch.float32)
        if math.isinf(weights.total) or not limits.tiny <= after <= limits.max:
            raise ValueError(
                f"the ranks' weights add up to {weights.total:g}, and with divisor="
                f"{options.divisor} that scales the gradients beyond the range of {limits.dtype}. "
                "No gradient was changed. Pass numbers nearer to 1."
            )
    return Scaling(weights, by_weight, after)
