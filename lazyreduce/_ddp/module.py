"""`DistributedDataParallel`, a replacement for torch's class of that name."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._comm.meshes import group_of
from .._options import Options, SyncOptions, check_choice, parse_for_wrapper
from .._reducer.agreement import sharing_errors
from .._reducer.books import note_replicas
from .._reducer.comm_hook import CommHook
from .._reducer.explain import FORWARD_ALONE
from .._reducer.inventory import (
    collect,
    excluded_ids,
    ignored_by_ddp,
    parameters_without_names,
    remember_local_shards,
    scope_of,
)
from .._reducer.state import call, state_of
from .._replicas import copy_replica, share_buffers
from .join import ModelJoinHook, adopt_calling_join
from .syncer import Syncer, check_before_first_backward
from .torch_members import TorchMembers
from .trigger import Trigger

if TYPE_CHECKING:
    from typing_extensions import Unpack

# These attributes are valid only in this process, so a copy or a saved wrapper leaves them out.
_NOT_STORED = ("_syncer", "_trigger", "_has_buffers", "_is_detached", "device_mesh")
_ONLY_IN_FORMAT_1 = ("_forwards_to_watch", "_since_forward")


class DistributedDataParallel(TorchMembers):
    """Takes the place of torch's DDP, and syncs once at the end of each backward pass.

    Every rank must run equally many backward passes through this module. Where that is hard to
    ensure, call `lazyreduce.sync` yourself instead.

    It takes torch's arguments, of which those that tune DDP's reducer have no effect, and the
    options of `sync`. With `overlap=True` it sends gradients while backward goes on, as
    `lazyreduce.overlap` does. Buffers are broadcast before a forward, exactly when torch's class
    does it, unless `buffers` says otherwise.
    """

    __module__ = "lazyreduce"  # `torch.save` stores this, and the public name will not move.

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
        super().__init__()  # This skips torch's constructor, which would build its reducer.
        group = _choose_group(process_group, options.get("group"), device_mesh)
        given = {"bucket_mb": bucket_cap_mb or None, **options, "group": group}
        with call("DistributedDataParallel", given) as state:
            with sharing_errors(state.group, "DistributedDataParallel"):
                if not isinstance(module, nn.Module):
                    raise TypeError(f"expected a module, not {type(module).__name__}.")
                if not isinstance(init_sync, int):  # torch 2.6 has process_group in its place.
                    raise TypeError("init_sync must be a bool. Pass process_group by keyword.")
                if mixed_precision is not None:
                    raise NotImplementedError(
                        "mixed_precision= is not supported. Use torch.autocast, and comm_dtype= "
                        "for the traffic."
                    )
                self._options = parse_for_wrapper(given)
                overlaps = check_choice("overlap", overlap, (True, False))
                self._input_device = _input_device(module, device_ids)
            self.module = module
            self.device_ids = None if self._input_device is None else [self._input_device.index]
            self.output_device = _output_index(self.device_ids, output_device)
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
            broadcasts_buffers = broadcast_buffers is None or bool(broadcast_buffers)
            self.forward_sync_buffers = (
                broadcasts_buffers if forward_sync_buffers is None else forward_sync_buffers
            )
            if "buffers" in options and self._options.buffers != "forward":
                self.forward_sync_buffers = options["buffers"] is not None
            self._attach(overlaps)
            scope, checked = scope_of(module), self._current_options()
            if init_sync:
                with_buffers = forward_sync_buffers is not None or broadcasts_buffers
                inventory = copy_replica(state, scope, checked, 0, with_buffers)
            else:
                inventory = collect(state.manifests, scope, checked)
                note_replicas(state, inventory, checked, is_sync=False)
            self._syncer.note_inventory(inventory, checked)

    def _attach(self, overlaps: bool) -> None:
        """Makes the parts that watch the module and sync it, for a new or a loaded wrapper."""
        remember_local_shards(self.module)
        # As in torch, a module with no buffers at wrapping never waits for other ranks in forward.
        self._has_buffers = bool(self._shared_buffers())
        self._syncer = Syncer(overlaps)
        self._trigger = Trigger(self, self._syncer)
        self._trigger.follow(self.module, list(parameters_without_names(self.module)))

    def __del__(self) -> None:
        if (trigger := vars(self).get("_trigger")) and trigger.wrapper() in (self, None):
            trigger.disarm()

    # Options.

    @property
    def process_group(self) -> Any:
        group = self._options.group
        return group_of(group) if self._options.is_on_mesh else group or dist.group.WORLD

    @process_group.setter
    def process_group(self, group: Any) -> None:
        self._options = replace(self._options, group=group)

    @property
    def broadcast_buffers(self) -> bool:
        return bool(self.forward_sync_buffers)

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Has `hook(state, bucket)` reduce the dense gradients, as in torch, but after backward."""
        self._options = with_comm_hook(self._options, state, hook)

    def _current_options(self) -> Options:
        """Returns the given options, with what the program has set in torch's attributes."""
        options = self._options
        buffers = "forward" if self._has_buffer_hook else options.buffers or "forward"
        changes = {"buffers": buffers if self.forward_sync_buffers else None}
        if not self.parameters_to_ignore and changes["buffers"] == options.buffers:
            return options
        exclude = options.exclude + ignored_by_ddp(self.module, self.parameters_to_ignore)
        return Options(**{**vars(options), **changes, "exclude": exclude})

    # The forward. `TorchMembers.forward` runs the module between the next two methods. It reaches
    # them through torch's private methods, which subclasses of torch's class call and override.

    def _before_module(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        # A trace must record only the module, and one rank may make it alone, as for TensorBoard.
        if not _torch.is_tracing():
            if self._syncer.may_overlap and torch.is_grad_enabled():
                self._syncer.clear_away_failed_pass()
            if self._syncer.join is not None:
                self._syncer.join.before_forward()
            self._sync_buffers_if_due(after_module=False)
        if self._input_device is None:
            return inputs, kwargs
        return _torch.inputs_to_device(inputs, kwargs, self._input_device)

    def _after_module(self, output: Any) -> None:
        if _torch.is_tracing():
            return
        is_compiled_inference = not torch.is_grad_enabled() and torch.compiler.is_compiling()
        # Compiled inference needs no break in its graph, unless another rank depends on it.
        has_buffers_to_send = self._has_buffers and self._syncs_buffers_at_forward()
        if not is_compiled_inference or has_buffers_to_send or self._syncer.join is not None:
            # The compiler's error quotes the next line, and so tells the user the cure.
            self._end_forward(output)  # For fullgraph=True, compile the model before you wrap it.

    @_torch.never_compiled
    def _end_forward(self, output: Any) -> None:
        self._sync_buffers_if_due(after_module=True)
        will_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync != will_sync:  # A module is slow to set an attribute.
            self.require_forward_param_sync = will_sync
        if torch.is_grad_enabled():
            self._expect_backward(output, will_sync)
        if join := self._syncer.join:
            join.after_forward(self._trigger.is_armed)

    def _expect_backward(self, output: Any, will_sync: bool) -> None:
        """Tells the trigger of a forward with gradients enabled."""
        if self._is_detached:
            return
        # A clone for meta-learning shares the trigger, and its gradients reach the original's
        # parameters. So the trigger goes on following those.
        trigger = self._trigger
        module: Any = (self if (original := trigger.wrapper()) is None else original).module
        if _torch.current_graph_task() != -1:
            trigger.note_recomputed_forward()
        parameters = list(parameters_without_names(module))
        if not any(parameter.requires_grad for parameter in parameters):
            return  # A frozen model does not sync, though gradients may pass through it.
        options = self._current_options()
        with _torch.without_transforms():
            self._syncer.note_forward(module, options)
            trigger.follow(module, parameters)
            if not trigger.has_seen_backward:
                check_before_first_backward(module, options, parameters)
            if will_sync:
                trigger.arm(output)
            else:
                trigger.note_forward_in_no_sync()

    def to_kwargs(self, inputs: Any, kwargs: Any, device_id: int) -> Any:
        device = torch.device(self.device_type, device_id)
        moved_inputs, moved_kwargs = _torch.inputs_to_device(inputs, kwargs, device)
        return (moved_inputs,), (moved_kwargs,)

    def finalize_backward(self) -> None:
        """Does nothing, since after backward there is nothing left to wait for."""
        if _torch.current_node() is not None:
            raise NotImplementedError(
                "lazyreduce syncs at the end of backward. Call finalize_backward after that."
            )

    # Buffers.

    def will_sync_module_buffers(self) -> bool:
        if not self._syncs_buffers_at_forward():
            return self.broadcast_buffers and next(self.module.buffers(), None) is not None
        return self._has_buffers and self.broadcast_buffers and self.require_forward_param_sync

    def _syncs_buffers_at_forward(self) -> bool:
        """Whether buffers move when torch's class moves them, and not along with the gradients."""
        return self._has_buffer_hook or self._options.buffers in (None, "forward")

    def _shared_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that are not excluded."""
        local = excluded_ids(self.module, self._current_options().exclude)
        return {name: t for name, t in self.module.named_buffers() if id(t) not in local}

    @_torch.never_compiled
    def _share_buffers(self) -> None:
        """Broadcasts the buffers, or runs the buffer hook. Every rank must call this."""
        options, join = self._current_options(), self._syncer.join
        with _torch.without_transforms():
            if join and join.announcer.has_joined:
                options = replace(options, weight=0.0)
            elif join:
                join.announce("buffers")
            if self._has_buffer_hook:
                futures = _torch.run_buffer_hook(self.buffer_hook, self._shared_buffers())
                self._syncer.add_buffer_futures(futures)
                return
            with call("buffers", {}, options, FORWARD_ALONE) as state:
                # As in torch, the last active rank is the source during a join, and also after it.
                share_buffers(state, self.module, options, _torch.has_been_in_join(self))

    # Uneven inputs.

    def join(self, *args: Any, **kwargs: Any) -> Any:
        """Returns torch's `Join`, in which ranks that finish early go on serving the others."""
        return super().join(*args, **kwargs) if dist.is_initialized() else nullcontext()

    def join_hook(self, **kwargs: Any) -> ModelJoinHook:
        options = self._current_options()
        if collect(state_of(options.group).manifests, scope_of(self.module), options).dtensors:
            raise NotImplementedError(
                "join does not work with DTensors, since a rank that has joined would not run the "
                "model's own collectives. Iterate with lazyreduce.lockstep, and call sync."
            )
        adopt_calling_join()
        return ModelJoinHook(self, kwargs.get("divide_by_initial_world_size", True))

    # Copies and files.

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out lazyreduce's own objects, so that a saved file does not depend on them."""
        if self.process_group is not dist.group.WORLD:
            raise RuntimeError("a wrapper on a subgroup cannot be copied. Copy its .module.")
        state = {name: value for name, value in vars(self).items() if name not in _NOT_STORED}
        del state[_torch.JOIN_CONFIG]
        # As in torch, a copy has no communication hook.
        state["_options"] = {**vars(self._options), "group": None, "comm_hook": None}
        state["_overlaps"] = self._syncer.overlaps
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        dropped = _NOT_STORED + _ONLY_IN_FORMAT_1
        state = {name: value for name, value in state.items() if name not in dropped}
        if isinstance(state["_options"], dict):  # Formats 1 and 2 hold the object itself.
            state["_options"] = Options(**state["_options"])
        overlaps = state.pop("_overlaps", False)
        super().__init__()
        nn.Module.__setstate__(self, state)
        self._attach(overlaps)


def with_comm_hook(options: Options, state: object, hook: Callable[..., Any]) -> Options:
    """Returns the options with one of DDP's communication hooks, for a wrapper or an adapter."""
    if not callable(hook):
        raise TypeError(
            f"a communication hook must be callable, not {type(hook).__name__}. The arguments are "
            "(state, hook), in that order."
        )
    if options.comm_hook is not None:
        raise RuntimeError("a communication hook is registered already, and there can be only one.")
    if options.comm_dtype is not None:
        raise ValueError(
            "a communication hook sends the gradients itself, so comm_dtype= would have no effect. "
            "Leave out one of the two."
        )
    comm_hook = CommHook(state, hook)
    verify = False if comm_hook.drifts_on_purpose else options.verify
    return replace(options, comm_hook=comm_hook, verify=verify)


def _choose_group(process_group: Any, group: Any, device_mesh: Any) -> Any:
    given = [value for value in (process_group, group, device_mesh) if value is not None]
    if len(given) > 1:
        raise ValueError("pass only one of process_group, group and device_mesh.")
    return next(iter(given), None)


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


def _output_index(device_ids: list[int] | None, output_device: Any) -> int | None:
    """Returns `output_device` as torch's class shows it. There too, it moves no output."""
    if not device_ids:
        return None
    if isinstance(output_device, str | torch.device):
        output_device = torch.device(output_device).index
    # Many scripts pass a list, which torch takes as it takes None.
    return output_device if isinstance(output_device, int) else device_ids[0]
