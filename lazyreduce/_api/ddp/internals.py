"""The rest of torch's members. Most are private, but scripts and frameworks use them.

Those that are not here work as inherited. tests/api/test_ddp_members.py goes through them all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._pipeline.pack.hooked import DDP_BUCKET_MB
from .buffers import Buffers
from .reducer import NO_REDUCER, Absent, Logger, Reducer, do_nothing, refusal

_MIB = 1 << 20
_NO_STEPS_IN_BACKWARD = (
    "Step after backward: with ZeroRedundancyOptimizer(overlap_with_ddp=False), for example, or "
    "with lazyreduce.wrap_optimizer."
)
NO_MIXED_PRECISION = "Use torch.autocast, and comm_dtype= for the traffic."
_NO_JOIN_STEPS = "Use `with model.join():`, which takes all the steps of a joined rank."


class derived:
    """An attribute that follows the model as it changes. Unlike a property, it can be set."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else self._compute(wrapper)


class Internals(Buffers):
    # What torch's constructor sets.

    @derived
    def _module_parameters(self) -> list[Tensor]:
        named = self.module.named_parameters()
        return [parameter for name, parameter in named if name not in self.parameters_to_ignore]

    @derived
    def device(self) -> torch.device:
        parameters = self._module_parameters or self.module.parameters()
        return next((parameter.device for parameter in parameters), torch.device("cpu"))

    device_type: Any = derived(lambda self: self.device.type)
    is_multi_device_module: Any = derived(
        lambda self: len({parameter.device for parameter in self._module_parameters}) > 1
    )
    named_module_buffers: Any = derived(Buffers._shared_buffers)
    modules_buffers: Any = derived(lambda self: list(self._shared_buffers().values()))
    bucket_bytes_cap: Any = derived(
        lambda self: int((self._options.bucket_mb or DDP_BUCKET_MB) * _MIB)
    )
    bucket_bytes_cap_default: Any = derived(lambda self: self._options.bucket_mb is None)
    broadcast_bucket_size = 250 * _MIB
    reducer: Any = derived(Reducer)
    logger: Any = Logger()
    _bucket_config: Any = Absent("_bucket_config", "Use bucket_bytes_cap.")
    # ZeroRedundancyOptimizer's hook waits for this, and would never step if it stayed False.
    _has_rebuilt_buckets: Any = Absent("Waiting for rebuilt buckets", _NO_STEPS_IN_BACKWARD)
    _divide_by_initial_world_size = True

    @derived
    def _comm_hooks(self) -> list[tuple[Any, Any]]:
        return [(hook.function, hook.state)] if (hook := self._options.comm_hook) else []

    # What torch's features have, as they are when those are off.

    device_mesh: Any = None
    mixed_precision = _delay_grad_buffer = None
    batched_grad_copy = skip_all_reduce_unused_params = use_side_stream_for_tensor_copies = False
    lazy_bucket_allocation = False
    _use_python_reducer = _force_to_disable_cpp_reducer = _delay_all_reduce_all_params = False
    _ddp_sink_clone = False
    require_manual_backward_finalization = _require_manual_backward_finalization = False
    _lazy_init_ran = _static_graph_delay_allreduce_enqueued = True
    bucket_bytes_cap_list: Any = derived(lambda _: [])
    _accum_grad_hooks: Any = derived(lambda _: [])
    _delay_all_reduce_params: Any = derived(lambda _: [])
    _delay_grad_views: Any = derived(lambda _: [])

    # Methods.

    @property
    def should_finalize_after_backward(self) -> bool:
        return self.require_manual_backward_finalization

    def finalize_backward(self) -> None:
        """After backward there is nothing left to wait for."""
        if _torch.current_node() is not None:
            raise NotImplementedError(
                "lazyreduce syncs at the end of backward. Call finalize_backward after that."
            )

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        """Scripts build a new reducer after a change to the model, or `_remove_autograd_hooks`."""
        self._syncer.is_detached = False

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> None:
        """A subclass's own forward calls this for `join`."""
        if is_joined_rank:
            refusal("_check_global_requires_backward_grad_sync", _NO_JOIN_STEPS)()
        if self._syncer.join is not None:
            self._syncer.join.before_forward()

    _lazy_init = _setup_in_backward_optimizers = do_nothing  # Each forward looks at the model.


def _refuse(cure: str, *names: str) -> None:
    for name in names:
        setattr(Internals, name, refusal(name, cure))


_refuse(_NO_STEPS_IN_BACKWARD, "_register_fused_optim")
_refuse(NO_MIXED_PRECISION, "_root_copy_hook", "_module_wait_for_copy_hook")
_refuse(_NO_JOIN_STEPS, "_match_all_reduce_for_bwd_pass", "_match_unused_params_allreduce")
_refuse(_NO_JOIN_STEPS, "_check_and_sync_module_buffers")
_refuse(NO_REDUCER, "_register_accum_grad_hook", "_fire_reducer_autograd_hook")
_refuse(NO_REDUCER, "_register_delay_all_reduce_hook", "_delayed_all_reduce_hook")
