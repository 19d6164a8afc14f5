"""Which gradients are synced, and how: the one answer, for all entry points.

It goes by facts about each parameter: which object its `.grad` is, whether backward has added to
it, and whether it held only zeros at that moment. It keeps entries only for the parameters of a
`Reader`, so a program that just calls `sync` for a mean has nothing attached.
"""

import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .gradients import has_values
from .hooks import ParameterHook
from .inventory import parameters_in
from .plan import Weights
from .records import empty, intersection, mask_at, union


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


class Occasion(Enum):
    TOLD = auto()  # `lazyreduce.sync` reduces whatever there is. See sums.py.
    ASKED = auto()  # So does `optimizer.sync`.
    BACKWARD = auto()  # A sum passes over what backward has not added to.
    STEP = auto()  # What is synced is not sent again.


class Facts(NamedTuple):
    """Masks of the manifest's parameters."""

    synced: Annotated[int, intersection] = 0
    synced_somewhere: Annotated[int, union] = 0
    carried: Annotated[int, union] = 0  # They hold an earlier result, which would count wrongly.
    spoiled: Annotated[int, union] = 0  # Likewise, but the program may yet zero them before a step.
    zeroed_shards: Annotated[int, union] = 0  # By their owner in place, so on all ranks.
    edited: Annotated[int, union] = 0  # Changed by the program between backward and the step.
    earlier_weights: Weights = Weights.of(0, 0)


_NO_FACTS = empty(Facts)


class Ledger:
    def __init__(self) -> None:
        # By the parameter's id. A WeakValueDictionary would double the time of a look-up.
        self._entries: dict[int, weakref.ref[Entry]] = {}

    def record(self, parameters: list[Tensor], record: SyncRecord) -> None:
        if not Reader.everyone:
            return
        found = self._look_up(parameters)
        if None in found or any(self not in reader.entries for reader in Reader.everyone):
            self._follow_readers()
            found = self._look_up(parameters)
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

    def used(self, parameters: list[Tensor]) -> None:
        """By a framework's optimizer, after which another may step on the same sync."""
        for _, entry in self._find(parameters):
            grad = entry.parameter.grad
            entry.used_at = 0 if grad is None else _torch.version(grad)

    def about_to_use(self, parameters: list[Tensor]) -> None:
        """A write through `.data` leaves no trace, and a mean may always be taken again."""
        for _, entry in self._find(parameters):
            if entry.used_at is not None and entry.record and entry.record.took_mean:
                entry.record = None

    def zeroed(self, parameters: list[Tensor], stand_ins: list[Tensor]) -> None:
        """By our own `zero_grad`, so that nobody has to look at the values."""
        for _, entry in self._find(parameters):
            entry.zeroed()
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
            return _NO_FACTS, 0, 0.0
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
                if occasion is Occasion.ASKED and entry.is_replaced:
                    continue
                if entry.carries_result:
                    (spoiled if record.sharded and can_wait else carried).append(i)
                elif entry.holds_stand_in:
                    stand_ins.append(i)
                elif record.sharded and entry.had_grad and entry.has_same_grad:
                    zeroed_shards.append(i)
        mask, earlier = mask_at(synced), Weights.of(rank, factor)
        facts = Facts(
            mask, mask, mask_at(carried), mask_at(spoiled), mask_at(zeroed_shards), 0, earlier
        )
        return facts, mask_at(stand_ins), factor

    def carried(self, parameters: list[Tensor], among: int) -> int:
        entries = self._find(parameters)
        return mask_at(i for i, entry in entries if among >> i & 1 and entry.carries_result)

    def with_local_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        """Those with a gradient that no sync has seen, or that backward has added to since."""
        entries = self._find(parameters)
        known = {i for i, e in entries if not (e.starts_afresh or e.is_added_to or e.is_rewritten)}
        return [p for i, p in enumerate(parameters) if i not in known and p.grad is not None]

    def _find(self, parameters: list[Tensor]) -> list[tuple[int, Entry]]:
        if not self._entries:
            return []
        found = enumerate(self._look_up(parameters))
        return [(i, entry) for i, entry in found if entry is not None and entry.record is not None]

    def _look_up(self, parameters: list[Tensor]) -> list[Entry | None]:
        return [
            None if entry is None else entry()
            for entry in map(self._entries.get, map(id, parameters))
        ]

    def _follow_readers(self) -> None:
        entries = {key: entry for key, known in self._entries.items() if (entry := known())}
        for reader in list(Reader.everyone):
            held = []
            for parameter in reader.parameters():
                if (entry := entries.get(id(parameter))) is None:
                    entry = entries[id(parameter)] = Entry(parameter)
                entry.checks_zeroing |= reader.may_sum
                held.append(entry)
            reader.entries[self] = held
        self._entries = {key: weakref.ref(entry) for key, entry in entries.items()}
