"""The comparison of replicas: whether a group's ranks hold the same parameter values.

A parameter is compared in full when it is new to the group, and by sample afterwards (drift.py says
when). A sharded step overwrites each parameter with its owner's copy, which would hide any drift.
So before one, the ranks compare in full the parameters written since the last, and sample one more.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from .._comm.group import Group
from .._errors import MismatchError, compose
from .._options import Verify
from .._torch import profiled, version, versions
from .checksums import SPOT_CHECK, Sample, checksum, differences, require_equal
from .drift import DriftRound, DriftWatch, compare_in_full
from .inventory import Inventory
from .records import DIFFERENT, empty, indices_in, mask_at, mask_of, same, union
from .table import ReplicaState, put_for_group, records_of

_MOST_TARGETS = 256

_FORGOTTEN_BROADCAST = (
    "Call lazyreduce.broadcast(model) on every rank after creating or loading parameters, or keep "
    "these local with exclude=. No hook may step them before the sync. If they differ on purpose "
    "at this point of a step, as under SAM, pass verify=False."
)
_OTHER_MODELS = "The ranks passed different models of one shape. Sync them in the same order."
_MIXED = "the replicas have drifted apart between two steps, and a sharded step mixes them."
_EDIT_ALIKE = (
    "Make the same edit on every rank, or call lazyreduce.broadcast(model) after it, with the same "
    "exclude=. A forward may write weights too, as an embedding with max_norm does."
)

# The checksums of the samples that have reached a rank's host, by the sample's number.
Readings = dict[int, tuple[int, ...]]


def _common_readings(of_ranks: Sequence[Readings | None]) -> Readings | None:
    """Merges the readings of those samples that every rank has."""
    if not all(of_ranks):
        return None
    everyone = list(filter(None, of_ranks))
    return {
        number: tuple(map(same, zip(*(readings[number] for readings in everyone))))
        for number in everyone[0]
        if all(number in readings for readings in everyone)
    }


def same_once_read(checksums: Sequence[int | None]) -> Any:
    """Merges the checksums of a spot check. None says that some rank's is still on its device."""
    return None if None in checksums else same(checksums)


class ReplicaMessage(NamedTuple):
    """What a rank says of its parameters in a sync. The masks are of the manifest's parameters."""

    new: Annotated[int, union] = 0  # The parameters that the ranks have yet to compare.
    edited: Annotated[int, union] = 0  # The new ones that were never broadcast, or written since.
    fingerprint: Annotated[int, same] = 0  # Tells same-shaped targets apart. 0 if any is `new`.
    readings: Annotated[Readings | None, _common_readings] = None


_NOTHING_TO_VERIFY = empty(ReplicaMessage)


@dataclass(slots=True)
class _SpotCheck:
    """A sample of one parameter, taken before a sharded step."""

    name: str
    sample: Sample
    verify: Verify

    def read(self) -> tuple[int] | None:
        return None if (value := self.sample.read()) is None else (value,)


