"""DTensors, in a call whose `group` is the `DeviceMesh` of the ranks that see different data.

For a DTensor, this rank's *replicas* are the ranks of the group that hold the same shard: they
have the same coordinate, each in its own mesh. This rank's *sharers* are the ranks of the group
that are in its mesh. The model's own collectives have already added their gradients into the shard.
Sharers along a dimension that is `Replicate` hold the same values too, and are compared as well.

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
from .agreement import Proposal, agree, agree_on, sharing_errors
from .identity import keys_of
from .inventory import Inventory, Scope
from .manifest import Entries
from .records import indices_in, joined, mask_at, mask_of
from .state import NO_OTHER_RANK, REPLICAS_ALONG, GroupState, call, state_of
from .table import records_of

Result = TypeVar("Result")

_COMPARISON = "a comparison of replicas"
_LOCAL_GRADIENTS = (
    " If the model calls to_local() on a replicated DTensor, and the ranks see different data, "
    "pass it grad_placements=[Partial()]."
)


class _Sharding(NamedTuple):
    """What the DTensors of one part have in common."""

    mesh: DeviceMesh
    divisor: float  # What `fully_shard` has divided the sum of the sharers' gradients by, or 1.
    copied_along: tuple[int, ...]  # The dimensions along which sharers hold the same values.


class _RankReport(NamedTuple):
    """What one rank tells the others. The masks are of the DTensors, in the order of their keys."""

    weight: float
    present: int  # Those with a gradient.
    misplaced: int  # Those whose gradient has other placements than they do, such as `Partial`.
    coordinates: list[tuple[int, ...]]  # This rank's coordinate in each part's mesh.
    first_sharers: list[int]  # For each part, the lowest global rank among this rank's sharers.


class _RankReports(NamedTuple):
    by_rank: Annotated[list[Any], joined]


@dataclass(slots=True)
class Part:
    """DTensors that have the same replicas, with the group and the options to sync them by."""

    state: GroupState
    inventory: Inventory
    options: Options
    mesh: DeviceMesh
    note: str  # Ends an error's message, and says along which dimensions the replicas lie.
    # For each rank of the whole group as a broadcast's source: the rank of this part to copy from.
    source_for: list[int]


# Dividing DTensors into parts. Every rank must call these functions, and all raise if one does.


def parts_of_values(state: GroupState, inventory: Inventory, options: Options) -> list[Part]:
    """Returns the parts in which to copy or compare values: all ranks that hold the same shard."""
    return [layout.part_of_values() for layout in _agree(state, inventory, options, syncs=False)]


def parts_of_gradients(state: GroupState, inventory: Inventory, options: Options) -> list[Part]:
    """Returns the parts in which to sync gradients, or raises if those cannot be made right."""
    layouts = _agree(state, inventory, options, syncs=True)
    for layout in layouts:
        layout.check_sharers()
    if options.verify:
        copied = [layout.part_of_values() for layout in layouts if layout.sharding.copied_along]
        in_each_part(state, copied, _watch_copies)
    return [layout.part_of_gradients() for layout in layouts]


def _watch_copies(part: Part) -> None:
    """Looks for drift between sharers. Only the model keeps their copies equal, and it may fail."""
    replicas, inventory, verify = part.state.replicas, part.inventory, part.options.verify
    proposal = Proposal(_COMPARISON, {}, inventory, replicas.message(inventory, verify))
    merged = agree(part.state.group, proposal).merged
    everything = inventory.manifest.all_parameters
    replicas.compare(inventory, merged, everything, everything, verify)


def _agree(
    state: GroupState, whole: Inventory, options: Options, syncs: bool
) -> list["_PartLayout"]:
    """Sorts the DTensors by their sharding, and tells every rank where the others stand."""
    if (found := whole.dtensors) is None:
        return []
    ranks, fully_sharded = {*state.group.ranks}, _torch.fully_sharded_parameters()
    keys, count = found.keys, found.parameter_count
    entries = _select(found, sorted(range(len(keys)), key=lambda i: (i >= count, keys[i])))
    dtensors: list[Any] = entries.tensors
    with sharing_errors(state.group, "a call on a mesh"):
        members: dict[_Sharding, list[int]] = {}
        shared: dict[DeviceMesh, list[int]] = {}
        for i, (name, dtensor) in enumerate(zip(entries.names, dtensors)):
            mesh, fsdp = dtensor.device_mesh, fully_sharded.get(id(dtensor))
            if syncs:
                _refuse_to_sync(name, fsdp, options)
            if mesh not in shared:
                shared[mesh] = _shared_dimensions(name, mesh, ranks)
            copied_along = tuple(d for d in shared[mesh] if dtensor.placements[d].is_replicate())
            sharding = _Sharding(mesh, fsdp.divisor if fsdp else 1, copied_along)
            if fsdp and sharding not in members:
                _refuse_outer_average(name, fsdp.mesh, ranks)
            members.setdefault(sharding, []).append(i)
        report = _RankReport(
            options.weight,
            mask_of([parameter.grad is not None for parameter in dtensors[:count]]),
            mask_of(map(_is_misplaced, dtensors[:count])),
            [tuple(sharding.mesh.get_coordinate() or ()) for sharding in members],
            [min(ranks.intersection(ranks_in(sharding.mesh))) for sharding in members],
        )
    terms = {"DTensors by mesh": [(among, key.divisor) for key, among in members.items()]}
    merged = agree_on(state.group, "a call on a mesh", terms, _RankReports([tuple(report)]))
    reports = dict(zip(state.group.ranks, map(_RankReport._make, merged.by_rank)))
    # After a forward without backward, fully_shard would go on using its stale unsharded copies.
    for fsdp in filter(None, map(fully_sharded.get, map(id, dtensors))):
        fsdp.reshard()
    shared_by_parts = _MeshCall(state, whole.scope, options, entries, reports)
    return [
        _PartLayout(shared_by_parts, number, sharding, among)
        for number, (sharding, among) in enumerate(members.items())
    ]


def _select(entries: Entries, chosen: list[int]) -> Entries:
    names, keys, tensors, count = entries
    names, keys = [names[i] for i in chosen], [keys[i] for i in chosen]
    return Entries(names, keys, [tensors[i] for i in chosen], sum(i < count for i in chosen))


def _is_misplaced(parameter: Any) -> bool:
    return parameter.grad is not None and parameter.grad.placements != parameter.placements


def placed_gradient(parameter: Any) -> Any:
    """Returns the gradient in its parameter's placements. All ranks of its mesh must call this."""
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
            f"lazyreduce cannot tell what fully_shard has divided the gradient of {name} by. Do "
            "not set its divide factor; pass divisor= in its place."
        )
    if fsdp and fsdp.has_unreduced_gradient:
        raise RuntimeError(
            f"fully_shard still holds a gradient of {name} that it has not reduced. Call "
            "set_requires_gradient_sync(True) before the last backward, and sync after that."
        )


