"""`summary`: what a target's syncs have shown so far, and the likely mistakes among that.

Each sync calls `propose` before its agreement, and after it `count_sync` and, if that says so,
`compare_ranks`. Nothing here communicates, waits for a device or holds a model. probes.py compares
the gradients and the buffers.
"""

import re
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._comm.group import Group
from .._errors import abridge, logger
from .._options import Options, Verify
from .inventory import Inventory, Target, named_parameters, scope_of
from .probes import SYNCS_IN_A_ROW, BufferProbe, GradientProbe, Reading, merge_readings
from .records import Holders, indices_in
from .table import GroupRef, put_for_group, record_of, records_of

_SYNCS_WITHOUT_GRADIENT = 300
# A rank is late in a step if the others wait for this share of its work, and this many seconds.
_LATE_SHARE, _LATE_SECONDS = 1 / 5, 0.001
_VERY_LATE_SHARE, _VERY_LATE_SECONDS = 1 / 3, 0.01
_WINDOW, _VERY_LATE_IN_WINDOW = 100, 80  # In syncs.
# Steps with less work than this are timed several at once, since timing each would slow them.
_SHORT_STEP_SECONDS, _SHORT_STEPS_AT_ONCE = 0.003, 64

FINDING = "lazyreduce has found a likely mistake: "
_FORGOTTEN = (
    f"trainable parameters have had no gradient in {_SYNCS_WITHOUT_GRADIENT} syncs: {{}}. If "
    "forward has forgotten them, connect them to the loss. If they are not meant to train yet, "
    "freeze them with requires_grad_(False)."
)
_SAME_GRADIENTS = (
    f"all ranks have had the same gradients in {SYNCS_IN_A_ROW} syncs in a row, so they do the "
    "work of one. Give each rank its own batches, by a DistributedSampler or a seed of its own."
)
_BUFFERS_DIFFER = (
    "buffers differ between the ranks, and no sync covers them: {}. A checkpoint has only one "
    "rank's. Pass buffers='mean' or 'broadcast'. If each rank is meant to have its own, or you "
    "sync them yourself, name them in exclude=."
)
_SLOW_RANK = (
    f"the other ranks have waited for rank {{}} for over a third of the step, in at least "
    f"{_VERY_LATE_IN_WINDOW} of {_WINDOW} steps. Look there for a slow loader or device, larger "
    "batches, or work that only this rank does."
)


@dataclass(frozen=True)
class Summary:
    """What the syncs of a target have shown so far. It prints as a short table.

    Attributes:
        syncs: How many syncs the target has had.
        usage: For each trainable name, the share of its syncs in which some rank had a gradient.
            Parameters that no sync has seen, such as excluded ones, are left out.
        never_trained: The trainable names whose share is 0.
        slowest_rank: The global rank that the others have waited for in most steps, or None.
        sync_share: The share of this rank's time that went to lazyreduce, apart from waiting.
        wait_share: The share of this rank's time that went to waiting for a slower rank. Times
            are the host's, so they leave out what a GPU does after the host has moved on.
        findings: The likely mistakes that were logged.
    """

    __module__ = "lazyreduce"

    syncs: int
    usage: dict[str, float]
    never_trained: tuple[str, ...]
    slowest_rank: int | None
    sync_share: float
    wait_share: float
    findings: tuple[str, ...]

    def __repr__(self) -> str:
        partly = sorted((share, name) for name, share in self.usage.items() if 0 < share < 1)
        rows = {
            "syncs": self.syncs,
            "always trained": f"{list(self.usage.values()).count(1)} of {len(self.usage)} tensors",
            "sometimes trained": _listed([f"{name} {100 * share:.3g}%" for share, name in partly]),
            "never trained": _listed(self.never_trained),
            "host's time": f"{self.sync_share:.1%} syncing, {self.wait_share:.1%} waiting",
            "slowest rank": "none stands out" if self.slowest_rank is None else self.slowest_rank,
        }
        return "\n".join([*(f"{label:19}{value}" for label, value in rows.items()), *self.findings])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(abridge(names)) or "none"


