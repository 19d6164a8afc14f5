"""Guards the gradients of an overlap against the program, and against other syncs.

What is on its way cannot be zeroed, clipped or synced again. A gradient to which that happens is
left to the sync in the next steps. If it has gone already, the sync raises.
"""

import math
import weakref
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._errors import abridge
from .inventory import Inventory

_IN_TIME = "Do that after backward, and outside lazyreduce.overlap."

# Overlaps on different groups can meet in one parameter, so this is the process's.
_running: "weakref.WeakSet[Hold]" = weakref.WeakSet()


class Hold:
    """Sets of parameters are of positions in the manifest."""

    def __init__(self, group: object, inventory: Inventory) -> None:
        self.group, self.inventory = group, inventory
        self.unfit: set[int] = set()  # To be sent early, now and in the next step.
        self.taken: set[int] = set()
        self._edited: set[int] = set()  # After they were taken.
        self._left: dict[int, tuple[Any, int]] = {}  # `.grad`, and its version.
        self._stand_ins: dict[int, Tensor] = {}
        self._hooks: list[Any] = []
        self._nan = cache(partial(torch.full, (), math.nan))
        _running.add(self)

    def note(self, position: int) -> None:
        self._left[position] = self._mark(position)

    def is_as_left(self, position: int) -> bool:
        (grad, version), (now, version_now) = self._left[position], self._mark(position)
        return now is grad and version_now == version

    def take(self, position: int, accumulator: Any) -> Tensor:
        """Leaves NaNs without memory in `.grad`. Unlike None, they show what is done to them."""
        parameter = self.inventory.parameters[position]
        grad: Tensor = self._left[position][0]
        stand_in = self._nan(dtype=grad.dtype, device=grad.device).expand(grad.shape)
        parameter.grad = self._stand_ins[position] = stand_in
        self.note(position)
        self.taken.add(position)
        self._hooks.append(accumulator.register_prehook(partial(self._make_way, position)))
        return grad

    def end(self) -> None:
        _running.discard(self)
        while self._hooks:
            self._hooks.pop().remove()
        for position in list(self._left):
            self._make_way(position)
        self._left.clear()

    def refuse_edits(self) -> None:
        if self._edited:
            raise RuntimeError(
                f"gradients were changed, as by zeroing or clipping, while they were being sent: "
                f"{self._names(self._edited)}. {_IN_TIME}"
            )

    @_torch.never_compiled
    def _make_way(self, position: int, *_: Any) -> None:
        """For another write of backward's, or for the result."""
        if not self.is_as_left(position):
            self.unfit.add(position)
            self._edited |= self.taken & {position}
        parameter = self.inventory.parameters[position]
        if parameter.grad is self._stand_ins.pop(position, False):
            parameter.grad = None
            self.note(position)

    def _mark(self, position: int) -> tuple[Any, int]:
        grad = self.inventory.parameters[position].grad
        return grad, 0 if grad is None else _torch.version(grad)

    def _names(self, positions: set[int]) -> str:
        return ", ".join(abridge(self.inventory.manifest.names(list(positions)), 2))


def is_overlapping(group: object) -> bool:
    return any(hold.group is group for hold in _running)


def claim(parameters: list[Tensor]) -> None:
    """For a call that is about to work on their gradients."""
    for hold in list(_running) if _running else ():
        wanted = set(map(id, parameters))
        shared = {i for i, p in enumerate(hold.inventory.parameters) if id(p) in wanted}
        hold.unfit |= shared
        if gone := shared & hold.taken:
            raise RuntimeError(
                f"gradients were to be synced while an overlap was sending them: "
                f"{hold._names(gone)}. {_IN_TIME}"
            )
