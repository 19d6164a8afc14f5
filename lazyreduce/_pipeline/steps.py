"""One sync from start to end. Every entry point comes here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch

from .._errors import MismatchError
from .._options import Options
from .agree import explain
from .agree.agreement import Agreement, Proposal, agree, agree_on
from .agree.records import Holders, empty, joined
from .agree.verify import Unverified
from .collect.gradients import LocalGradients, find_gradients, zero_gradients
from .collect.inventory import Inventory, Scope, collect
from .collect.manifest import Manifest
from .drift.monitor import Readings, common_readings
from .drift.unsynced import note_call
from .early.ending import WITHOUT_OVERLAP, Early, require_same_sender, way_of
from .early.hold import claim
from .ledger.edits import edited_since_backward, forget_writes
from .ledger.entry import SyncRecord
from .ledger.ledger import Facts, Occasion
from .masks import indices_in, mask_of, union
from .pack.buckets import BucketRunner
from .pack.buffers import sync_buffers
from .pack.inline import Inline
from .pack.reduce import Reduction
from .report import Report
from .scaling import Scaling, Weights, scaling_of
from .state import GroupState, all_states, refuse_to_train_alone
from .step_hooks import follow_optimizers

_NOTHING_TO_VERIFY = empty(Unverified)


class Notice(NamedTuple):
    """What a rank tells the others. The ints are masks of the manifest's parameters."""

    weights: Weights
    held: Holders  # The gradients that count.
    idle: Annotated[int, union]  # Trainable, and without one.
    usual: Annotated[int, union]  # Held in the format that the manifest gives.
    formats: Annotated[list[Any], joined]  # A `GradientFormat` for each of the others.
    real: Annotated[int, union]  # Not just zeros that stand in for a shard.
    taken: Annotated[int, union]  # By an overlap, as a mask of its own manifest.
    ways: Annotated[int, union]  # Not a mask: see early/ending.py.
    unverified: Unverified
    drift: Annotated[Readings, common_readings]
    ledger: Facts
    inline: Inline
    extra: Any  # The entry point's own record.


@dataclass(slots=True)
class Local:
    inventory: Inventory
    gradients: LocalGradients
    options: Options
    occasion: Occasion
    earlier_factor: float
    early: Early | None


class Outcome(NamedTuple):
    report: Report
    factor: float  # How many times this rank's gradient counted.


def synchronize(
    state: GroupState,
    scope: Scope,
    options: Options,
    occasion: Occasion,
    early: Early | None = None,
) -> Report:
    return finish_sync(state, agree_on_sync(state, scope, options, occasion, early)).report


def agree_on_sync(
    state: GroupState,
    scope: Scope,
    options: Options,
    occasion: Occasion,
    early: Early | None = None,
    check: Callable[[Inventory], None] | None = None,
) -> Agreement[Notice, Local]:
    def propose(ignored: frozenset[str]) -> Proposal[Notice, Local]:
        inventory = collect(state.manifests, scope, options, ignored)
        if check:
            check(inventory)
        return propose_sync(state, inventory, options, occasion, early)

    return agree(state.group, "sync", propose)


