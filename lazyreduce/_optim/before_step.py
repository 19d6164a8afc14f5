"""Syncs, before a step, exactly those gradients that are not synced yet."""

from typing import Annotated, Any, NamedTuple

from .._options import Options
from .._reducer.agreement import Proposal, agree
from .._reducer.inventory import Inventory, Scope, collect
from .._reducer.ledger import Occasion, SyncRecord
from .._reducer.state import GroupState
from .._reducer.steps import PreparedSync, SyncMessage, finish_sync, propose_sync
from .._reducer.values import average_loss, device_of, is_number
from .sharded_replicas import ReplicaMessage
from .shards import Shards, StateMessage

_UNSCALED_TOO_EARLY = (
    "scaler.unscale_ ran before the gradients were synced, so it checked, and you may have "
    "clipped, this rank's gradients alone. Call optimizer.sync() before it, or leave both to "
    "wrap_optimizer(max_grad_norm=...)."
)


class Step(NamedTuple):
    """All of it chooses collectives, so it must be the same on every rank."""

    closure: bool
    scaler: bool
    unscaled: bool
    max_grad_norm: float | None


class _StepMessage(NamedTuple):
    has_loss: Annotated[bool, any]
    unscaled_too_early: Annotated[bool, any]
    state: StateMessage | None
    replicas: ReplicaMessage | None


def sync_before_step(
    state: GroupState,
    scope: Scope,
    options: Options,
    step: Step,
    shards: Shards | None,
    loss: Any,
    remember: bool,
) -> tuple[Inventory, Any]:
    """Also returns `loss`, averaged as the gradients were."""

    def propose(ignored: frozenset[str]) -> Proposal[SyncMessage, PreparedSync]:
        inventory = collect(state.manifests, scope, options, ignored)
        too_early = step.unscaled and bool(state.ledger.with_local_gradients(inventory.parameters))
        extra = _StepMessage(
            is_number(loss),
            too_early,
            shards.message(state, inventory) if shards else None,
            shards.replicas.message(shards.optimizer, inventory, options) if shards else None,
        )
        proposal = propose_sync(state, inventory, options, Occasion.STEP, extra=extra)
        proposal.operation = "step"
        proposal.terms.update(zip(Step._fields, step), **(shards.terms() if shards else {}))
        return proposal

    agreement = agree(state.group, "step", propose)
    notice, inventory = agreement.merged, agreement.local.inventory
    if notice.extra.unscaled_too_early:
        raise state.group.on_all_ranks(RuntimeError(_UNSCALED_TOO_EARLY))
    owners = None
    if shards:
        wanted = notice.real | notice.idle if options.unused == "zeros" else notice.real
        merged = notice.extra.replicas
        shards.replicas.compare(state, shards.optimizer, inventory, options, merged, wanted)
        owners = shards.assign(state, inventory, notice.extra.state, wanted)
    factor = finish_sync(state, agreement, owners, record=False).factor
    if shards and owners is not None:
        shards.keep_own(state.group.rank, inventory, owners, agreement.same_strides)
    record = SyncRecord(factor, options.takes_mean, stepped=True, sharded=shards is not None)
    state.ledger.stepped(inventory.parameters, record, remember)
    if notice.extra.has_loss:
        loss = average_loss(state, loss, factor, device_of(inventory.parameters), options.transport)
    return inventory, loss
