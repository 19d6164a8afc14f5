"""Recognises a tensor again, without keeping it alive and without a weak reference to it.

`torch.utils.swap_tensors`, by which modules convert quantized weights, refuses a tensor that has a
weak reference. The `id` of a freed tensor is soon reused, and an attribute would be copied and
saved with the tensor. So a parameter's `__dict__` is replaced by a subclass of dict with two slots:
a serial number, called its key, and its `ParameterRecord` (see table.py).

A gradient is new in each step, and only ever compared with one earlier gradient. For that it is
enough to hold `vars(grad)`: no other tensor can get that object meanwhile.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._torch import version

_serials = itertools.count()


class _Attributes(dict[str, Any]):
    """Replaces a tensor's `__dict__`. Its copies and pickles are plain dicts, without the slots."""

    __slots__ = ("key", "record")
    record: Any  # Unset until the table is first asked about the tensor.

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.key = next(_serials)
        super().__init__(attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return {name: copy.deepcopy(value, memo) for name, value in self.items()}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Of the kinds of dict, `torch.load` can call only this one under `weights_only`.
        return OrderedDict, (), None, None, iter(self.items())


def attributes_of(tensor: Tensor) -> _Attributes:
    """Returns the tensor's `__dict__`, which the first call replaces by one of ours."""
    if not isinstance(attributes := tensor.__dict__, _Attributes):
        attributes = tensor.__dict__ = _Attributes(attributes)
    return attributes


def keys_of(tensors: Sequence[Tensor]) -> list[int]:
    """Returns a number for each tensor, which no other tensor ever has."""
    try:
        return [tensor.__dict__.key for tensor in tensors]  # type: ignore[attr-defined]
    except AttributeError:
        return [attributes_of(tensor).key for tensor in tensors]


# A gradient at one moment: its `__dict__`, which tells which tensor it was, and its version.
Snapshot = tuple[Any, int]


def snapshot_of(grad: Tensor | None) -> Snapshot | None:
    return None if grad is None else (grad.__dict__, version(grad))


def is_same_tensor(grad: Tensor, snapshot: Snapshot | None) -> bool:
    """Whether the snapshot was taken of this very tensor, whatever was written to it since."""
    return snapshot is not None and grad.__dict__ is snapshot[0]


def is_unchanged(grad: Tensor, snapshot: Snapshot | None) -> bool:
    """Whether the snapshot was taken of this very tensor, and torch has seen no write since."""
    return snapshot is not None and grad.__dict__ is snapshot[0] and version(grad) == snapshot[1]
