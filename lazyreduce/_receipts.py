"""Remembers which gradients were synced, so that a wrapped optimizer does not send them again."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ._internals import current_graph_task

# The wrapped optimizers. While there is none, nothing is recorded.
readers: "weakref.WeakSet[Any]" = weakref.WeakSet()

_probes = 0


def count_backward_passes() -> int:
    """Version counters cannot tell clipping from backward, but autograd numbers its passes.

    The number can only be read inside a pass, so this runs an empty one.
    """
    global _probes
    numbers = []
    with torch.enable_grad():
        probe = torch.zeros((), device="cpu", requires_grad=True)
        probe.register_hook(lambda _: numbers.append(current_graph_task()))
        probe.backward()
    _probes += 1
    return numbers[0] - _probes


@dataclass(frozen=True)
class Stamp:
    """What the parameters of one sync have in common."""

    backward_passes: int
    took_mean: bool
    factor: float  # How many times this rank's gradient counted.
    zeroed: bool = False  # By the optimizer's zero_grad, so nothing of that sync is left.


@dataclass
class Receipt:
    parameter: "weakref.ref[Tensor]"
    grad: "weakref.ref[Tensor] | None"
    stamp: Stamp

    def holds_for(self, parameter: Tensor, backward_passes: int) -> bool:
        if self.stamp.zeroed or self.stamp.backward_passes != backward_passes:
            return False
        grad = parameter.grad
        return self.grad is None if grad is None else self.grad is not None and self.grad() is grad


class Receipts:
    """One group's, by the parameter's id."""

    def __init__(self) -> None:
        self._receipts: dict[int, Receipt] = {}

    def record(self, parameters: list[Tensor], took_mean: bool, factor: float) -> None:
        stamp = Stamp(count_backward_passes(), took_mean, factor)
        if len(self._receipts) > 2 * len(parameters):
            self._receipts = {i: r for i, r in self._receipts.items() if r.parameter() is not None}
        for parameter in parameters:
            grad = parameter.grad
            self._receipts[id(parameter)] = Receipt(
                weakref.ref(parameter), None if grad is None else weakref.ref(grad), stamp
            )

    def find(self, parameters: Iterable[Tensor]) -> dict[int, Receipt]:
        if not self._receipts:
            return {}
        found = ((p, self._receipts.get(id(p))) for p in parameters)
        return {id(p): receipt for p, receipt in found if receipt and receipt.parameter() is p}

    def mark_zeroed(self, parameters: Iterable[Tensor]) -> None:
        for receipt in self.find(parameters).values():
            receipt.stamp = replace(receipt.stamp, zeroed=True)

    def discard(self, parameters: Iterable[Tensor]) -> None:
        for identity in self.find(parameters):
            del self._receipts[identity]
