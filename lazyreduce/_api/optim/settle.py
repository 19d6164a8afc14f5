"""Syncs, before a step, exactly those gradients that are not synced yet."""

from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from torch import Tensor

from ..._options import Options
from ..._pipeline.agree.agreement import Proposal, agree, checking
from ..._pipeline.collect.inventory import Inventory, Scope, collect
from ..._pipeline.ledger import Receipt, count_backward_passes
from ..._pipeline.masks import indices_in, mask_of, union
from ..._pipeline.state import GroupState
from ..._pipeline.steps import synchronize
from .shards import Shards

_UNSCALED_TOO_EARLY = (
    "scaler.unscale_ ran before the gradients were synced, so it checked, and you may have "
    "clipped, this rank's gradients alone. Call optimizer.sync() before it, or leave both to "
    "wrap_optimizer(max_grad_norm=...)."
)
_CHANGED_AFTER_SUM = (
    "a backward pass ran, or a .grad was replaced, after a sync with loss_reduction='sum' or a "
    "divisor; another sync would count the earlier part again. Sync once, after the last "
    "backward, or call optimizer.zero_grad() to start afresh."
)
_LEFT_OVER = (
    "gradients are left from the last step. With shard=True, loss_reduction='sum' or a divisor "
    "they cannot be reduced again. Call optimizer.zero_grad() after each step, and give each "
    "parameter to one optimizer only."
)


class Settled(NamedTuple):
    inventory: Inventory
    factor: float  # How many times this rank's gradient counted.
    owners: tuple[int, ...] | None


class _Notice(NamedTuple):
    synced: int
    unchanged: int  # Since that sync.
    summed: int  # By a sync that was not a mean.
    present: int
    left_over: bool  # From the last step.
    shows_zeroing: bool
    shards: Any


def settle(
    session: GroupState,
    scope: Scope,
    options: Options,
    parameters: list[Tensor],
    shards: Shards | None,
    unscaled: bool,
) -> Settled:
    book = session.receipts
    receipts = book.find(parameters)
    if receipts or shards:
        settled = _settle_in_parts(session, scope, options, receipts, shards, unscaled)
        book.discard(parameters)
        return settled
    if unscaled:
        with checking(session.group, "step"):
            raise RuntimeError(_UNSCALED_TOO_EARLY)
    outcome = synchronize(session, scope, options, leave_receipt=False)
    return Settled(outcome.inventory, outcome.factor, None)


def _settle_in_parts(
    session: GroupState,
    scope: Scope,
    options: Options,
    receipts: dict[int, Receipt],
    shards: Shards | None,
    unscaled: bool,
) -> Settled:
    def propose(hidden: frozenset[str]) -> Proposal[Inventory]:
        inventory = collect(scope, options.exclude, False, hidden)
        terms = {
            **options.terms(),
            "scaler.unscale_": unscaled,
            **(shards.terms() if shards else {}),
        }
        notice = _notice(inventory, receipts, shards)
        return Proposal(terms, inventory, tuple(notice), inventory)

    agreement = agree(session.group, "step", propose)
    inventory, notices = agreement.local, [_Notice(*notice) for notice in agreement.notices]
    synced, present = union(n.synced for n in notices), union(n.present for n in notices)
    changed = synced & ~reduce(and_, (n.unchanged for n in notices))
    fresh = ((1 << len(inventory.parameters)) - 1) & ~synced
    if unscaled and fresh & present:
        raise session.group.on_all_ranks(RuntimeError(_UNSCALED_TOO_EARLY))
    if changed & union(n.summed for n in notices):
        raise session.group.on_all_ranks(RuntimeError(_CHANGED_AFTER_SUM))
    if any(n.left_over for n in notices) and not any(n.shows_zeroing for n in notices):
        raise session.group.on_all_ranks(RuntimeError(_LEFT_OVER))

    owners = None
    if shards:
        owners = shards.assign(inventory, [n.shards for n in notices], present, options)

    def sync_part(mask: int, part_options: Options) -> float:
        members = [(id(inventory.parameters[i]), i) for i in indices_in(mask)]
        return synchronize(
            session,
            replace(scope, only=dict(members)),
            part_options,
            owners={identity: owners[i] for identity, i in members} if owners else None,
            leave_receipt=False,
        ).factor

    if not synced:
        return Settled(inventory, sync_part(fresh, options), owners)
    factor = next((r.stamp.factor for r in receipts.values() if r.is_open), 1 / session.group.size)
    if options.buffers:  # By the weights of the earlier sync, which may have left a rank out.
        sync_part(0, replace(options, weight=factor))
    if fresh:
        sync_part(fresh, replace(options, buffers=None))
    if changed:
        # A plain mean leaves the part that is already averaged as it is.
        plain = replace(options, weight=1.0, loss_reduction="mean", divisor=None, buffers=None)
        factor = sync_part(changed, plain)
    return Settled(inventory, factor, owners)


def _notice(inventory: Inventory, receipts: dict[int, Receipt], shards: Shards | None) -> _Notice:
    passes = count_backward_passes() if receipts else 0
    entries = [(receipts.get(id(parameter)), parameter) for parameter in inventory.parameters]
    synced = mask_of(r is not None and r.is_open for r, _ in entries)
    left_over = [(r, p.grad) for r, p in entries if r is not None and r.is_left_over(p)]
    return _Notice(
        synced,
        synced and mask_of(r is not None and r.holds_for(p, passes) for r, p in entries),
        synced and synced & mask_of(r is not None and not r.stamp.took_mean for r, _ in entries),
        mask_of(parameter.grad is not None for _, parameter in entries),
        bool(left_over),
        any(receipt.shows_zeroing(grad, passes) for receipt, grad in left_over),
        shards.notice(inventory) if shards else None,
    )
