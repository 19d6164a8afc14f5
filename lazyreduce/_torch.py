"""Every private name of torch that the core uses. tests/project/test_torch_names.py pins each."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.autograd.graph import Node
from torch.optim import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])

# Tensors

copy_each = torch._foreach_copy_
multiply_each = torch._foreach_mul_
unflatten = torch._C._nn.unflatten_dense_tensors
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
set_grad_enabled = torch._C._set_grad_enabled


def metadata_guard(strided: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that as many other tensors are like these, ten times as fast as one in Python.

    It compares class, dtype, device, shape, strides, `requires_grad`, layout and lazy flags such
    as conjugation, and holds no tensor.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *strided, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor."""
    return tensor._version


def grad_state(parameter: Tensor) -> tuple[int, int] | None:
    """Changes when the gradient is replaced or written to."""
    grad = parameter.grad if parameter.is_leaf else None
    return None if grad is None else (id(grad), grad._version)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold the data of a wrapper subclass, such as a quantized weight."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [inner for name in names for inner in inner_tensors(getattr(tensor, name))]


def is_shard(tensor: Tensor) -> bool:
    """Whether this is a DTensor, or a parameter that FSDP or DeepSpeed has partitioned."""
    if type(tensor) is not nn.Parameter and hasattr(tensor, "device_mesh"):
        return True
    marks = tensor.__dict__
    return "_fsdp_flattened" in marks or "_is_flat_param" in marks or "ds_id" in marks


# Modules

COMPILED_CHILD = "_orig_mod"


def walk_module(
    module: nn.Module,
    prefix: str,
    names: list[str],
    tensors: list[Tensor],
    buffers: bool,
    ancestors: tuple[nn.Module, ...] = (),
) -> None:
    """Appends every parameter or buffer under each of its names, less the wrappers' prefixes.

    `named_parameters` takes several times as long, and this runs in every step.
    """
    for name, tensor in (module._buffers if buffers else module._parameters).items():
        if tensor is not None:
            names.append(prefix + name)
            tensors.append(tensor)
    children = module._modules
    if not len(children) or any(module is ancestor for ancestor in ancestors):
        return
    wrapped = "module" if isinstance(module, nn.parallel.DistributedDataParallel) else None
    ancestors += (module,)
    for name, child in children.items():
        if child is not None:
            inner = prefix if name in (wrapped, COMPILED_CHILD) else f"{prefix}{name}."
            walk_module(child, inner, names, tensors, buffers, ancestors)


def names_ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def inputs_to_device(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    from torch.distributed.utils import _to_kwargs

    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, False)
    return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)


# Autograd

current_graph_task = torch._C._current_graph_task_id
current_node: Callable[[], Node | None] = torch._C._current_autograd_node


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the current graph task, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulates_gradients(parameters: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether the running pass is a `backward` that may write `.grad`, not `autograd.grad`."""
    if torch.autograd._is_checkpoint_valid():
        return True
    try:
        with torch.enable_grad():
            nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters()]
        return any(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:  # Raised for a leaf whose gradient autograd.grad captures.
        return False


# Compiler and profiler


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but without importing the compiler along with us."""
    return cast(Function, torch._disable_dynamo(function))


_NO_RANGE = nullcontext()


def profiled(name: str) -> AbstractContextManager[Any]:
    """A named range while the profiler runs, and nothing otherwise."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"lazyreduce.{name}")
    return _NO_RANGE


# Process groups


def group_store(group: dist.ProcessGroup) -> "dist.Store | None":
    """The group's own store, or None if the group is unknown or was destroyed."""
    entry = dist.distributed_c10d._world.pg_map.get(group)
    return entry[1] if entry else None


def group_backend(group: dist.ProcessGroup, device_type: str) -> Any:
    return group._get_backend(torch.device(device_type))


def group_timeout(group: dist.ProcessGroup, device_type: str) -> timedelta:
    try:
        return cast(timedelta, group_backend(group, device_type).options._timeout)
    except (AttributeError, RuntimeError):  # Not every backend tells.
        return dist.default_pg_timeout


# Optimizers and gradient scalers


@contextmanager
def post_hooks_held_back(optimizer: Optimizer) -> Iterator[list[Callable[..., Any]]]:
    hooks, optimizer._optimizer_step_post_hooks = optimizer._optimizer_step_post_hooks, {}
    try:
        yield list(hooks.values())
    finally:
        optimizer._optimizer_step_post_hooks = hooks


SCALER_CALLS_STEP = "_step_supports_amp_scaling"


def calling_scaler() -> GradScaler | None:
    """The scaler whose `step` is on the stack. Only a deprecated protocol hands it over."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), GradScaler):
            return cast(GradScaler, frame.f_locals["self"])
        frame = frame.f_back
    return None


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states.get(id(optimizer), {}).get("stage") is OptState.UNSCALED


def overflow_flags(scaler: GradScaler, optimizer: Optimizer) -> dict[torch.device, Tensor]:
    """The flags from which `scaler.update` decides, to read or to overwrite."""
    state = scaler._per_optimizer_states[id(optimizer)]
    return cast(dict[torch.device, Tensor], state["found_inf_per_device"])


def check_overflow(scaler: GradScaler, optimizer: Optimizer) -> None:
    scaler._check_inf_per_device(optimizer)


def current_scale(scaler: GradScaler) -> Tensor:
    return cast(Tensor, scaler._get_scale_async())
