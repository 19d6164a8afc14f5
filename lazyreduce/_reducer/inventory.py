"""Finds a target's tensors and their names, anew in each call. It does not change the model."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._options import Options
from .identity import keys_of
from .manifest import Entries, Manifest, Manifests

Target = nn.Module | Optimizer | Tensor | Iterable["Target"]

# See `remember_local_shards`.
_local_shards: "weakref.WeakKeyDictionary[nn.Module, list[tuple[str, Tensor]]]" = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Scope:
    """The modules, optimizers and tensors of a target. Unlike a generator, it can be reread."""

    parts: tuple[tuple[str, nn.Module | Optimizer | Tensor], ...]  # Each has a name prefix.
    model: nn.Module | None = None  # Supplies the names and the buffers for an optimizer.
    norms: tuple[tuple[str, nn.Module], ...] = ()  # Without a `model`, these supply the buffers.

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        found = [(prefix, part) for prefix, part in self.parts if isinstance(part, nn.Module)]
        return [*found, *self.norms] if self.model is None else [*found, ("", self.model)]


class Inventory(NamedTuple):
    """A target's tensors as one call has found them. The lists are in the manifest's order."""

    scope: Scope
    manifest: Manifest
    parameters: list[Tensor]
    keys: list[int]  # Each parameter's serial number; see identity.py.
    buffers: list[Tensor]
    excluded: list[Tensor]  # The parameters, but not the buffers, that `exclude` keeps local.
    globs: dict[str, bool]  # For each glob in `exclude`, whether it matched a name on this rank.
    computed: list[str]  # Names that hold a computed tensor, not a parameter, as under weight drop.
    dtensors: Entries | None = None  # Left for mesh.py to sync. They are not in the manifest.
    # In the inventory of a `mesh.Part`, the parameters are DTensors. For each, this has a plain
    # parameter with this rank's shard of it and of its gradient. The manifest describes these.
    shards: list[Tensor] | None = None

    def with_plain_parameters(self) -> "Inventory":
        """Returns the inventory with each DTensor parameter replaced by its entry in `shards`."""
        return self if self.shards is None else self._replace(parameters=self.shards)

    def dtensor_parameters(self) -> list[Tensor]:
        return self.dtensors.tensors[: self.dtensors.parameter_count] if self.dtensors else []

    def descriptions(self) -> dict[str, tuple[str, ...]]:
        """Returns what must be equal on all ranks, by each tensor's key."""
        dtensors = self.dtensors.dtensor_descriptions() if self.dtensors else {}
        return {**self.manifest.descriptions(), **dtensors}


def scope_of(target: Any) -> Scope:
    if isinstance(target, nn.Module):  # The usual case, in every step.
        return Scope((("", target),))
    parts = tuple(_parts(target, ""))
    if not parts and isinstance(target, Iterator):
        raise ValueError(
            "the target is an empty or used-up iterator. Pass the module itself, or a list."
        )
    computed = [name for name, part in parts if isinstance(part, Tensor) and not part.is_leaf]
    # `model.parameters()` may give computed tensors among the others, as under weight drop.
    if computed and not any(isinstance(part, nn.Parameter) for _, part in parts):
        where = f"item {computed[0][:-1]} of the target" if computed[0] else "the target"
        raise TypeError(
            f"{where} is a computed tensor, such as a loss, and not a parameter. Pass the model. "
            "To move a parameter to a device, make it there: .to() returns a computed copy."
        )
    return Scope(parts)