class ReplicaVerifier:
    """Compares one group's replicas. Each parameter's `ReplicaState` is kept in the table."""

    def __init__(self, group: Group) -> None:
        self._group, self._key = group, weakref.ref(group)
        self._numbers = itertools.count()  # Ids for parameters and samples, alike on all ranks.
        # By the fingerprint of a target's parameters, the least recently synced first. None stands
        # for a target that has changed, and has passed its watch on.
        self._watches: dict[int, DriftWatch | None] = {}
        self._unread: dict[int, DriftRound | _SpotCheck] = {}  # Samples for a later agreement.
        self._spot_check: _SpotCheck | None = None  # For the agreement of this sharded step.
        self._sharded_steps, self._has_warned_of_shards = 0, False
        self.warnings: list[str] = []  # Issued as the call ends: a filter may make them errors.

    # In every sync

    def message(self, inventory: Inventory, verify: Verify) -> ReplicaMessage:
        """Returns this rank's part of the agreement, and changes nothing."""
        if not verify or self._group.size == 1:
            return _NOTHING_TO_VERIFY
        replicas = self._find(inventory)
        readings: Readings | None = None
        if self._unread:
            readings = {n: found for n, sample in self._unread.items() if (found := sample.read())}
        numbers = [replica.number if replica else None for replica in replicas]
        if None not in numbers:
            return ReplicaMessage(0, 0, hash(tuple(numbers)), readings)
        new, edited = mask_of(number is None for number in numbers), []
        for i in indices_in(new):
            replica, now = replicas[i], version(inventory.parameters[i])
            if not replica or replica.equal_version != (replica.saved_checksums or [now])[0]:
                edited.append(i)
        return ReplicaMessage(new, mask_at(edited), 0, readings)

    def compare(
        self, inventory: Inventory, merged: ReplicaMessage, among: int, trained: int, verify: Verify
    ) -> None:
        """Compares new parameters, and moves the drift watch on. Every rank must call this.

        `among` is the mask of the parameters that the sync covers, and `trained` of those with a
        gradient. Raises MismatchError if the replicas differ.
        """
        if merged.readings:
            self._take_readings(merged.readings)
        if self.compare_new(inventory, merged, among):
            merged = self.message(inventory, verify)
        if not (verify and among and self._group.size > 1) or merged.new:
            return
        watch = self._watch_of(inventory, merged.fingerprint)
        if message := watch.synced(self._group, inventory, trained, verify == "warn"):
            self._report(message, verify)
        if (round_ := watch.round) is not None and round_.number is None:
            round_.number = self._read_later(round_)

    def compare_new(self, inventory: Inventory, merged: ReplicaMessage, among: int) -> bool:
        """Compares what is new on any rank, and returns whether there was anything."""
        new, edited, cure = merged.new & among, merged.edited, _FORGOTTEN_BROADCAST
        if not merged.new and merged.fingerprint is DIFFERENT:
            new, edited, cure = among, among, _OTHER_MODELS
        if not new:
            return False
        indices, replicas, mine = indices_in(new), self._find_or_add(inventory), []
        names = [inventory.manifest.specs[i].name for i in indices]
        with profiled("verify"):
            for i in indices:
                _, spot, full = replicas[i].saved_checksums or (None, None, None)
                replicas[i].saved_checksums = None
                if edited >> i & 1:
                    mine.append(full or checksum(inventory.parameters[i]))
                else:  # Only a write through `.data` can have changed it since the broadcast.
                    mine.append(spot or checksum(inventory.parameters[i], SPOT_CHECK))
            # A saved checksum may be out of date, so confirm a difference on the present values.
            if differing := differences(self._group, names, mine)[0]:
                now = [checksum(inventory.parameters[indices[at]]) for at in differing]
                require_equal(self._group, [names[at] for at in differing], now, cure)
        for i in indices:
            replicas[i].number = next(self._numbers)
        return True

    @torch.no_grad()
    def save_checksums(self, inventory: Inventory) -> None:
        """Hashes new parameters now for their first sync, by when SAM may have moved them apart."""
        for parameter, replica in zip(inventory.parameters, self._find_or_add(inventory)):
            if replica.number is None:
                then, _, full = replica.saved_checksums or (None, None, None)
                if (now := version(parameter)) != replica.equal_version and now != then:
                    full = checksum(parameter)
                replica.saved_checksums = now, checksum(parameter, SPOT_CHECK), full

    # When a broadcast or a sharded step overwrites parameters

    def note_broadcast(self, inventory: Inventory) -> None:
        """Notes that a broadcast has made these parameters equal. Every rank must call this."""
        replicas, self._has_warned_of_shards = self._find_or_add(inventory), False
        for replica, now in zip(replicas, versions(inventory.parameters)):
            replica.equal_version, replica.saved_checksums = now, None
        if watches := list(filter(None, self._watches.values())):
            # Agree on the watches to restart: a rank that replaced a parameter would miss one.
            numbers = {replica.number for replica in replicas}
            mine = mask_of([watch.covers_any(numbers) for watch in watches])
            for position in indices_in(self._group.merge(mine, union)):
                watches[position].restart()

    def checks_sharded_step(self, verify: Verify) -> bool:
        has_warned = verify == "warn" and self._has_warned_of_shards
        return bool(verify) and self._group.size > 1 and not has_warned

    def before_sharded_step(
        self, inventory: Inventory, trained: list[int], settings: list[Tensor], verify: Verify
    ) -> tuple[int, int | None]:
        """Returns the mask of the parameters written since they were last equal, and a spot check.

        A write through `.data` moves no version. So each step also samples one of the `trained`
        positions, which finds a model that was loaded in that way. The sample also covers the
        optimizer's `settings` on a device, which the host cannot read without waiting.
        """
        parameters, self._spot_check = inventory.parameters, None
        then = [replica.equal_version if replica else None for replica in self._find(inventory)]
        now = versions(parameters)
        written = 0 if then == now else mask_of([a != b for a, b in zip(then, now)])
        if not (trained and parameters):
            return written, 0
        i = trained[self._sharded_steps % len(trained)] % len(parameters)
        sample = Sample(self._sharded_steps, SPOT_CHECK)
        for tensor in (parameters[i], *settings):
            sample.take(tensor)
        sample.send_to_host()
        name = inventory.manifest.specs[i].name + (", or a setting such as lr," if settings else "")
        self._spot_check = _SpotCheck(name, sample, verify)
        return written, sample.read()

    def compare_before_sharded_step(
        self, inventory: Inventory, written: int, spot_check: Any, verify: Verify
    ) -> None:
        """Takes the merged results of `before_sharded_step`. Every rank must call this."""
        self._sharded_steps += 1
        if written and (table := compare_in_full(self._group, inventory, indices_in(written))[1]):
            self.report_sharded_step(compose(_MIXED, table, _EDIT_ALIKE), verify)
        elif self._spot_check and spot_check is None:
            self._read_later(self._spot_check)
        elif self._spot_check and spot_check is DIFFERENT:
            self._report_spot_check(self._spot_check)

    def note_sharded_step(self, inventory: Inventory, positions: Iterable[int]) -> None:
        """Notes that the owners have sent the parameters at these positions to all ranks."""
        replicas, now = self._find(inventory), versions(inventory.parameters)
        for i in positions:
            if replica := replicas[i]:
                replica.equal_version = now[i]

    def report_sharded_step(self, message: str, verify: Verify) -> None:
        """Raises, or warns once, that a sharded step mixes replicas which differ."""
        if self.checks_sharded_step(verify):
            self._report(message, verify)
            self._has_warned_of_shards = True

    def _report_spot_check(self, check: _SpotCheck) -> None:
        table = [f"{check.name}  differs, and perhaps others"]
        self.report_sharded_step(compose(_MIXED, table, _EDIT_ALIKE), check.verify)

    def _report(self, message: str, verify: Verify) -> None:
        if verify != "warn":
            raise MismatchError(message)
        self.warnings.append(message)

    def _read_later(self, sample: DriftRound | _SpotCheck) -> int:
        """Queues a sample until an agreement at which all ranks can read it. Returns its id."""
        self._unread[number := next(self._numbers)] = sample
        if len(self._unread) > _MOST_TARGETS:
            del self._unread[next(iter(self._unread))]
        return number

    def _take_readings(self, readings: Readings) -> None:
        failed = None
        for number, checksums in readings.items():
            sample = self._unread.pop(number, None)
            if isinstance(sample, DriftRound):
                sample.differs = tuple([value is DIFFERENT for value in checksums])
            elif DIFFERENT in checksums:
                failed = failed or sample
        if failed:
            # Later spot checks would only report the same fault again, after it has been mended.
            self._unread = {n: s for n, s in self._unread.items() if isinstance(s, DriftRound)}
            self._report_spot_check(failed)

    def _find(self, inventory: Inventory) -> list[ReplicaState | None]:
        """Returns None for each parameter that is new to the group, or was resized."""
        key = self._key
        return [
            replica if (replica := record.replicas.get(key)) and replica.shape == shape else None
            for record, shape in zip(records_of(inventory.parameters), inventory.manifest.shapes)
        ]

    def _find_or_add(self, inventory: Inventory) -> list[ReplicaState]:
        found = zip(self._find(inventory), inventory.manifest.shapes)
        replicas = [replica or ReplicaState(shape) for replica, shape in found]
        for record, replica in zip(records_of(inventory.parameters), replicas):
            put_for_group(record.replicas, self._key, replica)
        return replicas

    def _watch_of(self, inventory: Inventory, fingerprint: int) -> DriftWatch:
        watches = self._watches
        is_new_target = fingerprint not in watches
        if (watch := watches.pop(fingerprint, None)) is None:
            numbers = [replica.number if replica else None for replica in self._find(inventory)]
            watch = (self._take_over(set(numbers)) if is_new_target else None) or DriftWatch()
            watch.follow(inventory.keys, numbers)
            if len(watches) >= _MOST_TARGETS:
                del watches[next(iter(watches))]
        watches[fingerprint] = watch
        return watch

    def _take_over(self, numbers: set[int | None]) -> DriftWatch | None:
        """Takes the watch of the latest target with any of these parameters, as before a resize."""
        for fingerprint, watch in reversed(self._watches.items()):
            if watch is not None and watch.covers_any(numbers):
                self._watches[fingerprint] = None
                return watch
        return None
