"""Makes a gradient scaler check for overflow on all ranks together."""

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .. import _torch
from .._reducer.inventory import parameters_of
from .._reducer.state import GroupState
from .._reducer.values import add_across_ranks


def calling_scaler(plain_optimizer: Optimizer) -> GradScaler:
    """Returns the scaler whose `step` has called the wrapper's, or raises if it cannot be used."""
    if (scaler := _torch.calling_scaler()) is None:
        raise RuntimeError(
            "only torch's GradScaler can step a wrapped optimizer. With another scaler, call "
            "lazyreduce.sync(model) after backward, and step the plain optimizer."
        )
    if _torch.has_unscaled(scaler, plain_optimizer):
        raise RuntimeError(
            "scaler.unscale_ was given the plain optimizer, so the gradients would be unscaled "
            "twice. Give it the one that wrap_optimizer returned."
        )
    return scaler


def refuse_float16(optimizer: Optimizer) -> None:
    """Raises for float16 gradients before the sync, while the other ranks can still be told."""
    if any(p.grad is not None and p.grad.dtype is torch.float16 for p in parameters_of(optimizer)):
        raise ValueError(
            "a GradScaler cannot unscale float16 gradients. Keep the parameters in float32, and "
            "use torch.autocast."
        )


def find_overflow(
    state: GroupState, scaler: GradScaler, optimizer: Optimizer, unscale: bool, transport: str
) -> Tensor:
    """Returns 1 if any rank has an inf or a NaN, or else 0. `scaler.update` sees the same."""
    if unscale:
        scaler.unscale_(optimizer)
    elif not _torch.has_unscaled(scaler, optimizer):
        _torch.check_overflow(scaler, optimizer)  # The scaler's own check was before the sync.
    flags = _torch.overflow_flags(scaler, optimizer)
    found = torch.zeros_like(_torch.current_scale(scaler))
    for flag in flags.values():
        found += flag.to(found.device, non_blocking=True)
    add_across_ranks(state, found, transport).clamp_(max=1)
    flags.clear()
    flags[found.device] = found.clone()
    return found
