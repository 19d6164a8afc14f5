"""Defines the options of `sync`, and checks the values that a caller gives."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any, Literal, TypedDict, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ._errors import shorten

Verify = bool | Literal["warn"]
GroupArgument = dist.ProcessGroup | DeviceMesh | None
Excluded = str | Tensor | nn.Module | Iterable[str | Tensor | nn.Module]


class SyncOptions(TypedDict, total=False):
    group: GroupArgument
    weight: float | Tensor
    loss_reduction: Literal["mean", "sum"]
    divisor: float | Tensor | None
    unused: Literal["skip", "zeros", "error"]
    exclude: Excluded
    buffers: Literal["statistics", "broadcast", "mean", "forward"] | None
    tag: int | str | None
    verify: Verify
    bucket_mb: float | None
    comm_dtype: torch.dtype | None
    transport: Literal["auto", "collective", "shm"]
    timeout: float | timedelta | None


@dataclass(frozen=True)
class Options:
    group: Any = None
    weight: float = 1.0
    loss_reduction: str = "mean"
    divisor: float | None = None
    unused: str = "skip"
    exclude: tuple[str | Tensor | nn.Module, ...] = ()
    buffers: str | None = "statistics"
    tag: int | str | None = None
    verify: Verify = True
    bucket_mb: float | None = None
    comm_dtype: torch.dtype | None = None
    transport: str = "auto"
    timeout: float | None = None
    comm_hook: Any = None  # Not an argument: `register_comm_hook` sets it.

    @property
    def takes_mean(self) -> bool:
        """Whether a sync is a true mean. Unlike a sum, a mean is harmless to apply twice."""
        return self.loss_reduction == "mean" and self.divisor is None

    @property
    def is_on_mesh(self) -> bool:
        return self.group is not None and isinstance(self.group, DeviceMesh)

    @property
    def syncs_buffers(self) -> bool:
        """Whether a sync moves buffers along with the gradients."""
        return self.buffers not in (None, "forward")

    def without_buffers(self) -> "Options":
        return dataclasses.replace(self, buffers=None)

    def terms(self) -> dict[str, Any]:
        """Returns the options that must be equal on all ranks, by name.

        `exclude` is not among them, since the ranks compare the tensors that remain after it.
        """
        return dict(zip(_SHARED, _shared_values(self)))


DEFAULTS = Options()
BUFFER_MODES = ("statistics", "broadcast", "mean", None)
CLASS_BUFFER_MODES = ("forward", *BUFFER_MODES)  # For `DistributedDataParallel` and the adapters.
_LONGEST_WAIT = 1e9  # Thirty years. Much longer overflows torch's clocks.
_NAMES = tuple(SyncOptions.__annotations__)
_LOCAL = ("group", "weight", "exclude", "timeout")  # The ranks do not compare these.
_SHARED = tuple(field.name for field in dataclasses.fields(Options) if field.name not in _LOCAL)
_shared_values = attrgetter(*_SHARED)


def parse(given: Mapping[str, Any], base: Options = DEFAULTS) -> Options:
    """Checks the `given` options, and returns `base` with them filled in."""
    if not given:
        return base
    for name in given.keys() - _CHECKS.keys():
        close = difflib.get_close_matches(name, _NAMES, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(_NAMES)}."
        raise TypeError(f"unknown option {name!r}. {hint}")
    options = object.__new__(Options)  # A frozen class's __init__ is slow, and this runs each step.
    vars(options).update(vars(base))
    for name, value in given.items():
        vars(options)[name] = _CHECKS[name](name, value)
    return options


def parse_for_wrapper(given: Mapping[str, Any], default_buffers: str | None = "forward") -> Options:
    """Like `parse`, but also takes `buffers="forward"`, as the DDP class and the adapters do."""
    buffers = check_choice("buffers", given.get("buffers", default_buffers), CLASS_BUFFER_MODES)
    return dataclasses.replace(parse({**given, "buffers": None}), buffers=buffers)


def check_number(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, (Tensor, complex)) or not hasattr(value, "__float__"):
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name} must be a real number or a 0-d tensor, not {got}.")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        least = "0 or more" if allow_zero else "above 0"
        raise ValueError(f"{name} must be finite and {least}, not {shorten(repr(value), 40)}.")
    return number


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, Tensor) and value in choices:
        return choices[choices.index(value)]
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _optional_number(name: str, value: Any) -> float | None:
    return None if value is None else check_number(name, value)


def check_timeout(name: str, value: Any) -> float | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return None if seconds is None else min(check_number(name, seconds), _LONGEST_WAIT)


def _check_tag(name: str, value: Any) -> int | str | None:
    if isinstance(value, numbers.Integral):
        return int(value)
    if value is None or isinstance(value, str):
        return value and str(value)
    raise TypeError(f"{name} must be an int or a string, not {type(value).__name__}.")


def _check_exclude(name: str, value: Any) -> tuple[Any, ...]:
    kinds = (str, Tensor, nn.Module)
    single = isinstance(value, kinds) or not isinstance(value, Iterable)
    items = (value,) if single else tuple(value)
    for item in items:
        if not isinstance(item, kinds):
            raise TypeError(
                f"{name} takes parameters, modules and name globs, not {type(item).__name__}."
            )
    return items


def _check_buffers(name: str, value: Any) -> str | None:
    if isinstance(value, str) and value == "forward":
        raise ValueError(
            f"{name}='forward' needs a wrapper around forward: lazyreduce.DistributedDataParallel "
            "or lazyreduce.patch. Here, pass 'broadcast', which does it after backward."
        )
    return cast(str | None, check_choice(name, value, BUFFER_MODES))


def _one_of(*choices: Any) -> Any:
    return partial(check_choice, choices=choices)


_CHECKS: dict[str, Any] = {
    "group": lambda name, value: value,  # `call` has checked the group, before all else.
    "weight": partial(check_number, allow_zero=True),
    "loss_reduction": _one_of("mean", "sum"),
    "divisor": _optional_number,
    "unused": _one_of("skip", "zeros", "error"),
    "exclude": _check_exclude,
    "buffers": _check_buffers,
    "tag": _check_tag,
    "verify": _one_of(True, "warn", False),
    "bucket_mb": _optional_number,
    "comm_dtype": _one_of(None, torch.bfloat16, torch.float16, torch.float32),
    "transport": _one_of("auto", "collective", "shm"),
    "timeout": check_timeout,
}
