"""The entry point for code that does not own its loop: a stand-in for torch's DDP."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from ... import _torch
from ..._options import BUFFER_MODES, Options, SyncOptions, check_choice, parse
from ..._pipeline.agree.agreement import checking
from ..._pipeline.call import call
from ..._pipeline.collect.inventory import collect, scope_of
from ..._pipeline.collect.names import parameters_in
from ..._pipeline.steps import note_replicas
from ..replicas import copy_replica
from .comm_hooks import CommHooks
from .internals import NO_MIXED_PRECISION, Internals
from .join.context import adopt_calling_join
from .join.model import ModelHook
from .syncer import Syncer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class DistributedDataParallel(CommHooks, Internals):
    """Takes the place of torch's DDP, and syncs once at the end of each backward pass.

    Every rank must run equally many backward passes through this module. Where that is hard to
    ensure, call `lazyreduce.sync` yourself instead.

    It takes torch's arguments, of which those that tune DDP's reducer have no effect, and the
    options of `sync`. With `overlap=True` it sends gradients while backward goes on, as
    `lazyreduce.overlap` does. Buffers are broadcast before a forward, exactly when torch's class
    does it, unless `buffers` says otherwise.
    """

    _overlaps = False  # In files of format 1.

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        overlap: bool = False,
        **options: "Unpack[SyncOptions]",
    ) -> None:
        super().__init__()
        group = _choose_group(process_group, options.get("group"), device_mesh)
        given = {"bucket_mb": bucket_cap_mb, **options, "group": group}
        with call("DistributedDataParallel", given) as state:
            with checking(state.group, "DistributedDataParallel"):
                if not isinstance(module, nn.Module):
                    raise TypeError(f"expected a module, not {type(module).__name__}.")
                if not isinstance(init_sync, int):  # torch 2.6 has process_group in its place.
                    raise TypeError("init_sync must be a bool. Pass process_group by keyword.")
                if mixed_precision is not None:
                    raise NotImplementedError(
                        f"mixed_precision= is not supported. {NO_MIXED_PRECISION}"
                    )
                self._options = _parse(given)
                self._overlaps = check_choice("overlap", overlap, (True, False))
                self._input_device = _input_device(module, device_ids)
            self.module = module
            self.device_ids = None if self._input_device is None else [self._input_device.index]
            self.output_device = self.device_ids[0] if self.device_ids else None
            self.dim = dim
            self.find_unused_parameters = find_unused_parameters
            self.gradient_as_bucket_view = gradient_as_bucket_view
            self.static_graph, self.device_mesh = static_graph, device_mesh
            self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
            self.batched_grad_copy = batched_grad_copy
            self.lazy_bucket_allocation = lazy_bucket_allocation
            self.parameters_to_ignore = _torch.names_ignored_by_ddp(module)
            self.require_backward_grad_sync = True
            self.require_forward_param_sync = True
            self.forward_sync_buffers = (
                broadcast_buffers is None or bool(broadcast_buffers)
                if forward_sync_buffers is None
                else forward_sync_buffers
            )
            if "buffers" in options and self._options.buffers != "forward":
                self.forward_sync_buffers = options["buffers"] is not None
            self._assign_modules_buffers()
            self._syncer = Syncer(self, self._overlaps)
            self._syncer.trigger.follow(parameters_in([module]))
            scope, checked = scope_of(module), self._current_options()
            if init_sync:
                with_buffers = forward_sync_buffers is not None or broadcast_buffers is not False
                copy_replica(state, scope, checked, 0, with_buffers)
            else:
                inventory = collect(state.manifests, scope, checked)
                note_replicas(state, inventory, checked, is_sync=False)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        return self._post_forward(self._run_ddp_forward(*inputs, **kwargs))

    # torch's steps of a forward, which subclasses call or override.

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self._syncer.join is not None:
            self._syncer.join.before_forward()
        if self._check_sync_bufs_pre_fwd():
            self._sync_buffers()
        if self._input_device is None:
            return inputs, kwargs
        return _torch.inputs_to_device(inputs, kwargs, self._input_device)

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    def _post_forward(self, output: Any) -> Any:
        is_compiled_inference = not torch.is_grad_enabled() and torch.compiler.is_compiling()
        # That needs no break in its graph, unless another rank depends on it.
        has_buffers_to_send = self._has_buffers and self._has_torchs_timing()
        if not is_compiled_inference or has_buffers_to_send or self._syncer.join is not None:
            self._after_forward(output)
        return output

    @_torch.never_compiled
    def _after_forward(self, output: Any) -> None:
        if self._check_sync_bufs_post_fwd():
            self._sync_buffers()
        will_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync != will_sync:  # A module is slow to set an attribute.
            self.require_forward_param_sync = will_sync
        self._syncer.after_any_forward()
        if torch.is_grad_enabled():
            with _torch.without_transforms():
                self._syncer.after_forward(self.module, self._current_options(), output)
        if join := self._syncer.join:
            join.after_forward(self._syncer.trigger.is_armed)

    def __del__(self) -> None:
        if syncer := vars(self).get("_syncer"):
            syncer.trigger.disarm()

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_syncer": None}
        del state["_join_config"]
        state.pop("device_mesh", None)  # It holds process groups.
        if self._options.group is dist.group.WORLD:
            state["_options"] = replace(self._options, group=None)
        elif self._options.group is not None:
            raise RuntimeError("a wrapper on a subgroup cannot be copied. Copy its .module.")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        format_1 = ("_trigger", "_forwards_to_watch", "_since_forward")
        super().__init__()
        nn.Module.__setstate__(self, {k: v for k, v in state.items() if k not in format_1})
        self._assign_modules_buffers()
        self._syncer = Syncer(self, self._overlaps)

    def to_kwargs(self, inputs: Any, kwargs: Any, device_id: int) -> Any:
        device = torch.device(self.device_type, device_id)
        moved_inputs, moved_kwargs = _torch.inputs_to_device(inputs, kwargs, device)
        return (moved_inputs,), (moved_kwargs,)

    def join(self, *args: Any, **kwargs: Any) -> Any:
        """Takes torch's arguments. Ranks that leave the block early go on serving the others."""
        return super().join(*args, **kwargs) if dist.is_initialized() else nullcontext()

    def join_hook(self, **kwargs: Any) -> ModelHook:
        adopt_calling_join()
        self._divide_by_initial_world_size = kwargs.get("divide_by_initial_world_size", True)
        return ModelHook(self, self._divide_by_initial_world_size)


