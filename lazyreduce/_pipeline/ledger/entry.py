"""What has happened to one parameter's gradient since it was last synced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ..accumulators import AccumulatorHook


class SyncRecord(NamedTuple):
    factor: float  # How many times this rank's gradient counted.
    took_mean: bool
    stepped: bool = False
    sharded: bool = False  # Only the owner has kept the result.


class Entry:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.record: SyncRecord | None = None
        self.checks_zeroing = self.written = False
        self._hook: AccumulatorHook | None = None
        self.stand_in: tuple[Any, int] | None = None  # Zeros in the place of another rank's shard.
        self._grad: Any = None  # Its `__dict__`; see identity.py.
        # Whether the synced values are still in the gradient. On a device, it is read only later.
        self._residue: bool | Tensor = True
        self._cancelled: bool | Tensor = False  # Backward has added just their negative.

    def renew(self, record: SyncRecord) -> None:
        parameter, grad = self.parameter, self.parameter.grad
        self.record, self.written, self.stand_in = record, False, None
        self._residue, self._cancelled = True, False
        self.checks_zeroing |= record.sharded or not record.took_mean
        self._grad = None if grad is None else vars(grad)
        if self._hook is not None and not self._hook.is_current:
            self._hook = None
        if self._hook is None and grad is not None:  # A new gradient is a new object anyway.
            self._hook = AccumulatorHook(parameter, self._before_write)

    @property
    def has_same_grad(self) -> bool:
        grad = self.parameter.grad
        return self._grad is (None if grad is None else vars(grad))

    @property
    def had_grad(self) -> bool:
        return self._grad is not None

    @property
    def holds_stand_in(self) -> bool:
        grad, (attributes, version) = self.parameter.grad, self.stand_in or (None, 0)
        return grad is not None and vars(grad) is attributes and _torch.version(grad) == version

    @property
    def is_synced(self) -> bool:
        if self.record is None or self.record.stepped or self.written or not self.has_same_grad:
            return False
        return self._hook is None or self._hook.is_current

    @property
    def starts_afresh(self) -> bool:
        """Before the step, a new object may be the synced gradient after some arithmetic."""
        if self.record is None or self._hook is None or not self.had_grad:
            return True
        if self.parameter.grad is None:
            return True
        is_new = not self.written and not self.has_same_grad
        return is_new and (self.record.stepped or not self._hook.is_current)

    @property
    def carries_result(self) -> bool:
        if self.starts_afresh or self._residue is False:
            return False
        return bool(self._cancelled | (self._residue & _has_values(self.parameter.grad)))

    def zeroed(self) -> None:
        self.written, self._residue, self._cancelled = True, False, False

    def _before_write(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if self.record is None or gradient is None:
            return
        if (grad := parameter.grad) is None or self.starts_afresh:
            self.record = None
            return
        self.written = True
        if self.checks_zeroing and self._residue is not False:
            self._residue = (_has_values(grad) & self._residue) | self._cancelled
            if grad.is_cpu and not self._residue:
                self._residue = False
                return
            total = grad + gradient if grad.layout is torch.strided else gradient + grad
            self._cancelled = (self._residue & ~_has_values(total)) | self._cancelled


def _has_values(grad: Any) -> Tensor:
    values = grad.detach() if grad.layout is torch.strided else _torch.sparse_values(grad)
    return values.count_nonzero() > 0
