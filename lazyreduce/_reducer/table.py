"""The table of what is synced: a `ParameterRecord` for each parameter, shared by all groups.

A record is stored on its parameter (see identity.py), so it is freed with it, and it refers to no
parameter, gradient or group. Syncs write to it through books.py, and autograd and the optimizers
through hooks.py. Zeroing, clipping and assigning a gradient fire no hook. So a record holds only
snapshots of the gradient, and `state_of_gradient` works out what has happened when it is asked.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .._comm.group import Group
from .._options import Verify
from .._torch import is_dtensor, version
from .gradients import has_nonzero
from .identity import Snapshot, attributes_of, is_same_tensor, is_unchanged, snapshot_of
from .manifest import Spec
from .report import Report

Value = TypeVar("Value")
GroupRef = weakref.ref[Group]

# Orders this process's syncs and optimizer steps. Fields named `at` or `..._at` hold its ticks.
clock = itertools.count(1)


def dead_ref() -> None:
    """Returns None, as a weak reference does whose object is gone. It also serves as a no-op."""


class SyncOrBroadcast(NamedTuple):
    """A call that was given some parameters, and so declared them replicas in its group."""

    group: Callable[[], Group | None]
    verify: Verify
    keys: list[int]  # The parameters' serial numbers; see identity.py.
    specs: Sequence[Spec]  # In the order of `keys`. Errors take the parameters' names from these.


# The `call` of a parameter that was passed in `exclude`, and so is each rank's own.
EXCLUDED = SyncOrBroadcast(dead_ref, False, [], ())


class SyncInfo(NamedTuple):
    """When and how a sync made its results. All parameters of one sync share this."""

    at: int
    factor: float  # What this rank's gradient was multiplied by in the sum.
    took_mean: bool  # False for a sum or a divisor, which must not be applied twice.
    is_explicit_sum: bool = False  # No mean, and from `lazyreduce.sync`, so a `SumHook` follows it.
    stepped: bool = False  # A wrapped optimizer has stepped on the result.
    sharded: bool = False  # With `shard=True`: only the parameter's owner has kept the result.


@dataclass(slots=True)
class SyncResult:
    """What one group's latest sync has left in a `.grad`, and what has happened to that since."""

    sync: SyncInfo
    tracked: Callable[[], Any]  # The record's `tracked` at the time of the sync.
    grad: Snapshot | None  # The gradient as the sync left it.
    parameter_version: int
    # The gradient's version at an adapter's step. Another optimizer may step on the same sync.
    version_at_step: int | None = None
    placeholder: Snapshot | None = None  # See `GradientState.PLACEHOLDER`.
    has_new_gradient: bool = False  # Autograd has computed one since, if only for `autograd.grad`.
    was_added_to: bool = False  # Backward has also added that to `.grad`. Known only for a sum.
    may_be_rebuilt: bool = False  # Backward may have moved the values into a new tensor.
    # These two may be tensors on a device. Reading one waits for it, so that is left to the sync.
    remains: bool | Tensor = True  # The result was not zeroed before backward added to it.
    cancelled: bool | Tensor = False  # Backward has added exactly the negative of the result.


@dataclass(slots=True)
class ReplicaState:
    """What one group knows of a parameter that is meant to be equal on its ranks."""

    shape: torch.Size
    number: int | None = None  # An id that all ranks share. None until they have compared it.
    equal_version: int | None = None  # Its version after a broadcast or a sharded step wrote it.
    # From `ReplicaVerifier.save_checksums`: the version, a spot check, and perhaps a full checksum.
    saved_checksums: tuple[int, bytes, bytes | None] | None = None


@dataclass(slots=True, eq=False)
class ParameterRecord:
    """All that lazyreduce knows of one parameter."""

    call: SyncOrBroadcast | None = None  # The latest call that was given the parameter.
    synced_at: int = 0
    stepped_at: int = 0
    # For clipping: the sets of global ranks that have had the same gradient since its last syncs.
    equal_on: frozenset[tuple[int, ...]] = frozenset()
    report: tuple[int, Report] | None = None  # The latest sync's tick on `clock`, and its report.
    results: dict[GroupRef, SyncResult] = field(default_factory=dict)
    replicas: dict[GroupRef, ReplicaState] = field(default_factory=dict)
    after_backward: Snapshot | None = None  # The gradient as backward wrote it since the last sync.
    after_step: Snapshot | None = None  # The gradient as the last step of any optimizer left it.
    values_written: Tensor | None = None  # For a DTensor, a few of the values that backward wrote.
    # The hooks that run before backward adds to `.grad`; see hooks.py. `tracked` refers weakly to
    # the `_TrackedParameter` that trackers share. `sum_hook` is a `SumHook`, which stays for good.
    tracked: Callable[[], Any] = dead_ref
    sum_hook: Any = None
    usage: Any = None  # How often it has had a gradient. See summary.py.