def _parse(given: dict[str, Any]) -> Options:
    """Only the class knows when a forward runs."""
    buffers = check_choice("buffers", given.get("buffers", "forward"), ("forward", *BUFFER_MODES))
    return replace(parse({**given, "buffers": None}), buffers=buffers)


def _choose_group(process_group: Any, group: Any, device_mesh: Any) -> Any:
    given = [value for value in (process_group, group, device_mesh) if value is not None]
    if len(given) > 1:
        raise ValueError("pass only one of process_group, group and device_mesh.")
    if device_mesh is None:
        return next(iter(given), None)
    if device_mesh.ndim != 1:
        raise ValueError("device_mesh must have one dimension. Pass mesh['dp'], or process_group=.")
    return device_mesh.get_group()


def _input_device(module: nn.Module, device_ids: Any) -> torch.device | None:
    if not device_ids:
        return None
    devices = {parameter.device for parameter in module.parameters()}
    if len(device_ids) > 1 or len(devices) > 1 or torch.device("cpu") in devices:
        raise ValueError(
            "device_ids takes the one accelerator that holds the whole module, but got "
            f"{device_ids} for a module on {sorted(map(str, devices))}. Pass None."
        )
    (wanted,), kind = device_ids, next((device.type for device in devices), "cuda")
    device = torch.device(kind, wanted) if isinstance(wanted, int) else torch.device(wanted)
    return device if device.index is not None else next(iter(devices), device)
