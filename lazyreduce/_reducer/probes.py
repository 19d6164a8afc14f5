"""Two findings of the summary: gradients that are equal on all ranks, and buffers that differ.

In one *attempt*, a probe samples its tensors at some syncs in a row, and a later agreement carries
each sync's checksums. Usually the first ones show that all is well, and the probe then pauses for
longer than the run has lasted. No collective depends on a probe, so it cannot make a rank hang.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._options import Options
from .checksums import Sample, sampled
from .inventory import Inventory, globs_in, ids_in, marked_as_ignored, match_globs, walk
from .records import DIFFERENT, Holders, indices_in, same

SYNCS_IN_A_ROW = 20
_LEAST_PAUSE = 100  # In syncs.
_SOME_VALUES, _ALL_VALUES = 1 << 14, 1 << 62  # Of each tensor.
_HAVE_FRACTIONS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Reading = tuple[Any, ...] | None  # The number of the sync that was sampled, then checksums.


def merge_readings(readings: Sequence[Any]) -> Reading:
    """Returns None unless every rank has read the same sync's checksums."""
    if not all(readings) or same([reading[0] for reading in readings]) is DIFFERENT:
        return None
    return tuple(map(same, zip(*readings)))


class Probe:
    """The samples of one attempt, and when the next attempt begins."""

    def __init__(self) -> None:
        self.due: float = 0  # The first sync to sample.
        self.taken = 0
        self.unread: deque[tuple[int, list[Sample]]] = deque()
        self._results: list[tuple[Any, ...]] = []  # The merged checksums of each sync.

    def reading(self) -> Reading:
        """Returns the oldest unread checksums, or None while they are still on the device."""
        sync, samples = self.unread[0]
        checksums = [sample.read() for sample in samples]
        return None if None in checksums else (sync, *checksums)

    def end_attempt(self, sync: float) -> None:
        """Ends this attempt, and schedules the next. With an infinite `sync`, there is no next."""
        self.due, self.taken, self._results = 2 * sync + _LEAST_PAUSE, 0, []
        self.unread.clear()

    def _take(self, sync: int, lists: Iterable[list[Tensor]], most_values: int) -> None:
        """Makes one checksum of each list of tensors."""
        samples = []
        for tensors in lists:
            samples.append(sample := Sample(0, most_values))
            for tensor in tensors:
                sample.take(tensor)
            sample.send_to_host()
        self.unread.append((sync, samples))
        self.taken += 1

    def _receive(self, merged: Reading) -> None:
        if merged:
            self.unread.popleft()
            self._results.append(merged[1:])


class GradientProbe(Probe):
    """Compares the ranks' own gradients. It finds nothing where an overlap sends them all early."""

    def finds_equal(
        self, sync: int, merged: Reading, grads: list[Any], held: Holders, reduced: int
    ) -> bool:
        """Moves on by one sync. Returns True once the ranks' gradients have proved equal."""
        if sync < self.due:
            return False
        self._receive(merged)
        # Begin no attempt if overlap has sent some gradients: the rest may be rightly equal.
        is_complete = self.taken or reduced == held.anywhere
        if merged and DIFFERENT in merged:
            self.end_attempt(sync)
        elif len(self._results) == SYNCS_IN_A_ROW:
            # Zeros and constants are equal too, and so is a result that is synced again.
            keep_changing = len(set(self._results)) > SYNCS_IN_A_ROW / 2
            self.end_attempt(math.inf if keep_changing else sync)
            return keep_changing
        elif not (is_complete and held.anywhere and held.anywhere == held.everywhere):
            self.end_attempt(sync)
        elif self.taken < SYNCS_IN_A_ROW:
            found = [grads[i] for i in indices_in(held.anywhere)]
            # Autograd's lazy zeros have no memory to read.
            found = [grad for grad in found if grad.layout is not torch.strided or grad.data_ptr()]
            # A sample may miss the few rows in which an embedding's gradient differs.
            is_last = self.taken == SYNCS_IN_A_ROW - 1
            self._take(sync, [found], _ALL_VALUES if is_last else _SOME_VALUES)
        return False


