"""DTensors, in a call whose `group` is the `DeviceMesh` of the ranks that see different data.

A DTensor's *replicas* are the ranks of the group that have the same coordinate in the tensor's own
mesh, and so hold the same shard. Its *sharers* are the ranks of the group that are in that mesh.
They have reached the shard's gradient already, through the model's own collectives.

The DTensors of one mesh make a `Part`, which is synced among its replicas just as plain tensors are
in the whole group. No gradient moves until the group and all its parts have agreed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._comm.meshes import Ranks, group_along, group_of, name_dimensions, ranks_along, ranks_in
from .._errors import MismatchError, abridge, name_ranks
from .._options import Options
from .agreement import Proposal, agree
from .identity import keys_of
from .inventory import Inventory
from .manifest import Entries
from .records import indices_in, joined, mask_at, mask_of
from .state import NO_OTHER_RANK, REPLICAS_ALONG, GroupState, call, state_of
from .table import records_of

Result = TypeVar("Result")

_FITTING_MESH = (
    "Pass as group= the mesh dimensions along which the ranks see different data, taken from the "
    "mesh that the model was parallelized with, as in group=mesh['dp']."
)


class _RankReport(NamedTuple):
    """What one rank tells the others. The masks are of the DTensors, in the order of their keys."""

    weight: float
    present: int  # They have a gradient.
    misplaced: int  # Their gradient has other placements, as when it is `Partial`.
    places: list[
        tuple[tuple[int, ...], int]
    ]  # For each part: the coordinate, and the first sharer.


class _RankReports(NamedTuple):
    by_rank: Annotated[list[Any], joined]


class _Sharding(NamedTuple):
    """What the DTensors of one part have in common."""

    mesh: DeviceMesh
    divisor: float  # What `fully_shard` has divided the sum of the sharers' gradients by, or 1.


@dataclass(slots=True)
class Part:
    """DTensors that have the same replicas, with the group and the options to sync them by."""

    state: GroupState
    inventory: Inventory
    options: Options
    mesh: DeviceMesh
    dimensions: str  # Along which the replicas lie, in words.
    source_for: dict[int, int]  # For each rank of the whole group: the replica among its sharers.


# Dividing DTensors into parts


def parts_of(state: GroupState, inventory: Inventory, options: Options, syncs: bool) -> list[Part]:
    """Divides the inventory's DTensors. Every rank must call this, and all raise if one does.

    `syncs` says that gradients are to be synced, and not only values copied or compared.
    """
    if (found := inventory.dtensors) is None:
        return []
    group, fully_sharded = state.group, _torch.fully_sharded_parameters()
    keys, count = found.keys, found.parameter_count
    entries = _select(found, sorted(range(len(keys)), key=lambda i: (i >= count, keys[i])))

    def propose(_: object) -> Proposal[_RankReports, dict[_Sharding, list[int]]]:
        members: dict[_Sharding, list[int]] = {}
        for i, (name, tensor) in enumerate(zip(entries.names, entries.tensors)):
            fsdp = fully_sharded.get(id(tensor))
            if syncs:
                _refuse_to_sync(name, fsdp, options)
            sharding = _Sharding(_mesh_of(tensor), fsdp.divisor if fsdp else 1)
            if sharding not in members:
                _refuse_misfit(name, sharding.mesh, fsdp, group.ranks)
            members.setdefault(sharding, []).append(i)
        report = _report(entries, list(members), group.ranks, options.weight)
        terms = {"DTensors by mesh": [(among, key.divisor) for key, among in members.items()]}
        return Proposal("a call on a mesh", terms, None, _RankReports([tuple(report)]), members)

    agreement = agree(group, "a call on a mesh", propose)
    reports = list(map(_RankReport._make, agreement.merged.by_rank))
    layouts = [
        _Layout(state, reports, number, sharding, entries, members)
        for number, (sharding, members) in enumerate(agreement.local.items())
    ]
    for layout in layouts:
        layout.check(options, syncs)
    # After a forward without backward, fully_shard would go on using the whole tensors it has.
    for fsdp in filter(None, map(fully_sharded.get, map(id, entries.tensors))):
        fsdp.reshard()
    return [layout.part(inventory, options, syncs) for layout in layouts]


def _mesh_of(dtensor: Any) -> DeviceMesh:
    return dtensor.device_mesh


def _select(entries: Entries, chosen: list[int]) -> Entries:
    names, keys, tensors, count = entries
    names, keys = [names[i] for i in chosen], [keys[i] for i in chosen]
    return Entries(names, keys, [tensors[i] for i in chosen], sum(i < count for i in chosen))


def _report(
    entries: Entries, shardings: list[_Sharding], ranks: list[int], weight: float
) -> _RankReport:
    parameters = entries.tensors[: entries.parameter_count]
    places = [
        (tuple(mesh.get_coordinate() or ()), min({*ranks_in(mesh)} & {*ranks}))
        for mesh, _ in shardings
    ]
    present = mask_of([parameter.grad is not None for parameter in parameters])
    return _RankReport(weight, present, mask_of(map(_is_misplaced, parameters)), places)


def _is_misplaced(parameter: Any) -> bool:
    return parameter.grad is not None and parameter.grad.placements != parameter.placements


def placed_gradient(parameter: Any) -> Any:
    """Returns the gradient with its parameter's placements. The ranks of its mesh must all ask."""
    grad = parameter.grad
    return grad.redistribute(placements=parameter.placements) if _is_misplaced(parameter) else grad


