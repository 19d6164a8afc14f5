"""Copies and compares optimizers' state, and their settings, such as the learning rate.

The structure travels as plain values, so nothing is unpickled. Tensors go through `copy_values`.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._options import Options
from .._torch import is_dtensor
from .agreement import raise_if_any_failed
from .checksums import checksum
from .gradients import blank_gradient, empty_coo
from .inventory import Inventory
from .manifest import Spec, digest_of
from .state import GroupState
from .values import copy_values

SHARDS = "_lazyreduce_shards"  # The attribute in which a sharded optimizer has its `Shards`.

_PLAIN = (float, int, bool, str, type(None))
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "Size": torch.Size}


class _NotPlain(TypeError):
    pass


def _describe(value: Any, of_tensor: Callable[[Tensor], Any]) -> Any:
    """Returns the value in built-in types. A container or a tensor becomes a tuple (kind, ...)."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return "tensor", of_tensor(value)
    if isinstance(value, Real):  # A schedule may give NumPy's numbers.
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return "dict", [(key, _describe(value[key], of_tensor)) for key in sorted(value, key=str)]
    if type(value) in _SEQUENCES.values():
        items = [_describe(item, of_tensor) for item in value]
        return type(value).__name__, items, getattr(value, "maxlen", None)
    raise _NotPlain(type(value).__name__)


def _rebuild(described: Any, own: Any, make_tensor: Callable[[Any, Any], Tensor]) -> Any:
    """The inverse of `_describe`. `own` is what this rank has in that place, or None."""
    if not isinstance(described, tuple):
        return described
    kind, content, *maxlen = described
    if kind == "tensor":
        return make_tensor(content, own)
    if kind == "dict":
        own = own if isinstance(own, dict) else {}
        return {key: _rebuild(item, own.get(key), make_tensor) for key, item in content}
    items = [_rebuild(item, None, make_tensor) for item in content]
    return deque(items, *maxlen) if kind == "deque" else _SEQUENCES[kind](items)


def plain_settings(group: dict[str, Any], of_tensor: Callable[[Tensor], Any]) -> dict[str, Any]:
    """Returns a dict's values in built-in types. It omits `params`, and objects like functions."""
    settings = {}
    for key, value in group.items():
        if type(value) in _PLAIN:
            settings[key] = value
        elif key not in ("params", "param_names"):
            with suppress(_NotPlain):
                settings[key] = _describe(value, of_tensor)
    return settings


class _Member(NamedTuple):
    """A parameter that is both in an optimizer and in the call's target."""

    spec: Spec
    parameter: Tensor
    group: dict[str, Any]


def members_of(optimizer: Optimizer, inventory: Inventory) -> list[_Member]:
    """Returns the members in the manifest's order, which is the same on all ranks."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    entries = zip(inventory.manifest.specs, inventory.parameters)
    return [_Member(spec, p, groups[id(p)]) for spec, p in entries if id(p) in groups]


def _one_per_group(members: list[_Member]) -> list[_Member]:
    """One member of each parameter group."""
    return list({id(member.group): member for member in members}.values())


def layout_of(optimizer: Optimizer, inventory: Inventory) -> str:
    """A description that is equal on two ranks if the state of one's optimizer fits the other's.

    It is empty if the optimizer has none of these parameters.
    """
    if not (members := members_of(optimizer, inventory)):
        return ""
    numbers = {id(member.group): number for number, member in enumerate(_one_per_group(members))}
    groups = digest_of([(member.spec.key, numbers[id(member.group)]) for member in members])
    loads = _loads_if_sharded(optimizer)
    sharding = "" if loads is None else f", sharded and loaded {loads} times"
    return f"{type(optimizer).__name__} {groups.hex()[:8]}{sharding}"


def _loads_if_sharded(optimizer: Optimizer) -> int | None:
    """Returns how often a sharded optimizer, wrapped or not, has loaded; None for any other."""
    if shards := vars(optimizer).get(SHARDS):
        return None if shards.state_is_whole else int(shards.loads)
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return int(bool(optimizer.state))  # Only loading fills it, since an inner optimizer steps.
    inner = vars(optimizer).get("optimizer")
    return _loads_if_sharded(inner) if isinstance(inner, Optimizer) else None


def _with_whole_state(optimizer: Optimizer, members: list[_Member]) -> list[_Member]:
    """Returns the members whose state can be copied or compared: none, if it is sharded."""
    return members if _loads_if_sharded(optimizer) is None else []


def checksums_of(optimizer: Optimizer, inventory: Inventory) -> dict[str, bytes]:
    """A checksum of each setting, and of each parameter's state, under a name for an error."""
    members, columns = members_of(optimizer, inventory), dict[str, list[Any]]()
    for member in _one_per_group(members):
        for key, value in plain_settings(member.group, checksum).items():
            columns.setdefault(f"the optimizer's {key}", []).append((member.spec.key, value))
    for member in _with_whole_state(optimizer, members):
        if state := plain_settings(optimizer.state.get(member.parameter, {}), checksum):
            columns[f"the optimizer's state for {member.spec.name}"] = sorted(state.items())
    return {name: digest_of(column) for name, column in columns.items()}


