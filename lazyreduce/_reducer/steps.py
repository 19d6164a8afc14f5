"""One sync from start to end. Every entry point comes here.

1. `propose_sync` finds this rank's gradients, and builds its message to the others.
2. `agree` merges all ranks' messages.
3. `check_sync` raises, on all ranks, if that shows a mistake. Up to here no gradient has changed.
4. `CheckedSync.finish` moves the gradients, writes the results, and notes what is synced.

DTensors are synced in groups of their own (see mesh.py), inside steps 3 and 4 of the whole group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple, cast

import torch

from .._errors import MismatchError
from .._options import Options
from . import books, explain, mesh, summary
from .agreement import Agreement, Proposal, agree, agree_on_target, sharing_errors
from .books import PastSyncsMessage, SyncCause
from .buckets import BucketRunner
from .gradients import LocalGradients, find_gradients, zero_gradients
from .inline import InlineMessage
from .inventory import Inventory, Scope, named_parameters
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
from .records import Holders, indices_in, joined, mask_of, union
from .reduce import Reduction
from .report import Report
from .state import GroupState, refuse_to_train_alone
from .values import sync_buffers
from .verify import ReplicaMessage


class SyncMessage(NamedTuple):
    """What a rank tells the others in a sync. The ints are masks of parameters (see records.py)."""

    weights: Weights
    held: Holders  # The gradients that count. A rank with `weight=0` reports none.
    without_grad: Annotated[int, union]  # Trainable, but not in that rank's `held`.
    usual: Annotated[int, union]  # Gradients that are dense, and of the dtype in the manifest.
    formats: Annotated[list[Any], joined]  # A `GradientFormat` for each other gradient.
    real: Annotated[int, union]  # All gradients but a sharded optimizer's placeholder zeros.
    overlap: OverlapMessage
    replicas: ReplicaMessage
    past: PastSyncsMessage
    inline: InlineMessage
    for_summary: Annotated[summary.SummaryMessage, summary.merge]
    extra: Any  # A record (see records.py) that the entry point adds for itself, or None.


@dataclass(slots=True)
class PreparedSync:
    """What `propose_sync` has found on this rank, and needs again after the agreement."""

    inventory: Inventory
    gradients: LocalGradients
    options: Options
    cause: SyncCause
    earlier_factor: float  # This rank's `SyncOutcome.factor` in the gradients synced already.
    overlap: Overlap | None
    history: summary.History | None


class SyncOutcome(NamedTuple):
    report: Report
    factor: float  # What this rank's gradient was multiplied by in the sum.


def synchronize(
    state: GroupState,
    scope: Scope,
    options: Options,
    cause: SyncCause,
    overlap: Overlap | None = None,
) -> Report:
    """Runs all four steps of a sync. Every rank must call this."""
    agreement = agree_on_sync(state, scope, options, cause, overlap)
    return check_sync(state, agreement).finish().report


def agree_on_sync(
    state: GroupState,
    scope: Scope,
    options: Options,
    cause: SyncCause,
    overlap: Overlap | None = None,
    check: Callable[[Inventory], None] | None = None,
) -> Agreement[SyncMessage]:
    """Proposes a sync and agrees on it. If `check` raises on some rank, this raises on all."""

    def propose(inventory: Inventory) -> "Proposal[SyncMessage]":
        if check:
            check(inventory)
        return propose_sync(state, inventory, options, cause, overlap)

    return agree_on_target(state, "sync", scope, options, propose)


def propose_sync(
    state: GroupState,
    inventory: Inventory,
    options: Options,
    cause: SyncCause,
    overlap: Overlap | None = None,
    *,
    extra: Any = None,
) -> Proposal[SyncMessage]:
    """Builds this rank's message. It changes no gradient, so the proposal may still be dropped."""
    manifest, parameters, rank = inventory.manifest, inventory.parameters, state.group.rank
    # In torch 2.6, `torch.accelerator` cannot tell whether a graph is being captured.
    if "cuda" in manifest.device_types and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "sync cannot be captured in a CUDA graph, since it decides anew in each step what to "
            "send. Capture forward and backward, and call sync after the replay."
        )
    if state.group.size == 1:
        refuse_to_train_alone()
    early = overlap_message(state, inventory, options, overlap)
    gradients = find_gradients(state.manifests, inventory.with_plain_parameters(), rank)
    held, without_grad = gradients.present if options.weight else 0, 0
    if held != manifest.all_parameters:
        without_grad = mask_of([parameter.requires_grad for parameter in parameters]) & ~held
    past, placeholders, factor = books.survey_gradients(state, inventory, options, cause, held)
    # On a mesh, the summary counts the sync once, for the whole group, and skips each `mesh.Part`.
    history, for_summary = (
        (None, None) if inventory.shards else summary.propose(state.group, inventory)
    )
    message = SyncMessage(
        weights=Weights.of(rank, options.weight),
        held=Holders.of(rank, held),
        without_grad=without_grad,
        usual=held & ~gradients.unusual if gradients.unusual else held,
        formats=[tuple(found) for found in gradients.formats] if held else [],
        real=gradients.present & ~placeholders if placeholders else gradients.present,
        overlap=early,
        replicas=state.replicas.message(inventory, options.verify),
        past=past,
        inline=state.inline.propose(manifest, gradients, options, held, wanted=not past.synced),
        for_summary=for_summary,
        extra=extra,
    )
    local = PreparedSync(inventory, gradients, options, cause, factor, overlap, history)
    return Proposal("sync", options.terms(), inventory, message, local)


