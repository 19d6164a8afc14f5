"""Converts a sharded optimizer's state to and from the plain optimizer's `state_dict`."""

import io
from collections import defaultdict
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._comm.group import gather_bytes
from .._errors import abridge
from .._options import Options
from .._reducer.agreement import agree_on, raise_if_any_failed
from .._reducer.inventory import Scope, collect, parameters_of
from .._reducer.plan import assign_owners
from .._reducer.records import Holders, mask_of
from .._reducer.state import GroupState
from .shards import Shards


class _ExcludedState(NamedTuple):
    is_beyond_first_rank: Annotated[bool, any]  # Another rank has state for excluded parameters.


def refuse_to_drop_state(state: GroupState, optimizer: Optimizer, excluded: list[Tensor]) -> None:
    """Raises if a rank but the first has state for an excluded parameter. Every rank must call it.

    A `state_dict` has room for only one rank's state for each parameter.
    """
    mine = _ExcludedState(state.group.rank > 0 and any(map(optimizer.state.get, excluded)))
    if agree_on(state.group, "full_state_dict", {}, mine).is_beyond_first_rank:
        error = RuntimeError(
            "full_state_dict() would lose the state that all ranks but the first hold for the "
            "parameters in exclude=. Give those an optimizer of their own, and save its "
            "state_dict() on each rank. Without shard=True, each rank can save this one's instead."
        )
        raise state.group.on_all_ranks(error)


def gather_state(
    state: GroupState, shards: Shards, scope: Scope, options: Options
) -> dict[str, Any] | None:
    """Returns the whole `state_dict`, on the CPU, to the first rank. No other receives anything."""
    optimizer, rank = shards.optimizer, state.group.rank
    inventory, owners = shards.agree_on_owners(state, "full_state_dict", scope, options)
    parameters, local = inventory.parameters, optimizer.state
    mine = {i: local[parameters[i]] for i, owner in owners.items() if owner == rank != 0}
    share, failure = _serialize(mine), None
    if objects := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(share)):
        failure = TypeError(
            f"the optimizer's state holds {', '.join(abridge(sorted(objects)))}, and the first "
            "rank takes only tensors and plain values from the others. If you trust those classes, "
            "pass them to torch.serialization.add_safe_globals on every rank."
        )
    raise_if_any_failed(state.group, "full_state_dict", failure)
    shares = gather_bytes(state.group, share)
    if rank != 0:
        return None
    gathered = {}
    while shares:
        gathered.update(
            {parameters[i]: own for i, own in _deserialize(shares.pop(), is_own=False).items()}
        )
    whole: defaultdict[Tensor, Any] = defaultdict(dict)
    for key in dict.fromkeys([*parameters_of(optimizer), *local]):
        if key in gathered:
            whole[key] = gathered[key]
        elif key in local:
            whole[key] = on_cpu(local[key])
    was_whole, optimizer.state, shards.state_is_whole = shards.state_is_whole, whole, True
    try:
        return optimizer.state_dict()
    finally:
        optimizer.state, shards.state_is_whole = local, was_whole


def load_share(
    state: GroupState, shards: Shards, scope: Scope, options: Options, state_dict: dict[str, Any]
) -> None:
    """Loads this rank's share. All ranks divide the state alike, so they need not communicate."""
    inventory = collect(state.manifests, scope, options.without_buffers())
    saved_keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    key_of = dict(zip(map(id, parameters_of(shards.optimizer)), saved_keys))
    keys = [key_of.get(id(parameter)) for parameter in inventory.parameters]
    share = dict(state_dict["state"])
    stateful = mask_of(key in share for key in keys)
    owners = assign_owners(inventory.manifest, state.group.size, Holders.of(0, 0), stateful)
    for key, owner in zip(keys, owners):
        if owner != state.group.rank:
            share.pop(key, None)
    shards.optimizer.load_state_dict({**state_dict, "state": share})
    shards.loaded(state, inventory, mask_of(bool(state_dict["state"].get(key)) for key in keys))


def on_cpu(state: Any) -> Any:
    """Returns a copy on the CPU that shares nothing with the live state."""
    return _deserialize(_serialize(state), is_own=True)


def _serialize(state: Any) -> memoryview:
    stream = io.BytesIO()
    torch.save(state, stream)
    return stream.getbuffer()


def _deserialize(data: memoryview | bytearray, *, is_own: bool) -> Any:
    """Loads bytes onto the CPU. Another rank's may hold only plain values: pickles run code."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not is_own)
