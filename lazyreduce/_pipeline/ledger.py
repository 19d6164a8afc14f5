"""Remembers which gradients were synced, so that a wrapped optimizer does not send them again."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch import current_graph_task, version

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
    stepped: bool = False  # The gradients are used up, and cannot be reduced again as they are.


@dataclass
class Receipt:
    parameter: "weakref.ref[Tensor]"
    grad: "weakref.ref[Tensor] | None"
    grad_version: int
    stamp: Stamp
    zeroed: bool = False  # By the optimizer's zero_grad, so nothing of that sync is left.

    @property
    def is_open(self) -> bool:
        """Whether the next step is the one that this sync was for."""
        return not (self.zeroed or self.stamp.stepped)

    def is_left_over(self, parameter: Tensor) -> bool:
        if self.zeroed or not self.stamp.stepped or self.grad is None:
            return False
        return parameter.grad is not None and self.grad() is parameter.grad

    def shows_zeroing(self, grad: Any, backward_passes: int) -> bool:
        """A pass writes to a gradient at most once, so a further write is taken for zeroing."""
        return version(grad) - self.grad_version > backward_passes - self.stamp.backward_passes

    def holds_for(self, parameter: Tensor, backward_passes: int) -> bool:
        if not self.is_open or self.stamp.backward_passes != backward_passes:
            return False
        grad = parameter.grad
        return self.grad is None if grad is None else self.grad is not None and self.grad() is grad


class Receipts:
    """One group's, by the parameter's id."""

    def __init__(self) -> None:
        self._receipts: dict[int, Receipt] = {}

    def record(
        self, parameters: list[Tensor], took_mean: bool, factor: float, stepped: bool = False
    ) -> None:
        stamp = Stamp(count_backward_passes(), took_mean, factor, stepped)
        if len(self._receipts) > 2 * len(parameters):
            self._receipts = {i: r for i, r in self._receipts.items() if r.parameter() is not None}
        for parameter in parameters:
            grad = parameter.grad
            known, writes = (None, 0) if grad is None else (weakref.ref(grad), version(grad))
            self._receipts[id(parameter)] = Receipt(weakref.ref(parameter), known, writes, stamp)

    def find(self, parameters: Iterable[Tensor]) -> dict[int, Receipt]:
        if not self._receipts:
            return {}
        found = ((p, self._receipts.get(id(p))) for p in parameters)
        return {id(p): receipt for p, receipt in found if receipt and receipt.parameter() is p}

    def mark_zeroed(self, parameters: Iterable[Tensor]) -> None:
        for receipt in self.find(parameters).values():
            receipt.zeroed = True

    def discard(self, parameters: Iterable[Tensor]) -> None:
        for identity in self.find(parameters):
            del self._receipts[identity]