def _parts(target: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(target, (nn.Module, Optimizer, Tensor)):
        yield prefix, target
    elif isinstance(target, Set):
        raise TypeError("the order of a set differs between ranks. Pass a list as the target.")
    elif isinstance(target, Iterable) and not isinstance(target, (str, bytes, Mapping)):
        for position, item in enumerate(target):
            yield from _parts(item, f"{prefix}{position}.")
    else:
        where = f"item {prefix[:-1]} of the target" if prefix else "the target"
        raise TypeError(
            f"{where} is of type {type(target).__name__}. Pass a module, an optimizer, a tensor, "
            "or a list of these."
        )


def collect(
    manifests: Manifests, scope: Scope, options: Options, ignored: Collection[str] = ()
) -> Inventory:
    """Finds the tensors that a call with these options covers.

    The `ignored` names hold computed tensors on another rank. They are left out here too, unless a
    gradient would be lost that way.
    """
    exclude, with_buffers, modules = options.exclude, options.syncs_buffers, scope.modules
    for _, module in modules:
        exclude += marked_as_ignored(module)
    patterns = globs_in(exclude)
    shards = _torch.shards_behind_whole_tensors() if options.is_on_mesh else None
    names, tensors = named_parameters(scope, shards)
    if shards:
        exclude = excluding_shards(exclude, shards)
    norms = []
    if only_statistics := options.buffers == "statistics":
        norms = [norm for _, module in modules for norm in _torch.norm_layers(module)]
        with_buffers = bool(norms)
    buffer_names, buffers = walk(modules, True) if with_buffers or patterns else ([], [])

    globs, excluded, local = {}, [], set[int]()
    if exclude:
        lent = (
            walk([("", scope.model)], False) if patterns and scope.model is not None else ([], [])
        )
        everything = zip(names + buffer_names + lent[0], tensors + buffers + lent[1])
        matches = match_globs(patterns, list(everything))
        globs = {pattern: bool(found) for pattern, found in matches.items()}
        local = ids_in((*exclude, *chain.from_iterable(matches.values())))
        excluded = list({id(t): t for t in tensors if id(t) in local}.values())
        names, tensors = _where([id(t) not in local for t in tensors], names, tensors)
        buffer_names, buffers = _where([id(t) not in local for t in buffers], buffer_names, buffers)
    if not with_buffers:
        buffer_names, buffers = [], []
    elif only_statistics:
        wanted = _statistics_of(norms, local)
        buffer_names, buffers = _where([id(t) in wanted for t in buffers], buffer_names, buffers)

    entries = _entries(names, tensors, buffer_names, buffers)
    computed: list[str] = []
    manifest, dtensors = None if ignored else manifests.recognise(entries), None
    if manifest is None and options.is_on_mesh and any(map(_is_distributed, entries.tensors)):
        dtensors = _entries(
            *_where(list(map(_is_distributed, tensors)), names, tensors),
            *_where(list(map(_is_distributed, buffers)), buffer_names, buffers),
        )
        names, tensors = _where([not _is_distributed(t) for t in tensors], names, tensors)
        are_plain = [not _is_distributed(buffer) for buffer in buffers]
        buffer_names, buffers = _where(are_plain, buffer_names, buffers)
        entries = _entries(names, tensors, buffer_names, buffers)
        manifest = None if ignored else manifests.recognise(entries)
    if manifest is None:
        found = len(entries.tensors)
        names, tensors, computed = _drop_computed(scope, names, tensors, ignored)
        with_data = list(map(_has_data, buffer_names, buffers))
        entries = _entries(names, tensors, *_where(with_data, buffer_names, buffers))
        manifest = manifests.describe(
            entries, remember=not ignored and len(entries.tensors) == found
        )
    tensors, count = entries.tensors, entries.parameter_count
    ordered = [tensors[position] for position in manifest.positions]
    parameters, buffers = ordered[:count], ordered[count:]
    return Inventory(
        scope,
        manifest,
        parameters,
        keys_of(parameters),
        buffers,
        excluded,
        globs,
        computed,
        dtensors,
    )


def _is_distributed(tensor: Tensor) -> bool:
    return _torch.is_dtensor(tensor) and tensor.is_leaf and not tensor.is_meta


def remember_local_shards(module: nn.Module) -> None:
    """Remembers the plain parameters that torch's `_pre_dp_module_transform` made from DTensors.

    From its first forward on, the module no longer lists them, though they still get gradients.
    """
    named = zip(*walk([("", module)], False))
    if found := [(name, tensor) for name, tensor in named if _torch.is_made_local(tensor)]:
        _local_shards[module] = found


def local_shards_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _local_shards.get(module, []) if _local_shards else []


def parameters_without_names(module: nn.Module) -> Iterator[Tensor]:
    """Yields a module's parameters in any order, which is quicker than `named_parameters`."""
    return chain(_torch.parameters_of_module(module), map(itemgetter(1), local_shards_of(module)))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def named_parameters(
    scope: Scope, shards: dict[int, Tensor] | None = None
) -> tuple[list[str], list[Tensor]]:
    """Lists names and parameters. `shards` is what `_torch.shards_behind_whole_tensors` returns."""
    names: list[str] = []
    tensors: list[Tensor] = []
    for prefix, part in scope.parts:
        if isinstance(part, nn.Module):
            _torch.walk_module(part, prefix, names, tensors, False)
            for name, shard in local_shards_of(part):
                names.append(prefix + name)
                tensors.append(shard)
        elif isinstance(part, Tensor):
            names.append(prefix[:-1] or "0")
            tensors.append(part)
        else:
            own_names, parameters = _optimizer_entries(part, scope.model, shards)
            names += [prefix + name for name in own_names] if prefix else own_names
            tensors += parameters
    return names, [shards.get(id(t), t) for t in tensors] if shards else tensors


def _optimizer_entries(
    optimizer: Optimizer, model: nn.Module | None, shards: dict[int, Tensor] | None
) -> tuple[list[str], list[Tensor]]:
    """Names an optimizer's parameters as the model does, or the optimizer, or by position."""
    parameters = parameters_of(optimizer)
    names, tensors = walk([] if model is None else [("", model)], False)
    if shards:
        tensors = [shards.get(id(tensor), tensor) for tensor in tensors]
    if len(tensors) == len(parameters) and all(map(is_, tensors, parameters)):
        return names, tensors
    lent = dict(zip(names, tensors))
    own = set(map(id, parameters))
    entries = [entry for entry in lent.items() if id(entry[1]) in own]
    named = {id(parameter) for _, parameter in entries}
    if len(named) < len(own):
        given = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
        # Two models' names may repeat, which would pair the wrong tensors.
        if len(given) != len(parameters) or len({*given, *lent}) < len(given) + len(lent):
            given = [f"#{i}" if str(i) in lent else str(i) for i in range(len(parameters))]
        entries += [entry for entry in zip(given, parameters) if id(entry[1]) not in named]
    return [name for name, _ in entries], [parameter for _, parameter in entries]


def _statistics_of(norms: list[Any], excluded: set[int]) -> set[int]:
    """Returns the ids of the running statistics, except where a layer's `.weight` is excluded."""
    shared = [norm for norm in norms if not excluded or id(norm.weight) not in excluded]
    return {id(t) for n in shared for t in (n.running_mean, n.running_var, n.num_batches_tracked)}


def _where(
    keep: list[bool], names: list[str], tensors: list[Tensor]
) -> tuple[list[str], list[Tensor]]:
    return [n for n, k in zip(names, keep) if k], [t for t, k in zip(tensors, keep) if k]


def _has_data(name: str, tensor: Tensor) -> bool:
    """False for a lazy or a meta tensor. Raises for a sharded one, which cannot be synced here."""
    if _is_distributed(tensor):
        raise TypeError(
            f"{name} is a DTensor, as from tensor parallelism or a shard of FSDP's fully_shard. "
            "Pass as group= the DeviceMesh of the ranks that see different data, such as "
            "mesh['dp']; or pass the tensor in exclude=."
        )
    if _torch.is_shard(tensor):
        raise TypeError(
            f"{name} is a shard of FullyShardedDataParallel or DeepSpeed, which reduce its "
            "gradient themselves. Shard with fully_shard in their place, or pass it in exclude=."
        )
    return not nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _drop_computed(
    scope: Scope, names: list[str], tensors: list[Tensor], ignored: Collection[str]
) -> tuple[list[str], list[Tensor], list[str]]:
    """Drops lazy, meta, computed and `ignored` tensors. Also returns the computed ones' names."""
    parameter, is_shard = nn.Parameter, _torch.is_shard
    unusual = [
        i
        for i, t in enumerate(tensors)
        if type(t) is not parameter or not t.is_leaf or t.is_meta or (t.__dict__ and is_shard(t))
    ]
    if not unusual and not ignored:
        return names, tensors, []
    registered = set(walk(scope.modules, False)[0])
    keep, computed = [True] * len(tensors), []
    for i in unusual:
        name, tensor = names[i], tensors[i]
        keep[i] = _has_data(name, tensor)
        # Weight drop registers a computed copy of a parameter. Under no_grad, that copy is a leaf.
        is_copy = name in registered and not isinstance(tensor, parameter)
        if not tensor.is_leaf or (is_copy and not tensor.requires_grad and tensor.grad is None):
            keep[i] = False
            computed.append(name)
    uses = Counter(map(id, tensors))
    for i, name in enumerate(names):
        if keep[i] and name in ignored and (tensors[i].grad is None or uses[id(tensors[i])] > 1):
            keep[i] = False
            uses[id(tensors[i])] -= 1
    return *_where(keep, names, tensors), computed


def _entries(
    names: list[str], parameters: list[Tensor], buffer_names: list[str], buffers: list[Tensor]
) -> Entries:
    """Lists each tensor once. A tied one gets its first name, and its lowest name as sort key."""
    names, tensors = names + buffer_names, parameters + buffers
    if len(set(map(id, tensors))) == len(tensors):
        return Entries(names, names, tensors, len(parameters))
    ids = list(map(id, tensors))
    first: dict[int, str] = {}
    least: dict[int, str] = {}
    for name, identity in zip(names, ids):
        first.setdefault(identity, name)
        least[identity] = min(name, least.get(identity, name))
    unique, count = list(dict(zip(ids, tensors)).values()), len(set(ids[: len(parameters)]))
    return Entries(list(first.values()), list(least.values()), unique, count)


def walk(modules: Iterable[tuple[str, nn.Module]], buffers: bool) -> tuple[list[str], list[Tensor]]:
    """Returns the names and the parameters, or buffers, of modules that each have a prefix."""
    names: list[str] = []
    tensors: list[Tensor] = []
    for prefix, module in modules:
        _torch.walk_module(module, prefix, names, tensors, buffers)
    return names, tensors


def parameters_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Returns the modules' leaf parameters. A tied one comes once for each of its names."""
    return [p for p in walk([("", module) for module in modules], False)[1] if p.is_leaf]


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*zip(*walk([("", module)], False)), *zip(*walk([("", module)], True))]


