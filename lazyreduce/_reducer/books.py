"""What a sync asks of the table (table.py) before it begins, and what it writes there at its end.

The answers travel in the agreement, so all ranks draw the same conclusion from them.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._comm.group import Group
from .._options import Options
from . import explain
from .agreement import agree_on
from .gradients import has_nonzero, some_values_of, values_of
from .hooks import SumHook, Tracker, follow_optimizers
from .identity import is_same_tensor, is_unchanged, snapshot_of
from .inventory import Inventory, tensors_in
from .plan import Weights
from .probes import note_user_synced
from .records import empty, indices_in, intersection, mask_at, union
from .report import Report
from .state import GroupState
from .table import (
    EXCLUDED,
    GradientState,
    ParameterRecord,
    SyncInfo,
    SyncOrBroadcast,
    SyncResult,
    clock,
    holds_result,
    new_result,
    put_for_group,
    record_of,
    records_of,
    state_of_gradient,
    surely_holds_sum,
)


class SyncCause(Enum):
    """What has caused a sync. That decides what it does with gradients that are synced already."""

    SYNC = auto()  # The program has called `lazyreduce.sync`, which reduces whatever there is.
    OPTIMIZER_SYNC = auto()  # The program has called `optimizer.sync`, which does so too.
    BACKWARD = auto()  # Backward has ended. A sum skips synced gradients that it left unchanged.
    STEP = auto()  # An optimizer is about to step. What is synced is not sent again.


class PastSyncsMessage(NamedTuple):
    """What earlier syncs have left in a rank's gradients. The ints are masks of parameters."""

    synced: Annotated[int, intersection] = 0  # Synced already, so this sync may skip them.
    synced_somewhere: Annotated[int, union] = 0  # The same mask, but merged by union.
    counted_twice: Annotated[int, union] = 0  # They hold a result that this sync would count again.
    # They hold what a sharded step has left. The program may yet zero them before the next step.
    stale_shards: Annotated[int, union] = 0
    zeroed_shards: Annotated[int, union] = 0  # Zeroed in place by their owner, so zero, not None.
    edited: Annotated[int, union] = 0  # Changed by the program between backward and the step.
    earlier_weights: Weights = Weights.of(0, 0)  # Each rank's share in the `synced` gradients.


class GradientSurvey(NamedTuple):
    """What this rank knows of its gradients before a sync."""

    message: PastSyncsMessage  # For the other ranks.
    placeholders: int  # The mask of the gradients in state `GradientState.PLACEHOLDER`.
    earlier_factor: float  # The `SyncInfo.factor` of the gradients that are synced already.


class EarlierResults(NamedTuple):
    """A message with the mask of the gradients that still hold an earlier sync's result."""

    mask: Annotated[int, union]


_NOTHING_KNOWN = GradientSurvey(empty(PastSyncsMessage), 0, 0.0)


# Before a sync


def survey_gradients(
    state: GroupState, inventory: Inventory, options: Options, cause: SyncCause, held: int
) -> GradientSurvey:
    """Reads the table, and changes nothing. `held` masks this rank's gradients that count."""
    group, records, found = state.group, records_of(inventory.parameters), _NOTHING_KNOWN
    for record in records:
        if record.results:
            found = _survey_results(group, inventory.parameters, records, options, cause)
            break
    is_implicit = cause is SyncCause.STEP and held and group.size > 1
    if is_implicit and (edited := _edited_since_backward(inventory, records)):
        return found._replace(message=found.message._replace(edited=edited))
    return found