def _shared_dimensions(name: str, mesh: DeviceMesh, ranks: set[int]) -> list[int]:
    """Returns the mesh's dimensions that lie in the group. Raises if one does so only in part."""
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in the mesh of {name}. Pass that in exclude=.")
    lines = ranks_along(mesh)
    shared = [dim for dim, line in enumerate(lines) if len(ranks.intersection(line)) > 1]
    if odd := [dim for dim in shared if not ranks.issuperset(lines[dim])]:
        raise _bad_group(name, f"it has only some of the ranks along {name_dimensions(mesh, odd)}")
    return shared


def _refuse_outer_average(name: str, averaged_in: DeviceMesh, ranks: set[int]) -> None:
    """Raises if `fully_shard` averages the gradient over ranks that are outside the group."""
    if not ranks.issuperset(ranks_in(averaged_in)):
        along = name_dimensions(averaged_in)
        reason = f"fully_shard averages it along {along}, so the ranks there see different data too"
        raise _bad_group(name, reason)


def _bad_group(name: str, reason: str) -> ValueError:
    return ValueError(
        f"group does not fit the mesh of {name}: {reason}. Pass as group= the mesh dimensions "
        "along which the ranks see different data, taken from the mesh that the model was "
        "parallelized with, as in group=mesh['dp']."
    )


class _MeshCall(NamedTuple):
    """What all parts of one call have in common."""

    state: GroupState
    scope: Scope
    options: Options
    entries: Entries  # All DTensors, in the order of their keys.
    reports: dict[int, _RankReport]  # By global rank. Every rank has the same.


