"""The members of torch's DDP, mostly private, that subclasses, frameworks and scripts use.

They translate torch's names into the methods of our class, which derives from `TorchMembers`.
tests/api/test_ddp_members.py lists every member of torch's class, and what becomes of it.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Joinable

from .. import _torch
from .._options import Options
from .._reducer.comm_hook import DDP_BUCKET_MB
from .syncer import Syncer
from .trigger import Trigger

_MIB = 1 << 20
_STEP_AFTER_BACKWARD = (
    "Step after backward: with ZeroRedundancyOptimizer(overlap_with_ddp=False), for example, or "
    "with lazyreduce.wrap_optimizer."
)


class _derived:
    """An attribute that is computed at each read. Unlike a property, it can be overwritten."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else self._compute(wrapper)


class _Reducer:
    """The methods of torch's reducer that Lightning, Accelerate and subclasses call."""

    def __init__(self, wrapper: "TorchMembers") -> None:
        self._wrapper = wrapper

    @_torch.never_compiled
    def prepare_for_backward(self, outputs: Any) -> None:
        """Makes the next backward sync, inside `no_sync()` too."""
        self._wrapper._expect_backward(outputs, True)

    def prepare_for_forward(self) -> None:
        """Does nothing: torch's reducer only starts a timer here."""

    def _rebuild_buckets(self) -> bool:
        return False

    def _delay_all_reduce(self) -> None:
        """Does nothing. Lightning calls it for `static_graph`, after a backward that has synced."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"reducer.{name} is not supported: lazyreduce has no reducer and no fixed buckets. To "
            "have the next backward synced, call the wrapper or "
            "reducer.prepare_for_backward(outputs); to sync now, call lazyreduce.sync(model)."
        )


class _Logger:
    """The methods of torch's logger that a subclass's forward, or an inherited method, calls."""

    def set_runtime_stats_and_log(self) -> None:
        """Does nothing: there is no reducer to keep statistics of."""

    def set_error_and_log(self, _: str) -> None:
        """Does nothing. torch's class calls it just before it raises that error."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"logger.{name} is not supported. Use lazyreduce.last_report(model), or torch.profiler."
        )


class _NeverRebuilt:
    """A value of `_has_rebuilt_buckets` that raises when it is tested.

    ZeroRedundancyOptimizer's hook steps only once buckets are rebuilt, which ours never are.
    """

    def __bool__(self) -> NoReturn:
        raise NotImplementedError(
            f"Waiting for rebuilt buckets is not supported. {_STEP_AFTER_BACKWARD}"
        )


def _call(module: Any, inputs: Any, kwargs: Any) -> Any:
    """Calls the module from a frame of ours, at which the compiler can begin a graph.

    The compiler would pass over a `forward` that is torch's own.
    """
    return module(*inputs, **kwargs)


