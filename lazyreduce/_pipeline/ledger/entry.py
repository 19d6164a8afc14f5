"""What has happened to one parameter's gradient since it was last synced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ..collect.gradients import has_values
from ..hooks import ParameterHook


class SyncRecord(NamedTuple):
    factor: float  # How many times this rank's gradient counted.
    took_mean: bool
    stepped: bool = False
    sharded: bool = False  # Only the owner has kept the result.


class Entry:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.record: SyncRecord | None = None
        self.checks_zeroing = False
        # The gradient's version after a step that may not be the only one for this sync.
        self.used_at: int | None = None
        self.stand_in: tuple[Any, int] | None = None  # Zeros in the place of another rank's shard.
        self._hook: ParameterHook | None = None
        self._grad: Any = None  # Its `__dict__`; see identity.py.
        self._version = 0
        self._has_new_gradient = False  # Autograd has computed one, whether it wrote it or not.
        self._may_be_rebuilt = False
        # Whether the synced values are still in the gradient. On a device, it is read only later.
        self._residue: bool | Tensor = True
        self._cancelled: bool | Tensor = False  # Backward has added just their negative.

    def renew(self, record: SyncRecord) -> None:
        parameter, grad = self.parameter, self.parameter.grad
        self.record, self.used_at, self.stand_in, self._may_be_rebuilt = record, None, None, False
        self._has_new_gradient, self._residue, self._cancelled = False, True, False
        self.checks_zeroing |= record.sharded or not record.took_mean
        self._grad = None if grad is None else vars(grad)
        if grad is not None:  # Otherwise the next gradient is a new object anyway.
            self._version = _torch.version(grad)
            if self._hook is None or not self._hook.is_on(parameter):
                self._hook = ParameterHook(parameter, self._gradient_comes, after=False)

    def zeroed(self) -> None:
        self._residue, self._cancelled = False, False

    @property
    def had_grad(self) -> bool:
        return self._grad is not None

    @property
    def has_same_grad(self) -> bool:
        grad = self.parameter.grad
        return self._grad is (None if grad is None else vars(grad))

    @property
    def is_added_to(self) -> bool:
        """What `autograd.grad` returns may have been added by hand, even through `.data`."""
        if not self._has_new_gradient or self.record is None:
            return self._residue is False
        grad = self.parameter.grad
        is_same = grad is not None and self.has_same_grad and _torch.version(grad) == self._version
        return self.record.took_mean or not is_same

    @property
    def is_rewritten(self) -> bool:
        """Since a step. Before one, a write is an edit of the synced values, as by clipping."""
        grad = self.parameter.grad
        return grad is not None and self.used_at not in (None, _torch.version(grad))

    @property
    def is_synced(self) -> bool:
        if self.record is None or self.record.stepped:
            return False
        return self.has_same_grad and not self.is_added_to and not self.is_rewritten

    @property
    def is_replaced(self) -> bool:
        """By the program. Backward, too, can make a new object that holds the old values."""
        return not self.has_same_grad and not self._may_be_rebuilt

    @property
    def starts_afresh(self) -> bool:
        """Before the step, a new object may be the synced gradient after some arithmetic."""
        if self.record is None or self._hook is None or not self.had_grad:
            return True
        if self.parameter.grad is None or not self._hook.is_on(self.parameter):
            return True
        return (self.record.stepped or self.used_at is not None) and self.is_replaced

    @property
    def carries_result(self) -> bool:
        if self.starts_afresh or self._residue is False:
            return False
        return bool(self._cancelled | (self._residue & has_values(self.parameter.grad)))

    @property
    def holds_stand_in(self) -> bool:
        grad, (attributes, version) = self.parameter.grad, self.stand_in or (None, 0)
        return grad is not None and vars(grad) is attributes and _torch.version(grad) == version

    def _gradient_comes(self, gradient: Tensor | None) -> None:
        if self.record is None or gradient is None:
            return
        if (grad := self.parameter.grad) is None or self.starts_afresh:
            self.record = None
            return
        self._has_new_gradient = True
        is_sparse = grad.layout is not torch.strided
        self._may_be_rebuilt |= is_sparse or torch.is_grad_enabled() or not self.has_same_grad
        if self.checks_zeroing and self._residue is not False:
            self._residue = (has_values(grad) & self._residue) | self._cancelled
            if grad.is_cpu and not self._residue:
                self._residue = False
                return
            total = gradient + grad if is_sparse else grad + gradient
            self._cancelled = (self._residue & ~has_values(total)) | self._cancelled