def _refuse_to_sync(name: str, fsdp: _torch.FullySharded | None, options: Options) -> None:
    if options.comm_hook is not None:
        raise TypeError(
            f"{name} is a DTensor, and a communication hook would reduce its shard with the wrong "
            "ranks. Leave the hook out. To halve the traffic, pass comm_dtype=."
        )
    if fsdp and not fsdp.divisor:
        raise RuntimeError(
            f"this torch does not tell what fully_shard divides the gradient of {name} by. Leave "
            "out set_reduce_scatter_divide_factor, and pass divisor= in its place."
        )
    if fsdp and fsdp.has_unreduced_gradient:
        raise RuntimeError(
            f"fully_shard still holds a gradient of {name} that it has not reduced. Call "
            "set_requires_gradient_sync(True) before the last backward, and sync after that."
        )


def _refuse_misfit(
    name: str, mesh: DeviceMesh, fsdp: _torch.FullySharded | None, ranks: list[int]
) -> None:
    """Raises unless each dimension of the tensor's mesh lies in the group, or runs across it."""
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in the mesh of {name}. Pass that in exclude=.")
    for dim, line in enumerate(ranks_along(mesh)):
        if 1 < len({*line} & {*ranks}) < len(line):
            raise ValueError(
                f"group does not fit the mesh of {name}: it has only some of the ranks along "
                f"{name_dimensions(mesh, [dim])}. {_FITTING_MESH}"
            )
    if fsdp and not {*ranks_in(fsdp.mesh)} <= {*ranks}:
        raise ValueError(
            f"group does not fit the mesh of {name}: fully_shard averages it along "
            f"{name_dimensions(fsdp.mesh)}, so the ranks there see different data too. "
            f"{_FITTING_MESH}"
        )