def _survey_results(
    group: Group,
    parameters: list[Tensor],
    records: list[ParameterRecord],
    options: Options,
    cause: SyncCause,
) -> GradientSurvey:
    """Sorts the gradients by what earlier syncs have left in them."""
    key, takes_mean, is_step = weakref.ref(group), options.takes_mean, cause is SyncCause.STEP
    skips_synced = is_step or (cause is SyncCause.BACKWARD and not takes_mean)
    refuses_results = not takes_mean and cause is not SyncCause.SYNC
    step_may_be_far = cause in (SyncCause.SYNC, SyncCause.BACKWARD)
    synced, twice, stale_shards, zeroed_shards, placeholders = (list[int]() for _ in range(5))
    factor = 0.0
    for i, (parameter, record) in enumerate(zip(parameters, records)):
        result, grad = record.results.get(key), parameter.grad
        state = state_of_gradient(parameter, result) if skips_synced else None
        if result and state is GradientState.SYNCED and (is_step or grad is not None):
            synced.append(i)
            factor = result.sync.factor
            continue
        if grad is None or not record.results:
            continue
        # A mean may include an earlier result, unless that was sharded and so is on one rank only.
        is_judged = result and result.tracked() and (refuses_results or result.sync.sharded)
        if result and is_judged:
            is_same, is_shard = is_same_tensor(grad, result.grad), result.sync.sharded
            # A program assigns a gradient before `optimizer.sync` in order to have it synced.
            is_new = cause is SyncCause.OPTIMIZER_SYNC and not (is_same or result.may_be_rebuilt)
            if not is_new and holds_result(parameter, result):
                (stale_shards if is_shard and step_may_be_far else twice).append(i)
            elif not is_new and is_unchanged(grad, result.placeholder):
                placeholders.append(i)
            elif is_shard and is_same:
                zeroed_shards.append(i)
        if not takes_mean and _is_summed(group, parameter, record, result if is_judged else None):
            twice.append(i)
    if not (synced or twice or stale_shards or zeroed_shards or placeholders):
        return _NOTHING_KNOWN
    mask = mask_at(synced)
    message = PastSyncsMessage(
        synced=mask,
        synced_somewhere=mask,
        counted_twice=mask_at(twice),
        stale_shards=mask_at(stale_shards),
        zeroed_shards=mask_at(zeroed_shards),
        earlier_weights=Weights.of(group.rank, factor),
    )
    return GradientSurvey(message, mask_at(placeholders), factor)


def _is_summed(
    group: Group, parameter: Tensor, record: ParameterRecord, ignored: SyncResult | None
) -> bool:
    """Whether the gradient holds a sum over this group, or over one with a common peer.

    A group that shares only this rank does not count: that is a sum in stages, such as within a
    host and then across hosts. Nor does the result `ignored`.
    """
    for known, result in record.results.items():
        if result is ignored or (other := known()) is None:
            continue
        overlaps = other is group or len({*group.ranks} & {*other.ranks}) > 1
        if overlaps and surely_holds_sum(parameter, record, result):
            return True
    return False


def _edited_since_backward(inventory: Inventory, records: list[ParameterRecord]) -> int:
    """Returns the mask of the gradients that the program has written to, other than by zeroing.

    A wrapped optimizer and an adapter sync at the step. An edit before that, such as clipping,
    would work on this rank's own gradient, where the program meant the averaged one.
    """
    parameters = inventory.parameters
    suspects = {
        i: grad
        for i, record in enumerate(records)
        if (written := record.after_backward)
        and (grad := parameters[i].grad) is not None
        and _torch.version(grad) != written[1]
        and is_same_tensor(grad, written)
    }
    if not suspects and not inventory.shards:
        return 0
    # Views of one flat buffer share a version. It is no edit if backward left that on any of them.
    everything = parameters + inventory.excluded
    left = {
        (_memory_of(parameter.grad), record.after_backward[1])
        for parameter, record in zip(everything, records_of(everything))
        if parameter.grad is not None and record.after_backward
    }
    suspects = {i: g for i, g in suspects.items() if (_memory_of(g), _torch.version(g)) not in left}
    if inventory.shards:
        suspects |= _edited_dtensor_gradients(parameters, records)
    # Allow the edit beside an inf or a NaN, which ruins or skips the step on all ranks anyway.
    are_finite = all(values_of(grad).isfinite().all() for grad in suspects.values())
    return mask_at(suspects) if are_finite and any(map(has_nonzero, suspects.values())) else 0


def _edited_dtensor_gradients(
    dtensors: list[Tensor], records: list[ParameterRecord]
) -> dict[int, Tensor]:
    """Finds the edited gradients of DTensors by comparing values, which waits for the device.

    Their versions cannot tell, since foreach kernels do not move a DTensor's version.
    """
    return {
        i: grad
        for i, (dtensor, record) in enumerate(zip(dtensors, records))
        if (grad := dtensor.grad) is not None
        and is_same_tensor(grad, record.after_backward)
        and record.values_written is not None
        and not torch.equal(some_values_of(grad), record.values_written)
    }


