"""Decides which backward passes end in a sync. It has no say in what is reduced.

A pass syncs if it reaches the outputs of a syncing forward. As in torch, such a forward also arms
the model, until the next sync: then it is enough to add to the gradient of any parameter.
"""

import dataclasses
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ... import _torch
from ..._pipeline.hooks import ParameterHook
from ..._pipeline.identity import keys_of
from .end_of_backward import Request, submit

_serials = itertools.count()
_MOST_RETURNED_LEAVES = 256


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Searches containers, dataclasses and other objects' attributes, as of a distribution."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, (nn.Module, ModuleType, type)):
        seen.add(id(value))
        children = list(getattr(value, "__dict__", {}).values())
        if isinstance(value, Mapping):
            children += value.values()
        elif isinstance(value, (list, tuple, set, frozenset, deque)):
            children += value
        elif dataclasses.is_dataclass(value):
            children += (getattr(value, field.name, None) for field in dataclasses.fields(value))
        for child in children:
            yield from tensors_in(child, seen)


class Model(Protocol):
    """Graphs hold a trigger, and a module may hold its graph. So this must not hold the module."""

    def trainable(self) -> list[Tensor]: ...

    def is_in_no_sync(self) -> bool: ...

    def begin(self, request: Request) -> None:
        """Called when a pass first asks for a sync."""

    def sync(self, request: Request) -> None: ...


class Trigger:
    def __init__(self, model: Model) -> None:
        self._model, self._serial = model, next(_serials)
        self._hooks: dict[int, ParameterHook] = {}
        self._returned_leaves: dict[Any, Any] = {}
        self._request: Callable[[], Request | None] = lambda: None
        self._awaits_backward: Callable[[], object] = _never
        self.is_armed = self._has_deferred = self.has_seen_backward = False

    def follow(self, parameters: list[Tensor]) -> None:
        keys, hooks = keys_of(parameters), self._hooks
        for key, parameter in zip(keys, parameters):
            if key not in hooks and _is_trainable(parameter):
                hooks[key] = ParameterHook(parameter, self._written, after=True)
        # `functional_call` swaps other tensors in for a time, which the hooks must outlast.
        if hooks.keys() - keys and all(isinstance(p, nn.Parameter) for p in parameters):
            self._hooks = {key: hooks[key] for key in keys if key in hooks}

    def forget_pass(self) -> None:
        self._request = lambda: None

    def note_outer_pass(self) -> None:
        """For a forward that a checkpoint recomputes: its pass may end in another device's thread,
        from where the outer pass cannot be seen.
        """
        self._current_request()

    def arm(self, outputs: Any, parameters: list[Tensor], is_training: bool) -> None:
        self.is_armed, self._has_deferred = True, False
        # A forward in eval mode, or one whose graph is gone by the backward, looks like validation.
        first = next(filter(_is_trainable, parameters), None) if is_training else None
        self._awaits_backward = _never if first is None else _while_in_a_graph(first)
        for tensor in map(_torch.outside_transforms, tensors_in(outputs)):
            # Changing a view in place takes its own node out of the graph, but not its base's.
            base = _torch.view_base(tensor)
            for node in (tensor.grad_fn, None if base is None else base.grad_fn):
                if node is not None:
                    node.register_prehook(self._reached)
            if tensor.is_leaf and tensor.requires_grad and id(vars(tensor)) not in self._hooks:
                self._watch_leaf(tensor)

    def insist(self) -> None:
        """The program has said that the next pass is to sync, so it is no rank's own work."""
        self._awaits_backward = lambda: True

    def defer(self) -> None:
        """After a forward inside `no_sync`."""
        self._has_deferred = True

    def disarm(self) -> None:
        self.is_armed = False

    def _watch_leaf(self, leaf: Tensor) -> None:
        """Such as a zero for an empty batch. It may outlive this step, so it counts only once."""
        leaves, node = self._returned_leaves, _torch.accumulator_of(leaf)
        if node not in leaves:
            if len(leaves) == _MOST_RETURNED_LEAVES:
                leaves.pop(next(iter(leaves))).remove()
            leaves[node] = node.register_prehook(_weakly(self._leaf_reached, id(node)))

    def _leaf_reached(self, node_id: int) -> None:
        for node in [node for node in self._returned_leaves if id(node) == node_id]:
            self._returned_leaves.pop(node).remove()
        if not (self._has_deferred and self._model.is_in_no_sync()):
            self._make_due(reached_outputs=True)

    @_torch.never_compiled
    def _reached(self, gradients: Any) -> Any:
        if _torch.accumulates_gradients(self._model.trainable):
            self._make_due(reached_outputs=True)
        elif torch.is_grad_enabled():
            # This pass makes a graph, as for a gradient penalty, which may avoid the outputs.
            self.is_armed, self._has_deferred, self._awaits_backward = True, False, lambda: True
            return tuple(None if grad is None else self._marked(grad) for grad in gradients)
        return None

    def _marked(self, gradient: Tensor) -> Tensor:
        with _torch.without_transforms():
            one = torch.ones((), dtype=gradient.dtype, device=gradient.device, requires_grad=True)
            one.register_hook(self._mark_reached)
        return gradient * one

    def _mark_reached(self, _: Tensor) -> None:
        self._make_due(reached_outputs=True)

    def _written(self, parameter: Tensor) -> None:
        self.has_seen_backward = True
        request = self._request()
        if request is None or not request.is_due or request.is_over:
            # The forward that armed it may have been a validation on this rank alone. So
            # accumulating inside `no_sync` waits for nobody, and other doubts are put to the ranks.
            if not self.is_armed or (self._has_deferred and self._model.is_in_no_sync()):
                return
            request = self._make_due(is_doubtful=self._has_deferred or not self._awaits_backward())
        request.written.append(parameter)

    def _make_due(self, reached_outputs: bool = False, is_doubtful: bool = False) -> Request:
        request = self._current_request()
        request.reached_outputs |= reached_outputs
        request.is_doubtful &= is_doubtful
        if not request.is_due:
            request.is_due = True
            self._model.begin(request)
        return request

    def _current_request(self) -> Request:
        request = self._request()
        if request is None or request.is_over:
            if _torch.is_in_compiled_autograd():
                raise RuntimeError(
                    "under compiled autograd, lazyreduce.DistributedDataParallel cannot tell when "
                    "backward ends. Leave the model unwrapped, and call lazyreduce.sync(model) "
                    "after backward."
                )
            request = Request(self._serial, self._run, self._resubmit)
            submit(request)
            self._request = weakref.ref(request)
        return request

    def _resubmit(self, inner: Request) -> None:
        request = self._current_request()
        request.is_due = True
        request.reached_outputs |= inner.reached_outputs
        request.is_doubtful &= inner.is_doubtful
        request.overlap, inner.overlap = request.overlap or inner.overlap, None
        request.written += inner.written
        request.stepped += inner.stepped

    def _run(self, request: Request) -> None:
        self.disarm()
        self._model.sync(request)


def _never() -> bool:
    return False


def _while_in_a_graph(parameter: Tensor) -> Callable[[], object]:
    """True until no graph that has been made so far uses the parameter."""
    token = _torch.accumulator_of(parameter).metadata["lazyreduce"] = _Token()  # type: ignore[index]
    return weakref.ref(token)


class _Token:
    pass


def _is_trainable(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.is_leaf and not nn.parameter.is_lazy(parameter)


def _weakly(method: Any, argument: Any) -> Callable[[Any], None]:
    weak_method = weakref.WeakMethod(method)

    def hook(_: Any) -> None:
        if (alive := weak_method()) is not None:
            alive(argument)

    return hook