def check_sync(state: GroupState, agreement: Agreement[SyncMessage]) -> "CheckedSync":
    """Looks for mistakes in the merged message. All ranks raise, or none; no gradient changes."""
    merged, local = agreement.merged, cast(PreparedSync, agreement.proposal.local)
    inventory, options, manifest = local.inventory, local.options, local.inventory.manifest
    early = sent_early(state, merged.overlap)
    pending = manifest.all_parameters & ~merged.past.synced
    books.refuse_misuse(state, inventory, options, merged.past)
    scaling = agreed_scaling(state, merged.weights, options, manifest)
    held = merged.held.within(pending & merged.real)
    reduced = held.anywhere | early
    unused = merged.without_grad & pending & ~reduced
    state.replicas.compare(inventory, merged.replicas, pending, reduced, options.verify)
    if unused and options.unused == "error" and merged.weights.total:
        raise MismatchError(explain.unused_parameters(manifest.names(indices_in(unused))))
    runner = state.runner(manifest.device_types, options, agreement.same_strides)
    checked = CheckedSync(state, merged, local, runner, scaling, held, pending, reduced, unused)
    if inventory.dtensors:
        checked.parts = mesh.parts_of_gradients(state, inventory, options)
        check = partial(_check_part, local.cause)
        checked.checked_parts = mesh.in_each_part(state, checked.parts, check)
    return checked


def _check_part(cause: SyncCause, part: mesh.Part) -> "CheckedSync":
    with sharing_errors(part.state.group, "sync"):
        proposal = propose_sync(part.state, part.inventory, part.options, cause)
    return check_sync(part.state, agree(part.state.group, proposal))


