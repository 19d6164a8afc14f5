"""Refuses an optimizer's step on gradients that no sync has seen. A rank notices this alone."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._comm.group import Group
from .._errors import DriftWarning, MismatchError, abridge, warn_and_log
from .._options import Options, Verify
from .checksums import SPOT_CHECK, checksum
from .gradients import has_values
from .identity import TargetTable, keys_of
from .inventory import Inventory, parameters_in, parameters_of, tensors_in
from .manifest import Manifest

_MOST_SPOT_CHECKS = 8

_CURE = (
    "Sync before every step, also in the last, short window of an accumulation: call "
    "lazyreduce.sync(model) after backward, or with DistributedDataParallel call the wrapper, not "
    "its .module, outside no_sync(). If the ranks differ on purpose, or you reduce these gradients "
    "yourself, pass exclude=, verify='warn' or verify=False, to broadcast too."
)
_IN_BACKWARD = (
    "It stepped inside backward, before the sync. Step after backward; to save memory, use "
    "wrap_optimizer(shard=True)."
)


class _LatestCall(NamedTuple):
    """The latest call of lazyreduce that was given a parameter."""

    group: "weakref.ref[Group]"
    verify: Verify
    synced_at: int
    keys: list[int]
    manifest: Manifest

    @property
    def is_checked(self) -> bool:
        return bool(self.verify) and (group := self.group()) is not None and group.is_in_use


class _BeforeStep(NamedTuple):
    """Noted before the step of an optimizer that may not move the weights in each."""

    versions: list[int]
    unsynced: list[Tensor]
    spot_checks: list[bytes]


@dataclass(slots=True)
class _LastStep:
    """An optimizer's latest step. `at` is a time on the clock that syncs use too."""

    at: int = 0
    keys: list[int] = field(default_factory=list)  # Of its parameters.
    # The gradients, known by their `__dict__` as in identity.py, and their versions.
    grads: list[Any] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    before_next: _BeforeStep | None = None
    has_warned: bool = False


# Optimizers belong to no group, so these are the process's.
_clock = itertools.count(1)
_calls: TargetTable[_LatestCall | None] = TargetTable()  # None for what stays a rank's own.
_last_steps: "weakref.WeakKeyDictionary[Optimizer, _LastStep]" = weakref.WeakKeyDictionary()
_latest_step = [_LastStep()]  # Of any optimizer, which may be gone by now.


def note_call(group: Group, inventory: Inventory, options: Options, *, is_sync: bool) -> None:
    """A sync or a broadcast says which parameters are replicas, and whether to check them."""
    if is_sync:
        synced_at = next(_clock)
    else:
        synced_at = max([c.synced_at for c in _calls.values_of(inventory.keys) if c], default=0)
    call = _LatestCall(
        weakref.ref(group), options.verify, synced_at, inventory.keys, inventory.manifest
    )
    _calls.put(inventory.parameters, inventory.keys, call)
    if inventory.excluded or options.exclude:
        _leave_alone(inventory.excluded + tensors_in(options.exclude))


def _leave_alone(parameters: list[Tensor]) -> None:
    _calls.put(parameters, keys_of(parameters), None)


def never_given(parameters: list[Tensor]) -> list[tuple[int, Tensor]]:
    """The trainable parameters that no call of lazyreduce was given, each with its position."""
    return [
        (position, parameter)
        for position, (parameter, key) in enumerate(zip(parameters, keys_of(parameters)))
        if key not in _calls and parameter.requires_grad and _is_whole(parameter)
    ]


def _is_whole(parameter: Tensor) -> bool:
    return not (_torch.is_shard(parameter) or parameter.is_meta or nn.parameter.is_lazy(parameter))


def optimizers_by_last_step() -> list[Optimizer]:
    """The optimizers that have stepped a replica, the latest first."""
    return sorted(_last_steps, key=lambda optimizer: -_last_steps[optimizer].at)