class TorchMembers(_torch.TorchDDP):
    # What `DistributedDataParallel` provides.
    _options: Options
    _syncer: Syncer
    _trigger: Trigger
    _has_buffers: bool
    _before_module: Callable[[Any, Any], tuple[Any, Any]]
    _after_module: Callable[[Any], None]
    _expect_backward: Callable[[Any, bool], None]
    _syncs_buffers_at_forward: Callable[[], bool]
    _shared_buffers: Callable[[], dict[str, Tensor]]
    _share_buffers: Callable[[], None]

    def __init__(self) -> None:
        """Skips torch's constructor. A subclass that skips ours too arrives here."""
        super(_torch.TorchDDP, self).__init__()  # A subclass may have more bases after torch's.
        Joinable.__init__(self)

    # The steps of a forward.

    # torch's own `forward` reads this, and a subclass may call that by name.
    _delay_all_reduce_all_params = False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        return self._post_forward(self._run_ddp_forward(*inputs, **kwargs))

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._before_module(inputs, kwargs)

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._syncer.may_overlap or not torch.is_grad_enabled():
            return self.module(*inputs, **kwargs)
        # In this context the compiler splits its graph at buckets, so gradients can come early.
        with self._inside_ddp_forward():
            return _call(self.module, inputs, kwargs)

    def _post_forward(self, output: Any) -> Any:
        self._after_module(output)
        return output

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> None:
        """Tells joined ranks of a forward that a subclass runs in its own way."""
        if is_joined_rank:
            raise NotImplementedError(
                "a joined rank cannot take torch's steps one by one. Use `with model.join():`."
            )
        if self._syncer.join is not None:
            self._syncer.join.before_forward()

    # Buffers.

    _has_buffer_hook = False

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        super()._register_buffer_comm_hook(*args, **kwargs)
        self._has_buffer_hook = True

    def _check_sync_bufs_pre_fwd(self) -> bool:
        return self._syncs_buffers_at_forward() and super()._check_sync_bufs_pre_fwd()

    def _check_sync_bufs_post_fwd(self) -> bool:
        return self._has_buffer_hook and super()._check_sync_bufs_post_fwd()

    def _sync_buffers(self) -> None:
        # The compiler's error quotes the next line, and so tells the user the cure.
        self._share_buffers()  # For fullgraph=True, compile the model before you wrap it.

    def _sync_buffers_if_due(self, after_module: bool) -> None:
        """Syncs the buffers by way of torch's methods, which a subclass may override."""
        if self._check_sync_bufs_post_fwd() if after_module else self._check_sync_bufs_pre_fwd():
            self._sync_buffers()

    def _assign_modules_buffers(self) -> None:
        self._has_buffers = bool(self._shared_buffers())

    # Changing a wrapper after it was built.

    _is_detached = False

    def _remove_autograd_hooks(self) -> None:
        """Stops all syncing, as when another wrapper takes over the module."""
        self._is_detached = True
        self._trigger.detach()

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        """Resumes syncing. Scripts call this to build a new reducer for a changed model."""
        self._is_detached = False

    def _update_process_group(self, new_process_group: Any) -> None:
        if new_process_group != dist.GroupMember.NON_GROUP_MEMBER:
            self.process_group = new_process_group

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hooks = {
            dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
            dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
        }
        if comm_hook_type not in hooks:
            raise TypeError(f"expected a dist.BuiltinCommHookType, not {comm_hook_type!r}.")
        self.register_comm_hook(self.process_group, hooks[comm_hook_type])

    def _register_fused_optim(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"_register_fused_optim is not supported. {_STEP_AFTER_BACKWARD}")

    # Attributes that torch's constructor sets.

    @_derived
    def _module_parameters(self) -> list[Tensor]:
        named = self.module.named_parameters()
        return [parameter for name, parameter in named if name not in self.parameters_to_ignore]

    @_derived
    def device(self) -> torch.device:
        parameters = self._module_parameters or self.module.parameters()
        return next((parameter.device for parameter in parameters), torch.device("cpu"))

    device_type: Any = _derived(lambda self: self.device.type)
    is_multi_device_module: Any = _derived(
        lambda self: len({parameter.device for parameter in self._module_parameters}) > 1
    )
    named_module_buffers: Any = _derived(lambda self: self._shared_buffers())
    modules_buffers: Any = _derived(lambda self: list(self._shared_buffers().values()))
    # The compiler reads this, and refuses less than a MiB.
    bucket_bytes_cap: Any = _derived(
        lambda self: int(max(self._options.bucket_mb or DDP_BUCKET_MB, 1) * _MIB)
    )
    bucket_bytes_cap_default: Any = _derived(lambda self: self._options.bucket_mb is None)
    bucket_bytes_cap_list: Any = _derived(lambda _: [])
    broadcast_bucket_size = 250 * _MIB
    reducer: Any = _derived(_Reducer)
    logger: Any = _Logger()
    _has_rebuilt_buckets: Any = _NeverRebuilt()

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    # Public attributes for torch's optional features, with the values that mean "off".

    device_mesh: Any = None
    mixed_precision = None
    batched_grad_copy = lazy_bucket_allocation = skip_all_reduce_unused_params = False
    use_side_stream_for_tensor_copies = require_manual_backward_finalization = False
    should_finalize_after_backward: Any = _derived(
        lambda self: self.require_manual_backward_finalization
    )
