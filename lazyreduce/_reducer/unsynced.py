"""Refuses an optimizer's step on gradients that no sync has seen. A rank notices this alone.

A step is refused if no sync has come since that optimizer's last step, and a gradient is neither
zero nor the one that the last step left.
"""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._errors import DriftWarning, MismatchError, abridge, warn_and_log
from .checksums import SPOT_CHECK, checksum
from .gradients import has_nonzero
from .identity import is_unchanged, keys_of, snapshot_of
from .inventory import parameters_in, parameters_of
from .table import EXCLUDED, ParameterRecord, clock, record_of, records_of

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


class _BeforeStep(NamedTuple):
    """The state before a step that may leave the parameters unchanged, as one that accumulates."""

    versions: list[int]  # Of all the optimizer's parameters.
    unsynced: list[Tensor]  # The parameters with an unsynced gradient.
    spot_checks: list[bytes]  # Checksums of the first few of those.


@dataclass(slots=True)
class _StepHistory:
    """What is known of one optimizer's steps."""

    last_step_at: int  # A time on the table's clock.
    before_next: _BeforeStep | None = None
    has_warned: bool = False


_steps: "weakref.WeakKeyDictionary[Optimizer, _StepHistory]" = weakref.WeakKeyDictionary()


def unknown_parameters(parameters: list[Tensor]) -> list[tuple[int, Tensor]]:
    """Returns (position, parameter) for each trainable one that no sync or broadcast was given."""
    return [
        (position, parameter)
        for position, (parameter, record) in enumerate(zip(parameters, records_of(parameters)))
        if record.call is None
        and parameter.requires_grad
        and _has_data(parameter)
        and not _torch.is_dtensor(parameter)  # Only a call can tell which ranks are its replicas.
    ]


def _has_data(parameter: Tensor) -> bool:
    return not (_torch.is_shard(parameter) or parameter.is_meta or nn.parameter.is_lazy(parameter))


def optimizers_by_last_step() -> list[Optimizer]:
    """Returns the optimizers that have stepped a replica, the latest first."""
    return sorted(_steps, key=lambda optimizer: -_steps[optimizer].last_step_at)


def before_step(optimizer: Optimizer, has_closure: bool) -> None:
    """Looks at the gradients before the step of an optimizer that is not torch's own.

    Such a step may only accumulate, or may clear the gradients.
    """
    parameters = parameters_of(optimizer)
    if steps := _steps_of(optimizer, records := records_of(parameters)):
        unsynced = [] if has_closure else _unsynced(parameters, records, steps)
        versions = _torch.versions(parameters)
        steps.before_next = _BeforeStep(versions, unsynced, _spot_checks(unsynced))


def after_step(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Checks the step, and notes it in the table. A closure or a hook may have synced inside it."""
    if not (steps := _steps_of(optimizer, records := records_of(parameters))):
        return
    before, steps.before_next = steps.before_next, None
    if _torch.is_torchs_own(optimizer):
        unsynced = _unsynced(parameters, records, steps)
    elif before is None:  # A subclass's step has called its base's, which we have checked.
        unsynced = []
    else:
        cleared = [p for p in before.unsynced if _awaits_sync(record_of(p), steps)]
        unsynced = cleared or _unsynced(parameters, records, steps)
        if unsynced and not _has_moved(parameters, before):
            return
    now = steps.last_step_at = next(clock)
    for parameter, record in zip(parameters, records):
        record.stepped_at, record.after_step = now, snapshot_of(parameter.grad)
    if unsynced:
        _report(optimizer, unsynced, steps)


def _steps_of(optimizer: Optimizer, records: list[ParameterRecord]) -> _StepHistory | None:
    """Returns an optimizer's history, or None if lazyreduce was given none of its parameters.

    A new history begins at the oldest of the parameters' last steps, by whatever optimizer.
    """
    if (steps := _steps.get(optimizer)) is None and any(record.call for record in records):
        steps = _steps[optimizer] = _StepHistory(min(record.stepped_at for record in records))
    return steps


def _awaits_sync(record: ParameterRecord, steps: _StepHistory) -> bool:
    """Whether the parameter is a replica under `verify`, with no sync since the last step."""
    if record.synced_at > steps.last_step_at or (call := record.call) is None or not call.verify:
        return False
    return (group := call.group()) is not None and group.is_in_use


def _unsynced(
    parameters: list[Tensor], records: list[ParameterRecord], steps: _StepHistory
) -> list[Tensor]:
    """Returns the parameters whose gradient is new since the last step, though no sync has come."""
    last_step_at = steps.last_step_at
    found = [
        parameter
        for parameter, record in zip(parameters, records)
        if record.synced_at <= last_step_at  # In a steady step, nothing more is looked at.
        and (grad := parameter.grad) is not None
        and _awaits_sync(record, steps)
        and not is_unchanged(grad, record.after_step)
        and _has_data(parameter)
    ]
    if not found or steps.has_warned:
        return []
    # Zeros need no sync. torch.distributed.checkpoint steps on them, to make the state.
    return found if any(has_nonzero(parameter.grad) for parameter in found) else []


def _spot_checks(parameters: list[Tensor]) -> list[bytes]:
    return [checksum(parameter, SPOT_CHECK) for parameter in parameters[:_MOST_SPOT_CHECKS]]


def _has_moved(parameters: list[Tensor], before: _BeforeStep) -> bool:
    """Whether the step has written to a parameter.

    A write through `.data` or by a fused kernel moves no version, so some values are compared too.
    """
    is_written = _torch.versions(parameters) != before.versions
    return is_written or _spot_checks(before.unsynced) != before.spot_checks


def _report(optimizer: Optimizer, unsynced: list[Tensor], steps: _StepHistory) -> None:
    # A program may use `broadcast` beside torch's own DDP, which syncs its parameters itself.
    for record in records_of(parameters_in(_torch.torchs_wrappers())):
        record.call = EXCLUDED
    found = zip(keys_of(unsynced), records_of(unsynced))
    calls = {key: record.call for key, record in found if record.call and record.call.verify}
    if not calls:
        return
    shown = list(calls.items())[:6]
    names = [call.specs[call.keys.index(key)].name for key, call in shown]
    cure = _CURE if _torch.current_node() is None else _IN_BACKWARD
    message = (
        f"{type(optimizer).__name__} has stepped on gradients that no sync has seen, which lets "
        f"the replicas drift apart: {', '.join(abridge(names, total=len(calls)))}.\n{cure}"
    )
    if all(call.verify == "warn" for call in calls.values()):
        steps.has_warned = True
        warn_and_log(message, DriftWarning)
    else:
        raise MismatchError(message)
