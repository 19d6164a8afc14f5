"""Runs each request once, at the end of the outermost backward pass."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _torch
from ..._pipeline.collect.inventory import parameters_of


@dataclass(eq=False)
class Request:
    """One model's part in a pass. Only the pass holds it, so it ends with a pass that raises."""

    order: int
    run: Callable[["Request"], None]
    resubmit: Callable[["Request"], None]
    is_over: bool = False
    is_due: bool = False
    reached_outputs: bool = False
    is_doubtful: bool = True  # It may be the work of this rank alone.
    overlap: Any = None  # It ends with the request.
    written: list[Tensor] = field(default_factory=list)
    stepped: list[Tensor] = field(default_factory=list)  # By any optimizer, during the pass.


class _Pass:
    def __init__(self, task: int) -> None:
        self._task = task
        self.requests: list[Request] = []

    @_torch.never_compiled
    def end(self) -> None:
        del _passes[self._task]
        # Under reentrant checkpointing this pass ran inside a node of another, which is not over.
        outer_node = _torch.current_node()
        later_nodes = [node for node, _ in outer_node.next_functions if node] if outer_node else []
        # Ranks may reach several models in any order, but have made them in the same one.
        requests = sorted(self.requests, key=lambda request: request.order)
        for request in requests:
            request.is_over = True
        for request in requests:
            if request.is_due and later_nodes:
                _resubmit_at_any_of(later_nodes, request)
            elif request.is_due:
                request.run(request)


_passes: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()


def submit(request: Request) -> None:
    """Inside a backward pass."""
    _note_steps_in_backward()
    task = _torch.current_graph_task()
    if (running := _passes.get(task)) is None:
        running = _passes[task] = _Pass(task)
        _torch.queue_callback(running.end)
    running.requests.append(request)


def _resubmit_at_any_of(nodes: list[Any], request: Request) -> None:
    def reached(_: Any) -> None:
        while handles:
            handles.pop().remove()
        request.resubmit(request)

    handles = [node.register_prehook(reached) for node in nodes]


@cache
def _note_steps_in_backward() -> None:
    @_torch.never_compiled
    def after_step(optimizer: Optimizer, *_: Any) -> None:
        running = _passes.get(_torch.current_graph_task())
        for request in running.requests if running else ():
            request.stepped += parameters_of(optimizer)

    register_optimizer_step_post_hook(after_step)
