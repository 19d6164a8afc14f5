"""Decides which backward passes end in a sync. It has no say in what is reduced.

1. A forward with gradients enabled, outside `no_sync()`, arms the wrapper until its next sync,
   unless no parameter is trainable.
2. A backward pass syncs if it writes the `.grad` of a parameter of an armed wrapper. So does one
   that reaches the outputs of such a forward, unless it is only an `autograd.grad`.
3. A pass is in doubt if it misses the outputs, and the program has called `.module` itself, or run
   a forward in `no_sync()`, since the arming. It may then be the work of one rank alone, so the
   other ranks are asked. If both that forward and the pass run in `no_sync()`, nothing is synced.
"""

import dataclasses
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._reducer.hooks import ModelHooks, is_trainable
from .._reducer.inventory import parameters_without_names
from .._reducer.overlap import PassMonitor
from .._reducer.table import dead_ref
from .syncer import PendingSync, Syncer

_MOST_NESTED_OBJECTS = 3  # Enough for TransformedDistribution(Independent(Normal(...))).

_trigger_numbers = itertools.count()
_passes_by_task: "weakref.WeakValueDictionary[int, _BackwardPass]" = weakref.WeakValueDictionary()


class Trigger:
    """Tells the syncer when a backward pass turns out to need a sync, and when it ends.

    Graphs hold a trigger, and a module may hold its last graph. So a trigger refers to the wrapper
    and the module only weakly, as the syncer does.
    """

    def __init__(self, wrapper: nn.Module, syncer: Syncer) -> None:
        self._number = next(_trigger_numbers)
        self.is_armed = self.has_seen_backward = False
        self.wrapper, self._syncer = weakref.ref(wrapper), syncer
        self._module: Callable[[], nn.Module | None] = dead_ref
        self._parameter_hooks = ModelHooks(self._parameter_written)
        # The hooks on returned leaves, by the leaf's id. Only a leaf holds its hook, so an entry
        # ends with its leaf.
        self._leaf_hooks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._arming_thread: int | None = None  # Calls in other threads put no pass in doubt.
        # What the program has done since the wrapper was last armed.
        self._has_called_module = self._has_run_in_no_sync = False
        self._stop_watching_calls: Callable[[], None] = dead_ref
        # The running backward pass, and this model's record in it.
        self._pass: Callable[[], _BackwardPass | None] = dead_ref
        self._pending: Callable[[], PendingSync | None] = dead_ref

    def _is_outside_backward(self) -> bool:
        """Whether no pass that has met this model is still running, in any thread."""
        return self._pass() is None

    # The forward.

    def follow(self, module: nn.Module, parameters: list[Tensor]) -> None:
        """Keeps a hook on each trainable parameter that the module has now."""
        self._module = weakref.ref(module)
        self._parameter_hooks.follow(parameters)

    def arm(self, outputs: object) -> None:
        """Arms the wrapper, and hooks the forward's outputs to see whether a pass reaches them."""
        self._arming_thread = threading.get_ident()
        self._arm_anew()
        for tensor in map(_torch.outside_transforms, tensors_in_outputs(outputs)):
            # Changing a view in place takes its own node out of the graph, but not its base's.
            base = _torch.view_base(tensor)
            for node in (tensor.grad_fn, None if base is None else base.grad_fn):
                if node is not None:
                    node.register_prehook(self._output_reached)
            if is_trainable(tensor) and tensor not in self._parameter_hooks:
                self._hook_returned_leaf(tensor)

    def note_forward_in_no_sync(self) -> None:
        self._has_run_in_no_sync |= threading.get_ident() == self._arming_thread

    def note_recomputed_forward(self) -> None:
        """Registers with the running backward pass, in which a checkpoint reruns the forward.

        The checkpoint's inner pass may end in another device's thread, which cannot see the outer
        pass. So the outer pass must be registered beforehand.
        """
        self._pending_sync()

    def disarm(self) -> None:
        self.is_armed = False
        self._stop_watching_calls()
        self._stop_watching_calls = dead_ref

    def detach(self) -> None:
        """Releases the module, so that no pass syncs, not even one through earlier outputs."""
        self.disarm()
        self._module = dead_ref
        self._parameter_hooks.follow([])

    def _arm_anew(self) -> None:
        self.disarm()
        self.is_armed, self._has_called_module, self._has_run_in_no_sync = True, False, False
        if (module := self._module()) is not None:
            self._stop_watching_calls = _torch.watch_calls(module, self._module_called)

    def _module_called(self) -> None:
        """Notes a call of the module that builds a graph. Arming forgets the wrapper's own call."""
        if torch.is_grad_enabled() and threading.get_ident() == self._arming_thread:
            self._has_called_module |= self._has_trainable_parameter()

    def _hook_returned_leaf(self, leaf: Tensor) -> None:
        """Hooks an output that is a leaf, such as a zero for an empty batch.

        The leaf may outlive the step, so its hook runs only once.
        """
        if id(leaf) in self._leaf_hooks:
            return
        weak_self = weakref.ref(self)

        @_torch.never_compiled
        def hook(written: Tensor) -> None:
            handle.remove()
            if (trigger := weak_self()) is not None:
                trigger._leaf_hooks.pop(id(written), None)
                if not trigger._accumulates_in_no_sync():
                    trigger._accept_pass()

        handle = _torch.hook_leaf(leaf, hook, after=True)
        self._leaf_hooks[id(leaf)] = hook

    # The backward pass.

    @_torch.never_compiled
    def _output_reached(self, gradients: tuple[Tensor | None, ...]) -> Any:
        if _torch.accumulates_gradients(self._trainable_parameters):
            self._accept_pass()
        elif torch.is_grad_enabled():
            # `autograd.grad` is making a graph, as for a gradient penalty. That graph's backward
            # may avoid the outputs, so the gradients count as outputs too.
            self._arm_anew()
            return tuple(None if grad is None else self._as_output(grad) for grad in gradients)
        return None

    def _as_output(self, gradient: Tensor) -> Tensor:
        """Returns the gradient times a hooked 1, so that a backward pass through it syncs."""
        with _torch.without_transforms():
            one = torch.ones((), dtype=gradient.dtype, device=gradient.device, requires_grad=True)
            one.register_hook(_torch.never_compiled(lambda _: self._accept_pass()))
        return gradient * one

    def _accept_pass(self) -> None:
        """Makes a pass that has reached the outputs sync, unless the model was frozen since."""
        if self._has_trainable_parameter():
            self._make_due(is_in_doubt=False)

    def _parameter_written(self, parameter: Tensor) -> None:
        """Makes the pass of an armed wrapper sync, and notes which gradients it has written."""
        self.has_seen_backward = True
        pending = self._pending() if self._pass() else None
        if pending is None or not pending.is_due:
            # Autograd runs this hook also for a parameter that was frozen after the forward.
            if not self.is_armed or not parameter.requires_grad or self._accumulates_in_no_sync():
                return
            pending = self._make_due(self._has_called_module or self._has_run_in_no_sync)
        # A custom function may have returned None for the parameter, which is no lost gradient.
        if parameter.grad is not None:
            pending.written.append(parameter)

    def _accumulates_in_no_sync(self) -> bool:
        """Returns whether this pass and a forward since the arming both run in `no_sync()`.

        Such a pass must not wait, since the arming may have been one rank's validation.
        """
        is_in_no_sync = not getattr(self.wrapper(), "require_backward_grad_sync", True)
        return is_in_no_sync and self._has_run_in_no_sync

    def _trainable_parameters(self) -> Iterator[Tensor]:
        if (module := self._module()) is None:
            return iter(())
        return filter(is_trainable, parameters_without_names(module))

    def _has_trainable_parameter(self) -> bool:
        return next(self._trainable_parameters(), None) is not None

    def _make_due(self, is_in_doubt: bool) -> PendingSync:
        pending = self._pending_sync()
        if not pending.is_due or (pending.is_in_doubt and not is_in_doubt):
            pending.is_due = True
            pending.is_in_doubt &= is_in_doubt
            self._syncer.begin(pending)
        return pending

    def _pending_sync(self) -> PendingSync:
        """Returns this model's record in the running pass, or in a pass around that."""
        # A traceback may keep the record of a failed pass alive, so check that the pass is too.
        if (pending := self._pending() if self._pass() else None) is None:
            if _torch.is_in_compiled_autograd():
                raise RuntimeError(
                    "under compiled autograd, lazyreduce.DistributedDataParallel cannot tell when "
                    "backward ends. Leave the model unwrapped, and call lazyreduce.sync(model) "
                    "after backward."
                )
            pending = PendingSync(PassMonitor(self._is_outside_backward, self._arming_thread))
            self._pass = weakref.ref(_BackwardPass.enter(self, pending))
            self._pending = weakref.ref(pending)
        return pending

    # The end of the pass.

    def sync_order(self) -> tuple[bool, int]:
        """Orders the syncs of several models in one pass, which the ranks may reach in any order.

        A model that is sending early goes first, since it may have taken the gradients of a layer
        that it shares. The rest go in the order in which they were wrapped.
        """
        return not self._syncer.may_be_sending(), self._number

    @property
    def is_on_mesh(self) -> bool:
        return self._syncer.is_on_mesh

    def leave_pass(self) -> None:
        self._pass = self._pending = dead_ref

    def sync(self, pending: PendingSync) -> None:
        self.disarm()
        self.has_seen_backward = True
        self._syncer.finish(pending)

    def defer_to_outer_pass(self, inner: PendingSync, next_nodes: list[Any]) -> None:
        """Leaves the sync of a checkpoint's inner pass to the pass around it.

        Only a hook can run inside the outer pass, so this hooks each node that it may run next.
        """

        @_torch.never_compiled_hook
        def enter_outer_pass(_: Any) -> None:
            while handles:
                handles.pop().remove()
            outer = self._pending_sync()
            outer.is_due = True
            outer.is_in_doubt &= inner.is_in_doubt
            outer.overlap, inner.overlap = outer.overlap or inner.overlap, None
            outer.written += inner.written

        handles = [node.register_prehook(enter_outer_pass) for node in next_nodes]


