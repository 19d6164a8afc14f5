"""A group's entries, and what a rank tells the others of them."""

import weakref
from enum import Enum, auto
from typing import Annotated, NamedTuple

from torch import Tensor

from ... import _torch
from ..agree.records import empty
from ..masks import intersection, mask_at, union
from ..scaling import Weights
from .entry import Entry, SyncRecord
from .reader import Reader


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
