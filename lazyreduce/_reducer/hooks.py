"""The hooks that stay on parameters from step to step, and two global hooks on optimizers' steps.

`Tracker`, `SumHook` and the optimizers' hooks write to the table (table.py). `ModelHooks` tells
`DistributedDataParallel` when backward runs.

A parameter's hooks are on the tensor, not on its node in the graph: a node that is kept alive also
keeps the parameter's old shape and stream, and hides cycles from the garbage collector.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _torch
from . import drift, unsynced
from .gradients import some_values_of
from .identity import is_same_tensor, is_unchanged, keys_of, snapshot_of
from .inventory import parameters_in, parameters_of
from .table import (
    GradientState,
    ParameterRecord,
    SyncResult,
    note_whether_zeroed,
    record_of,
    records_of,
    state_of_gradient,
)


class Tracker:
    """Has the table follow the gradients of some parameters, for as long as this object lives.

    Wrappers and adapters hold one, since they must know later what is synced already. A program
    that only averages with `sync` has no tracker, and so no hook on its parameters.
    """

    instances: ClassVar["weakref.WeakSet[Tracker]"] = weakref.WeakSet()

    def __init__(self, parameters: Callable[[], list[Tensor]], may_sum: bool) -> None:
        """Pass `may_sum` if the holder sums or shards, and so must not sync a result twice."""
        self.parameters, self.may_sum = parameters, may_sum
        self._tracked: list[_TrackedParameter] = []
        self._write_hooks: dict[ParameterRecord, _WriteHook] = {}
        self._trainable: list[ParameterRecord] = []
        self.refresh()
        Tracker.instances.add(self)

    @staticmethod
    def of_module(module: nn.Module, may_sum: bool) -> "Tracker":
        """Returns a tracker that keeps neither the module alive, nor its parameters beyond it."""

        def parameters() -> list[Tensor]:
            return [] if (alive := weak_module()) is None else parameters_in([alive])

        weak_module = weakref.ref(module)
        tracker = Tracker(parameters, may_sum)
        tracked = tracker._tracked  # A callback that held the tracker would make a cycle.
        weak_module = weakref.ref(module, lambda _: tracked.clear())
        return tracker

    def refresh(self) -> None:
        """Starts to track the parameters that are new, and releases those that are gone."""
        self._tracked[:] = [
            record_of(p).tracked() or _TrackedParameter(p) for p in self.parameters()
        ]
        for tracked in self._tracked:
            tracked.checks_zeroing |= self.may_sum

    def follow_writes(self) -> None:
        """Has backward note each gradient's version, so that a later edit shows at the step.

        Call it once in each step, and when there are new parameters.
        """
        trainable = list(filter(is_trainable, self.parameters()))
        if (records := records_of(trainable)) != self._trainable:
            self._trainable = records
            self.refresh()
            self._write_hooks = {
                record: self._write_hooks.get(record) or _WriteHook(parameter)
                for record, parameter in zip(records, trainable)
            }


class _Hook:
    """A hook on a parameter, which is removed with this object."""

    _handle: Any = None
    _second_handle: Any = None

    def __del__(self) -> None:
        for handle in filter(None, (self._handle, self._second_handle)):
            handle.remove()


class _TrackedParameter(_Hook):
    """Tells the table when autograd computes a gradient. All trackers of a parameter share one."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self._record = parameter, record_of(parameter)
        self._record.tracked = weakref.ref(self)
        self.checks_zeroing = False  # Whether to read the values, which a mean never needs.

    def follow_result(self, needs_zeroing_check: bool) -> None:
        """Installs the hook, which is needed only once a sync has left a result."""
        self.checks_zeroing |= needs_zeroing_check
        if self._handle is None:
            hook = hook_for(self._before_accumulation)
            self._handle = _torch.hook_leaf(self._parameter, hook, after=False)
            if _torch.is_dtensor(self._parameter):
                self._second_handle = _torch.hook_leaf(
                    self._parameter, _note_fsdp_write, after=True
                )

    def _before_accumulation(self, gradient: Tensor | None) -> None:
        if gradient is None or not (results := self._record.results):
            return
        grad = self._parameter.grad
        for group, result in list(results.items()):
            if result.tracked() is not self:
                continue
            state = state_of_gradient(self._parameter, result) if grad is not None else None
            if grad is None or state in (GradientState.LOCAL, GradientState.PLACEHOLDER):
                del results[group]
                continue
            result.has_new_gradient = True
            if not result.sync.took_mean:  # Compiled autograd cannot be asked, so assume a write.
                is_compiled = _torch.is_in_compiled_autograd()
                result.was_added_to |= is_compiled or _torch.leaf_being_written() is not None
            is_in_place = grad.layout is torch.strided and not torch.is_grad_enabled()
            result.may_be_rebuilt |= not (is_in_place and is_same_tensor(grad, result.grad))
            if self.checks_zeroing:
                note_whether_zeroed(result, grad, gradient)


class SumHook(_Hook):
    """Tells the table when backward adds to a sum that no tracker follows.

    The parameter's record holds this hook. To avoid a cycle, the hook does not hold the parameter,
    but asks autograd for it.
    """

    def __init__(self, parameter: Tensor) -> None:
        self._handle = _torch.hook_leaf(parameter, _note_backward_onto_sum, after=False)
        if _torch.is_dtensor(parameter):
            self._second_handle = _torch.hook_leaf(parameter, _note_fsdp_write, after=True)