def summary(target: Target) -> Summary:
    """Returns what the syncs of these parameters have shown so far, by any entry point.

    It does not communicate, so one rank alone may call it.

    Args:
        target: A module, wrapped or not, or anything else that `sync` takes.
    """
    names, parameters = named_parameters(scope_of(target), _torch.shards_behind_whole_tensors())
    syncs, shares, histories, seen = 0, {}, dict[History, None](), set()
    for name, parameter, record in zip(names, parameters, records_of(parameters)):
        if (usage := record.usage) is not None and record not in seen:
            seen.add(record)  # A tied parameter goes by its first name.
            syncs = max(syncs, usage.syncs)
            histories.update(dict.fromkeys(usage.histories.values()))
            if parameter.requires_grad and usage.syncs:
                shares[name] = usage.used / usage.syncs
    never_trained = tuple(name for name, share in shares.items() if not share)
    findings = tuple(dict.fromkeys(text for history in histories for text in history.findings))
    # Each timing covers all of this rank's time, so the shares of several do not add up.
    timings = [history.timing for history in histories if history.timing.seconds]
    slowest = max(filter(None, [timing.slowest() for timing in timings]), default=(0, None))[1]
    in_calls = max([1 - timing.worked / timing.seconds for timing in timings], default=0.0)
    waiting = min(
        in_calls, max([timing.waited / timing.seconds for timing in timings], default=0.0)
    )
    return Summary(syncs, shares, never_trained, slowest, in_calls - waiting, waiting, findings)


# Which parameters get gradients


@dataclass(slots=True)
class Usage:
    """How often one parameter has had a gradient. Its `ParameterRecord` holds this."""

    used: int = 0  # The syncs in which some rank had a gradient for it.
    unused: int = 0  # The other syncs.
    missed: int = 0  # The unused ones in which it was trainable, and the model had gradients.
    histories: dict[GroupRef, "History"] = field(default_factory=dict)

    @property
    def syncs(self) -> int:
        return self.used + self.unused


class SyncUsage(NamedTuple):
    """Which of an inventory's parameters one sync has found used. The ints are masks of these."""

    inventory: Inventory
    pending: int  # Not synced by an earlier call.
    reduced: int  # With a gradient on some rank.
    unused: int  # Trainable, and without one on any rank.


# By module or optimizer, and name. A new parameter inherits the counts of the one that it replaces.
_predecessors: "weakref.WeakKeyDictionary[Any, dict[str, Usage]]" = weakref.WeakKeyDictionary()


def _start_counting(group: Group, inventories: list[Inventory]) -> "History":
    """Gives all these parameters a `Usage`, and one history in this group, which it returns."""
    owners = [part for _, part in inventories[0].scope.parts]
    has_owner = len(owners) == 1 and isinstance(owners[0], Hashable)
    has_owner = has_owner and not isinstance(owners[0], Tensor)
    earlier, usages = _predecessors.get(owners[0], {}) if has_owner else {}, dict[str, Usage]()
    for inventory in inventories:
        for spec, record in zip(inventory.manifest.specs, records_of(inventory.parameters)):
            if record.usage is None:
                old = earlier.get(spec.name) or Usage()
                record.usage = replace(old, histories=old.histories.copy())
            usages[spec.name] = record.usage
    if has_owner:  # Names that are gone are dropped, or a model that keeps changing would leak.
        _predecessors[owners[0]] = usages
    key = weakref.ref(group)
    history = next(filter(None, (u.histories.get(key) for u in usages.values())), None) or History()
    for usage in usages.values():
        put_for_group(usage.histories, key, history)
    history.keys = [inventory.keys for inventory in inventories]
    return history


def _count_absent(
    inventory: Inventory, usages: list[Usage], absent: int, missed: int
) -> Sequence[str]:
    """Counts a sync as `unused` for the mask `absent`, and as `missed` for the mask `missed`.

    Returns the names of the parameters that have now been missed long enough, and were never used.
    """
    for i in indices_in(absent):
        usages[i].unused += 1
    found = []
    for i in indices_in(missed):
        usages[i].missed += 1
        if usages[i].missed == _SYNCS_WITHOUT_GRADIENT and not usages[i].used:
            found.append(i)
    if not found:
        return ()
    # If experts.3.weight is used only at times, then experts.7.weight may just wait for its turn.
    kinds = [re.sub(r"\d+", "", spec.name) for spec in inventory.manifest.specs]
    routed = {kind for kind, usage in zip(kinds, usages) if usage.used and usage.missed}
    return inventory.manifest.names([i for i in found if kinds[i] not in routed])


