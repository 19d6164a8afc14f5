"""The `buffers` option of `sync`."""

import torch
from torch import Tensor

from ..._errors import logger
from ..collect.inventory import Inventory, Scope
from .values import Copier

_has_mentioned_statistics = False


def sync_buffers(copier: Copier, inventory: Inventory, mode: str, weights: list[float]) -> None:
    """At least one rank has weight."""
    specs = inventory.manifest.specs[inventory.manifest.parameter_count :]
    averaged = [mode == "mean" and _has_mean(buffer) for buffer in inventory.buffers]
    entries = list(zip(specs, inventory.buffers))
    if copied := [entry for entry, mean in zip(entries, averaged) if not mean]:
        first = next(rank for rank, weight in enumerate(weights) if weight)
        copier.broadcast([s for s, _ in copied], [t for _, t in copied], [first] * len(copied))
    if means := [entry for entry, mean in zip(entries, averaged) if mean]:
        share = weights[copier.session.group.rank] / sum(weights)
        copier.average([s for s, _ in means], [t for _, t in means], share)


def _has_mean(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and (buffer.is_floating_point() or buffer.is_complex())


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