def copy_optimizer(
    state: GroupState,
    optimizer: Optimizer,
    inventory: Inventory,
    options: Options,
    source: int,
) -> None:
    """Copies settings and state from `source`. All ranks call this, with one `layout_of`."""
    group, members = state.group, members_of(optimizer, inventory)
    one_per_group, stateful = _one_per_group(members), _with_whole_state(optimizer, members)
    entries: list[tuple[Spec, Tensor]] = []
    described, failure = None, None
    if group.rank == source:
        try:
            described = _describe_all(optimizer, one_per_group, stateful, entries)
        except TypeError as error:
            failure = error
    raise_if_any_failed(group, "broadcast", failure)
    settings, states = group.exchange(described)[source]
    if group.rank != source:
        reused: set[int] = set()
        for member, values in zip(one_per_group, settings):
            make = partial(_receiving_tensor, member, entries, reused)
            member.group.update({k: _rebuild(v, member.group.get(k), make) for k, v in values})
        for member, values in zip(stateful, states):
            own = optimizer.state.pop(member.parameter, None)
            if new := _rebuild(values, own, partial(_receiving_tensor, member, entries, reused)):
                optimizer.state[member.parameter] = new
    runner = state.runner(sorted({spec.device.type for spec, _ in entries}), options)
    with group.overwriting_weights():
        copy_values(runner, [(spec, tensor, source) for spec, tensor in entries])


def _describe_all(
    optimizer: Optimizer,
    one_per_group: list[_Member],
    stateful: list[_Member],
    entries: list[tuple[Spec, Tensor]],
) -> tuple[list[Any], list[Any]]:
    """Describes the settings and the state, and appends the tensors to be sent to `entries`."""

    def of_tensor(member: _Member, tensor: Tensor) -> tuple[Any, ...]:
        if is_dtensor(tensor) and not _is_sharded_like(tensor, member.parameter):
            raise TypeError(
                f"{type(optimizer).__name__} keeps state for {member.spec.name} that is sharded in "
                "another way than that. Load it on every rank, with torch.distributed.checkpoint."
            )
        is_inline = tensor.is_cpu and not tensor.ndim  # Such as the count of steps.
        if not is_inline:
            entries.append((_spec_for(member, tensor), tensor))
        dtype = str(tensor.dtype).removeprefix("torch.")
        sparse_dim = tensor.sparse_dim() if tensor.is_sparse else None
        value = tensor.item() if is_inline else None
        return tuple(tensor.shape), dtype, tensor.is_cpu, sparse_dim, value

    settings = [list(plain_settings(m.group, partial(of_tensor, m)).items()) for m in one_per_group]
    try:
        states = [
            _describe(optimizer.state.get(m.parameter, {}), partial(of_tensor, m)) for m in stateful
        ]
    except _NotPlain as error:
        raise TypeError(
            f"{type(optimizer).__name__} keeps a {error} in its state, and only tensors and plain "
            "values can be copied. Load its state_dict on every rank; or in place of join, iterate "
            "with lazyreduce.lockstep."
        ) from None
    return settings, states


def _is_sharded_like(dtensor: Any, parameter: Any) -> bool:
    placements = getattr(parameter, "placements", None)
    return (dtensor.shape, dtensor.placements) == (parameter.shape, placements)


def _spec_for(member: _Member, tensor: Tensor) -> Spec:
    place = "cpu" if tensor.is_cpu else member.spec.place
    return member.spec._replace(
        shape=tensor.shape, dtype=tensor.dtype, device=tensor.device, place=place
    )


def _receiving_tensor(
    member: _Member, entries: list[tuple[Spec, Tensor]], reused: set[int], content: Any, own: Any
) -> Tensor:
    """Returns a tensor to receive into. It reuses `own` if that fits: a CUDA graph may use it."""
    shape, dtype_name, is_cpu, sparse_dim, value = content
    dtype, parameter = getattr(torch, dtype_name), member.parameter
    device = torch.device("cpu") if is_cpu else parameter.device
    fits = isinstance(own, Tensor) and (own.shape, own.dtype, own.device) == (shape, dtype, device)
    if sparse_dim is not None:
        tensor = empty_coo(torch.Size(shape), sparse_dim, dtype, device)
    elif fits and own.layout is torch.strided and id(own) not in reused:
        tensor = own
        reused.add(id(own))
    elif shape == parameter.shape and is_dtensor(parameter):
        tensor = torch.empty_like(parameter, dtype=dtype)
    elif shape == parameter.shape:  # Fused optimizers need the parameter's strides.
        tensor = blank_gradient(parameter, dtype).to(device)
    else:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    if value is not None:
        return tensor.fill_(value)
    entries.append((_spec_for(member, tensor), tensor))
    return tensor