# Where the time goes


class Stopwatch:
    """Adds up the seconds that the program works, which are those outside lazyreduce's calls.

    A rank may wait in any call, such as the broadcast of buffers before a forward. So the ranks
    compare how long they have worked, and not when they have come to the sync.
    """

    def __init__(self) -> None:
        self.worked = 0.0
        self._since: float | None = None

    def stop(self) -> None:
        if self._since is not None:
            self.worked, self._since = self.worked + perf_counter() - self._since, None

    def start(self) -> None:
        self._since = perf_counter()


stopwatch = Stopwatch()


class Timing:
    """This rank's seconds since a target's first sync, and which ranks were late how often."""

    def __init__(self) -> None:
        self._began, self._worked_before = perf_counter(), stopwatch.worked
        self.seconds = self.worked = self.waited = 0.0
        self.was_very_late = False  # Whether some rank was very late in the last step.
        self.has_long_steps_until = 0  # Up to this sync, each step is timed by itself.
        self._timed_at, self._steps = 1, 0
        self._late, self._very_late = Counter[int](), Counter[int]()

    def recent_work(self) -> float:
        """Returns this rank's seconds of work since the last `note`."""
        return stopwatch.worked - self._worked_before - self.worked

    def note(self, sync: int, longest: float) -> int:
        """Takes the longest `recent_work` of any rank, and returns how many steps that covers."""
        own, self.seconds = self.recent_work(), perf_counter() - self._began
        self.worked += own
        self.waited += longest - own
        steps, self._timed_at = sync - self._timed_at, sync
        if longest > steps * _SHORT_STEP_SECONDS:
            self.has_long_steps_until = sync + 2  # Allow for a single short step.
        return steps

    def compare(self, steps: int, rank: int, longest: float, usual: float, is_sure: bool) -> bool:
        """Notes that `rank` has worked longest. Returns True once it is to be reported as slow.

        `usual` is the others' mean. Without `is_sure`, this step does not count towards that
        report.
        """
        self._steps += steps
        delay = longest - usual if steps == 1 else 0.0  # Over several steps, it may be one pause.
        self.was_very_late = delay > max(_VERY_LATE_SECONDS, _VERY_LATE_SHARE * longest)
        if delay > max(_LATE_SECONDS, _LATE_SHARE * longest):
            self._late[rank] += 1
            self._very_late[rank] += self.was_very_late and is_sure
        is_slow = self._very_late[rank] == _VERY_LATE_IN_WINDOW
        if self._steps % _WINDOW < steps:
            self._very_late.clear()
        return is_slow

    def slowest(self) -> tuple[float, int] | None:
        """Returns the share of the steps and the rank, if one was late in ten, and in most."""
        for rank, steps in self._late.most_common(1):
            if steps >= 10 and steps > self._steps / 2:
                return steps / self._steps, rank
        return None


# In every sync


class History:
    """What one group has seen of a model. Targets that have a parameter in common share one."""

    def __init__(self) -> None:
        self.syncs, self.timing = 0, Timing()
        self.keys: list[list[int]] = []  # Those of the inventories in its latest sync.
        self.gradients, self.buffers = GradientProbe(), BufferProbe()
        self.next_message = 0  # The first sync at which the ranks have something to compare.
        self.findings: list[str] = []

    def report(self, group: Group, finding: str) -> None:
        if (text := FINDING + finding) not in self.findings:
            self.findings.append(text)
            if group.rank == 0:
                logger.warning(text)


# The fields: the longest recent work of any rank, in seconds; that rank; the sum over all ranks;
# whether all devices were idle; and the readings of the gradient probe and of the buffer probe.
# It is a plain tuple or None, since even an empty record (records.py) would slow a small model.
SummaryMessage = tuple[float, int, float, bool, Reading, Reading] | None


