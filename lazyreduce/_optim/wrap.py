"""The entry point for a loop that would rather not mention syncing."""

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from .._options import SyncOptions, check_choice, check_number, parse
from .._reducer.agreement import Proposal, agree, checking
from .._reducer.inventory import Inventory, Scope, collect, parameters_of
from .._reducer.state import call
from .._replicas import copy_replica
from .._torch import all_norm_layers, never_compiled
from .shards import Shards, check_shardable
from .wrapper import WrappedOptimizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


@never_compiled
def wrap_optimizer(
    optimizer: Optimizer,
    model: nn.Module | None = None,
    *,
    max_grad_norm: float | None = None,
    shard: bool = False,
    per_parameter: bool = False,
    **options: "Unpack[SyncOptions]",
) -> WrappedOptimizer:
    """Broadcasts the parameters, and returns an optimizer whose `step()` syncs, clips and steps.

    Args:
        optimizer: Only its own parameters are reduced.
        model: Supplies names and buffers, and is broadcast whole. Without it, the running
            statistics are those of the norm layers whose weights the optimizer holds now.
        max_grad_norm: Clips the averaged gradients to this norm.
        shard: Each rank steps, and holds state for, only its share of the parameters.
        per_parameter: Vouches that the optimizer updates each parameter from that parameter's
            gradient and state alone. Sharding needs this for an optimizer that is not torch's own.
        **options: Those of `sync`.
    """
    with call("wrap_optimizer", options) as state:
        with checking(state.group, "wrap_optimizer"):
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"expected a torch optimizer, not {type(optimizer).__name__}.")
            if isinstance(optimizer, WrappedOptimizer):
                raise TypeError("this optimizer is wrapped already. Wrap it only once.")
            if model is not None and not isinstance(model, nn.Module):
                raise TypeError(f"model must be a module or None, not {type(model).__name__}.")
            if max_grad_norm is not None and max_grad_norm != float("inf"):
                max_grad_norm = check_number("max_grad_norm", max_grad_norm)
            if check_choice("shard", shard, (True, False)):
                check_shardable(
                    optimizer, check_choice("per_parameter", per_parameter, (True, False))
                )
            checked = parse(options)
            finds_norms = model is None and checked.buffers == "statistics" and state.group.size > 1
            scope = Scope((("", optimizer),), model, _norms_of(optimizer) if finds_norms else ())
        earlier = Shards.of(optimizer)

        def propose(ignored: frozenset[str]) -> Proposal[None, Inventory]:
            inventory = collect(state.manifests, scope, checked.without_buffers(), ignored)
            terms: dict[str, Any] = {"max_grad_norm": max_grad_norm, "shard": bool(shard)}
            # Ranks with different state would step differently.
            if not shard and (earlier is None or earlier.state_is_whole):
                entries = zip(inventory.manifest.specs, inventory.parameters)
                stateful = [spec.key for spec, p in entries if optimizer.state.get(p)]
                terms["parameters with optimizer state"] = stateful
            return Proposal("wrap_optimizer", terms, inventory, None, inventory)

        agree(state.group, "wrap_optimizer", propose)
        whole = scope if model is None else Scope((("", model), *scope.parts), model)
        copy_replica(state, whole, checked)
        shards = (earlier or Shards(optimizer)) if shard else None
        if shards:
            inventory, owners = shards.agree_on_owners(
                state, "wrap_optimizer", scope, checked, may_load_next=True
            )
            for i in [i for i, owner in owners.items() if owner != state.group.rank]:
                optimizer.state.pop(inventory.parameters[i], None)
            shards.state_is_whole = False
            shards.replicas.note_equal(inventory, range(len(inventory.parameters)))
    return WrappedOptimizer(optimizer, scope, checked, max_grad_norm, shards)


def _norms_of(optimizer: Optimizer) -> tuple[tuple[str, nn.Module], ...]:
    """The norm layers whose weights the optimizer holds, named by the position of that weight."""
    positions = {id(parameter): i for i, parameter in enumerate(parameters_of(optimizer))}
    found: dict[str, Any] = {}
    for norm in all_norm_layers():
        if norm.running_mean is not None and id(norm.weight) in positions:
            other = found.setdefault(f"norm of {positions[id(norm.weight)]}.", norm)
            if other.running_mean is not norm.running_mean:
                raise ValueError(
                    "two norm layers share a weight, so the ranks cannot match their running "
                    "statistics. Pass the model to wrap_optimizer too."
                )
    return tuple(found.items())
