"""Calls a function once, at the end of the outermost backward pass through some outputs."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch

_serials = itertools.count()

# By graph task: the triggers that its end will fire. A pass that raises leaves its entry behind.
_queued: dict[int, set["Trigger"]] = {}
_MOST_QUEUED = 256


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


class Trigger:
    def __init__(
        self, action: Callable[[], None], parameters: Callable[[], Sequence[Tensor]]
    ) -> None:
        """`parameters` are those of which a pass must be able to write a gradient to count."""
        self._action, self._parameters = action, parameters
        self._serial = next(_serials)
        self._on_leaves: dict[Any, Any] = {}
        self._last_graph_maker = -1

    def watch(self, outputs: list[Tensor]) -> None:
        for tensor in outputs:
            # Changing a view in place takes its own node out of the graph, but not its base's.
            base = _torch.view_base(tensor)
            for node in (tensor.grad_fn, None if base is None else base.grad_fn):
                if node is not None:
                    node.register_prehook(self._reached)
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                self._watch_leaf(tensor)

    def forget_leaves(self) -> None:
        while self._on_leaves:
            self._on_leaves.popitem()[1].remove()

    def _watch_leaf(self, parameter: Tensor) -> None:
        # A hook on the parameter would stay for good; its node lives only while it is held.
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        if node not in self._on_leaves:
            self._on_leaves[node] = node.register_prehook(self._reached)

    @_torch.never_compiled
    def _reached(self, _: Any) -> None:
        task = _torch.current_graph_task()
        if self in _queued.get(task, ()):
            return
        if not _torch.accumulates_gradients(self._parameters):
            # A gradient penalty's graph, which this pass is making, may never reach the outputs.
            if torch.is_grad_enabled() and task != self._last_graph_maker:
                self._last_graph_maker = task
                for parameter in self._parameters():
                    self._watch_leaf(parameter)
            return
        if task not in _queued:
            if len(_queued) >= _MOST_QUEUED:
                del _queued[min(_queued)]
            _torch.queue_callback(partial(_pass_ended, task))
        _queued.setdefault(task, set()).add(self)

    def _fire(self) -> None:
        self.forget_leaves()
        self._action()

    def _wait_for_outer_pass(self, later_nodes: list[Any]) -> None:
        def reached(grads: Any) -> None:
            while handles:
                handles.pop().remove()
            self._reached(grads)

        handles = [node.register_prehook(reached) for node in later_nodes]


@_torch.never_compiled
def _pass_ended(task: int) -> None:
    # Under reentrant checkpointing this pass ran inside a node of another, which is not over.
    outer_node = _torch.current_node()
    later_nodes = [node for node, _ in outer_node.next_functions if node] if outer_node else []
    # Ranks may reach several models in any order, but have made them in the same one.
    for trigger in sorted(_queued.pop(task, ()), key=lambda trigger: trigger._serial):
        if later_nodes:
            trigger._wait_for_outer_pass(later_nodes)
        else:
            trigger._fire()