class _BackwardPass:
    """The syncs that wait for the end of one pass. Autograd holds it until that ends or raises."""

    def __init__(self) -> None:
        self._syncs: list[tuple[Trigger, PendingSync]] = []

    @classmethod
    def enter(cls, trigger: Trigger, pending: PendingSync) -> "_BackwardPass":
        task = _torch.current_graph_task()
        if (running := _passes_by_task.get(task)) is None:
            running = _passes_by_task[task] = cls()
            _torch.queue_callback(running._end)
        running._syncs.append((trigger, pending))
        return running

    @_torch.never_compiled_hook
    def _end(self, is_last: bool = False) -> None:
        if not is_last and any(trigger.is_on_mesh for trigger, _ in self._syncs):
            # `fully_shard` finishes its gradients in callbacks too, so queue ours again, last.
            _torch.queue_callback(partial(self._end, is_last=True))
            return
        # Under reentrant checkpointing this pass ran inside a node of another, which is not over.
        outer_node = _torch.current_node()
        next_nodes = [node for node, _ in outer_node.next_functions if node] if outer_node else []
        syncs = self._syncs
        if len(syncs) > 1:
            syncs.sort(key=lambda entry: entry[0].sync_order())
        try:
            for trigger, pending in syncs:
                if pending.is_due and next_nodes:
                    trigger.defer_to_outer_pass(pending, next_nodes)
                elif pending.is_due:
                    trigger.sync(pending)
        finally:  # A traceback would keep this object alive, and with it the pass.
            for trigger, _ in syncs:
                trigger.leave_pass()


def tensors_in_outputs(outputs: object) -> Iterator[Tensor]:
    """Searches containers and dataclasses, as torch does, and a little way into other objects.

    A container that another object holds is not searched: it may be a whole data set.
    """
    seen: set[int] = set()
    # Each value comes with its depth: how many objects, not counting containers, enclose it.
    queue: list[tuple[Any, int]] = [(outputs, 0)]
    for value, depth in queue:
        if isinstance(value, Tensor):
            yield value
        elif id(value) not in seen and not isinstance(value, (nn.Module, ModuleType, type)):
            if depth == 0 and (items := _items_of(value)) is not None:
                seen.add(id(value))
                queue += ((item, 0) for item in items)
            elif depth < _MOST_NESTED_OBJECTS and hasattr(value, "__dict__"):
                seen.add(id(value))
                queue += ((attribute, depth + 1) for attribute in vars(value).values())


def _items_of(value: Any) -> list[Any] | None:
    """Returns what a container or a dataclass holds, and None for any other object."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None