def record_of(parameter: Tensor) -> ParameterRecord:
    if not hasattr(attributes := attributes_of(parameter), "record"):
        attributes.record = ParameterRecord()
    return cast(ParameterRecord, attributes.record)


def records_of(parameters: Sequence[Tensor]) -> list[ParameterRecord]:
    try:
        return [parameter.__dict__.record for parameter in parameters]  # type: ignore[attr-defined]
    except AttributeError:
        return list(map(record_of, parameters))


def put_for_group(by_group: dict[GroupRef, Value], group: GroupRef, value: Value) -> None:
    """Stores a group's entry in a record, and makes room by dropping those of freed groups."""
    if by_group and group not in by_group:
        for freed in [known for known in by_group if known() is None]:
            del by_group[freed]
    by_group[group] = value


def new_result(parameter: Tensor, record: ParameterRecord, sync: SyncInfo) -> SyncResult:
    return SyncResult(sync, record.tracked, snapshot_of(parameter.grad), version(parameter))


class GradientState(Enum):
    """What a `.grad` is, as far as one group's syncs go."""

    LOCAL = auto()  # None, or a gradient that is not known to contain a result of this group.
    SYNCED = auto()  # The tensor, or the None, that the sync left. It may have been clipped since.
    STEPPED = auto()  # That tensor, after a wrapped optimizer has stepped on it.
    REPLACED = auto()  # Assigned between the sync and its step, so perhaps made from the result.
    CHANGED = auto()  # Backward has added to it, or it was zeroed, or written after a step.
    PLACEHOLDER = auto()  # Zeros from a sharded `zero_grad`, for a parameter of another owner.


def state_of_gradient(parameter: Tensor, result: SyncResult | None) -> GradientState:
    """Derives the state from identities and versions alone, so it never waits for a device."""
    if result is None or result.tracked() is None:
        return GradientState.LOCAL
    grad, sync = parameter.grad, result.sync
    if grad is None:
        is_as_left = result.grad is None and not sync.stepped and result.remains is not False
        return GradientState.SYNCED if is_as_left else GradientState.LOCAL
    if result.placeholder and is_unchanged(grad, result.placeholder):
        return GradientState.PLACEHOLDER
    is_same = is_same_tensor(grad, result.grad)
    is_used = sync.stepped or result.version_at_step is not None
    if result.grad is None or (is_used and not is_same and not result.may_be_rebuilt):
        return GradientState.LOCAL
    if result.has_new_gradient:
        # The program may have added what `autograd.grad` returned, unseen, through `.data`. So a
        # mean is simply taken again. Syncing a sum again raises, so it needs a changed version.
        is_changed = sync.took_mean or not is_unchanged(grad, result.grad)
    else:
        is_changed = result.remains is False
    if is_changed or result.version_at_step not in (None, version(grad)):
        return GradientState.CHANGED
    if not is_same:
        return GradientState.REPLACED
    return GradientState.STEPPED if sync.stepped else GradientState.SYNCED


def holds_result(parameter: Tensor, result: SyncResult | None) -> bool:
    """Whether the gradient may still contain the result. Finding out may wait for the device."""
    state = state_of_gradient(parameter, result)
    if result is None or state in (GradientState.LOCAL, GradientState.PLACEHOLDER):
        return False
    return _is_left_in(parameter.grad, result)


def surely_holds_sum(parameter: Tensor, record: ParameterRecord, result: SyncResult) -> bool:
    """Whether the gradient contains the result of a sum. Finding out may wait for the device.

    Unlike `holds_result`, this answers False when in doubt. A loop around `lazyreduce.sync` uses
    torch's own `zero_grad`, so nothing tells us for certain that it has begun a new step.
    """
    grad, sync = parameter.grad, result.sync
    if sync.took_mean or sync.sharded or not (sync.is_explicit_sum or result.tracked()):
        return False
    if grad is not None and not result.was_added_to:
        # After an update, a CUDA graph or the program may have written new values in place.
        is_updated = version(parameter) != result.parameter_version or record.stepped_at > sync.at
        if is_updated or sync.stepped or not is_same_tensor(grad, result.grad):
            return False
    return holds_result(parameter, result) if result.tracked() else _is_left_in(grad, result)


def _is_left_in(grad: Tensor | None, result: SyncResult) -> bool:
    if grad is None or result.remains is False:
        return False
    return bool(result.cancelled | (result.remains & has_nonzero(grad)))


def note_whether_zeroed(result: SyncResult, grad: Tensor, gradient: Tensor) -> None:
    """Updates `remains` and `cancelled` just before backward adds `gradient` to `grad`.

    This never waits for a device.
    """
    if result.remains is False:
        return
    result.remains = (has_nonzero(grad) & result.remains) | result.cancelled
    if grad.is_cpu and not result.remains:
        result.remains = False
        return
    if is_dtensor(grad):  # If their placements differ, adding the two would communicate.
        return
    total = grad + gradient if grad.layout is torch.strided else gradient + grad
    result.cancelled = (result.remains & ~has_nonzero(total)) | result.cancelled
