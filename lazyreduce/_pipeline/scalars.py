"""Single numbers, added over the ranks on their device, so that no host waits for it."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._comm.communicator import Route
from .state import GroupState


def device_of(parameters: Iterable[Tensor]) -> torch.device:
    return next((parameter.device for parameter in parameters), torch.device("cpu"))


def add_across_ranks(state: GroupState, number: Tensor, transport: str) -> Tensor:
    """Replaces `number` by its sum over the ranks, and returns it. Every rank must call this."""
    for carrier in state.transports.choose([number.device.type], transport).values():
        carrier.start(number.view(-1), Route(), 1.0).wait()
    return number


def is_number(loss: Any) -> bool:
    return loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, numbers.Real)


def average_loss(
    state: GroupState, loss: Any, factor: float, device: torch.device, transport: str
) -> Any:
    """Returns the sum of `factor * loss` over the ranks, where `loss` is a closure's result.

    A line search must see one loss on all ranks, or they take different steps. A loss of None
    counts as 0, as a missing gradient does.
    """
    counts = is_number(loss)
    if state.group.size == 1:
        return loss * factor if factor != 1 else loss
    total = torch.zeros((), dtype=torch.float64, device=device)
    if counts and factor:
        total += factor * (loss.reshape(()).to(total) if isinstance(loss, Tensor) else loss)
    add_across_ranks(state, total, transport)
    if isinstance(loss, Tensor) and counts:
        return total.to(loss).reshape(loss.shape)
    return total.item() if counts else total if loss is None else loss