@torch.utils.hooks.unserializable_hook
def _note_fsdp_write(parameter: Tensor) -> None:
    """Notes a write to `.grad` by `fully_shard`, which runs no pre-hook and moves no version."""
    if is_dynamo_compiling():
        return
    record, grad = record_of(parameter), parameter.grad
    for group, result in list(record.results.items()):
        if result.has_new_gradient or result.was_added_to:  # Autograd has written it.
            continue
        if grad is None or result.grad is None or not _is_still_result(grad, record, result):
            del record.results[group]
        else:
            result.has_new_gradient = result.was_added_to = True
            result.grad = result.grad[0], -1  # No version is -1, so it now counts as changed.


@torch.utils.hooks.unserializable_hook
def _note_backward_onto_sum(gradient: Tensor | None) -> None:
    if is_dynamo_compiling() or gradient is None or _torch.is_in_compiled_autograd():
        return
    if (parameter := _torch.leaf_being_written()) is None:
        return
    record, grad = record_of(parameter), parameter.grad
    for group, result in list(record.results.items()):
        if result.tracked() is not None:
            continue
        if grad is None or not (result.was_added_to or _is_still_result(grad, record, result)):
            del record.results[group]
        else:
            result.was_added_to = True
            note_whether_zeroed(result, grad, gradient)


def _is_still_result(grad: Tensor, record: ParameterRecord, result: SyncResult) -> bool:
    """False for a gradient that was replaced, or written after a step, as by zeroing in place."""
    if record.stepped_at > result.sync.at and not is_unchanged(grad, record.after_step):
        return False
    return is_same_tensor(grad, result.grad)


class _WriteHook(_Hook):
    """Notes a parameter's gradient in its record whenever backward has written it."""

    def __init__(self, parameter: Tensor) -> None:
        self._record = record_of(parameter)
        hook = _note_write_to_dtensor if _torch.is_dtensor(parameter) else _note_write
        self._handle = _torch.hook_leaf(parameter, hook, after=True)

    def __del__(self) -> None:
        super().__del__()
        self._record.after_backward = None  # Or the next backward would look like an edit.


@torch.utils.hooks.unserializable_hook
def _note_write(parameter: Tensor) -> None:
    # Compiled autograd traces hooks, and a version cannot be read in its graph.
    if not is_dynamo_compiling() and (record := getattr(parameter.__dict__, "record", None)):
        record.after_backward = snapshot_of(parameter.grad)


@torch.utils.hooks.unserializable_hook
def _note_write_to_dtensor(parameter: Tensor) -> None:
    """Like `_note_write`, but keeps some values too: torch's clipping moves no DTensor version."""
    if not is_dynamo_compiling() and (grad := parameter.grad) is not None:
        record = record_of(parameter)
        record.after_backward, record.values_written = snapshot_of(grad), some_values_of(grad)


@cache
def follow_optimizers() -> None:
    """Hooks the steps of all optimizers of the process. Only the first call does anything."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # `never_compiled` costs time in each call, so only the rare branch has it.
    if not _torch.is_torchs_own(optimizer):
        _before_other_step(optimizer, args, kwargs)


@_torch.never_compiled
def _before_other_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    unsynced.before_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))


@_torch.never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    parameters = parameters_of(optimizer)
    drift.sample_after_step(optimizer, parameters)
    unsynced.after_step(optimizer, parameters)


class ModelHooks:
    """Hooks on all trainable parameters of a model, which are removed with this object.

    `method` gets each parameter as soon as backward has written its `.grad`, before any hook of
    the program's. This object holds neither the parameters nor the method's owner.
    """

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        # One function for all parameters stays in the processor's cache during backward.
        self._hook = hook_for(method)
        self._handles: dict[int, Any] = {}  # By `keys_of`.
        self._all_hooked: list[int] | None = None  # The last `follow`'s keys, if all got a hook.

    def __contains__(self, tensor: Tensor) -> bool:
        return keys_of([tensor])[0] in self._handles

    def follow(self, parameters: list[Tensor]) -> None:
        """Hooks those that are new or newly trainable, and unhooks those that are gone."""
        keys, handles = keys_of(parameters), self._handles
        if keys == self._all_hooked:
            return
        for key, parameter in zip(keys, parameters):
            if key not in handles and is_trainable(parameter):
                handles[key] = _torch.hook_leaf(parameter, self._hook, after=True)
                _torch.run_hook_first(handles[key])
        # `functional_call` swaps other tensors in for a time, which the hooks must outlast.
        if (gone := handles.keys() - keys) and all(isinstance(p, nn.Parameter) for p in parameters):
            for key in gone:
                handles.pop(key).remove()
        self._all_hooked = keys if handles.keys() == set(keys) else None

    def __del__(self) -> None:
        for handle in self._handles.values():
            handle.remove()


def is_trainable(tensor: Tensor) -> bool:
    """Whether backward can write this tensor's `.grad`."""
    return tensor.requires_grad and tensor.is_leaf and not nn.parameter.is_lazy(tensor)


def hook_for(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Returns a hook that calls `method` for as long as its owner lives, and is never compiled."""
    weak_owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    @torch.utils.hooks.unserializable_hook
    @_torch.never_compiled_hook
    def hook(tensor: Tensor) -> None:
        if is_dynamo_compiling():  # Compiled autograd traces even a `never_compiled_hook`.
            _call_eagerly(function, weak_owner, tensor)
        elif (owner := weak_owner()) is not None:
            function(owner, tensor)

    return cast(Callable[[Tensor], None], hook)


@_torch.never_compiled
def _call_eagerly(function: Callable[..., None], weak_owner: Any, tensor: Tensor) -> None:
    if (owner := weak_owner()) is not None:
        function(owner, tensor)