_sampling: "weakref.WeakSet[BufferProbe]" = weakref.WeakSet()


def note_user_synced(tensors: Iterable[Any]) -> None:
    """Notes that the program syncs these tensors itself, so that no probe reports them."""
    if _sampling:
        ids = set(map(id, tensors))
        for probe in _sampling:
            probe.user_synced.update(name for name, known in probe.ids.items() if known in ids)


class BufferProbe(Probe):
    """Compares the buffers that no sync moves: by one checksum at first, and then one for each."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: dict[str, int] = {}  # Of the buffers in the latest sample, by name.
        self.user_synced: set[str] = set()

    def end_attempt(self, sync: float) -> None:
        super().end_attempt(sync)
        _sampling.discard(self)

    def finds_different(
        self, sync: int, merged: Reading, inventory: Inventory, options: Options
    ) -> list[str]:
        """Moves on by one sync. Returns the names of buffers once they have proved to differ."""
        if sync < self.due:
            return []
        self._receive(merged)
        if options.buffers not in (None, "statistics") or (merged and DIFFERENT not in merged):
            self.end_attempt(sync)
        elif len(self._results) == SYNCS_IN_A_ROW:
            columns = zip(self.ids, zip(*self._results[1:]))
            names = [
                n for n, sums in columns if set(sums) == {DIFFERENT} and n not in self.user_synced
            ]
            self.end_attempt(math.inf if names else sync)
            return names
        elif not self.taken or (self._results and self.taken < SYNCS_IN_A_ROW):
            self._sample(sync, _unsynced_buffers(inventory, options))
        return []

    def _sample(self, sync: int, buffers: dict[str, Tensor]) -> None:
        if buffers.keys() <= self.user_synced or (self.taken and buffers.keys() != self.ids.keys()):
            self.end_attempt(sync)
            return
        self.ids = {name: id(buffer) for name, buffer in buffers.items()}
        _sampling.add(self)
        # Hash only the fractional parts, to ignore counters. Adding 0 drops the sign of a zero.
        lists = [[v.frac() + 0.0 for v in sampled(b, _SOME_VALUES)] for b in buffers.values()]
        # A single checksum keeps the message short, until it has shown that something differs.
        self._take(sync, lists if self.taken else [list(chain(*lists))], _ALL_VALUES)


def _unsynced_buffers(inventory: Inventory, options: Options) -> dict[str, Tensor]:
    """Returns the persistent floating buffers that no sync moves, and that are not meant to differ.

    The running statistics of norm layers are either synced, or local by the program's choice.
    """
    roots = inventory.scope.modules
    named = list(zip(*walk(roots, True)))
    if not named:
        return {}
    matches = match_globs(globs_in(options.exclude), named)
    local = ids_in((*options.exclude, *chain(*matches.values()), *inventory.excluded))
    for _, root in roots:
        local.update(map(id, marked_as_ignored(root)))
        norms = set(map(id, _torch.norm_layers(root)))
        for module in root.modules():
            is_excluded = not local.isdisjoint(map(id, module.parameters(recurse=False)))
            for name, buffer in module.named_buffers(recurse=False):
                is_statistic = options.buffers is None and name in ("running_mean", "running_var")
                # Spectral norm's vectors converge to the same values from any start.
                is_harmless = is_statistic or name in ("_u", "_v", "weight_u", "weight_v")
                is_own = is_excluded or id(module) in norms
                if is_harmless or is_own or not _torch.is_persistent(module, name):
                    local.add(id(buffer))
    return {
        name: buffer
        for name, buffer in sorted(named, key=lambda entry: entry[0])
        if id(buffer) not in local
        and type(buffer) is Tensor  # Not a lazy one, nor a shard.
        and buffer.layout is torch.strided
        and buffer.dtype in _HAVE_FRACTIONS
        and not buffer.is_meta
    }
