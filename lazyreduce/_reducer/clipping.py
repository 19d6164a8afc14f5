"""`clip_grad_norm_`: clipping by the norm over all ranks, in which each value counts once.

A gradient that several ranks have is counted by the first of them. For a DTensor the placements say
which ranks those are, and otherwise the table says in which groups it was last synced.
"""

import functools
import math
from typing import Annotated, Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from .. import _torch
from .._comm.meshes import Ranks, ranks_along
from .._errors import abridge
from .._options import GroupArgument, check_number
from .agreement import agree_on, sharing_errors
from .gradients import as_coo, has_nonzero
from .identity import is_unchanged
from .inventory import Target, named_parameters, scope_of
from .mesh import placed_gradient
from .state import GroupState, call
from .table import ParameterRecord, record_of, records_of
from .values import add_across_ranks, device_of


class _UnsyncedMessage(NamedTuple):
    """The message by which a rank reports unsynced gradients, which would make the norm wrong."""

    names: Annotated[list[str], max]  # The replicated parameters whose gradient is not synced.
    is_all_unknown: Annotated[bool, all]  # No sync or broadcast was given any of the parameters.


@_torch.never_compiled
def clip_grad_norm_(target: Target, max_norm: float, *, group: GroupArgument = None) -> Tensor:
    """Clips the gradients of `target` by their norm over all ranks, and returns that norm.

    Call it on every rank, after the syncs. Each value counts once, whether all ranks have it, or a
    subgroup in which it was synced, or one rank alone, as with an excluded parameter or a shard of
    a DTensor. The norm is the same on all ranks.

    Args:
        target: A module, or anything else that `sync` takes.
        max_norm: With `math.inf`, the norm is only measured.
        group: The process group or the `DeviceMesh` of the ranks that see different data.
    """
    with call("clip_grad_norm_", {"group": group}) as state:
        with sharing_errors(state.group, "clip_grad_norm_"):
            if max_norm != math.inf:
                max_norm = check_number("max_norm", max_norm)
            shards = _torch.shards_behind_whole_tensors()
            names, tensors = named_parameters(scope_of(target), shards)
            named = {id(t): (name, t) for name, t in zip(names, tensors) if t.is_leaf}
            mine = _find_unsynced(list(named.values()))
        unsynced = agree_on(state.group, "clip_grad_norm_", {"max_norm": max_norm}, mine)
        if state.group.size > 1 and (unsynced.names or unsynced.is_all_unknown):
            message = (
                "clip_grad_norm_ was given gradients that no sync has seen; none was changed: "
                f"{', '.join(unsynced.names) or 'all of them'}. Call lazyreduce.sync(model), or a "
                "wrapped optimizer's sync(), before it. Pass that call a rank's own parameters in "
                "exclude=."
            )
            raise state.group.on_all_ranks(RuntimeError(message))
        return clip_by_norm(state, [], [tensor for _, tensor in named.values()], max_norm, "auto")


def _find_unsynced(named: list[tuple[str, Any]]) -> _UnsyncedMessage:
    records = records_of([parameter for _, parameter in named])
    names = [
        name
        for (name, parameter), record in zip(named, records)
        if parameter.grad is not None
        and not _has_been_synced(parameter, record)
        and record.call is not None
        and record.call.verify
        and has_nonzero(parameter.grad)
    ]
    return _UnsyncedMessage(
        abridge(names), bool(named) and not any(record.call for record in records)
    )


def _has_been_synced(parameter: Tensor, record: ParameterRecord) -> bool:
    """Whether a sync has come since the last step, or the gradient is as that step has left it."""
    if record.synced_at > record.stepped_at:
        return True
    grad = parameter.grad
    return record.synced_at > 0 and grad is not None and is_unchanged(grad, record.after_step)


def _equal_on(parameter: Tensor) -> frozenset[Ranks]:
    """Returns the groups whose ranks have this gradient too. Without any, it is this rank's own."""
    record = record_of(parameter)
    if _has_been_synced(parameter, record):
        return record.equal_on
    # A program may reduce the gradient of a broadcast parameter itself.
    group = record.call and record.call.group()
    return frozenset([tuple(group.ranks)] if group and group.size > 1 else [])


