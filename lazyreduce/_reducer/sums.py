"""Finds gradients that still hold the result of a `sync` with a sum or a divisor.

Such a sync would count that result again. A plain call has no wrapper to hold the ledger's entries,
and must keep no parameter alive, so it has these smaller records.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .gradients import has_values
from .identity import TensorTable
from .inventory import Inventory
from .records import indices_in, mask_at


class _SummedGradient:
    """What has happened to one parameter's gradient since such a sync."""

    def __init__(self) -> None:
        self.renew(None)

    def renew(self, grad: Tensor | None, parameter_version: int = 0) -> None:
        self._parameter_version = parameter_version
        self._grad = None if grad is None else vars(grad)  # See identity.py.
        self._version_after_step: int | None = None
        # None until backward has come. On a device, it is read only at the next sync.
        self._was_added_to: Tensor | None = None

    def stepped(self, grad: Tensor | None) -> None:
        if grad is not None and self._was_added_to is None:
            self._version_after_step = _torch.version(grad)

    def is_left_in(self, parameter: Tensor) -> bool:
        if (grad := parameter.grad) is None or self._grad is None:
            return False
        if self._was_added_to is not None:
            return bool(self._was_added_to & has_values(grad))
        # After an update, a CUDA graph or the program may have written new values in place.
        is_updated = _torch.version(parameter) != self._parameter_version
        is_used = is_updated or self._version_after_step is not None
        return not is_used and vars(grad) is self._grad and bool(has_values(grad))

    def backward_comes(self, _: Tensor) -> None:
        if is_dynamo_compiling() or self._grad is None:
            return
        if (parameter := _torch.leaf_being_written()) is None:  # This hook must not hold it.
            return
        if (grad := parameter.grad) is None:
            self.renew(None)
        elif self._was_added_to is not None:
            self._was_added_to &= has_values(grad)
        elif vars(grad) is self._grad and self._version_after_step in (None, _torch.version(grad)):
            self._was_added_to = has_values(grad)
        else:  # It was replaced, or zeroed after a step. Seeing that takes no look at the values.
            self.renew(None)


class Sums:
    def __init__(self) -> None:
        self._results: TensorTable[_SummedGradient] = TensorTable()

    def __bool__(self) -> bool:
        return bool(self._results)

    def note(self, inventory: Inventory) -> None:
        for parameter, key in zip(inventory.parameters, inventory.keys):
            if (result := self._results.get(key)) is None and parameter.grad is not None:
                self._results.put(parameter, result := _SummedGradient())
                _torch.hook_leaf(parameter, _hook_for(result), after=False)
            if result is not None:
                result.renew(parameter.grad, _torch.version(parameter))

    def stepped(self, parameters: list[Tensor], keys: list[int]) -> None:
        for parameter, key in zip(parameters, keys if self._results else ()):
            if result := self._results.get(key):
                result.stepped(parameter.grad)

    def left_in(self, inventory: Inventory, among: int) -> int:
        """The mask of those that hold an earlier result."""
        left = []
        for i in indices_in(among) if self._results else ():
            parameter, result = inventory.parameters[i], self._results.get(inventory.keys[i])
            if result is not None and result.is_left_in(parameter):
                left.append(i)
        return mask_at(left)


def _hook_for(result: _SummedGradient) -> Callable[[Tensor], None]:
    return torch.utils.hooks.unserializable_hook(lambda grad: result.backward_comes(grad))
