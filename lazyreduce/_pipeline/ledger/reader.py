"""The wrappers and adapters for which the ledger keeps entries."""

import weakref
from collections.abc import Callable, Iterable
from typing import ClassVar

from torch import Tensor, nn

from ... import _torch
from ..collect.names import parameters_in
from .entry import Entry


class Reader:
    """Held by a wrapper or an adapter. Its entries, and their hooks, end with it."""

    # A reader can be older than its group, as after `torch.load`.
    everyone: ClassVar["weakref.WeakSet[Reader]"] = weakref.WeakSet()

    def __init__(self, parameters: Callable[[], Iterable[Tensor]], may_sum: bool) -> None:
        self.parameters, self.may_sum = parameters, may_sum
        # By ledger.
        self.entries: weakref.WeakKeyDictionary[object, list[Entry]] = weakref.WeakKeyDictionary()
        self._marks: set[tuple[int, int]] | None = None
        Reader.everyone.add(self)

    @staticmethod
    def of_module(module: nn.Module, may_sum: bool) -> "Reader":
        """It does not keep the module alive, nor its parameters beyond that."""

        def parameters() -> list[Tensor]:
            return [] if (alive := weak_module()) is None else parameters_in([alive])

        reader = Reader(parameters, may_sum)
        entries = reader.entries
        weak_module = weakref.ref(module, lambda _: entries.clear())
        return reader

    def mark(self) -> None:
        """Notes the gradients as they are, for `was_edited`."""
        self._marks = self._current_marks()

    def forget_mark(self) -> None:
        self._marks = None

    def was_edited(self) -> bool:
        return self._marks is not None and not self._current_marks() <= self._marks

    def _current_marks(self) -> set[tuple[int, int]]:
        grads = [parameter.grad for parameter in self.parameters()]
        return {(id(grad), _torch.version(grad)) for grad in grads if grad is not None}