def globs_in(exclude: tuple[Any, ...]) -> list[str]:
    return sorted({item for item in exclude if isinstance(item, str)})


def match_globs(globs: list[str], named: list[tuple[str, Tensor]]) -> dict[str, list[Tensor]]:
    return {glob: [tensor for name, tensor in named if fnmatchcase(name, glob)] for glob in globs}


def tensors_in(exclude: tuple[Any, ...]) -> list[Tensor]:
    """Returns the tensors in `exclude`, and those of the modules in it."""
    modules = [item for item in exclude if isinstance(item, nn.Module)]
    tensors = [item for item in exclude if isinstance(item, Tensor)]
    return tensors + [tensor for module in modules for _, tensor in named_tensors(module)]


def ids_in(exclude: tuple[Any, ...]) -> set[int]:
    return set(map(id, tensors_in(exclude)))


def excluding_shards(exclude: tuple[Any, ...], shards: dict[int, Tensor]) -> tuple[Any, ...]:
    """Adds to `exclude` the DTensor behind each unsharded tensor of `fully_shard` that is in it."""
    return (*exclude, *(shards[key] for key in ids_in(exclude) & shards.keys()))


def excluded_ids(module: nn.Module, exclude: tuple[Any, ...]) -> set[int]:
    """Returns the ids of the tensors that `exclude` selects, with globs for this module's names."""
    matches = match_globs(globs_in(exclude), named_tensors(module))
    return ids_in((*exclude, *chain.from_iterable(matches.values())))


def excluded_names(module: nn.Module, exclude: tuple[Any, ...]) -> set[str]:
    """Returns the names that torch gives the excluded tensors, with the prefixes of wrappers."""
    local, named = (
        excluded_ids(module, exclude),
        [*module.named_parameters(), *module.named_buffers()],
    )
    return {name for name, tensor in named if id(tensor) in local}


def ignored_by_ddp(module: nn.Module, names: set[str]) -> tuple[Tensor, ...]:
    """Returns the tensors that have these names, with or without the prefixes of wrappers."""
    if not names:
        return ()
    named = [*module.named_parameters(), *module.named_buffers(), *named_tensors(module)]
    return tuple(tensor for name, tensor in named if name in names)


def marked_as_ignored(module: nn.Module) -> tuple[Tensor, ...]:
    """Returns the tensors that the top module lists in `_ddp_params_and_buffers_to_ignore`."""
    model = cast(nn.Module, module.module) if _torch.is_ddp(module) else module
    return ignored_by_ddp(model, _torch.names_ignored_by_ddp(model))
