"""`mean`, which averages a loss or some metrics over the ranks."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ._errors import MismatchError, abridge, compose, name_ranks, ranks_by_value
from ._options import GroupArgument, check_number
from ._reducer.agreement import agree_on, sharing_errors
from ._reducer.manifest import digest_of
from ._reducer.probes import note_user_synced
from ._reducer.records import DIFFERENT, same, same_unless_empty
from ._reducer.state import GroupState, call
from ._reducer.values import add_across_ranks
from ._torch import is_dtensor, never_compiled

_SINGLE_VALUE = "the value"  # What errors call a value that is in no dict.


def _sums(lists: Sequence[list[float]]) -> list[float]:
    return list(map(sum, zip(*lists)))


def _common_dtypes(lists: Sequence[list[str]]) -> list[Any]:
    return list(map(same_unless_empty, zip(*lists)))


class _Message(NamedTuple):
    """What a rank tells the others. The lists have an item for each value, by sorted name."""

    digest: Annotated[bytes, same]  # A hash of the names and the shapes.
    weight: Annotated[float, sum]
    sums: Annotated[list[float], _sums]  # `weight` times value; used if no rank has a tensor.
    dtypes: Annotated[list[Any], _common_dtypes]  # The results' dtypes; "" for a number.
    accelerator: Annotated[str, max]  # The type of a device that holds a tensor; "" for none.


@never_compiled
def mean(value: Any, *, weight: float | Tensor = 1, group: GroupArgument = None) -> Any:
    """Returns the mean of `value` over the ranks, with the same bits on all. Call it on every rank.

    A number gives a float. A tensor gives a new one on its device, without a gradient, and in its
    dtype if that is floating. In one process, the value itself comes back, without a gradient.

    Args:
        value: A real number, a tensor, or a dict of these. One rank may pass a number where
            another passes a 0-d tensor.
        weight: How many items this rank's value covers. 0 leaves this rank out, even if its value
            is NaN. If all ranks pass 0, the result is NaN.
        group: The process group or the mesh; by default the world.

    Raises:
        MismatchError: The ranks passed different keys, shapes or floating dtypes.
    """
    with call("mean", {"group": group}) as state:
        with sharing_errors(state.group, "mean"):
            share = check_number("weight", weight, allow_zero=True)
            is_dict = isinstance(value, Mapping)
            named = (
                {repr(key): item for key, item in value.items()}
                if is_dict
                else {_SINGLE_VALUE: value}
            )
            values = {name: _checked(name, named[name]) for name in sorted(named)}
        if state.group.size > 1 or not share:
            note_user_synced(named.values())
            values = _average(state, values, share)
    return {key: values[repr(key)] for key in value} if is_dict else values[_SINGLE_VALUE]


def _checked(name: str, value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return value
    if not isinstance(value, Tensor):
        raise TypeError(
            f"mean takes a real number, a tensor or a flat dict of these, but {name} is of type "
            f"{type(value).__name__}. A rank that has no value can pass zeros, with weight=0."
        )
    if value.is_complex() or value.layout is not torch.strided or is_dtensor(value):
        raise TypeError(
            f"mean takes real, dense and whole tensors, which {name} is not. Convert it by "
            "torch.view_as_real, .to_dense() or .full_tensor()."
        )
    return value.detach() if value.requires_grad else value


def _dtype_of(value: Any) -> str:
    """Names the dtype of a tensor's mean: the default dtype for integers, and "" for a number."""
    if not isinstance(value, Tensor):
        return ""
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    return str(dtype).removeprefix("torch.")


def _average(state: GroupState, values: dict[str, Any], weight: float) -> dict[str, Any]:
    """Averages the values. Numbers go in the agreement, and tensors in one transfer after it."""
    shapes = {name: tuple(getattr(value, "shape", ())) for name, value in values.items()}
    devices = [v.device for v in values.values() if isinstance(v, Tensor) and not v.is_cpu]
    if devices:
        state.group.prefer_device(devices[0])
    sums = [
        0.0 if isinstance(v, Tensor) or not weight else weight * float(v) for v in values.values()
    ]
    dtypes = list(map(_dtype_of, values.values()))
    accelerator = devices[0].type if devices else ""
    mine = _Message(digest_of(shapes), weight, sums, dtypes, accelerator)
    merged = agree_on(state.group, "mean", {}, mine)
    if merged.digest is DIFFERENT or DIFFERENT in merged.dtypes:
        raise _mismatch(state, dict(zip(shapes, zip(shapes.values(), dtypes))))

    total = merged.weight or math.nan
    results: dict[str, Any] = {name: sum_ / total for name, sum_ in zip(values, merged.sums)}
    if tensors := {name: dtype for name, dtype in zip(values, merged.dtypes) if dtype}:
        device = devices[0] if devices else torch.device(merged.accelerator or "cpu")
        sizes = [math.prod(shapes[name]) for name in tensors]
        # In float64, half precision cannot overflow, and equal values come back as they were.
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        parts = [part.view(shapes[name]) for name, part in zip(tensors, flat.split(sizes))]
        for value, part in zip([values[name] for name in tensors], parts) if weight else ():
            part.copy_(value) if isinstance(value, Tensor) else part.fill_(float(value))
        if flat.numel():
            add_across_ranks(state, flat.mul_(weight), "auto").div_(total)
        for (name, dtype), part in zip(tensors.items(), parts):
            # A rank that has passed a number rounds as the others do.
            result, own = part.to(getattr(torch, dtype), copy=True), values[name]
            results[name] = result.to(own.device) if isinstance(own, Tensor) else result.item()
    return results


def _mismatch(state: GroupState, mine: dict[str, tuple[tuple[int, ...], str]]) -> MismatchError:
    """Builds the error from each rank's shapes and dtypes (`mine`). Every rank must call this."""
    everyone, lines = state.group.exchange(mine), []
    for name in sorted({name for theirs in everyone for name in theirs}):
        found = [theirs.get(name) for theirs in everyone]
        shapes, dtypes = zip(*filter(None, found))
        if None in found or same(shapes) is DIFFERENT or same_unless_empty(dtypes) is DIFFERENT:
            shown = [f"{own[0]} {own[1] or 'number'}" if own else "missing" for own in found]
            variants = ranks_by_value(state.group.ranks, shown).items()
            parts = [f"{variant} on {name_ranks(ranks)}" for variant, ranks in variants]
            lines.append(f"{name}  {', '.join(abridge(parts))}")
    return MismatchError(
        compose(
            "the ranks passed different kinds of values to mean.",
            abridge(lines),
            "Pass the same keys, shapes and dtypes on every rank. A rank that has no value can "
            "pass zeros, with weight=0.",
        )
    )