def finish_sync(
    state: GroupState,
    agreement: Agreement[Notice, Local],
    owners: tuple[int, ...] | None = None,
    *,
    record: bool = True,
) -> Outcome:
    """With `owners`, only they get the dense results."""
    notice, local = agreement.notice, agreement.local
    sender = local.early.sender if local.early else None
    inventory, options, manifest = local.inventory, local.options, local.inventory.manifest

    # Check.
    require_same_sender(notice.ways)
    pending = manifest.all_parameters & ~notice.ledger.synced
    _refuse_to_count_twice(state, inventory, notice.ledger, pending, options)
    if edited := notice.ledger.edited & pending:
        message = explain.edited_before_sync(manifest.names(indices_in(edited)))
        raise state.group.on_all_ranks(RuntimeError(message))
    scaling = agreed_scaling(state, notice.weights, options, manifest)
    held = notice.held.within(pending & notice.real)
    reduced = held.anywhere | (sender.in_terms_of(inventory, notice.taken) if sender else 0)
    unused = notice.idle & pending & ~reduced
    _compare_replicas(state, agreement, pending, reduced)
    report = Report(manifest, reduced, unused, 0, notice.weights.total)
    if unused and options.unused == "error" and notice.weights.total:
        raise MismatchError(explain.unused_parameters(report.unused))
    runner = BucketRunner(state, manifest.device_types, options, agreement.same_strides)

    # Reduce. Nothing has changed up to here.
    if sender:
        sender.wait()  # What it has yet to copy may share memory with what we are about to write.
    if pending:
        reduction = Reduction(state, inventory, local.gradients, options, held, pending, scaling)
        report.payload_bytes = reduction.run(
            runner, notice.formats, notice.usual, notice.idle, notice.inline, owners
        )
    if sender:
        sender.add_results(notice.taken)
        report.payload_bytes += sender.payload_bytes
    zeros = notice.ledger.zeroed_shards & pending & ~reduced
    if notice.weights.total and (zeros := zeros | (unused if options.unused == "zeros" else 0)):
        zero_gradients(inventory, zeros)
    if inventory.buffers:
        sync_buffers(runner, inventory, options.buffers, *_buffer_weights(notice, local))

    # Keep the books.
    if pending or not notice.ledger.synced:
        state.reports.note(inventory, report)
    if local.early and not notice.ways & WITHOUT_OVERLAP:
        state.forecasts.note_sync(local.early.forecast)
        state.transports.open_separate(manifest.main_devices, options.transport)
    return Outcome(report, _note(state, agreement, pending, scaling, record))


def propose_sync(
    state: GroupState,
    inventory: Inventory,
    options: Options,
    occasion: Occasion,
    early: Early | None = None,
    *,
    extra: Any = None,
) -> Proposal[Notice, Local]:
    """Changes nothing, so a proposal that the others do not share can be dropped."""
    manifest, parameters, rank = inventory.manifest, inventory.parameters, state.group.rank
    # `torch.accelerator` cannot tell this in torch 2.6.
    if "cuda" in manifest.device_types and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "sync cannot be captured in a CUDA graph, since it decides anew in each step what to "
            "send. Capture forward and backward, and call sync after the replay."
        )
    if state.group.size == 1:
        refuse_to_train_alone()
    claim(parameters)
    if early:
        early.hold.refuse_edits()
    gradients = find_gradients(state.manifests, inventory, rank)
    held, idle = gradients.present if options.weight else 0, 0
    if held != manifest.all_parameters:
        idle = mask_of([parameter.requires_grad for parameter in parameters]) & ~held
    takes_mean = options.takes_mean
    facts, stand_ins, factor = state.ledger.facts(parameters, occasion, takes_mean, rank)
    is_implicit = occasion is Occasion.STEP and held and state.group.size > 1
    if is_implicit and (edited := edited_since_backward(inventory)):
        facts = facts._replace(edited=edited)
    if not takes_mean:
        left = _summed_already(state, inventory, manifest.all_parameters & ~facts.synced, early)
        facts = facts._replace(carried=facts.carried | left)
    unverified, readings = _NOTHING_TO_VERIFY, {}
    if options.verify and state.group.size > 1:
        unverified = state.replicas.notice(inventory)
        readings = state.drift.readings()
    notice = Notice(
        weights=Weights.of(rank, options.weight),
        held=Holders.of(rank, held),
        idle=idle,
        usual=held & ~gradients.unusual if gradients.unusual else held,
        formats=[tuple(found) for found in gradients.formats] if held else [],
        real=gradients.present & ~stand_ins if stand_ins else gradients.present,
        taken=early.sender.taken if early and early.sender else 0,
        ways=way_of(early),
        unverified=unverified,
        drift=readings,
        ledger=facts,
        inline=state.inline.propose(manifest, gradients, options, held, wanted=not facts.synced),
        extra=extra,
    )
    local = Local(inventory, gradients, options, occasion, factor, early)
    return Proposal("sync", options.terms(), inventory, notice, local)