def _memory_of(grad: Tensor) -> int:
    is_plain = grad.layout is torch.strided and not _torch.is_dtensor(grad)
    return _torch.storage_address(grad) if is_plain else id(grad)


def earlier_results(state: GroupState, parameters: list[Tensor], among: int) -> EarlierResults:
    """Finds the gradients in the mask `among` that may hold a result. May wait for the device."""
    results = _results_of(state, parameters)
    found = [i for i in indices_in(among) if holds_result(parameters[i], results[i])]
    return EarlierResults(mask_at(found))


def with_unsynced_gradients(state: GroupState, parameters: list[Tensor]) -> list[Tensor]:
    """Returns the parameters whose gradient no sync has seen, or that has changed since one did."""
    seen = GradientState.SYNCED, GradientState.STEPPED, GradientState.REPLACED
    return [
        parameter
        for parameter, result in zip(parameters, _results_of(state, parameters))
        if parameter.grad is not None and state_of_gradient(parameter, result) not in seen
    ]


def _results_of(state: GroupState, parameters: list[Tensor]) -> list[SyncResult | None]:
    key = weakref.ref(state.group)
    return [record.results.get(key) for record in records_of(parameters)]


def refuse_misuse(
    state: GroupState, inventory: Inventory, options: Options, merged: PastSyncsMessage
) -> None:
    """Raises on all ranks if a gradient would count twice, or was edited before this sync."""
    manifest, twice = inventory.manifest, merged.counted_twice
    pending = manifest.all_parameters & ~merged.synced
    if not twice and merged.synced_somewhere & pending and not options.takes_mean:
        # The ranks that took these for synced have not checked them for an earlier result.
        mine = earlier_results(state, inventory.parameters, pending)
        twice = agree_on(state.group, "sync of changed gradients", {}, mine).mask
    if twice:
        message = explain.counted_twice(manifest.names(indices_in(twice)))
        raise state.group.on_all_ranks(RuntimeError(message))
    if edited := merged.edited & pending:
        message = explain.edited_before_sync(manifest.names(indices_in(edited)))
        raise state.group.on_all_ranks(RuntimeError(message))


# After a sync


def note_sync(
    state: GroupState,
    inventory: Inventory,
    options: Options,
    cause: SyncCause,
    merged: PastSyncsMessage,
    factor: float,
    record: bool,
) -> None:
    """Notes that the gradients are synced, and that this rank's were multiplied by `factor`.

    With `record=False` no `SyncResult` is stored, as when `note_wrapped_step` is to follow.
    """
    is_explicit_sum = cause is SyncCause.SYNC and not options.takes_mean
    if is_explicit_sum:
        follow_optimizers()
    if record and (is_explicit_sum or Tracker.instances):
        sync = SyncInfo(next(clock), factor, options.takes_mean, is_explicit_sum)
        _note_results(state, inventory.parameters, sync)
        if merged.stale_shards:  # Keep these marked as left from a sharded step, until zeroed.
            stale = [inventory.parameters[i] for i in indices_in(merged.stale_shards)]
            _note_results(
                state, stale, SyncInfo(sync.at, factor, False, stepped=True, sharded=True)
            )
    note_replicas(state, inventory, options, is_sync=True)


def _note_results(state: GroupState, parameters: list[Tensor], sync: SyncInfo) -> None:
    key, records = weakref.ref(state.group), records_of(parameters)
    if None in [record.tracked() for record in records]:  # A model may have got new parameters.
        for tracker in list(Tracker.instances):
            tracker.refresh()
    for parameter, record in zip(parameters, records):
        tracked, result = record.tracked(), new_result(parameter, record, sync)
        if result.grad is not None:  # Otherwise the next gradient is a new tensor anyway.
            if tracked is not None:
                tracked.follow_result(sync.sharded or not sync.took_mean)
            if sync.is_explicit_sum and record.sum_hook is None:
                record.sum_hook = SumHook(parameter)
        if tracked is not None or sync.is_explicit_sum:
            put_for_group(record.results, key, result)