class _PartLayout:
    """Where the group's ranks stand in one part's mesh. All ranks here are global ranks."""

    def __init__(
        self, call: _MeshCall, number: int, sharding: _Sharding, members: list[int]
    ) -> None:
        """`members` are the part's positions in `call.entries`."""
        self._call, self.sharding, self._members = call, sharding, members
        self._entries, self._reports = _select(call.entries, members), call.reports
        self._rank = call.state.group.ranks[call.state.group.rank]
        self._coordinate = {r: report.coordinates[number] for r, report in call.reports.items()}
        self._first_sharer = {r: report.first_sharers[number] for r, report in call.reports.items()}
        self._sharers: dict[int, list[int]] = {}  # By the first of them.
        for rank, first in sorted(self._first_sharer.items()):
            self._sharers.setdefault(first, []).append(rank)
        if len({*self._coordinate.values()}) * len(self._sharers) != len(call.reports):
            reason = f"{name_ranks(call.reports)} do not all hold the same set of its shards"
            raise call.state.group.on_all_ranks(_bad_group(self._entries.names[0], reason))

    def check_sharers(self) -> None:
        """Raises if any sharers have mixed their gradients in a way that cannot be undone."""
        state, _, options, entries, _ = self._call
        for sharers in self._sharers.values():
            reports = [self._reports[rank] for rank in sharers]
            if options.loss_reduction == "mean" and len({r.weight for r in reports}) > 1:
                message = (
                    f"{name_ranks(sharers)} have unequal weights, but have already added up their "
                    f"gradients of {self._entries.names[0]} as equals; no gradient was changed. "
                    "Let each rank's loss be the sum over its items, and pass loss_reduction='sum'."
                )
                raise state.group.on_all_ranks(ValueError(message))
            if odd := reduce(or_, [r.misplaced ^ reports[0].misplaced for r in reports]):
                names = ", ".join(abridge([entries.names[i] for i in indices_in(odd)]))
                raise MismatchError(
                    f"only some of {name_ranks(sharers)} have a partial gradient of {names}; no "
                    "gradient was changed. The ranks that share a layer must all run it."
                )

    def part_of_values(self) -> Part:
        part = self._part(self.sharding.copied_along)
        if self.sharding.copied_along:
            part.note += _LOCAL_GRADIENTS
        return part

    def part_of_gradients(self) -> Part:
        part = self._part(())
        self._lend_gradients(part.inventory.shards or [])
        return part

    def _replicas(self, copied_along: tuple[int, ...]) -> Ranks:
        """Returns the ranks whose coordinate differs from ours only in these dimensions."""
        here = self._coordinate[self._rank]
        fixed = [dim for dim in range(len(here)) if dim not in copied_along]
        places = sorted(self._coordinate.items())
        return tuple(rank for rank, there in places if all(there[d] == here[d] for d in fixed))

    def _part(self, copied_along: tuple[int, ...]) -> Part:
        replicas, mesh = self._replicas(copied_along), self.sharding.mesh
        whole_mesh: Any = self._call.options.group
        group: Any = NO_OTHER_RANK
        dimensions = name_dimensions(whole_mesh)
        if len(replicas) == len(self._reports):
            group = group_of(whole_mesh)
        elif len(replicas) > 1:
            if (found := group_along(replicas, [whole_mesh, mesh])) is None:
                reason = "its replicas lie along no dimensions of either mesh"
                raise _bad_group(self._entries.names[0], reason)
            group, dimensions = found

        def position(rank: int) -> tuple[int, ...]:
            """Tells the replicas apart. Ranks that differ only in their shard have the same."""
            return self._first_sharer[rank], *(self._coordinate[rank][d] for d in copied_along)

        state = state_of(group)
        in_order = state.group.ranks if len(replicas) > 1 else replicas
        sources = {position(rank): i for i, rank in enumerate(in_order)}
        source_for = [sources[position(rank)] for rank in self._reports]
        options = self._weighted(replace(self._call.options, group=group, exclude=()))
        note = f"{REPLICAS_ALONG} {dimensions}."
        return Part(state, self._inventory(state), options, mesh, note, source_for)

    def _weighted(self, options: Options) -> Options:
        """Returns the options under which the replicas' sum is the gradient of all ranks' data.

        A shard holds the gradients of all its sharers, so it must count even on a rank with
        `weight=0`. It counts with the sharers' mean `weight`. The divisor makes up for
        `fully_shard`'s own.
        """
        sharers, divided_by = self._sharers[self._first_sharer[self._rank]], self.sharding.divisor
        weight = sum(self._reports[rank].weight for rank in sharers) / len(sharers)
        total = sum(report.weight for report in self._reports.values())
        if not (total and divided_by) or (options.divisor is None and divided_by == len(sharers)):
            return replace(options, weight=weight)
        return replace(options, weight=weight, divisor=(options.divisor or total) / divided_by)

    def _inventory(self, state: GroupState) -> Inventory:
        entries, count, scope = self._entries, self._entries.parameter_count, self._call.scope
        shards = [_as_parameter(tensor) for tensor in entries.tensors[:count]]
        local = entries._replace(tensors=[*shards, *map(_torch.local, entries.tensors[count:])])
        manifest = state.manifests.recognise(local) or state.manifests.describe(local, True)
        # The entries are in the order of their keys, and so in the manifest's.
        parameters, buffers = entries.tensors[:count], local.tensors[count:]
        keys = keys_of(parameters)
        return Inventory(scope, manifest, parameters, keys, buffers, [], {}, [], None, shards)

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
        replicas = [rank for rank in self._replicas(()) if rank in counted]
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
def calling_in_parts(parts: Sequence[Part]) -> Iterator[None]:
    """Enters a `call` on each part's group, so that a rank which fails releases all its peers."""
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
    with calling_in_parts(parts):
        for part in parts:
            try:
                results.append(work(part))
            except Exception as error:  # Go on if possible: the next part's ranks are waiting.
                if part.state.group.size > 1 and not part.state.group.is_raised_by_all(error):
                    raise
                if failure is None:
                    failure, reason = error, f"{error}\n{part.note}"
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
