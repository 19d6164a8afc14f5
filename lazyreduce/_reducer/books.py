"""What a sync asks of the ledger, and what it tells it."""

from typing import Annotated, NamedTuple

from .._options import Options
from . import explain
from .agreement import agree_on
from .edits import edited_since_backward, forget_writes
from .inventory import Inventory
from .ledger import Facts, Occasion, SyncRecord
from .records import indices_in, union
from .state import GroupState, all_states
from .step_hooks import follow_optimizers
from .unsynced import note_call


class Survey(NamedTuple):
    """What this rank knows of its gradients before a sync."""

    message: Facts  # For the other ranks.
    placeholders: int  # The mask of the zeros that lie in the place of another rank's shard.
    earlier_factor: float  # How many times this rank counted in what is synced already.


class Carried(NamedTuple):
    mask: Annotated[int, union]


def survey(
    state: GroupState, inventory: Inventory, options: Options, occasion: Occasion, held: int
) -> Survey:
    """Changes nothing. `held` is the mask of this rank's gradients that count."""
    group, takes_mean = state.group, options.takes_mean
    facts, zeros, factor = state.ledger.facts(
        inventory.parameters, occasion, takes_mean, group.rank
    )
    is_implicit = occasion is Occasion.STEP and held and group.size > 1
    if is_implicit and (edited := edited_since_backward(inventory)):
        facts = facts._replace(edited=edited)
    if not takes_mean:
        left = _summed_already(state, inventory, inventory.manifest.all_parameters & ~facts.synced)
        facts = facts._replace(carried=facts.carried | left)
    return Survey(facts, zeros, factor)


def holding_results(state: GroupState, inventory: Inventory, options: Options) -> int:
    """The mask of the gradients that hold an earlier result, which a sync must see in `.grad`."""
    facts = survey(state, inventory, options, Occasion.BACKWARD, 0).message
    return facts.carried | facts.spoiled | facts.synced


def refuse_misuse(state: GroupState, inventory: Inventory, options: Options, merged: Facts) -> None:
    """Raises on all ranks if a gradient would count twice, or was edited before this sync."""
    manifest, carried = inventory.manifest, merged.carried
    pending = manifest.all_parameters & ~merged.synced
    if not carried and not options.takes_mean and merged.synced_somewhere & pending:
        # Some ranks took these for finished, and so have not looked at the values.
        mine = Carried(state.ledger.carried(inventory.parameters, pending))
        carried = agree_on(state.group, "sync of changed gradients", {}, mine).mask
    if carried:
        message = explain.counted_twice(manifest.names(indices_in(carried)))
        raise state.group.on_all_ranks(RuntimeError(message))
    if edited := merged.edited & pending:
        message = explain.edited_before_sync(manifest.names(indices_in(edited)))
        raise state.group.on_all_ranks(RuntimeError(message))


def note_sync(
    state: GroupState,
    inventory: Inventory,
    options: Options,
    occasion: Occasion,
    merged: Facts,
    factor: float,
    record: bool,
) -> None:
    """Notes that the gradients are synced, and that this rank's counted `factor` times."""
    if record:
        state.ledger.record(inventory.parameters, SyncRecord(factor, options.takes_mean))
        if merged.spoiled:
            spoiled = [inventory.parameters[i] for i in indices_in(merged.spoiled)]
            state.ledger.record(spoiled, SyncRecord(factor, False, stepped=True, sharded=True))
    forget_writes(inventory.parameters)
    if not options.takes_mean and occasion is Occasion.TOLD:
        note_sums(state, inventory)
    note_replicas(state, inventory, options, is_sync=True)


def note_sums(state: GroupState, inventory: Inventory) -> None:
    """Keeps a sum that no wrapper's ledger knows of from being counted again."""
    state.sums.note(inventory)
    follow_optimizers()


def note_replicas(state: GroupState, inventory: Inventory, options: Options, is_sync: bool) -> None:
    """From now on, an optimizer's steps on these parameters are checked as `options` say."""
    note_call(state.group, inventory, options, is_sync=is_sync)
    if state.group.size > 1:
        follow_optimizers()


def _summed_already(state: GroupState, inventory: Inventory, among: int) -> int:
    """The mask of the gradients that hold a sum over this group, or over one with a common peer.

    Groups that have only this rank in common make a sum in stages: within a host, then across.
    """
    mask = 0
    for other in all_states():
        if other is state or (other.sums and len({*state.group.ranks} & {*other.group.ranks}) > 1):
            mask |= other.sums.left_in(inventory, among)
    return mask
