"""Guards an optimizer's own methods, such as SAM's `first_step`, which the wrapper forwards.

A program may call such a method on only some ranks, so the method cannot sync. It is stopped before
its first write to a parameter if that write would differ between the ranks. The check of steps in
`_reducer/` cannot do this: the method need not call `step`, so no hook of the optimizer's sees it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._options import Options
from .._reducer.books import with_unsynced_gradients
from .._reducer.gradients import values_of
from .._reducer.inventory import Scope, collect
from .._reducer.state import state_of


def has_own_methods(optimizer: Optimizer) -> bool:
    members = inspect.getmembers(type(optimizer), inspect.isfunction)
    return any(name[0] != "_" and not hasattr(Optimizer, name) for name, _ in members)


def guarded(method: Any, scope: Scope, options: Options, sharded: bool) -> Callable[..., Any]:
    """Wraps `method` so that it raises before a write that would make the replicas differ."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        state = state_of(options.group)
        if state.group.size == 1 or not (sharded or options.verify):
            return method(*args, **kwargs)
        parameters = collect(state.manifests, scope, options.without_buffers()).parameters
        local = [p.grad for p in with_unsynced_gradients(state, parameters)]
        if not (sharded or local):
            return method(*args, **kwargs)
        weights, unsynced, differs = _memory_of(parameters), _memory_of(local), sharded

        def inspect_operation(read: list[Tensor], written: list[Tensor]) -> None:
            nonlocal differs
            differs = differs or not unsynced.isdisjoint(_memory_of(read))
            if differs and not weights.isdisjoint(_memory_of(written)):
                raise RuntimeError(_refusal(method, sharded))

        with _torch.before_each_operation(inspect_operation):
            result = method(*args, **kwargs)
        if differs and _memory_of(parameters) != weights:  # `.data = x` dispatches no op.
            raise RuntimeError(f"{_refusal(method, sharded)} The replicas differ now.")
        return result

    return run


def _memory_of(tensors: list[Any]) -> set[int]:
    return {_torch.storage_address(values_of(tensor)) for tensor in tensors}


def _refusal(method: Any, sharded: bool) -> str:
    name = f"{type(method.__self__).__name__}.{method.__name__}()"
    if sharded:
        return (
            f"{name} changes weights outside step(), but with shard=True each rank holds the "
            "state for only some of them. Use shard=False."
        )
    return (
        f"{name} changes weights from gradients that are not synced. Call optimizer.sync() "
        "before it. If the ranks are to differ within a step, wrap the model in "
        "lazyreduce.DistributedDataParallel and use the plain optimizer."
    )
