"""One sync from start to end. Every entry point comes here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch

from .._errors import MismatchError
from .._options import Options
from . import books, explain
from .agreement import Agreement, Proposal, agree
from .drift import Readings, common_readings
from .gradients import LocalGradients, find_gradients, zero_gradients
from .inline import Inline
from .inventory import Inventory, Scope, collect
from .ledger import Facts, Occasion
from .manifest import Manifest
from .overlap import Overlap
from .overlap_end import (
    OverlapMessage,
    add_early_results,
    overlap_message,
    plan_next_step,
    sent_early,
)
from .plan import Scaling, Weights, scaling_of
from .records import Holders, empty, joined, mask_of, union
from .reduce import Reduction
from .report import Report
from .state import GroupState, refuse_to_train_alone
from .values import sync_buffers
from .verify import Unverified

_NOTHING_TO_VERIFY = empty(Unverified)


class SyncMessage(NamedTuple):
    """What a rank tells the others. The ints are masks of the manifest's parameters."""

    weights: Weights
    held: Holders  # The gradients that count.
    idle: Annotated[int, union]  # Trainable, and without one.
    usual: Annotated[int, union]  # Held in the format that the manifest gives.
    formats: Annotated[list[Any], joined]  # A `GradientFormat` for each of the others.
    real: Annotated[int, union]  # Not just zeros that stand in for a shard.
    overlap: OverlapMessage
    unverified: Unverified
    drift: Annotated[Readings, common_readings]
    ledger: Facts
    inline: Inline
    extra: Any  # The entry point's own record.


@dataclass(slots=True)
class PreparedSync:
    inventory: Inventory
    gradients: LocalGradients
    options: Options
    occasion: Occasion
    earlier_factor: float
    overlap: Overlap | None


class Outcome(NamedTuple):
    report: Report
    factor: float  # How many times this rank's gradient counted.


def synchronize(
    state: GroupState,
    scope: Scope,
    options: Options,
    occasion: Occasion,
    overlap: Overlap | None = None,
) -> Report:
    return finish_sync(state, agree_on_sync(state, scope, options, occasion, overlap)).report


def agree_on_sync(
    state: GroupState,
    scope: Scope,
    options: Options,
    occasion: Occasion,
    overlap: Overlap | None = None,
    check: Callable[[Inventory], None] | None = None,
) -> Agreement[SyncMessage, PreparedSync]:
    def propose(ignored: frozenset[str]) -> Proposal[SyncMessage, PreparedSync]:
        inventory = collect(state.manifests, scope, options, ignored)
        if check:
            check(inventory)
        return propose_sync(state, inventory, options, occasion, overlap)

    return agree(state.group, "sync", propose)


def finish_sync(
    state: GroupState,
    agreement: Agreement[SyncMessage, PreparedSync],
    owners: tuple[int, ...] | None = None,
    *,
    record: bool = True,
) -> Outcome:
    """With `owners`, only they get the dense results."""
    notice, local = agreement.merged, agreement.local
    inventory, options, manifest = local.inventory, local.options, local.inventory.manifest

    # Check.
    early = sent_early(state, notice.overlap)
    pending = manifest.all_parameters & ~notice.ledger.synced
    books.refuse_misuse(state, inventory, options, notice.ledger)
    scaling = agreed_scaling(state, notice.weights, options, manifest)
    held = notice.held.within(pending & notice.real)
    reduced = held.anywhere | early
    unused = notice.idle & pending & ~reduced
    _compare_replicas(state, agreement, pending, reduced)
    report = Report(manifest, reduced, unused, 0, notice.weights.total)
    if unused and options.unused == "error" and notice.weights.total:
        raise MismatchError(explain.unused_parameters(report.unused))
    runner = state.runner(manifest.device_types, options, agreement.same_strides)

    # Reduce. Nothing has changed up to here.
    if pending:
        reduction = Reduction(state, inventory, local.gradients, options, held, pending, scaling)
        report.payload_bytes = reduction.run(
            runner, notice.formats, notice.usual, notice.idle, notice.inline, owners
        )
    report.payload_bytes += add_early_results(
        state, inventory, notice.overlap, scaling, local.overlap
    )
    zeros = notice.ledger.zeroed_shards & pending & ~reduced
    if notice.weights.total and (zeros := zeros | (unused if options.unused == "zeros" else 0)):
        zero_gradients(inventory, zeros)
    if inventory.buffers:
        sync_buffers(runner, inventory, options.buffers, *_buffer_weights(notice, local))

    # Keep the books.
    if pending or not notice.ledger.synced:
        state.reports.note(inventory, report)
    plan_next_step(state, notice.overlap, options, scaling, local.overlap)
    if not pending and notice.ledger.synced:
        return Outcome(report, local.earlier_factor)
    factor = scaling.before(options.weight) * scaling.after
    books.note_sync(state, inventory, options, local.occasion, notice.ledger, factor, record)
    return Outcome(report, factor)


def propose_sync(
    state: GroupState,
    inventory: Inventory,
    options: Options,
    occasion: Occasion,
    overlap: Overlap | None = None,
    *,
    extra: Any = None,
) -> Proposal[SyncMessage, PreparedSync]:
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
    early = overlap_message(state, inventory, options, overlap)
    gradients = find_gradients(state.manifests, inventory, rank)
    held, idle = gradients.present if options.weight else 0, 0
    if held != manifest.all_parameters:
        idle = mask_of([parameter.requires_grad for parameter in parameters]) & ~held
    facts, stand_ins, factor = books.survey(state, inventory, options, occasion, held)
    unverified, readings = _NOTHING_TO_VERIFY, {}
    if options.verify and state.group.size > 1:
        unverified = state.replicas.message(inventory)
        readings = state.drift.readings()
    notice = SyncMessage(
        weights=Weights.of(rank, options.weight),
        held=Holders.of(rank, held),
        idle=idle,
        usual=held & ~gradients.unusual if gradients.unusual else held,
        formats=[tuple(found) for found in gradients.formats] if held else [],
        real=gradients.present & ~stand_ins if stand_ins else gradients.present,
        overlap=early,
        unverified=unverified,
        drift=readings,
        ledger=facts,
        inline=state.inline.propose(manifest, gradients, options, held, wanted=not facts.synced),
        extra=extra,
    )
    local = PreparedSync(inventory, gradients, options, occasion, factor, overlap)
    return Proposal("sync", options.terms(), inventory, notice, local)


def agreed_scaling(
    state: GroupState, weights: Weights, options: Options, manifest: Manifest
) -> Scaling:
    try:
        return scaling_of(weights, options, manifest.grad_dtypes)
    except ValueError as error:
        raise state.group.on_all_ranks(error) from None


def _compare_replicas(
    state: GroupState, agreement: Agreement[SyncMessage, PreparedSync], pending: int, trained: int
) -> None:
    """Compares new parameters in full, and moves the drift watch on."""
    notice, inventory = agreement.merged, agreement.local.inventory
    unverified, verify = notice.unverified, agreement.local.options.verify
    if state.replicas.verify(state.group, inventory, unverified, pending):
        unverified = state.replicas.message(inventory)
    if verify and pending and state.group.size > 1 and not unverified.new:
        state.drift.synced(inventory, unverified.fingerprint, notice.drift, trained, verify)


def _buffer_weights(notice: SyncMessage, local: PreparedSync) -> tuple[Weights, float]:
    """An earlier sync for this step may have left a rank out, and its buffers with it."""
    if notice.ledger.synced:
        return notice.ledger.earlier_weights, local.earlier_factor
    return notice.weights, local.options.weight
