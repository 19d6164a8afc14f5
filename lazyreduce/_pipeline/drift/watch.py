"""Compares a small, rotating sample of one target's weights between the ranks.

A round lasts six syncs. The first chooses tensors, and the next optimizer step samples them: that
is when they ought to be equal, even under SAM. What no optimizer steps is sampled at a sync. A
later agreement carries the checksum.
"""

from typing import Annotated, NamedTuple

from torch import Tensor

from ..._errors import compose
from ..._group.group import Group
from ..agree.checksums import checksum, differences
from ..agree.records import DIFFERENT, same
from ..collect.inventory import Inventory
from ..masks import indices_in
from .sample import Sample

_ROUND = 6
# How many syncs a round waits for a step: at first, if none has come, and once one has.
_PATIENCE_AT_FIRST, _PATIENCE_WITHOUT_STEPS, _PATIENCE_WITH_STEPS = 7, 3, 32
_ROUNDS_FOR_ALL = 15
_MOST_TENSORS = 72

_CAUSES = (
    "Likely causes: a checkpoint or an edit on some ranks only; a learning rate, a scaler or a "
    "clipping norm that differs between ranks; an optimizer's state that has missed steps inside "
    "join; a step on gradients that were changed after the sync, or never synced. "
    "lazyreduce.broadcast(model) makes the ranks equal again. If they differ on purpose, pass "
    "exclude= or verify=False."
)


class Reading(NamedTuple):
    is_ready: Annotated[bool, all] = False
    checksum: Annotated[int | None, same] = None


NO_READING = Reading()


class Watch:
    """It moves on only after an agreement, so it is at the same point on all ranks."""

    def __init__(self, inventory: Inventory) -> None:
        self.keys, self.key_set = inventory.keys, frozenset(inventory.keys)
        self._has_seen_step = False  # In this round.
        self.awaits_step = self._has_warned = False
        self.noted_at = 0.0  # When the monitor last marked this target's parameters as synced.
        self._trusts_steps, self._patience = True, _PATIENCE_AT_FIRST
        self._syncs = self._rounds = 0
        self._round_began = -_ROUND
        self._chosen: dict[int, int] = {}  # Positions in the manifest, by key.
        self._sample: Sample | None = None
        self._equal_at = [0] * len(self.keys)

    def notice(self) -> Reading:
        value = None if self._sample is None else self._sample.read()
        return NO_READING if value is None else Reading(True, value)

    def stepped(self, weights: dict[int, Tensor]) -> None:
        """Of nested optimizers, such as a sharded one and its inner one, the outer comes last."""
        assert self._sample is not None
        self._has_seen_step |= not self.key_set.isdisjoint(weights)
        for key in self._chosen.keys() & weights.keys():
            self._sample.take(self._chosen[key], weights[key])

    def synced(
        self, group: Group, inventory: Inventory, merged: Reading, trained: int
    ) -> str | None:
        """Returns the warning, if the replicas have drifted."""
        self._syncs += 1
        sample, age = self._sample, self._syncs - self._round_began
        if sample is None and age < _ROUND:
            return None
        if merged.is_ready:
            self._sample = sample = None
            if merged.checksum is not DIFFERENT:
                for position in self._chosen.values():
                    self._equal_at[position] = self._round_began
            elif warning := self._confirm(group, inventory):
                self._has_warned = True
                return warning
        if sample is None:
            if age >= _ROUND and not self._has_warned:
                self._choose(trained)
        elif not sample.is_sent and (self._has_seen_step or age >= self._patience):
            self._patience = (
                _PATIENCE_WITH_STEPS if self._has_seen_step else _PATIENCE_WITHOUT_STEPS
            )
            for position in set(self._chosen.values()) - sample.taken.keys():
                sample.take(position, inventory.parameters[position])
            sample.send_to_host()
            self.awaits_step = False
        return None

    def restart(self) -> None:
        """After a broadcast."""
        self._sample, self.awaits_step, self._has_warned = None, False, False
        self._equal_at = [self._syncs] * len(self.keys)

    def _choose(self, trained: int) -> None:
        total, turn = len(self.keys), self._rounds
        count = min(-(-total // _ROUNDS_FOR_ALL), _MOST_TENSORS)
        positions = [(turn * count + i) % total for i in range(count)]
        if trained and not any(trained >> i & 1 for i in positions):  # Most may be frozen.
            positions.append(indices_in(trained)[turn % trained.bit_count()])
        self._chosen = {self.keys[position]: position for position in positions}
        self._sample, self.awaits_step = Sample(turn * count // total), self._trusts_steps
        self._rounds, self._round_began, self._has_seen_step = turn + 1, self._syncs, False

    def _confirm(self, group: Group, inventory: Inventory) -> str | None:
        def compare(positions: list[int]) -> tuple[list[int], list[str]]:
            names = [inventory.manifest.specs[i].name for i in positions]
            return differences(group, names, [checksum(inventory.parameters[i]) for i in positions])

        if not compare(list(self._chosen.values()))[0]:
            # The program makes them equal only after the step.
            self._trusts_steps, self._patience = False, _PATIENCE_WITHOUT_STEPS
            return None
        differing, table = compare(list(range(len(self.keys))))
        since = max(self._equal_at[position] for position in differing)
        headline = (
            f"the replicas have drifted apart, in {len(differing)} of {len(self.keys)} parameters. "
            f"It began between about sync {since} and this one, sync {self._syncs}."
        )
        return compose(headline, table, _CAUSES)
