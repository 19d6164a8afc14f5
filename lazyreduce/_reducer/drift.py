"""The drift watch: which of a target's parameters the ranks compare by sample, and when.

A round begins at every sixth sync, by choosing some tensors. The next optimizer step samples them,
since that is when they ought to be equal, even under SAM. What no optimizer steps is sampled at a
sync. A later agreement carries the checksums. Only if they differ are the tensors read in full.
verify.py keeps a `DriftWatch` for each target, and exchanges the checksums.
"""

import heapq
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._comm.group import Group
from .._errors import compose
from .checksums import Sample, checksum, differences, differences_by_name
from .identity import keys_of
from .inventory import Inventory, parameters_of
from .records import indices_in, intersection, mask_of
from .unsynced import unknown_parameters

_SYNCS_PER_ROUND = 6
# How many syncs a round waits for an optimizer's step: before one has been seen, and afterwards.
_SHORT_WAIT, _LONG_WAIT = 3, 1000
_ROUNDS_FOR_ALL = 15  # Each round takes this fraction of the tensors: one in 15.
_MOST_TENSORS, _MOST_OTHERS = 72, 8  # In a round: of the target's, and of `other_parameters`.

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

# The watches whose round still takes samples. After most steps there is none.
_sampling: set["weakref.ref[DriftWatch]"] = set()