def before_step(optimizer: Optimizer, has_closure: bool) -> None:
    """Looks before the step of an optimizer that is not torch's own.

    Such a step may only accumulate, or may clear the gradients.
    """
    parameters = parameters_of(optimizer)
    keys = keys_of(parameters)
    if calls := _calls.values_of(keys):
        last = _last_step_of(optimizer, keys)
        unsynced = [] if has_closure else _unsynced(parameters, keys, calls, last)
        last.before_next = _BeforeStep(
            _torch.versions(parameters), unsynced, _spot_checks(unsynced)
        )


def after_step(optimizer: Optimizer, parameters: list[Tensor], keys: list[int]) -> None:
    """Checks only now, since a closure or a hook may sync inside the step."""
    if not (calls := _calls.values_of(keys)):
        return
    last = _last_step_of(optimizer, keys)
    before, last.before_next = last.before_next, None
    if _torch.is_torchs_own(optimizer):
        unsynced = _unsynced(parameters, keys, calls, last)
    elif before is None:  # A subclass's step has called its base's, which we have checked.
        unsynced = []
    else:
        cleared = [p for p in before.unsynced if _awaits_sync(_calls.get(keys_of([p])[0]), last)]
        unsynced = cleared or _unsynced(parameters, keys, calls, last)
        if unsynced and not _has_moved(parameters, before):
            return
    grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    last.at, last.grads, last.versions = (
        next(_clock),
        list(map(vars, grads)),
        _torch.versions(grads),
    )
    last.keys, _latest_step[0] = keys, last
    if unsynced:
        _report(optimizer, unsynced, last)


def _last_step_of(optimizer: Optimizer, keys: list[int]) -> _LastStep:
    """A new optimizer goes on from the latest step, if that has covered all its parameters."""
    if (last := _last_steps.get(optimizer)) is None:
        latest = _latest_step[0]
        last = _LastStep()
        if set(keys) <= set(latest.keys):
            last = _LastStep(latest.at, keys, latest.grads, latest.versions)
        _last_steps[optimizer] = last
    return last


def _awaits_sync(call: _LatestCall | None, last: _LastStep) -> bool:
    return call is not None and call.synced_at <= last.at and call.is_checked


def _unsynced(
    parameters: list[Tensor], keys: list[int], calls: list[_LatestCall | None], last: _LastStep
) -> list[Tensor]:
    """The parameters whose gradient is new since the last step, though no sync has come."""
    if last.has_warned or not any(_awaits_sync(call, last) for call in calls):
        return []
    seen = dict(zip(map(id, last.grads), last.versions))
    found = [
        parameter
        for parameter, call in zip(parameters, map(_calls.get, keys))
        if (grad := parameter.grad) is not None
        and seen.get(id(vars(grad))) != _torch.version(grad)
        and _awaits_sync(call, last)
        and _is_whole(parameter)
    ]
    # Zeros need no sync. torch.distributed.checkpoint steps on them, to make the state.
    return found if any(has_values(parameter.grad) for parameter in found) else []


def _spot_checks(parameters: list[Tensor]) -> list[bytes]:
    return [checksum(parameter, SPOT_CHECK) for parameter in parameters[:_MOST_SPOT_CHECKS]]


def _has_moved(parameters: list[Tensor], before: _BeforeStep) -> bool:
    """A write through `.data` or by a fused kernel moves no version, so some values count too."""
    is_written = _torch.versions(parameters) != before.versions
    return is_written or _spot_checks(before.unsynced) != before.spot_checks


def _report(optimizer: Optimizer, unsynced: list[Tensor], last: _LastStep) -> None:
    # A program may use `broadcast` beside torch's own DDP.
    _leave_alone(parameters_in(_torch.torchs_wrappers()))
    calls = {key: call for key in keys_of(unsynced) if (call := _calls.get(key))}
    if not calls:
        return
    shown = itertools.islice(calls.items(), 6)
    names = [call.manifest.specs[call.keys.index(key)].name for key, call in shown]
    cure = _CURE if _torch.current_node() is None else _IN_BACKWARD
    message = (
        f"{type(optimizer).__name__} has stepped on gradients that no sync has seen, so the "
        f"replicas have drifted apart: {', '.join(abridge(names, total=len(calls)))}.\n{cure}"
    )
    if all(call.verify == "warn" for call in calls.values()):
        last.has_warned = True
        warn_and_log(message, DriftWarning)
    else:
        raise MismatchError(message)