@dataclass(slots=True)
class CheckedSync:
    """A sync that passed its checks, so only a lost rank can fail it. The ints are masks."""

    state: GroupState
    merged: SyncMessage
    local: PreparedSync
    runner: BucketRunner
    scaling: Scaling
    held: Holders  # Which ranks have the gradients that are still to be sent.
    pending: int  # The parameters that no earlier call has synced.
    reduced: int  # Those with a gradient on some rank.
    unused: int  # Those that are trainable, and have a gradient on no rank.
    parts: Sequence[mesh.Part] = ()  # The target's DTensors.
    checked_parts: Sequence["CheckedSync"] = ()

    def finish(self, owners: tuple[int, ...] | None = None, record: bool = True) -> SyncOutcome:
        """Moves the gradients, and notes what is synced. Every rank must call this.

        `owners` gives, for each parameter, the only rank that is to get its dense result. For
        `record`, see `books.note_sync`.
        """
        self._note_for_summary()
        if not self.parts:
            return self._finish(owners, record)
        with mesh.calling_in_parts(self.parts):
            outcomes = [sync._finish(owners, record) for sync in (self, *self.checked_parts)]
        inventory = self.local.inventory
        mesh.note_shared_batches(self.state, inventory, self.parts)
        order = named_parameters(inventory.scope)[0]
        report = Report._joined([outcome.report for outcome in outcomes], order)
        if any(sync.pending for sync in (self, *self.checked_parts)):
            books.note_report(inventory.parameters + inventory.dtensor_parameters(), report)
        return SyncOutcome(report, outcomes[0].factor)

    def _finish(self, owners: tuple[int, ...] | None, record: bool) -> SyncOutcome:
        state, merged, local, scaling = self.state, self.merged, self.local, self.scaling
        inventory, options = local.inventory, local.options
        nbytes = self._reduce(owners) if self.pending else 0
        nbytes += add_early_results(state, inventory, merged.overlap, scaling, local.overlap)
        self._fill_in_zeros()
        if inventory.shards:
            mesh.take_back_gradients(inventory)
        if inventory.buffers:
            self._move_buffers()
        plan_next_step(state, merged.overlap, options, scaling, local.overlap)

        report = Report(inventory.manifest, self.reduced, self.unused, nbytes, merged.weights.total)
        if merged.past.synced and not self.pending:  # Earlier calls have synced everything.
            return SyncOutcome(report, local.earlier_factor)
        factor = scaling.before(options.weight) * scaling.after
        books.note_report(inventory.parameters, report)
        books.note_sync(state, inventory, options, local.cause, merged.past, factor, record)
        return SyncOutcome(report, factor)

    def _note_for_summary(self) -> None:
        group, local, merged = self.state.group, self.local, self.merged
        results = [
            summary.SyncUsage(sync.local.inventory, sync.pending, sync.reduced, sync.unused)
            for sync in (self, *self.checked_parts)
            if sync.pending
        ]
        if results and (
            due := summary.count_sync(group, local.history, results, local.options.verify)
        ):
            ranks, grads = merged.weights.ranks, local.gradients.grads
            summary.compare_ranks(
                group,
                local.inventory,
                local.options,
                due,
                merged.for_summary,
                ranks,
                grads,
                self.held,
                self.reduced,
            )

    def _reduce(self, owners: tuple[int, ...] | None) -> int:
        merged, local = self.merged, self.local
        # Keep the gradients left over from a sharded step, so that the next step can raise on them.
        kept = merged.past.stale_shards & ~self.held.anywhere
        reduction = Reduction(
            self.state,
            local.inventory.with_plain_parameters(),
            local.gradients,
            local.options,
            self.held,
            self.pending & ~kept,
            self.scaling,
        )
        return reduction.run(
            self.runner, merged.formats, merged.usual, merged.without_grad, merged.inline, owners
        )

    def _fill_in_zeros(self) -> None:
        zeros = self.merged.past.zeroed_shards & self.pending & ~self.reduced
        if self.local.options.unused == "zeros":
            zeros |= self.unused
        if zeros and self.merged.weights.total:
            zero_gradients(self.local.inventory.with_plain_parameters(), zeros)

    def _move_buffers(self) -> None:
        merged, local = self.merged, self.local
        weights, weight = merged.weights, local.options.weight
        # Reuse the `weight`s of this step's earlier sync: a rank it left out must stay out.
        if merged.past.synced:
            weights, weight = merged.past.earlier_weights, local.earlier_factor
        sync_buffers(self.runner, local.inventory, local.options.buffers, weights, weight)


def agreed_scaling(
    state: GroupState, weights: Weights, options: Options, manifest: Manifest
) -> Scaling:
    """Like `scaling_of`, but marks its error as raised by all ranks, so the group stays usable."""
    try:
        return scaling_of(weights, options, manifest.grad_dtypes)
    except ValueError as error:
        raise state.group.on_all_ranks(error) from None
