"""The `buffers` option of `sync`."""

import torch
from torch import Tensor

from ..._errors import logger
from ..collect.inventory import Inventory, Scope
from ..scaling import Weights
from .buckets import BucketRunner
from .values import average_values, copy_values


def sync_buffers(
    runner: BucketRunner, inventory: Inventory, mode: str | None, weights: Weights, weight: float
) -> None:
    if not weights.ranks:
        return
    specs = inventory.manifest.specs[inventory.manifest.parameter_count :]
    averaged = [mode == "mean" and _has_mean(buffer) for buffer in inventory.buffers]
    entries, first = list(zip(specs, inventory.buffers, averaged)), int(weights.first_rank)
    copy_values(runner, [(spec, buffer, first) for spec, buffer, mean in entries if not mean])
    means = [(spec, buffer) for spec, buffer, mean in entries if mean]
    average_values(runner, means, weight / weights.total)


def _has_mean(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and (buffer.is_floating_point() or buffer.is_complex())


_has_mentioned_statistics = False


def mention_running_statistics(scope: Scope) -> None:
    global _has_mentioned_statistics
    if _has_mentioned_statistics:
        return
    for _, root in scope.modules:
        for name, module in root.named_modules():
            synced = isinstance(module, torch.nn.SyncBatchNorm)
            if getattr(module, "track_running_stats", False) and not synced:
                _has_mentioned_statistics = True
                logger.warning(
                    "%s keeps running statistics, which stay local to each rank. To make them "
                    "equal, pass buffers='broadcast' or buffers='mean' to lazyreduce.",
                    name or type(module).__name__,
                )
                return