def propose(group: Group, inventory: Inventory) -> tuple[History | None, SummaryMessage]:
    """Returns the target's history, if it has one, and this rank's part of the agreement."""
    parameters = inventory.parameters or inventory.dtensor_parameters()
    usage = record_of(parameters[0]).usage if parameters else None
    history = usage and usage.histories.get(weakref.ref(group))
    if history is None or history.syncs + 1 < history.next_message:
        return history, None
    device = inventory.manifest.accelerator or parameters[0].device
    return history, _message(group, history, None if device.type == "cpu" else device)


def _message(group: Group, history: History, device: torch.device | None) -> SummaryMessage:
    gradients, buffers, timing = history.gradients, history.buffers, history.timing
    # While a device is still busy, its host loses nothing by waiting for a late rank.
    is_idle = device is None
    if device is not None and timing.was_very_late:
        is_idle = torch.accelerator.current_stream(device).query()
    return (
        seconds := timing.recent_work(),
        group.rank,
        seconds,
        is_idle,
        gradients.reading() if gradients.unread else None,
        buffers.reading() if buffers.unread else None,
    )


def merge(messages: Sequence[Any]) -> SummaryMessage:
    if None in messages:
        return None
    seconds, ranks, totals, are_idle, gradients, buffers = zip(*messages)
    return (
        longest := max(seconds),
        ranks[seconds.index(longest)],
        sum(totals),
        all(are_idle),
        merge_readings(gradients) if gradients[0] else None,
        merge_readings(buffers) if buffers[0] else None,
    )


def count_sync(
    group: Group, history: History | None, results: list[SyncUsage], verify: Verify
) -> History | None:
    """Counts a sync, and returns its history if `compare_ranks` is due.

    `history` is what `propose` has returned. On a mesh there is a result for each part too.
    """
    if history is None or history.keys != [result.inventory.keys for result in results]:
        history = _start_counting(group, [result.inventory for result in results])
    forgotten: list[str] = []
    for inventory, pending, reduced, unused in results:
        records = records_of(inventory.parameters)
        for i in indices_in(pending & reduced):
            records[i].usage.used += 1
        if absent := pending & ~reduced:
            missed = unused if verify and any(result.reduced for result in results) else 0
            forgotten += _count_absent(inventory, [r.usage for r in records], absent, missed)
    history.syncs += 1
    if forgotten:
        history.report(group, _FORGOTTEN.format(_listed(forgotten)))
    return history if history.syncs >= history.next_message else None


def compare_ranks(
    group: Group,
    inventory: Inventory,
    options: Options,
    history: History,
    merged: SummaryMessage,
    active_ranks: int,
    grads: list[Any],
    held: Holders,
    reduced: int,
) -> None:
    """Compares times, gradients and buffers. The `grads` must still be this rank's own."""
    now, timing = history.syncs, history.timing
    # Beside a rank with `weight=0`, any other would look slow, and have different buffers.
    are_comparable = active_ranks == group.size > 1
    gradients = buffers = None
    if merged:
        longest, rank, total, are_idle, gradients, buffers = merged
        steps, rank = timing.note(now, longest), group.ranks[rank]
        if are_comparable:
            usual, is_sure = (total - longest) / (group.size - 1), are_idle and bool(options.verify)
            if timing.compare(steps, rank, longest, usual, is_sure):
                history.report(group, _SLOW_RANK.format(rank))

    probes = history.gradients, history.buffers
    if are_comparable and options.verify:
        if probes[0].finds_equal(now, gradients, grads, held, reduced):
            history.report(group, _SAME_GRADIENTS)
        if names := probes[1].finds_different(now, buffers, inventory, options):
            history.report(group, _BUFFERS_DIFFER.format(_listed(names)))
    else:
        for probe in probes:
            if probe.taken:
                probe.end_attempt(now)
    is_busy = now < timing.has_long_steps_until or probes[0].taken or probes[1].taken
    pause = 1 if is_busy or not merged else _SHORT_STEPS_AT_ONCE
    # A probe begins when it is due, so that a finding comes at the same sync in every run.
    history.next_message = int(min([now + pause, *[p.due for p in probes if p.due > now]]))
