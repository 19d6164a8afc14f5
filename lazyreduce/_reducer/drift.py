"""Compares a small, rotating sample of one target's weights between the ranks.

A round begins at every sixth sync, by choosing some tensors. The next optimizer step samples them,
since that is when they ought to be equal, even under SAM. What no optimizer steps is sampled at a
sync. A later agreement carries the checksums. Only if they differ are the tensors read in full.
"""

import heapq
import itertools
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._comm.group import Group
from .._errors import MismatchError, compose
from .._options import Verify
from .checksums import Sample, checksum, differences, differences_by_name
from .inventory import Inventory, parameters_of
from .records import DIFFERENT, indices_in, intersection, mask_of, same, union
from .unsynced import never_given
from .verify import Replicas

_SYNCS_PER_ROUND = 6
# How many syncs a round waits for a step: if no optimizer is known, and if one is.
_SHORT_WAIT, _LONG_WAIT = 3, 1000
_ROUNDS_FOR_ALL = 15
_MOST_TENSORS, _MOST_OTHERS = 72, 8

_CAUSES = (
    "Likely causes: a checkpoint or an edit on some ranks only; optimizer state, a learning rate, "
    "a scaler or a clipping norm that differs between ranks; random numbers in the optimizer; a "
    "forward that writes weights, as an embedding with max_norm does; a skipped batch or step on "
    "some ranks, as inside join; gradients that were changed after the sync; a change that is "
    "undone by subtracting it, which rounds.\n"
    "lazyreduce.broadcast([model, optimizer]), with the same exclude=, makes the ranks equal "
    "again. If they differ on purpose, pass exclude=, verify='warn' or verify=False."
)
_NEVER_SYNCED = (
    "Make them part of the model, or sync them too, as lazyreduce.sync([model, criterion]) and "
    "wrap_optimizer do. If each rank is meant to have its own, pass them in exclude=, or step "
    "them by another optimizer."
)


class Round:
    """One comparison of some of a target's tensors."""

    def __init__(self, positions: list[int], began: int, turn: int, awaits_all: bool) -> None:
        self.positions, self.began = positions, began
        self.awaits_all = awaits_all  # Not just any step will do, but one of each tensor.
        self.after_step, self.at_sync = Sample(turn), Sample(turn)
        self.optimizers: dict[int, weakref.ref[Optimizer]] = {}  # Those that have stepped, in turn.
        self.number: int | None = None  # The monitor's name for it.
        self.differs: tuple[bool, ...] | None = None  # For each sample, once the ranks have agreed.

    def read(self) -> tuple[int, int] | None:
        after_step, at_sync = self.after_step.read(), self.at_sync.read()
        return None if after_step is None or at_sync is None else (after_step, at_sync)

    def other_parameters(self) -> dict[str, Tensor]:
        """The parameters that share an optimizer with watched ones, and that no call was given."""
        found = {}
        for optimizer in filter(None, [known() for known in self.optimizers.values()]):
            for position, parameter in never_given(parameters_of(optimizer)):
                shape, kind = tuple(parameter.shape), type(optimizer).__name__
                found[id(parameter)] = f"parameter {position} of {kind}, {shape}", parameter
        return dict(found.values())