class _Layout:
    """Where the ranks of the group stand in one part's mesh. All ranks have the same reports."""

    def __init__(
        self,
        state: GroupState,
        reports: list[_RankReport],
        number: int,
        sharding: _Sharding,
        entries: Entries,
        members: list[int],
    ) -> None:
        self._state, self._sharding, self._members = state, sharding, members
        self._entries, self._all_names = _select(entries, members), entries.names
        self._reports = dict(zip(state.group.ranks, reports))
        self._places = {rank: report.places[number] for rank, report in self._reports.items()}
        self._replicas: dict[tuple[int, ...], list[int]] = {}  # By their coordinate.
        self._sharers: dict[int, list[int]] = {}  # By the first of them.
        for rank, (coordinate, first_sharer) in sorted(self._places.items()):
            self._replicas.setdefault(coordinate, []).append(rank)
            self._sharers.setdefault(first_sharer, []).append(rank)
        self._here = self._places[state.group.ranks[state.group.rank]]

    def check(self, options: Options, syncs: bool) -> None:
        """Raises the same error on all ranks, or on none."""
        name, on_all_ranks = self._entries.names[0], self._state.group.on_all_ranks
        if len(self._replicas) * len(self._sharers) != len(self._places):
            raise on_all_ranks(self._misfit("they do not all hold the same set of its shards"))
        for sharers in self._sharers.values() if syncs else ():
            reports = [self._reports[rank] for rank in sharers]
            if options.loss_reduction == "mean" and len({r.weight for r in reports}) > 1:
                message = (
                    f"{name_ranks(sharers)} have unequal weights, but have already added up their "
                    f"gradients of {name} as equals; no gradient was changed. Let each rank's loss "
                    "be the sum over its items, and pass loss_reduction='sum'."
                )
                raise on_all_ranks(ValueError(message))
            if odd := reduce(or_, [r.misplaced ^ reports[0].misplaced for r in reports]):
                names = ", ".join(abridge([self._all_names[i] for i in indices_in(odd)]))
                raise MismatchError(
                    f"only some of {name_ranks(sharers)} have a partial gradient of {names}; no "
                    "gradient was changed. The ranks that share a layer must all run it."
                )

    def _misfit(self, reason: str) -> ValueError:
        return ValueError(
            f"group does not fit the mesh of {self._entries.names[0]}, for "
            f"{name_ranks(self._places)}: {reason}. {_FITTING_MESH}"
        )

    def part(self, whole: Inventory, options: Options, syncs: bool) -> Part:
        replicas, mesh = tuple(self._replicas[self._here[0]]), self._sharding.mesh
        group: Any = NO_OTHER_RANK
        dimensions = name_dimensions(options.group)
        if len(replicas) == len(self._places):
            group = group_of(options.group)
        elif len(replicas) > 1:
            if (found := group_along(replicas, [options.group, mesh])) is None:
                raise self._misfit("its replicas lie along no dimensions of either mesh")
            group, dimensions = found
        state, options = state_of(group), replace(options, group=group, exclude=())
        in_order = state.group.ranks if len(replicas) > 1 else replicas
        sources = {self._places[rank][1]: i for i, rank in enumerate(in_order)}
        source_for = {i: sources[first] for i, (_, first) in enumerate(self._places.values())}
        inventory = self._inventory(state, whole, syncs)
        return Part(state, inventory, self._weighted(options), mesh, dimensions, source_for)

    def _weighted(self, options: Options) -> Options:
        """Returns the options under which the replicas' sum is the gradient of all ranks' data.

        A shard holds the gradients of all its sharers, so an idle rank's own weight must not drop
        it. It counts with the sharers' mean weight.
        """
        sharers, divided_by = self._sharers[self._here[1]], self._sharding.divisor
        weight = sum(self._reports[rank].weight for rank in sharers) / len(sharers)
        total = sum(report.weight for report in self._reports.values())
        if not total or (options.divisor is None and divided_by == len(sharers)):
            return replace(options, weight=weight)
        return replace(options, weight=weight, divisor=(options.divisor or total) / divided_by)

    def _inventory(self, state: GroupState, whole: Inventory, syncs: bool) -> Inventory:
        entries, count = self._entries, self._entries.parameter_count
        shards = [_as_parameter(tensor) for tensor in entries.tensors[:count]]
        if syncs:
            self._lend_gradients(shards)
        local = entries._replace(tensors=[*shards, *map(_torch.local, entries.tensors[count:])])
        manifest = state.manifests.recognise(local) or state.manifests.describe(local, True)
        # The entries are in the order of their keys, and so in the manifest's.
        parameters, buffers = entries.tensors[:count], local.tensors[count:]
        keys = keys_of(parameters)
        return Inventory(whole.scope, manifest, parameters, keys, buffers, [], {}, [], None, shards)

    def _lend_gradients(self, shards: list[Tensor]) -> None:
        """Gives each shard the local tensor of its DTensor's gradient.

        In one process a parameter has a gradient or has none. So if only other shards of it have
        one, as when no token has come to this rank's experts, this shard gets zeros.
        """

        def present_on(ranks: Sequence[int]) -> int:
            return reduce(or_, [self._reports[rank].present for rank in ranks], 0)

        counted = {
            rank
            for sharers in self._sharers.values()
            if any(self._reports[sharer].weight for sharer in sharers)
            for rank in sharers
        }
        replicas = [rank for rank in self._replicas[self._here[0]] if rank in counted]
        lacking = present_on(list(counted)) & ~present_on(replicas) & mask_at(self._members)
        for i, parameter, shard in zip(self._members, self._entries.tensors, shards):
            if (grad := placed_gradient(parameter)) is not None:
                shard.grad = _torch.local(grad)
            elif lacking >> i & 1:
                shard.grad = torch.zeros_like(shard, dtype=getattr(shard, "grad_dtype", None))