def note_replicas(state: GroupState, inventory: Inventory, options: Options, is_sync: bool) -> None:
    """Notes a sync or a broadcast. From now on, `options.verify` governs the steps' checks."""
    call = SyncOrBroadcast(
        weakref.ref(state.group), options.verify, inventory.keys, inventory.manifest.specs
    )
    now, this_group = next(clock), state.only_this_group
    for record in records_of(inventory.parameters):
        record.call = call
        if is_sync:
            if record.equal_on is not this_group:  # A step may sync in stages, group by group.
                adds = record.equal_on and record.synced_at > record.stepped_at
                record.equal_on = record.equal_on | this_group if adds else this_group
            record.synced_at, record.after_backward = now, None
    if not is_sync:
        note_user_synced(inventory.parameters + inventory.buffers)
    if inventory.excluded or options.exclude:
        for record in records_of(inventory.excluded + tensors_in(options.exclude)):
            record.call = EXCLUDED
    if state.group.size > 1:
        follow_optimizers()


def note_report(parameters: list[Tensor], report: Report) -> None:
    """Makes `report` the one that `last_report` gives for these parameters."""
    entry = next(clock), report
    for record in records_of(parameters):
        record.report = entry


def latest_report(parameters: list[Tensor]) -> Report | None:
    found = {record.report for record in records_of(parameters) if record.report}
    return max(found)[1] if found else None


@contextmanager
def keeping_reports(parameters: list[Tensor]) -> Iterator[None]:
    """Inside, a sync of these parameters leaves what `last_report` gives as it was."""
    earlier = [(record, record.report) for record in records_of(parameters)]
    try:
        yield
    finally:
        for record, report in earlier:
            record.report = report


# Around a step


def note_wrapped_step(
    state: GroupState,
    inventory: Inventory,
    options: Options,
    synced: int,
    factor: float,
    sharded: bool,
    keep: bool,
) -> None:
    """Notes a wrapped optimizer's step. `synced` masks the gradients that an earlier call synced.

    The `SyncResult`s are dropped, unless one of them is no mean, or the caller says `keep`.
    """
    key, records = weakref.ref(state.group), records_of(inventory.parameters)
    results = {i: record.results[key] for i, record in enumerate(records) if key in record.results}
    sums = mask_at([i for i, r in results.items() if not r.sync.took_mean]) if results else 0
    if keep or sums:
        took_mean = options.takes_mean and not sums & synced
        sync = SyncInfo(next(clock), factor, took_mean, stepped=True, sharded=sharded)
        _note_results(state, inventory.parameters, sync)
    else:
        for i in results:
            del records[i].results[key]


def note_zeroed(parameters: list[Tensor], placeholders: list[Tensor]) -> None:
    """Notes a wrapped optimizer's `zero_grad`, so that nothing has to look at the values."""
    for parameter, record in zip(parameters, records_of(parameters)):
        record.after_backward = None
        if not record.results:
            continue
        if parameter.grad is None:  # With no results, `survey_gradients` takes its fast path.
            record.results.clear()
        for result in record.results.values():
            result.remains = result.cancelled = False
    for parameter in placeholders:
        for result in record_of(parameter).results.values():
            result.placeholder = snapshot_of(parameter.grad)


def note_adapter_step(state: GroupState, parameters: list[Tensor]) -> None:
    """Notes that a framework's optimizer uses these gradients. Any later write is a new gradient.

    Without such a write they stay synced, since another optimizer may step on the same sync.
    """
    for parameter, result in zip(parameters, _results_of(state, parameters)):
        if result is not None:
            result.version_at_step = 0 if parameter.grad is None else _torch.version(parameter.grad)


def forget_used_means(state: GroupState, parameters: list[Tensor]) -> None:
    """Has a framework's next step average again what an earlier step has used.

    A write through `.data` leaves no trace, and a mean may always be taken again.
    """
    key = weakref.ref(state.group)
    for record in records_of(parameters):
        result = record.results.get(key)
        if result is not None and result.version_at_step is not None and result.sync.took_mean:
            del record.results[key]
