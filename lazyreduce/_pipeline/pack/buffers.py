"""The `buffers` option of `sync`."""

import torch
from torch import Tensor

from ..collect.inventory import Inventory
from ..collect.manifest import Spec
from ..scaling import Weights
from .buckets import BucketRunner
from .values import average_values, copy_values


def sync_buffers(
    runner: BucketRunner, inventory: Inventory, mode: str | None, weights: Weights, weight: float
) -> None:
    if not weights.ranks or runner.group.size == 1:
        return
    specs = inventory.manifest.specs[inventory.manifest.parameter_count :]
    averaged = [
        mode in ("mean", "statistics") and _has_mean(buffer) for buffer in inventory.buffers
    ]
    entries, first = list(zip(specs, inventory.buffers, averaged)), int(weights.first_rank)
    copy_values(runner, [(spec, buffer, first) for spec, buffer, mean in entries if not mean])
    means = [(spec, buffer) for spec, buffer, mean in entries if mean]
    if mode == "statistics" and (doubles := [(s, b) for s, b in means if b.dtype is torch.float64]):
        means = [(spec, buffer) for spec, buffer in means if buffer.dtype is not torch.float64]
        _average_doubles(runner, doubles, weight / weights.total, first)
    average_values(runner, means, weight / weights.total)


def _average_doubles(
    runner: BucketRunner, entries: list[tuple[Spec, Tensor]], share: float, first_rank: int
) -> None:
    """Averages the distances from one rank's values, so that equal values come back exactly.

    Other dtypes get that by being averaged in a wider one.
    """
    origins = [buffer.clone() for _, buffer in entries]
    copy_values(runner, [(spec, origin, first_rank) for (spec, _), origin in zip(entries, origins)])
    distances = [(s, b - origin.nan_to_num_(0, 0, 0)) for (s, b), origin in zip(entries, origins)]
    average_values(runner, distances, share)
    for (_, buffer), origin, (_, distance) in zip(entries, origins, distances):
        buffer.data.copy_(origin + distance)


def _has_mean(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and (buffer.is_floating_point() or buffer.is_complex())