def sample_after_step(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Lets every watch that waits for it sample the parameters that `optimizer` has stepped."""
    for known in list(_sampling):
        if (watch := known()) is not None:
            watch.stepped(optimizer, parameters)


class DriftRound:
    """One comparison of some of a target's tensors."""

    def __init__(self, positions: list[int], began: int, turn: int, awaits_all: bool) -> None:
        self.positions, self.began = positions, began
        self.awaits_all = awaits_all  # Wait until each chosen tensor is stepped, not just any.
        self.after_step, self.at_sync = Sample(turn), Sample(turn)
        self.optimizers: dict[int, weakref.ref[Optimizer]] = {}  # By id, in the order of steps.
        self.number: int | None = None  # Identifies the round in `Readings`, on all ranks.
        self.differs: tuple[bool, ...] | None = None  # For each sample, once the ranks have agreed.

    def read(self) -> tuple[int, int] | None:
        """Returns the checksum of each sample, or None until both have reached the host."""
        after_step, at_sync = self.after_step.read(), self.at_sync.read()
        return None if after_step is None or at_sync is None else (after_step, at_sync)

    def other_parameters(self) -> dict[str, Tensor]:
        """Names the parameters that share an optimizer with watched ones, but were never synced."""
        found = {}
        for optimizer in filter(None, [known() for known in self.optimizers.values()]):
            for position, parameter in unknown_parameters(parameters_of(optimizer)):
                shape, kind = tuple(parameter.shape), type(optimizer).__name__
                found[id(parameter)] = f"parameter {position} of {kind}, {shape}", parameter
        return dict(found.values())


class DriftWatch:
    """Schedules one target's rounds. What decides a collective changes only after an agreement."""

    def __init__(self) -> None:
        self.round: DriftRound | None = None
        self._keys: list[int] = []
        # The last sync at which each parameter was equal, by replica number, in manifest order.
        self._equal_at: dict[int | None, int] = {}
        self._syncs = self._rounds = self._next_round_at = 0
        self._turn = 0  # Picks the rows to sample. It grows once every tensor has had a round.
        self._syncs_to_wait, self._samples_after_steps, self._has_warned = _SHORT_WAIT, True, False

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
        if self.round is not None and not self.round.at_sync.is_sent:
            self._send_samples(self.round)  # `ReplicaVerifier` waits to read them.
        self.round = None
        self._has_warned, self._equal_at = False, dict.fromkeys(self._equal_at, self._syncs)

    def stepped(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Samples after a step. If steps nest, as in ZeRO, the outer one's samples are kept."""
        round_, by_key = self.round, dict(zip(keys_of(parameters), parameters))
        if round_ is None or by_key.keys().isdisjoint(self._keys):
            return
        round_.optimizers.pop(id(optimizer), None)
        round_.optimizers[id(optimizer)] = weakref.ref(optimizer)
        self._syncs_to_wait = _LONG_WAIT
        if not self._samples_after_steps:
            return
        for key in [self._keys[position] for position in round_.positions]:
            if key in by_key:
                round_.after_step.take(by_key[key])
        others = [parameter for _, parameter in unknown_parameters(parameters)]
        round_.after_step.forget(others)
        for parameter in _some_of(others, self._rounds):
            round_.after_step.take(parameter)

    def synced(self, group: Group, inventory: Inventory, trained: int, warns: bool) -> str | None:
        """Moves the watch on by one sync. Every rank must call this.

        Returns an error message if the replicas have drifted. `trained` is the mask of the
        parameters that have a gradient.
        """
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
        """Picks the tensors compared longest ago, which stays fair however the target changes."""
        ages = list(self._equal_at.values())
        count = min(-(-len(ages) // _ROUNDS_FOR_ALL), _MOST_TENSORS)
        positions = heapq.nsmallest(count, range(len(ages)), key=ages.__getitem__)
        if trained and not any(trained >> i & 1 for i in positions):  # Most may be frozen.
            positions.append(indices_in(trained)[self._rounds % trained.bit_count()])
        self._turn, self._rounds = self._rounds * count // len(ages), self._rounds + 1
        return positions

    def _begin_round(self, positions: list[int], awaits_all: bool) -> None:
        self.round = DriftRound(positions, self._syncs, self._turn, awaits_all)
        self._next_round_at = self._syncs + _SYNCS_PER_ROUND
        _sampling.add(weakref.ref(self, _sampling.discard))

    def _send_samples(self, round_: DriftRound) -> None:
        _sampling.discard(weakref.ref(self))
        round_.after_step.send_to_host()
        round_.at_sync.send_to_host()

    def _sample_the_rest(self, inventory: Inventory, round_: DriftRound) -> None:
        """Samples what no step has sampled, unless the round still waits for a step."""
        chosen = [inventory.parameters[position] for position in round_.positions]
        rest = [parameter for parameter in chosen if not round_.after_step.has(parameter)]
        is_stepped = not rest if round_.awaits_all else bool(round_.optimizers)
        if not is_stepped and self._syncs - round_.began < self._syncs_to_wait:
            return
        if not self._samples_after_steps:
            rest += _some_of(list(round_.other_parameters().values()), self._rounds)
        for parameter in rest:
            round_.at_sync.take(parameter)
        self._send_samples(round_)

    def _conclude(self, group: Group, inventory: Inventory, round_: DriftRound) -> str | None:
        """Ends a round. If its samples differed, compares in full to confirm and name that."""
        assert round_.differs is not None
        numbers = list(self._equal_at)
        if not any(round_.differs):
            self._equal_at.update({numbers[i]: round_.began for i in round_.positions})
            return None
        others = {name: checksum(p) for name, p in round_.other_parameters().items()}
        if table := differences_by_name(group, others):
            headline = "the replicas have drifted apart, in an optimizer's parameters that no sync "
            return compose(headline + "has seen.", table, _NEVER_SYNCED)
        differing, _ = compare_in_full(group, inventory, round_.positions)
        if not differing:
            # Equal now. If they differed after the step, sample at syncs from now on.
            self._samples_after_steps &= not round_.differs[0]
            self._equal_at.update({numbers[i]: self._syncs for i in round_.positions})
            return None
        if self._samples_after_steps and not round_.differs[0] and not round_.awaits_all:
            # They were read in the middle of a step, where SAM moves them apart on purpose.
            held = _held_by_an_optimizer([inventory.parameters[i] for i in differing])
            if group.merge(held, intersection) == (1 << len(differing)) - 1:
                self._syncs_to_wait = _LONG_WAIT
                self._begin_round(differing, awaits_all=True)
                return None
        differing, table = compare_in_full(group, inventory, range(len(numbers)))
        since = max(self._equal_at[numbers[position]] for position in differing)
        headline = (
            f"the replicas have drifted apart, in {len(differing)} of {len(numbers)} parameters. "
            f"It began between about sync {since} and this one, sync {self._syncs}."
        )
        return compose(headline, table, _CAUSES)


def _some_of(parameters: list[Tensor], turn: int) -> list[Tensor]:
    stride = -(-len(parameters) // _MOST_OTHERS) or 1
    return parameters[turn % stride :: stride]


def compare_in_full(
    group: Group, inventory: Inventory, among: Iterable[int]
) -> tuple[list[int], list[str]]:
    """Returns the positions of the parameters that differ between ranks, and a table of them."""
    positions = list(among)
    names = [inventory.manifest.specs[i].name for i in positions]
    found, table = differences(group, names, [checksum(inventory.parameters[i]) for i in positions])
    return [positions[i] for i in found], table


def _held_by_an_optimizer(parameters: list[Tensor]) -> int:
    held = {id(p) for optimizer in _torch.all_optimizers() for p in parameters_of(optimizer)}
    return mask_of([id(parameter) in held for parameter in parameters])
