"""A gradient scaler's overflow check and the clipping norm, each taken for all ranks together."""

from typing import cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from .. import _torch
from .._reducer.gradients import as_coo
from .._reducer.inventory import Inventory, parameters_of
from .._reducer.state import GroupState
from .._reducer.values import add_across_ranks, device_of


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
    """Returns 1 if any rank has an inf or a NaN, or else 0. `scaler.update` goes by this too."""
    if unscale:
        scaler.unscale_(optimizer)
    elif not _torch.has_unscaled(scaler, optimizer):
        _torch.check_overflow(scaler, optimizer)  # What it found before the sync is void.
    flags = _torch.overflow_flags(scaler, optimizer)
    found = torch.zeros_like(_torch.current_scale(scaler))
    for flag in flags.values():
        found += flag.to(found.device, non_blocking=True)
    add_across_ranks(state, found, transport).clamp_(max=1)
    flags.clear()
    flags[found.device] = found.clone()
    return found


def total_norm(
    state: GroupState,
    replicated: list[Tensor],
    own: list[Tensor],
    transport: str,
    norm_type: float = 2.0,
) -> Tensor:
    """Returns one norm over the gradients of `replicated`, and of every rank's `own`."""
    # One rank speaks for the replicas: others' norms might round differently.
    counted = replicated + own if state.group.rank == 0 else own
    grads = [p.grad for p in counted if p.grad is not None]
    dense = [grad if grad.layout is torch.strided else as_coo(grad).values() for grad in grads]
    norm = get_total_norm(dense, norm_type)
    if state.group.size == 1:
        return norm
    device = device_of(replicated + own)
    norms = torch.zeros(state.group.size, dtype=torch.float64, device=device)
    if grads:
        norms[state.group.rank] = norm
    return cast(
        Tensor, torch.linalg.vector_norm(add_across_ranks(state, norms, transport), norm_type)
    )


def clip(
    state: GroupState, inventory: Inventory, sharded: bool, max_norm: float, transport: str
) -> None:
    """Clips by the norm over all ranks, in which each rank's excluded parameters count too."""
    everything = inventory.parameters + inventory.excluded
    replicated, own = ([], everything) if sharded else (inventory.parameters, inventory.excluded)
    norm = total_norm(state, replicated, own, transport)
    if state.group.size > 1 and {torch.float64, torch.complex128}.isdisjoint(
        inventory.manifest.grad_dtypes
    ):
        norm = norm.float()
    clip_grads_with_norm_(everything, max_norm, norm)
