"""The overflow check, the clipping norm and a closure's loss, each taken for all ranks together."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from ... import _torch
from ..._pipeline.agree.agreement import Proposal, agree
from ..._pipeline.collect.inventory import Inventory
from ..._pipeline.collect.layouts import as_coo
from ..._pipeline.state import GroupState
from ..._transport.route import Route


def _add_across_ranks(session: GroupState, number: Tensor, transport: str) -> Tensor:
    """On the number's device, so that the host need not wait for a GPU."""
    for carrier in session.transports.choose([number.device.type], transport).values():
        if wait := carrier.start(number.view(1), Route(), 1.0):
            wait()
    return number


def _common_device(inventory: Inventory) -> torch.device:
    return inventory.parameters[0].device if inventory.parameters else torch.device("cpu")


def average_loss(
    session: GroupState, inventory: Inventory, loss: Any, factor: float, transport: str
) -> Any:
    """None counts as 0, like a missing gradient. What is no single number is passed through."""
    is_number = loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, numbers.Real)
    if session.group.size == 1:
        return loss * factor if is_number and factor != 1 else loss
    if not any(
        agree(
            session.group, "step's closure", lambda _: Proposal({}, None, is_number, None)
        ).notices
    ):
        return loss
    total = torch.zeros((), dtype=torch.float64, device=_common_device(inventory))
    if is_number and factor:
        total += factor * (loss.reshape(()).to(total) if isinstance(loss, Tensor) else loss)
    _add_across_ranks(session, total, transport)
    if isinstance(loss, Tensor) and is_number:
        return total.to(loss).reshape(loss.shape)
    return total.item() if is_number else total if loss is None else loss


def find_overflow(
    session: GroupState, scaler: GradScaler, optimizer: Optimizer, unscale: bool, transport: str
) -> Tensor:
    """1 if any rank has an inf or a NaN, or else 0. `scaler.update` will go by this too."""
    if unscale:
        scaler.unscale_(optimizer)
    elif not _torch.has_unscaled(scaler, optimizer):
        _torch.check_overflow(scaler, optimizer)  # What it found before the sync is void.
    flags = _torch.overflow_flags(scaler, optimizer)
    found = torch.zeros_like(_torch.current_scale(scaler))
    for flag in flags.values():
        found += flag.to(found.device, non_blocking=True)
    _add_across_ranks(session, found, transport).clamp_(max=1)
    flags.clear()
    flags[found.device] = found.clone()
    return found


def clip(
    session: GroupState, inventory: Inventory, sharded: bool, max_norm: float, transport: str
) -> None:
    """Clips by the norm over all ranks, in which each rank's excluded parameters count too."""
    everything = inventory.parameters + inventory.excluded
    # One rank speaks for the replicas: others' norms might round differently.
    counted = everything if sharded or session.group.rank == 0 else inventory.excluded
    grads = [p.grad for p in counted if p.grad is not None]
    norm = get_total_norm([g if g.layout is torch.strided else as_coo(g).values() for g in grads])
    if session.group.size > 1:
        device = _common_device(inventory)
        square = norm.to(device) if grads else torch.zeros((), device=device)
        norm = _add_across_ranks(session, square.double().square(), transport).sqrt()
        if {torch.float64, torch.complex128}.isdisjoint(inventory.manifest.grad_dtypes):
            norm = norm.float()
    clip_grads_with_norm_(everything, max_norm, norm)