def agreed_scaling(
    state: GroupState, weights: Weights, options: Options, manifest: Manifest
) -> Scaling:
    try:
        return scaling_of(weights, options, manifest.grad_dtypes)
    except ValueError as error:
        raise state.group.on_all_ranks(error) from None


class Carried(NamedTuple):
    mask: Annotated[int, union]


def _summed_already(
    state: GroupState, inventory: Inventory, among: int, early: Early | None
) -> int:
    """The mask of the gradients that hold a sum over this group, or over one with a common peer.

    Groups that have only this rank in common make a sum in stages: within a host, then across.
    """
    mask, taken = 0, early.taken_ids if early else ()
    for other in all_states():
        if other is state or (other.sums and len({*state.group.ranks} & {*other.group.ranks}) > 1):
            mask |= other.sums.left_in(inventory, among, taken)
    return mask


def _refuse_to_count_twice(
    state: GroupState, inventory: Inventory, facts: Facts, pending: int, options: Options
) -> None:
    carried = facts.carried
    if not carried and not options.takes_mean and facts.synced_somewhere & pending:
        # Some ranks took these for finished, and so have not looked at the values.
        mine = Carried(state.ledger.carried(inventory.parameters, pending))
        carried = agree_on(state.group, "sync of changed gradients", {}, mine).mask
    if carried:
        names = inventory.manifest.names(indices_in(carried))
        raise state.group.on_all_ranks(RuntimeError(explain.counted_twice(names)))


def _compare_replicas(
    state: GroupState, agreement: Agreement[Notice, Local], pending: int, trained: int
) -> None:
    """Compares new parameters in full, and moves the drift watch on."""
    notice, inventory = agreement.notice, agreement.local.inventory
    unverified, verify = notice.unverified, agreement.local.options.verify
    if state.replicas.verify(state.group, inventory, unverified, pending):
        unverified = state.replicas.notice(inventory)
    if verify and pending and state.group.size > 1 and not unverified.new:
        state.drift.synced(inventory, unverified.fingerprint, notice.drift, trained, verify)


def _buffer_weights(notice: Notice, local: Local) -> tuple[Weights, float]:
    """An earlier sync for this step may have left a rank out, and its buffers with it."""
    if notice.ledger.synced:
        return notice.ledger.earlier_weights, local.earlier_factor
    return notice.weights, local.options.weight


def _note(
    state: GroupState,
    agreement: Agreement[Notice, Local],
    pending: int,
    scaling: Scaling,
    record: bool,
) -> float:
    """Notes that the gradients are synced. Returns how many times this rank counted."""
    notice, local = agreement.notice, agreement.local
    inventory, options = local.inventory, local.options
    if not pending and notice.ledger.synced:
        return local.earlier_factor
    factor = scaling.before(options.weight) * scaling.after
    takes_mean = options.takes_mean
    if record:
        state.ledger.record(inventory.parameters, SyncRecord(factor, takes_mean))
        if notice.ledger.spoiled:
            spoiled = [inventory.parameters[i] for i in indices_in(notice.ledger.spoiled)]
            state.ledger.record(spoiled, SyncRecord(factor, False, stepped=True, sharded=True))
    forget_writes(inventory.parameters)
    if not takes_mean and local.occasion is Occasion.TOLD:
        note_sums(state, inventory)
    note_replicas(state, inventory, options, is_sync=True)
    return factor


def note_sums(state: GroupState, inventory: Inventory) -> None:
    """Keeps a sum that no wrapper's ledger knows of from being counted again."""
    state.sums.note(inventory)
    follow_optimizers()


def note_replicas(state: GroupState, inventory: Inventory, options: Options, is_sync: bool) -> None:
    """From now on, an optimizer's steps on these parameters are checked as `options` say."""
    note_call(state.group, inventory, options, is_sync=is_sync)
    if state.group.size > 1:
        follow_optimizers()
