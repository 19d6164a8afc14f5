"""Stand-ins for the objects inside torch's class, which subclasses and frameworks reach for."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ... import _torch
from .base import Base

NO_REDUCER = (
    "lazyreduce has no reducer and no fixed buckets. To have the next backward synced, call the "
    "wrapper or reducer.prepare_for_backward(outputs); to sync now, call lazyreduce.sync(model)."
)


def do_nothing(*_: Any, **__: Any) -> None:
    """For what only tunes or checks torch's reducer."""


def refusal(name: str, cure: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not supported. {cure}")

    return refuse


class Absent:
    """It can be looked up, as `inspect.getmembers` does, but any use of it raises."""

    def __init__(self, name: str, cure: str) -> None:
        self._name, self._cure = name, cure

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        refusal(self._name, self._cure)()

    __bool__ = __index__ = __iter__ = __call__

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):  # Python asks for these to learn what an object can do.
            raise AttributeError(name)
        return Absent(f"{self._name}.{name}", self._cure)


class Reducer(Absent):
    def __init__(self, wrapper: Base) -> None:
        super().__init__("reducer", NO_REDUCER)
        self._wrapper = wrapper

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    @_torch.never_compiled
    def prepare_for_backward(self, outputs: Any) -> None:
        """The next backward syncs, inside `no_sync` too."""
        wrapper, syncer = self._wrapper, self._wrapper._syncer
        syncer.after_any_forward()
        with _torch.without_transforms(), torch.enable_grad():
            syncer.after_forward(wrapper.module, wrapper._current_options(), outputs, insist=True)

    def _rebuild_buckets(self) -> bool:
        return False

    def _install_post_backward_futures(self, futures: Any) -> None:
        self._wrapper._syncer.await_after_backward(futures)

    def _remove_autograd_hooks(self) -> None:
        self._wrapper._syncer.detach()

    def _update_process_group(self, group: Any) -> None:
        self._wrapper.process_group = group

    prepare_for_forward = set_logger = _set_static_graph = _delay_all_reduce = do_nothing
    _push_all_rebuilt_params = _reset_state = _check_reducer_finalized = do_nothing
    _set_ddp_runtime_logging_sample_rate = do_nothing
    _set_sparse_metadata = refusal("_set_sparse_metadata", "Sparse gradients sync without it.")


class Logger(Absent):
    def __init__(self) -> None:
        super().__init__("logger", "Use lazyreduce.last_report(model), or torch.profiler.")

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    set_runtime_stats_and_log = set_construction_data_and_log = set_error_and_log = do_nothing
    _set_static_graph = _set_comm_hook_name = _set_uneven_input_join = do_nothing