def _as_parameter(dtensor: Tensor) -> Tensor:
    """Returns a plain parameter on the memory of this rank's shard."""
    shard = nn.Parameter(_torch.local(dtensor).detach(), dtensor.requires_grad)
    if getattr(dtensor, "grad_dtype", shard.dtype) != shard.dtype:
        shard.grad_dtype = dtensor.grad_dtype
    return shard


# Working on parts


@contextmanager
def calling(parts: Sequence[Part]) -> Iterator[None]:
    """Inside, a rank that drops out releases its replicas in all parts, and not only in one."""
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(call("mesh", {}, part.options))
        yield


def in_each_part(
    state: GroupState, parts: Sequence[Part], work: Callable[[Part], Result]
) -> list[Result]:
    """Every rank must call this. If `work` raises among some replicas, the whole group raises."""
    if not parts:
        return []
    results, failure, reason = [], None, None
    with calling(parts):
        for part in parts:
            try:
                results.append(work(part))
            except Exception as error:  # The others of the next part are waiting, so go on.
                if part.state.group.size > 1 and not part.state.group.is_raised_by_all(error):
                    raise
                if failure is None:
                    failure, reason = error, f"{error}\n{REPLICAS_ALONG} {part.dimensions}."
        if reasons := state.group.failures(reason):
            raise MismatchError(reasons[min(reasons)]) from failure
    return results


def take_back_gradients(inventory: Inventory) -> None:
    """Gives a part's DTensors the gradients that the sync has left in their shards."""
    for parameter, shard in zip(inventory.parameters, inventory.shards or ()):
        if shard.grad is None:
            parameter.grad = None
        elif parameter.grad is None or _torch.local(parameter.grad) is not shard.grad:
            grad = torch.empty_like(parameter, dtype=shard.grad.dtype)
            _torch.local(grad).copy_(shard.grad)
            parameter.grad = grad


def note_shared_batches(state: GroupState, inventory: Inventory, parts: Sequence[Part]) -> None:
    """Notes, for clipping, which ranks beyond the group have the same gradients as this one.

    The ranks of a DTensor's mesh that are not in the group share this rank's batch. So they have
    the same gradient for all that they do not split among them.
    """
    ranks = {*state.group.ranks}
    lines: set[Ranks] = {
        line for part in parts for line in ranks_along(part.mesh) if not {*line} <= ranks
    }
    splits = [(inventory, ()), *((part.inventory, ranks_in(part.mesh)) for part in parts)]
    for synced, split_among in splits if lines else ():
        equal = {line for line in lines if len({*line} & {*split_among}) <= 1}
        for record in records_of(synced.parameters):
            record.equal_on |= equal
