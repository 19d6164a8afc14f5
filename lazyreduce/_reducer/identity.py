"""Recognises a tensor again, without keeping it alive and without a weak reference to it.

`torch.utils.swap_tensors`, by which modules convert quantized weights, refuses a tensor that has a
weak reference. The `id` of a freed tensor soon returns, and an attribute would reach copies and
files. So a parameter's `__dict__` is replaced by one that also has a serial number, its key.

A gradient is new in each step, and only ever compared with one earlier gradient. For that it is
enough to hold `vars(grad)`: no other tensor can get that object meanwhile.
"""

import copy
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

Value = TypeVar("Value")

_serials = itertools.count()


class _Attributes(dict[str, Any]):
    """A tensor's `__dict__`. Copies and files get a plain one."""

    __slots__ = ("key", "tables")

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.key = next(_serials)
        self.tables: list[weakref.ref[TensorTable[Any]]] = []  # Those with an entry for the key.
        super().__init__(attributes)

    def __del__(self) -> None:
        for known in self.tables:
            if (table := known()) is not None:
                table.pop(self.key, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return {name: copy.deepcopy(value, memo) for name, value in self.items()}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Of the kinds of dict, `torch.load` can call only this one under `weights_only`.
        return OrderedDict, (), None, None, iter(self.items())


def keys_of(tensors: Sequence[Tensor]) -> list[int]:
    """A number for each tensor, which no other tensor ever has."""
    try:
        return [tensor.__dict__.key for tensor in tensors]  # type: ignore[attr-defined]
    except AttributeError:
        return [_attributes_of(tensor).key for tensor in tensors]


def _attributes_of(tensor: Tensor) -> _Attributes:
    if not isinstance(attributes := tensor.__dict__, _Attributes):
        attributes = tensor.__dict__ = _Attributes(attributes)
    return attributes


class TensorTable(dict[int, Value]):
    """Values by `keys_of`. An entry goes when its tensor is freed."""

    def __init__(self) -> None:
        self.changes = 0

    def put(self, tensor: Tensor, value: Value) -> None:
        attributes = _attributes_of(tensor)
        if attributes.key not in self:
            attributes.tables.append(weakref.ref(self))
        self[attributes.key] = value
        self.changes += 1


@dataclass(slots=True, eq=False)
class _Shared(Generic[Value]):
    keys: list[int] | None  # None once some of these tensors have been given another value.
    value: Value


class TargetTable(Generic[Value]):
    """Gives all tensors of a target one value, so that a steady step writes just once."""

    def __init__(self) -> None:
        self._table: TensorTable[_Shared[Value]] = TensorTable()

    def __contains__(self, key: int) -> bool:
        return key in self._table

    def put(self, tensors: list[Tensor], keys: list[int], value: Value) -> None:
        if keys and (shared := self._table.get(keys[0])) and shared.keys == keys:
            shared.value = value
            return
        for earlier in filter(None, map(self._table.get, keys)):
            earlier.keys = None
        shared = _Shared(keys, value)
        for tensor in tensors:
            self._table.put(tensor, shared)

    def get(self, key: int) -> Value | None:
        return shared.value if (shared := self._table.get(key)) else None

    def values_of(self, keys: list[int]) -> list[Value]:
        """The value of each target that has some of these tensors."""
        return [shared.value for shared in set(map(self._table.get, keys)) if shared]
