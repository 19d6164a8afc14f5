"""A group's drift watches: which one belongs to a target, and what the agreement carries."""

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..._comm.group import Group
from ..._errors import MismatchError
from ..._options import Verify
from ..agree.records import DIFFERENT, same
from ..agree.verify import Replicas
from ..collect.inventory import Inventory
from ..masks import indices_in, mask_of, union
from .watch import Round, Watch

_MOST_TARGETS = 256

# The checksums of the rounds that a rank has finished sampling, by the round's number.
Readings = dict[int, tuple[int, ...]]


def common_readings(of_ranks: Sequence[Readings]) -> Readings:
    """Merges the readings of those rounds that every rank has finished."""
    if not of_ranks[0]:
        return {}
    return {
        number: tuple(map(same, zip(*(readings[number] for readings in of_ranks))))
        for number in of_ranks[0]
        if all(number in readings for readings in of_ranks)
    }


class DriftMonitor:
    def __init__(self, group: Group, replicas: Replicas) -> None:
        self._group, self._replicas = group, replicas
        # By the fingerprint of a target's parameters, the least recently synced first. None stands
        # for a target that has changed, and has passed its watch on.
        self._watches: dict[int, Watch | None] = {}
        self._round_numbers = itertools.count()
        self._unread: dict[int, Round] = {}
        self.warnings: list[str] = []  # For the end of the call, since a filter may raise them.

    def readings(self) -> Readings:
        return {n: found for n, round_ in self._unread.items() if (found := round_.read())}

    def report(self, message: str, verify: Verify) -> None:
        """Raises or warns that the replicas differ. Every rank must call this."""
        if verify != "warn":
            raise MismatchError(message)
        self.warnings.append(message)

    def synced(
        self, inventory: Inventory, fingerprint: int, merged: Readings, trained: int, verify: Verify
    ) -> None:
        """Moves the target's watch on by one sync. Every rank must call this."""
        for number, checksums in merged.items():
            self._unread.pop(number).differs = tuple(value is DIFFERENT for value in checksums)
        watch = self._watch_of(inventory, fingerprint)
        if message := watch.synced(self._group, inventory, trained, verify == "warn"):
            self.report(message, verify)
        if (round_ := watch.round) is not None and round_.number is None:
            round_.number = next(self._round_numbers)
            self._unread[round_.number] = round_
            if len(self._unread) > _MOST_TARGETS:
                del self._unread[next(iter(self._unread))]

    def stepped(self, optimizer: Optimizer, parameters: list[Tensor], keys: list[int]) -> None:
        for watch in self._watches.values():
            if watch is not None and watch.round is not None:
                watch.stepped(optimizer, parameters, keys)

    def copied(self, inventory: Inventory) -> None:
        """A broadcast has made these parameters equal. Every rank must call this."""
        numbers = set(self._replicas.numbers(inventory))
        self._replicas.copied(inventory)
        if watches := list(filter(None, self._watches.values())):
            # One rank alone may have replaced a parameter, and so not know it for a watched one.
            mine = mask_of([watch.covers_any(numbers) for watch in watches])
            for position in indices_in(self._group.merge(mine, union)):
                watches[position].restart()

    def _watch_of(self, inventory: Inventory, fingerprint: int) -> Watch:
        watches = self._watches
        is_new_target = fingerprint not in watches
        if (watch := watches.pop(fingerprint, None)) is None:
            numbers = self._replicas.numbers(inventory)
            watch = (self._take_over(set(numbers)) if is_new_target else None) or Watch()
            watch.follow(inventory.keys, numbers)
            if len(watches) >= _MOST_TARGETS:
                del watches[next(iter(watches))]
        watches[fingerprint] = watch
        return watch

    def _take_over(self, numbers: set[int | None]) -> Watch | None:
        """The watch of the latest target with some of these parameters, as before a resize."""
        for fingerprint, watch in reversed(self._watches.items()):
            if watch is not None and watch.covers_any(numbers):
                self._watches[fingerprint] = None
                return watch
        return None
