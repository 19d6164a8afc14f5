"""One sync from start to end: collect, agree, check, reduce. All entry points come here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._errors import MismatchError
from .._options import Options
from . import ledger
from .agree import explain
from .agree.agreement import Proposal, agree
from .collect.gradients import LocalGradients, survey, zero_gradients
from .collect.inventory import Inventory, Scope, collect
from .masks import mask_of, union
from .pack import inline
from .pack.buckets import BucketRunner
from .pack.buffers import mention_running_statistics, sync_buffers
from .pack.reduce import Reduction
from .pack.values import Copier
from .plan import scaling_of
from .report import Report
from .state import GroupState


class Notice(NamedTuple):
    """What a rank tells the others. It travels as a plain tuple."""

    weight: float
    held: int  # The gradients that count.
    idle: int  # The trainable parameters without one.
    formats: dict[int, tuple[Any, ...]]
    unverified: tuple[int, int]
    offer: bytes | None


class Outcome(NamedTuple):
    report: Report
    inventory: Inventory
    factor: float  # How many times this rank's gradient counted.


def synchronize(
    session: GroupState,
    scope: Scope,
    options: Options,
    *,
    owners: Mapping[int, int] | None = None,
    leave_receipt: bool = True,
) -> Outcome:
    """`owners` maps a parameter's id to the rank that needs it."""
    agreement = agree(
        session.group, "sync", lambda hidden: _propose(session, scope, options, hidden)
    )
    inventory, local = agreement.local
    manifest, memory = inventory.manifest, session
    weights, held, idle, formats, unverified, offers = map(list, zip(*agreement.notices))
    scaling = scaling_of(weights, options.loss_reduction, options.divisor)
    reduced = union(held)
    unused = union(idle) & ~reduced

    if memory.verified.check(session.group, inventory, set(unverified)) and options.buffers is None:
        mention_running_statistics(inventory.scope)
    report = Report(manifest, reduced, unused, 0, scaling.total_weight)
    if unused and options.unused == "error" and scaling.total_weight:
        raise MismatchError(explain.unused_parameters(report.unused))
    rides = inline.can_land(held, reduced, offers)
    seat = inline.seat_for(session, manifest, reduced, options) if rides else None
    device_types = manifest.device_types if inventory.buffers or not seat else []
    runner = BucketRunner(session, device_types, options.transport, agreement.same_strides)

    # Nothing has changed up to here.
    reduction = Reduction(inventory, local, options, session.group.rank, held, formats, scaling)
    if seat:
        seat.land(offers, scaling, reduction.make_writable(reduced, {}, None))
        report.payload_bytes = seat.nbytes
    else:
        ordered = owners and tuple(owners.get(id(p), 0) for p in inventory.parameters)
        report.payload_bytes = reduction.run(runner, ordered or None)
    if unused and options.unused == "zeros" and scaling.total_weight:
        zero_gradients(inventory, unused)
    if options.buffers and inventory.buffers and scaling.total_weight:
        sync_buffers(
            Copier(session, runner, options.bucket_mb), inventory, options.buffers, weights
        )

    factor = scaling.before[session.group.rank] * scaling.after
    if leave_receipt and ledger.readers:
        memory.receipts.record(inventory.parameters, options.takes_mean, factor)
    return Outcome(report, inventory, factor)


def _propose(
    session: GroupState, scope: Scope, options: Options, hidden: frozenset[str]
) -> Proposal[tuple[Inventory, LocalGradients]]:
    inventory = collect(scope, options.exclude, options.buffers is not None, hidden)
    if "cuda" in inventory.manifest.device_types and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "sync cannot be captured in a CUDA graph, since it decides anew in each step what to "
            "send. Capture forward and backward, and call sync after the replay."
        )
    local = survey(inventory)
    held = local.present if options.weight else 0
    idle = 0
    if held.bit_count() < len(inventory.parameters):
        idle = mask_of([parameter.requires_grad for parameter in inventory.parameters]) & ~held
    verifies = options.verify and session.group.size > 1
    notice = Notice(
        options.weight,
        held,
        idle,
        local.formats if held else {},
        session.verified.notice(inventory) if verifies else (0, 0),
        inline.offer(session, inventory.manifest, local, options) if held else None,
    )
    return Proposal(options.terms(), inventory, tuple(notice), (inventory, local))
