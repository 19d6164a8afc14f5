"""Which gradients are synced, and how: the one answer, for all entry points.

It goes by facts about each parameter: which object its `.grad` is, whether backward has added to
it, and whether it held only zeros at that moment. It keeps entries only for the parameters of a
`Reader`, so a program that just calls `sync` has nothing attached.
"""

import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .accumulators import AccumulatorHook
from .collect.names import parameters_in
from .masks import intersection, mask_at, union
from .scaling import Weights


class Occasion(Enum):
    TOLD = auto()  # `lazyreduce.sync` reduces whatever there is.
    ASKED = auto()  # So does `optimizer.sync`, unless that would count a part twice.
    BACKWARD = auto()  # A sum passes over what backward has not added to.
    STEP = auto()  # What is synced is not sent again.


class Facts(NamedTuple):
    """Masks of the manifest's parameters."""

    synced: Annotated[int, intersection] = 0
    synced_somewhere: Annotated[int, union] = 0
    carried: Annotated[int, union] = 0  # They hold an earlier result, which would count wrongly.
    spoiled: Annotated[int, union] = 0  # Likewise, but the program may yet zero them before a step.
    zeroed_shards: Annotated[int, union] = 0  # By their owner in place, so on all ranks.
    earlier_weights: Weights | None = None


class SyncRecord(NamedTuple):
    factor: float  # How many times this rank's gradient counted.
    took_mean: bool
    stepped: bool = False
    sharded: bool = False  # Only the owner has kept the result.


class Reader:
    """Held by a wrapper or an adapter. Its entries, and their hooks, end with it."""

    # A reader can be older than its group, as after `torch.load`.
    everyone: ClassVar["weakref.WeakSet[Reader]"] = weakref.WeakSet()

    def __init__(self, parameters: Callable[[], Iterable[Tensor]], may_sum: bool) -> None:
        self.parameters, self.may_sum = parameters, may_sum
        self.entries: weakref.WeakKeyDictionary[Ledger, list[Entry]] = weakref.WeakKeyDictionary()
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


class Entry:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.record: SyncRecord | None = None
        self.checks_zeroing = self.written = False
        self._hook: AccumulatorHook | None = None
        self.stand_in: tuple[Any, int] | None = None  # Zeros in the place of another rank's shard.
        self._grad: Any = None  # Its `__dict__`; see identity.py.
        # Whether the synced values are still in the gradient. On a device, it is read only later.
        self.residue: bool | Tensor = True

    def renew(self, record: SyncRecord) -> None:
        parameter, grad = self.parameter, self.parameter.grad
        self.record, self.written, self.residue, self.stand_in = record, False, True, None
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
        if self.record is None or self._grad is None or self.parameter.grad is None:
            return True
        return self.record.stepped and not self.written and not self.has_same_grad

    @property
    def carries_result(self) -> bool:
        if self.starts_afresh or not self.residue:
            return False
        return bool(_has_values(self.parameter.grad))

    def _before_write(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if self.record is None or gradient is None:
            return
        if self.starts_afresh:
            self.record = None
            return
        self.written = True
        if self.checks_zeroing and self.residue is not False:
            residue = _has_values(parameter.grad) & self.residue
            self.residue = bool(residue) if residue.is_cpu else residue


def _has_values(grad: Any) -> Tensor:
    values = grad.detach() if grad.layout is torch.strided else _torch.sparse_values(grad)
    return values.count_nonzero() > 0


class Ledger:
    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()

    def record(self, parameters: list[Tensor], record: SyncRecord) -> None:
        if not Reader.everyone:
            return
        found = list(map(self._entries.get, map(id, parameters)))
        if None in found or any(self not in reader.entries for reader in Reader.everyone):
            self._follow_readers()
            found = list(map(self._entries.get, map(id, parameters)))
        for entry in filter(None, found):
            entry.renew(record)

    def stepped(self, parameters: list[Tensor], record: SyncRecord, keep: bool) -> None:
        """The gradients are used up. That matters later only if they cannot be reduced again."""
        entries = self._find(parameters)
        if keep or not all(entry.record.took_mean for _, entry in entries if entry.record):
            self.record(parameters, record)
        else:
            for _, entry in entries:
                entry.record = None

    def zeroed(self, parameters: list[Tensor], stand_ins: list[Tensor]) -> None:
        """By our own `zero_grad`, so that nobody has to look at the values."""
        for _, entry in self._find(parameters):
            entry.written, entry.residue = True, False
        for _, entry in self._find(stand_ins):
            grad = entry.parameter.grad
            entry.stand_in = None if grad is None else (vars(grad), _torch.version(grad))

    def facts(
        self, parameters: list[Tensor], occasion: Occasion, takes_mean: bool, rank: int
    ) -> tuple[Facts, int, float]:
        """Also the mask of stand-ins, and how often this rank counted in a sync that holds."""
        is_step = occasion is Occasion.STEP
        entries = self._find(parameters)
        if not entries:
            return Facts(earlier_weights=Weights.of(rank, 0) if is_step else None), 0, 0.0
        synced, zeroed_shards, stand_ins, factor = [], [], [], 0.0
        carried: list[int] = []
        spoiled: list[int] = []
        skips = is_step or (occasion is Occasion.BACKWARD and not takes_mean)
        can_wait = occasion in (Occasion.TOLD, Occasion.BACKWARD)
        for i, entry in entries:
            record = entry.record
            assert record is not None
            if skips and entry.is_synced and (is_step or entry.had_grad):
                synced.append(i)
                factor = record.factor
            # Any mean leaves a part that is equal on all ranks as it is, but a shard is not that.
            elif record.sharded or (not takes_mean and occasion is not Occasion.TOLD):
                if entry.carries_result:
                    (spoiled if record.sharded and can_wait else carried).append(i)
                elif entry.holds_stand_in:
                    stand_ins.append(i)
                elif record.sharded and entry.had_grad and entry.has_same_grad:
                    zeroed_shards.append(i)
        mask, earlier = mask_at(synced), Weights.of(rank, factor) if is_step else None
        facts = Facts(
            mask, mask, mask_at(carried), mask_at(spoiled), mask_at(zeroed_shards), earlier
        )
        return facts, mask_at(stand_ins), factor

    def carried(self, parameters: list[Tensor], among: int) -> int:
        entries = self._find(parameters)
        return mask_at(i for i, entry in entries if among >> i & 1 and entry.carries_result)

    def with_local_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        """Those with a gradient that no sync has seen, or that backward has added to since."""
        known = {i for i, e in self._find(parameters) if not (e.starts_afresh or e.written)}
        return [p for i, p in enumerate(parameters) if i not in known and p.grad is not None]

    def _find(self, parameters: list[Tensor]) -> list[tuple[int, Entry]]:
        if not self._entries:
            return []
        found = enumerate(map(self._entries.get, map(id, parameters)))
        return [(i, entry) for i, entry in found if entry is not None and entry.record is not None]

    def _follow_readers(self) -> None:
        for reader in list(Reader.everyone):
            held = []
            for parameter in reader.parameters():
                if (entry := self._entries.get(id(parameter))) is None:
                    entry = self._entries[id(parameter)] = Entry(parameter)
                entry.checks_zeroing |= reader.may_sum
                held.append(entry)
            reader.entries[self] = held
