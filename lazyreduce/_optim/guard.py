"""The overflow check and the clipping, each decided for all ranks together."""

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from .. import _internals
from .._collect import Inventory
from .._comm.session import Session
from .._comm.transport import Route
from .._sparse import as_coo


def _add_across_ranks(session: Session, number: Tensor, transport: str) -> Tensor:
    """On the number's device, so that the host need not wait for a GPU."""
    for carrier in session.transports([number.device.type], transport).values():
        if wait := carrier.start(number.view(1), Route(), 1.0):
            wait()
    return number


def find_overflow(
    session: Session, scaler: GradScaler, optimizer: Optimizer, unscale: bool, transport: str
) -> Tensor:
    """1 if any rank has an inf or a NaN, or else 0. `scaler.update` will go by this too."""
    if unscale:
        scaler.unscale_(optimizer)
    elif not _internals.has_unscaled(scaler, optimizer):
        _internals.check_overflow(scaler, optimizer)  # What it found before the sync is void.
    flags = _internals.overflow_flags(scaler, optimizer)
    found = torch.zeros_like(_internals.current_scale(scaler))
    for flag in flags.values():
        found += flag.to(found.device, non_blocking=True)
    _add_across_ranks(session, found, transport).clamp_(max=1)
    flags.clear()
    flags[found.device] = found.clone()
    return found


def clip(
    session: Session, inventory: Inventory, sharded: bool, max_norm: float, transport: str
) -> None:
    """Clips by the norm over all ranks, in which each rank's excluded parameters count too."""
    everything = inventory.parameters + inventory.excluded
    # One rank speaks for the replicas: others' norms might round differently.
    counted = everything if sharded or session.rank == 0 else inventory.excluded
    grads = [p.grad for p in counted if p.grad is not None]
    norm = get_total_norm([g if g.layout is torch.strided else as_coo(g).values() for g in grads])
    if session.size > 1:
        device = inventory.parameters[0].device if inventory.parameters else torch.device("cpu")
        square = norm.to(device) if grads else torch.zeros((), device=device)
        norm = _add_across_ranks(session, square.double().square(), transport).sqrt()
        if {torch.float64, torch.complex128}.isdisjoint(inventory.manifest.grad_dtypes):
            norm = norm.float()
    clip_grads_with_norm_(everything, max_norm, norm)