class Watch:
    """One target's rounds. What decides a collective changes only after an agreement."""

    def __init__(self) -> None:
        self.round: Round | None = None
        self._keys: list[int] = []
        self._equal_at: dict[int | None, int] = {}  # A sync, by replica number, in manifest order.
        self._syncs = self._rounds = self._next_round_at = 0
        self._turn = 0  # Chooses the rows of large tensors. It grows once all have had a round.
        self._patience, self._trusts_steps, self._has_warned = _SHORT_WAIT, True, False

    def covers_any(self, numbers: set[int | None]) -> bool:
        return not numbers.isdisjoint(self._equal_at)

    def follow(self, keys: list[int], numbers: list[int | None]) -> None:
        """Takes the target's parameters as they are now. A round goes on with those that remain."""
        if self.round is not None:
            earlier = list(self._equal_at)
            chosen = {earlier[position] for position in self.round.positions}
            self.round.positions = [i for i, number in enumerate(numbers) if number in chosen]
        self._keys = keys
        self._equal_at = {number: self._equal_at.get(number, self._syncs) for number in numbers}

    def restart(self) -> None:
        """Drops what was sampled before a broadcast."""
        self._end_round()
        self._has_warned, self._equal_at = False, dict.fromkeys(self._equal_at, self._syncs)

    def stepped(self, optimizer: Optimizer, parameters: list[Tensor], keys: list[int]) -> None:
        """Samples the weights. An outer optimizer, such as ZeRO, overrules its inner one."""
        round_, weights = self.round, dict(zip(keys, parameters))
        if round_ is None or round_.at_sync.is_sent or weights.keys().isdisjoint(self._keys):
            return
        round_.optimizers.pop(id(optimizer), None)
        round_.optimizers[id(optimizer)] = weakref.ref(optimizer)
        self._patience = _LONG_WAIT
        if not self._trusts_steps:
            return
        for key in [self._keys[position] for position in round_.positions]:
            if key in weights:
                round_.after_step.take(weights[key])
        others = [parameter for _, parameter in never_given(parameters)]
        round_.after_step.forget(others)
        for parameter in _some_of(others, self._rounds):
            round_.after_step.take(parameter)

    def synced(self, group: Group, inventory: Inventory, trained: int, warns: bool) -> str | None:
        """Returns the message, if the replicas have drifted. Every rank must call this."""
        self._syncs += 1
        if (round_ := self.round) is None:
            if self._syncs >= self._next_round_at and not (warns and self._has_warned):
                self._begin_round(self._choose(trained), awaits_all=False)
        elif round_.differs is not None:
            self.round = None
            message = self._conclude(group, inventory, round_)
            self._has_warned |= message is not None
            return message
        elif not round_.at_sync.is_sent:
            self._sample_the_rest(inventory, round_)
        return None

    def _choose(self, trained: int) -> list[int]:
        """The tensors compared longest ago, which stays fair however the target changes."""
        ages = list(self._equal_at.values())
        count = min(-(-len(ages) // _ROUNDS_FOR_ALL), _MOST_TENSORS)
        positions = heapq.nsmallest(count, range(len(ages)), key=ages.__getitem__)
        if trained and not any(trained >> i & 1 for i in positions):  # Most may be frozen.
            positions.append(indices_in(trained)[self._rounds % trained.bit_count()])
        self._turn, self._rounds = self._rounds * count // len(ages), self._rounds + 1
        return positions

    def _begin_round(self, positions: list[int], awaits_all: bool) -> None:
        self.round = Round(positions, self._syncs, self._turn, awaits_all)
        self._next_round_at = self._syncs + _SYNCS_PER_ROUND

    def _end_round(self) -> None:
        """Drops the round, but sends its samples, since the monitor waits to read them."""
        if self.round is not None and not self.round.at_sync.is_sent:
            self.round.after_step.send_to_host()
            self.round.at_sync.send_to_host()
        self.round = None

    def _sample_the_rest(self, inventory: Inventory, round_: Round) -> None:
        chosen = [inventory.parameters[position] for position in round_.positions]
        rest = [parameter for parameter in chosen if not round_.after_step.has(parameter)]
        is_stepped = not rest if round_.awaits_all else bool(round_.optimizers)
        if not is_stepped and self._syncs - round_.began < self._patience:
            return
        if not self._trusts_steps:
            rest += _some_of(list(round_.other_parameters().values()), self._rounds)
        for parameter in rest:
            round_.at_sync.take(parameter)
        round_.after_step.send_to_host()
        round_.at_sync.send_to_host()

    def _conclude(self, group: Group, inventory: Inventory, round_: Round) -> str | None:
        assert round_.differs is not None
        numbers = list(self._equal_at)
        if not any(round_.differs):
            self._equal_at.update({numbers[i]: round_.began for i in round_.positions})
            return None
        others = {name: checksum(p) for name, p in round_.other_parameters().items()}
        if table := differences_by_name(group, others):
            headline = "the replicas have drifted apart, in an optimizer's parameters that no sync "
            return compose(headline + "has seen.", table, _NEVER_SYNCED)
        differing, _ = _compare(group, inventory, round_.positions)
        if not differing:
            # If they differed after the step, the program makes them equal only later.
            self._trusts_steps &= not round_.differs[0]
            self._equal_at.update({numbers[i]: self._syncs for i in round_.positions})
            return None
        if self._trusts_steps and not round_.differs[0] and not round_.awaits_all:
            # They were read in the middle of a step, where SAM moves them apart on purpose.
            held = _held_by_an_optimizer([inventory.parameters[i] for i in differing])
            if group.merge(held, intersection) == (1 << len(differing)) - 1:
                self._patience = _LONG_WAIT
                self._begin_round(differing, awaits_all=True)
                return None
        differing, table = _compare(group, inventory, range(len(numbers)))
        since = max(self._equal_at[numbers[position]] for position in differing)
        headline = (
            f"the replicas have drifted apart, in {len(differing)} of {len(numbers)} parameters. "
            f"It began between about sync {since} and this one, sync {self._syncs}."
        )
        return compose(headline, table, _CAUSES)


def _some_of(parameters: list[Tensor], turn: int) -> list[Tensor]:
    stride = -(-len(parameters) // _MOST_OTHERS) or 1
    return parameters[turn % stride :: stride]


def _compare(
    group: Group, inventory: Inventory, among: Iterable[int]
) -> tuple[list[int], list[str]]:
    """The positions of the parameters that differ between the ranks now, and a table of them."""
    positions = list(among)
    names = [inventory.manifest.specs[i].name for i in positions]
    found, table = differences(group, names, [checksum(inventory.parameters[i]) for i in positions])
    return [positions[i] for i in found], table


def _held_by_an_optimizer(parameters: list[Tensor]) -> int:
    held = {id(p) for optimizer in _torch.all_optimizers() for p in parameters_of(optimizer)}
    return mask_of([id(parameter) in held for parameter in parameters])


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