class _CountedGradients:
    """The gradients that this rank counts.

    A DTensor's mesh may reach beyond `state`'s group, as under tensor parallelism. Such a line of
    the mesh is an *outer* group: its ranks share a batch, and so have the same gradient for all
    that they do not split. `counted` sorts the gradients by the outer groups that split them.
    """

    def __init__(self, state: GroupState, norm_type: float) -> None:
        self.norm_type = norm_type
        self._ranks = ranks = {*state.group.ranks}
        own_rank = state.group.ranks[state.group.rank]
        self.counted: dict[tuple[Ranks, ...], list[Tensor]] = {(): []}
        self.outer_groups: dict[Ranks, dist.ProcessGroup] = {}
        self._lines = functools.cache(ranks_along)
        # A cached method would make a cycle, which would keep the gradients alive.
        self._is_first = functools.cache(lambda among: min(ranks.intersection(among)) == own_rank)

    def add(self, parameter: Any) -> None:
        """Counts the gradient if this rank is the first in each set of ranks that have a copy."""
        copies, split_over = [*_equal_on(parameter)], []
        if _torch.is_dtensor(parameter):
            parameter.grad, mesh = placed_gradient(parameter), parameter.device_mesh
            for dim, (line, placement) in enumerate(zip(self._lines(mesh), parameter.placements)):
                is_outer = not self._ranks.issuperset(line)
                if is_outer and line not in self.outer_groups:
                    self.outer_groups[line] = mesh.get_group(dim)
                if placement.is_replicate():
                    copies.append(line)
                elif is_outer:
                    split_over.append(line)
        counted = self.counted.setdefault(tuple(split_over), [])
        if parameter.grad is not None and all(map(self._is_first, copies)):
            counted.append(_torch.local(parameter.grad))


def _total_norm(
    state: GroupState, gradients: _CountedGradients, device: torch.device, transport: str
) -> Tensor:
    """Combines the ranks' norms within each outer group, and then within `state`'s group."""
    norm_type = gradients.norm_type
    norms = [_norm_of(grads, norm_type, device) for grads in gradients.counted.values()]
    if state.group.size == 1 and not gradients.outer_groups:
        return norms[0]
    own = torch.stack([norm.to(device, torch.float64) for norm in norms])
    # Smaller groups go first, since a group that contains another must see that one's total.
    for line, outer_group in sorted(gradients.outer_groups.items(), key=lambda item: len(item[0])):
        with call("clip", {"group": outer_group}) as outer:
            for i, split_over in enumerate(gradients.counted):
                if outer.group.rank and line not in split_over:
                    own[i].zero_()  # The first rank has the same gradients.
            own = _norms_over_ranks(outer, own, transport, norm_type)
    return _norms_over_ranks(state, own, transport, norm_type, together=True)


def _norm_of(grads: list[Tensor], norm_type: float, device: torch.device) -> Tensor:
    dense = [grad if grad.layout is torch.strided else as_coo(grad).values() for grad in grads]
    return get_total_norm(dense, norm_type) if dense else torch.zeros((), device=device)


def _norms_over_ranks(
    state: GroupState, own: Tensor, transport: str, norm_type: float, together: bool = False
) -> Tensor:
    """Combines each of the norms in `own` with the other ranks', or `together` all into one."""
    everyones = own.new_zeros(state.group.size, len(own))  # Adding zeros changes no bit.
    everyones[state.group.rank] = own
    add_across_ranks(state, everyones, transport)
    return cast(Tensor, torch.linalg.vector_norm(everyones, norm_type, None if together else 0))


def clip_by_norm(
    state: GroupState,
    synced: list[Tensor],
    others: list[Tensor],
    max_norm: float,
    transport: str,
    on_owners_only: bool = False,
    norm_type: float = 2.0,
) -> Tensor:
    """Clips these parameters' gradients, and returns their norm. Every rank must call this.

    The gradients of `synced` have just been synced in this group. So all its ranks have them, or
    with `on_owners_only` one rank has each. For `others`, the table says which ranks have them.
    """
    gradients = _CountedGradients(state, norm_type)
    # Only rank 0 measures replicated gradients, since each rank's norm might round differently.
    if on_owners_only or state.group.rank == 0:
        gradients.counted[()] += [grad for p in synced if (grad := p.grad) is not None]
    for parameter in others:
        gradients.add(parameter)
    parameters, doubles = synced + others, (torch.float64, torch.complex128)
    norm = _total_norm(state, gradients, device_of(parameters), transport)
    if norm.dtype is torch.float64 and not any(p.dtype in doubles for p in parameters):
        norm = norm.float()
    if dtensors := [parameter for parameter in others if _torch.is_dtensor(parameter)]:
        _clip_shards(dtensors, max_norm, norm)
        parameters = [parameter for parameter in parameters if not _torch.is_dtensor(parameter)]
    clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def _clip_shards(dtensors: list[Tensor], max_norm: float, norm: Tensor) -> None:
    """Clips as torch does, which refuses a mix of DTensors and plain tensors."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for dtensor in dtensors:
        if (grad := dtensor.grad) is not None:
            _torch.local(grad).mul_(factor.to(grad.device))
            increment_version(grad)  # So that an edit before a sync is noticed.
