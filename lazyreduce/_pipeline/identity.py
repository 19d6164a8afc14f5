"""Recognises a tensor again, without keeping it alive and without a weak reference to it.

`torch.utils.swap_tensors`, by which modules convert quantized weights, refuses a tensor that has a
weak reference. And the `id` of a freed tensor soon returns. So a tensor is known by its
`__dict__`: no other can get that object while we hold it.
"""

import gc
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

_HOLD_NOTHING = (bool, int, float, str, type(None))


def keys_of(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(id, map(vars, tensors)))


class TensorTable(dict[int, Value]):
    """By `keys_of`. An entry goes some time after its tensor, and before its key can return."""

    def __init__(self) -> None:
        self.changes = 0
        _anchors.tables[id(self)] = self

    def put(self, tensor: Tensor, value: Value) -> None:
        self[_anchors.hold(tensor)] = value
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
        earlier = set(map(self._table.get, keys))
        if len(earlier) == 1 and (shared := next(iter(earlier))) and shared.keys == keys:
            shared.value = value
            return
        for shared in filter(None, earlier):
            shared.keys = None
        shared = _Shared(keys, value)
        for tensor in tensors:
            self._table.put(tensor, shared)

    def get(self, key: int) -> Value | None:
        return shared.value if (shared := self._table.get(key)) else None

    def values_of(self, keys: list[int]) -> list[Value]:
        """The value of each target that has some of these tensors."""
        return [shared.value for shared in set(map(self._table.get, keys)) if shared]


class _Anchors:
    """One for all tables, since it tells by counting references whether a tensor is gone."""

    def __init__(self) -> None:
        self.tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._held: dict[int, Any] = {}
        self._sweep_at = 0

    def hold(self, tensor: Tensor) -> int:
        if len(self._held) >= self._sweep_at:
            self.sweep()
        attributes = vars(tensor)
        key, anchor = id(attributes), attributes
        is_bare = all(isinstance(held, _HOLD_NOTHING) for held in attributes.values())
        if not is_bare and tensor.layout is torch.strided:
            # These attributes may be the data itself, or lead back to the model.
            anchor = weakref.ref(tensor.untyped_storage(), partial(self._forget, key))  # type: ignore[assignment]
        self._held[key] = anchor
        return key

    def sweep(self) -> None:
        anchors = self._held.copy()
        anchors[0] = self._held[0] = {}  # Shows how many references are our own.
        counts = {key: sys.getrefcount(held) for key, held in anchors.items() if type(held) is dict}
        for key in [key for key, count in counts.items() if count <= counts[0]]:
            self._forget(key)
        self._sweep_at = 2 * len(self._held) + 64

    def _forget(self, key: int, _: object = None) -> None:
        for table in list(self.tables.values()):
            table.changes += table.pop(key, None) is not None
        self._held.pop(key, None)


_anchors = _Anchors()


def _sweep_after_full_collection(phase: str, details: dict[str, int]) -> None:
    """A tensor may have been given a large attribute since it was put in a table."""
    if phase == "stop" and details["generation"] == 2:
        _anchors.sweep()


gc.callbacks.append(_sweep_after_full_collection)
