"""The private names of torch that we use, apart from DDP's members in `_ddp/torch_members.py`.

tests/project/test_torch_names.py pins each of them. None is needed to import this module, and those
that serve only speed have a fallback.
"""

import gc
import itertools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import reduce
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import Node
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

Caller = TypeVar("Caller")
Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, fallback: Any = None) -> Any:
    """Returns `torch.<path>`, or else `fallback`, or else a function that raises when called."""

    def missing(*_: Any) -> NoReturn:
        raise RuntimeError(
            f"lazyreduce needs torch.{path}, which torch {torch.__version__} lacks. Upgrade "
            "lazyreduce, or use a torch that its README lists."
        )

    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback or missing


_disable_dynamo = _find("_disable_dynamo", torch.compiler.disable)


def _caller(kind: type[Caller], method: str) -> Caller | None:
    """Returns the nearest object of this `kind` whose `method` is on this thread's stack."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), kind):
            return cast(Caller, frame.f_locals["self"])
        frame = frame.f_back
    return None


# Tensors


def _copy_in_turn(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


_copy_at_once = _find("_foreach_copy_", _copy_in_turn)
multiply_each = _find("_foreach_mul_", lambda tensors, factor: [t.mul_(factor) for t in tensors])
storage_address = _find("_C._storage_address", lambda t: t.untyped_storage().data_ptr())
without_autocast = _find("_C._DisableAutocast")
without_view_tracking = _find("_C._AutoDispatchBelowADInplaceOrView")
set_grad_enabled = _find("_C._set_grad_enabled", torch.set_grad_enabled)

# CUDA copies several tensors at once only in the usual dtypes.
_USUAL_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64}
_USUAL_DTYPES |= {torch.complex128, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source into its target. The tensors within each list must share one dtype."""
    is_usual = targets[0].dtype in _USUAL_DTYPES and sources[0].dtype in _USUAL_DTYPES
    (_copy_at_once if is_usual else _copy_in_turn)(targets, sources)


def metadata_guard(strided: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Returns a function that tests whether other tensors have the same metadata as these.

    The test is ten times as fast as one in Python. It compares class, dtype, device, shape,
    strides, `requires_grad`, layout and lazy flags such as conjugation, and holds no tensor.
    Returns None if this torch has no such test.
    """
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        guard = guards(*strided, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return cast(Callable[..., bool], guard.check)
    except (AttributeError, TypeError):
        return None


_storage_users = _find("_C._storage_Use_Count", lambda _: 0)


def tensors_on_memory_of(tensor: Tensor) -> int:
    """Counts the tensors that share this one's storage, itself too; -1 if torch cannot tell."""
    storage = tensor.untyped_storage()  # This object is one more user.
    return int(_storage_users(storage._cdata)) - 1


def sparse_values(sparse: Tensor) -> Tensor:
    """Returns the values of a sparse tensor, without coalescing it."""
    return sparse.detach()._values() if sparse.is_sparse else sparse.detach().values()


def before_each_operation(
    inspect: Callable[[list[Tensor], list[Tensor]], None],
) -> AbstractContextManager[Any]:
    """Returns a context that calls `inspect(read, written)` before each tensor operation."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Inspecting(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            read: list[Tensor] = []
            written: list[Tensor] = []
            for i, formal in enumerate(op._schema.arguments):
                given = args[i] if i < len(args) else (kwargs or {}).get(formal.name)
                writes = formal.alias_info is not None and formal.alias_info.is_write
                tensors = (leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor))
                (written if writes else read).extend(tensors)
            inspect(read, written)
            return op(*args, **(kwargs or {}))

    return Inspecting()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Returns the tensor's version, which goes up with each write in place."""
    try:
        return tensor._version
    except RuntimeError:  # A tensor that was made in inference mode has no version.
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version, tensors))


_GRAD = attrgetter("grad")


def gradients_of(parameters: Iterable[Tensor]) -> list[Any]:
    """Returns each parameter's `.grad`, which may be None."""
    return list(map(_GRAD, parameters))


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Returns the plain tensors inside a wrapper subclass, such as a quantized weight."""
    if not hasattr(tensor := local(tensor), "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [inner for name in names for inner in inner_tensors(getattr(tensor, name))]


def is_shard(tensor: Tensor) -> bool:
    """Returns whether this is a parameter that the older FSDP or DeepSpeed has partitioned."""
    marks = tensor.__dict__
    return "_fsdp_flattened" in marks or "_is_flat_param" in marks or "ds_id" in marks


# DTensors and meshes


def is_dtensor(tensor: Tensor) -> bool:
    """Tests for a DTensor without importing torch.distributed.tensor, which is slow to import."""
    kind = type(tensor)
    return kind is not Tensor and kind is not nn.Parameter and hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard itself, not a view of it; and any other tensor as it is."""
    if not is_dtensor(tensor):
        return tensor
    shard = tensor._local_tensor  # type: ignore[attr-defined]
    # The result of a collective that is still running has a `wait`, which returns the plain tensor.
    return cast(Tensor, shard.wait() if hasattr(shard, "wait") else shard)


def is_made_local(parameter: Tensor) -> bool:
    """Whether this is a plain parameter that `_pre_dp_module_transform` made from a DTensor."""
    return "_st_info" in parameter.__dict__


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """Returns the mesh's ranks in one dimension. torch makes its group once, and keeps it."""
    return mesh._flatten()


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """Returns the mesh that this one was sliced from, or else itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)  # Before torch 2.10.


class FullySharded(NamedTuple):
    """What `fully_shard` knows of one parameter, beyond what its DTensor shows."""

    mesh: DeviceMesh  # The ranks over which it reduces the gradient.
    divisor: float  # What it divides the sum by, or 0 if that is not known.
    has_unreduced_gradient: bool
    reshard: Callable[[], None]


def _fully_sharded_groups() -> list[Any]:
    """Returns every group of parameters that `fully_shard` manages in this process."""
    registry = sys.modules.get("torch.distributed._composable_state")
    groups = []
    for known in list(registry._module_state_mapping.values()) if registry else ():
        if (several := getattr(state := known(), "_fsdp_param_groups", None)) is not None:
            groups += several
        elif group := getattr(state, "_fsdp_param_group", None):  # Older versions have one.
            groups.append(group)
    return groups


def fully_sharded_parameters() -> dict[int, FullySharded]:
    """Returns what is known of each parameter of `fully_shard`, by the id of its DTensor."""
    found = {}
    for group in _fully_sharded_groups():
        mesh = group.mesh_info.mesh
        divisor = (factor := getattr(group, "gradient_divide_factor", None)) or mesh.size()
        if getattr(group, "reduce_scatter_reduce_op", None) is not None:
            divisor = 0  # Before torch 2.8, a factor that the program has set cannot be read.
        if factor not in (None, 1) and mesh.size(mesh.ndim - 1) == 1:
            divisor = 0  # Where there is only one shard, torch 2.13 may divide twice.
        for parameter in group.fsdp_params:
            whole_grad = getattr(getattr(parameter, "_unsharded_param", None), "grad", None)
            waiting = whole_grad, parameter.unsharded_accumulated_grad, group._partial_reduce_output
            is_unreduced = any(grad is not None for grad in waiting)
            entry = FullySharded(mesh, divisor, is_unreduced, group.reshard)
            found[id(parameter.sharded_param)] = entry
    return found


def shards_behind_whole_tensors() -> dict[int, Tensor]:
    """Returns the DTensor behind each unsharded parameter of `fully_shard`, by the latter's id.

    From a forward to its backward, `fully_shard` may put such whole tensors in its module.
    """
    return {
        id(getattr(p._module_info.module, p._module_info.param_name)): p.sharded_param
        for group in _fully_sharded_groups()
        if not group.is_sharded
        for p in group.fsdp_params
    }


# Modules

COMPILED_CHILD = "_orig_mod"
DDP_BUILDS_REDUCER = "_ddp_init_helper"
_IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


def walk_module(
    module: nn.Module, prefix: str, names: list[str], tensors: list[Tensor], buffers: bool
) -> None:
    """Appends every parameter or buffer under each of its names, less the wrappers' prefixes.

    `named_parameters` takes several times as long, and this runs in every step.
    """
    _walk([(prefix, module)], names, tensors, buffers, ())


def _walk(
    modules: list[tuple[str, nn.Module]],
    names: list[str],
    tensors: list[Tensor],
    buffers: bool,
    ancestors: tuple[int, ...],
) -> None:
    for prefix, module in modules:
        for name, tensor in (module._buffers if buffers else module._parameters).items():
            if tensor is not None:
                names.append(prefix + name)
                tensors.append(tensor)
        if module._modules and id(module) not in ancestors:
            hidden = (COMPILED_CHILD, "module") if is_ddp(module) else (COMPILED_CHILD,)
            children = [
                (prefix if name in hidden else f"{prefix}{name}.", child)
                for name, child in module._modules.items()
                if child is not None
            ]
            _walk(children, names, tensors, buffers, (*ancestors, id(module)))


def is_ddp(module: nn.Module) -> bool:
    """Tests for torch's DDP or ours. `isinstance` is slow here, since the class is abstract."""
    return TorchDDP in type(module).__mro__


def parameters_of_module(module: nn.Module) -> Iterator[Tensor]:
    """Yields every parameter, a tied one perhaps twice. Without names, this is the fastest walk."""
    modules: list[nn.Module | None] = [module]
    parents = set()
    for part in modules:
        if part is None:
            continue
        for parameter in part._parameters.values():
            if parameter is not None:
                yield parameter
        if (children := part._modules) and id(part) not in parents:
            parents.add(id(part))
            modules += children.values()


_CALL_OVERRIDE = "_compiled_call_impl"


def watch_calls(module: nn.Module, notify: Callable[[], None]) -> Callable[[], None]:
    """Calls `notify` before each `module(...)`, until the returned function is called.

    A forward hook would be copied and saved with the module, and TorchScript would try to compile
    it. So this uses the attribute that `Module.compile` sets, which torch neither copies nor saves.
    Compiled code that has inlined the module skips that attribute, so `notify` misses such a call.
    """
    weak_module = weakref.ref(module)
    watcher = _CallWatcher(weak_module, notify, vars(module).get(_CALL_OVERRIDE))
    vars(module)[_CALL_OVERRIDE] = watcher
    # `torch.jit.script` would fail on that attribute.
    if _CALL_OVERRIDE not in (ignored := getattr(module, "__jit_ignored_attributes__", [])):
        vars(module)["__jit_ignored_attributes__"] = [*ignored, _CALL_OVERRIDE]

    def stop() -> None:
        watcher.notify = None
        attributes = {} if (alive := weak_module()) is None else vars(alive)
        # Watchers of several wrappers may lie on top of each other, and stop in any order.
        while isinstance(top := attributes.get(_CALL_OVERRIDE), _CallWatcher) and not top.notify:
            attributes[_CALL_OVERRIDE] = top.replaced
        if top is None:
            attributes.pop(_CALL_OVERRIDE, None)

    return stop


class _CallWatcher:
    def __init__(self, module: Callable[[], Any], notify: Callable[[], None], replaced: Any):
        self._module, self.replaced = module, replaced
        self.notify: Callable[[], None] | None = notify

    # As a property, this leaves no frame of ours around the forward, for the compiler to trace.
    @property
    @_disable_dynamo
    def __call__(self) -> Any:
        """Notes the call, and returns what would have been called without this watcher."""
        # A clone that has copied the module's `__dict__` comes here too, and must run itself.
        caller: Any = _caller(nn.Module, "_wrapped_call_impl")
        caller = self._module() if caller is None else caller
        if (notify := self.notify) and caller is self._module():
            notify()
        return self.replaced or caller._call_impl

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, since a module with its own `__getstate__` may save this object."""
        return type(None), ()


def _instances_of(kind: type, having: str) -> list[Any]:
    """Returns this process's instances of `kind` that have the attribute `having` themselves.

    The search goes through the garbage collector, and is slow.
    """
    kinds = [kind]
    for known in kinds:
        kinds += type.__subclasses__(known)
    found = (item for item in gc.get_referrers(*kinds) if kind in type(item).__mro__)
    return [item for item in found if having in vars(item)]


def torchs_wrappers() -> list[nn.Module]:
    """Returns all live wrappers that torch's own DDP class has built."""
    return _instances_of(TorchDDP, "reducer")


def calling_wrapper() -> nn.Module | None:
    """Returns the DDP wrapper, torch's or ours, whose forward is running in this thread."""
    return _caller(TorchDDP, "forward")


def all_norm_layers() -> list[Any]:
    return _instances_of(nn.modules.batchnorm._NormBase, "track_running_stats")


def norm_layers(module: nn.Module, ancestors: tuple[nn.Module, ...] = ()) -> list[nn.Module]:
    """Returns the batch and instance norms that have buffers.

    `modules` takes several times as long, and this runs in every step.
    """
    found: list[Any] = [module] if isinstance(module, nn.modules.batchnorm._NormBase) else []
    ancestors += (module,)
    for child in module._modules.values():
        if child is not None and (child._buffers or child._modules) and child not in ancestors:
            found += norm_layers(child, ancestors)
    return found


def is_persistent(module: nn.Module, name: str) -> bool:
    """Returns whether a module's own buffer is in its `state_dict`, without calling that."""
    return name not in getattr(module, "_non_persistent_buffers_set", ())


def names_ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, _IGNORED_BY_DDP, ()))


@contextmanager
def ignoring_in_ddp(module: nn.Module, names: set[str]) -> Iterator[None]:
    """Adds `names` to the tensors that DDP and its imitators ignore, while the block runs."""
    attributes = vars(module)
    own = {_IGNORED_BY_DDP: attributes[_IGNORED_BY_DDP]} if _IGNORED_BY_DDP in attributes else {}
    attributes[_IGNORED_BY_DDP] = [*names_ignored_by_ddp(module), *names]
    try:
        yield
    finally:
        del attributes[_IGNORED_BY_DDP]
        attributes.update(own)


def run_buffer_hook(registered: Any, buffers: dict[str, Tensor]) -> Any:
    """Runs a DDP buffer hook, and returns its futures or None.

    The buffers keep their versions, so a graph that has saved one stays valid.
    """
    preserved = torch.autograd._unsafe_preserve_version_counter
    with torch.no_grad(), ExitStack() as stack:
        for buffer in buffers.values():  # torch 2.6 takes one at a time.
            if not buffer.is_inference():
                stack.enter_context(preserved(buffer))
        return registered.buffer_comm_hook(registered.buffer_comm_hook_state, buffers)


def inputs_to_device(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    from torch.distributed.utils import _to_kwargs

    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, False)
    return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)


# Join

JOIN_CONFIG = "_join_config"


def calling_join() -> Join | None:
    """Returns the `Join` whose constructor is running in this thread.

    A `Join` gives its joinables no reference to itself or to each other.
    """
    return _caller(Join, "__init__")


def joinables_of(join: Join) -> list[Any]:
    return join._joinables


def join_settings(join: Join) -> tuple[list[Any], bool, bool]:
    """Returns a `Join`'s hooks, and its arguments `enable` and `throw_on_early_termination`."""
    return join._join_hooks, join._enable, join._throw_on_early_termination


def optimizer_of_join_hook(hook: Any) -> Optimizer | None:
    """Returns the hook's ZeroRedundancyOptimizer, if it has one that steps after backward."""
    is_zeros = type(hook).__name__ == "_ZeROJoinHook" and not hook.zero._overlap_with_ddp
    return hook.zero if is_zeros else None


def has_been_in_join(joinable: Any) -> bool:
    """Returns whether the last `Join` that was made with this joinable was enabled."""
    return bool(joinable._join_config.enable)


def note_last_to_join(wrapper: Any, rank: int) -> None:
    """Sets the attribute in which torch's class tells whose model all ranks have after a join."""
    wrapper._authoritative_rank = rank


def keep_from_notifying(joinable: Any) -> None:
    """Makes `Join.notify_join_context` do nothing for this joinable."""
    joinable._join_config = joinable._join_config._replace(is_first_joinable=False)


def notify_join(joinable: Any, is_first: bool) -> None:
    """Calls `Join.notify_join_context` for a joinable that `keep_from_notifying` has silenced."""
    view: Any = SimpleNamespace(
        _join_config=joinable._join_config._replace(is_first_joinable=is_first),
        join_device=joinable.join_device,
        join_process_group=joinable.join_process_group,
    )
    Join.notify_join_context(view)


# Autograd

current_graph_task: Callable[[], int] = _find("_C._current_graph_task_id")
current_node: Callable[[], Node | None] = _find("_C._current_autograd_node")
without_transforms: Callable[[], Any] = _find("_C._DisableFuncTorch")

# The attributes that hold a leaf's hooks: those that run before `.grad` is written, and after.
_PRE_HOOKS, _POST_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def outside_transforms(tensor: Tensor) -> Tensor:
    """Returns the ordinary tensor inside one that `torch.func` has wrapped."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def accumulator_of(leaf: Tensor) -> Node:
    """Returns the node that writes a leaf's `.grad`. It lives only while something holds it."""
    with torch.inference_mode(False), torch.enable_grad():
        # A sparse tensor has no views.
        node: Any = (leaf.view_as(leaf) if leaf.layout is torch.strided else leaf.clone()).grad_fn
    while not hasattr(node, "variable"):  # A subclass may have put nodes between.
        node = node.next_functions[0][0]
    return cast(Node, node)


def hook_leaf(leaf: Tensor, hook: Callable[[Tensor], None], after: bool) -> Any:
    """Hooks a leaf before or `after` its `.grad` is written, and returns the handle.

    A frozen leaf keeps the hook for when it is unfrozen.
    """
    was_trainable, leaf.requires_grad = leaf.requires_grad, True
    try:
        handle = (
            leaf.register_post_accumulate_grad_hook(hook) if after else leaf.register_hook(hook)
        )
    finally:
        leaf.requires_grad = was_trainable
    # After `swap_tensors`, autograd no longer sees a tensor's hooks. Setting them again mends that.
    name = _POST_HOOKS if after else _PRE_HOOKS
    setattr(leaf, name, getattr(leaf, name))
    return handle


_brief_hook_numbers = itertools.count(-1, -1)  # torch numbers its own hooks from 0 upwards.


def hook_briefly(
    leaves: Sequence[Tensor], hook: Callable[[Tensor], None], after: bool
) -> Callable[[], None]:
    """Hooks leaves until the returned function is called. The hook runs after their other hooks.

    This is several times as fast as registering and removing a hook on each.
    """
    name, number = _POST_HOOKS if after else _PRE_HOOKS, next(_brief_hook_numbers)
    tables = []
    for leaf in leaves:  # A leaf may come twice, and must then keep the table it has just got.
        if (table := getattr(leaf, name)) is None:
            table = OrderedDict()
        table[number] = hook
        setattr(leaf, name, table)
        tables.append(table)

    def remove() -> None:
        for leaf, table in zip(leaves, tables):
            table.pop(number, None)
            # Autograd enters Python even for an empty table. Only this kind can be taken away.
            if not table and not after:
                setattr(leaf, name, None)

    return remove


def run_hook_first(handle: Any) -> None:
    """Moves a hook before the others of its tensor."""
    hooks = handle.hooks_dict_ref()
    # Autograd goes by the order of insertion, and does not see `move_to_end`.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the current graph task, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def leaf_being_written() -> Tensor | None:
    """In a leaf's hook, returns that leaf; or None in `autograd.grad`, which writes no `.grad`."""
    node: Any = current_node()
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf whose gradient is captured.
        return None
    return cast(Tensor, node.variable)


def accumulates_gradients(leaves: Callable[[], Iterable[Tensor]]) -> bool:
    """Whether the running pass is a `backward` that may write `.grad`, not `autograd.grad`."""
    if torch.autograd._is_checkpoint_valid():
        return True
    try:
        return any(map(torch._C._will_engine_execute_node, map(accumulator_of, leaves())))
    except RuntimeError:  # Raised for a leaf whose gradient autograd.grad captures.
        return False


# Compiler and profiler


is_tracing = _find("jit.is_tracing", lambda: False)  # torch is removing TorchScript.
_is_profiling = _find("autograd._profiler_enabled", lambda: True)


def never_compiled(function: Function) -> Function:
    """Works like `torch.compiler.disable`, but does not import the compiler along with us."""
    return cast(Function, _disable_dynamo(function))


def never_compiled_hook(function: Function) -> Function:
    """Works like `never_compiled`, but marks the function's code, so a call takes no longer.

    The compiler still traces such a function where compiled code calls it.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:  # torch 2.6 has no such mark.
        return never_compiled(function)
    return function


def is_another_thread_compiling() -> bool:
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    if lock is None or not lock.acquire(blocking=False):
        return lock is not None
    lock.release()
    return False


def is_in_compiled_autograd() -> bool:
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiler, "in_compiled_autograd_region", False))


_NO_RANGE = nullcontext()


def profiled(name: str) -> AbstractContextManager[Any]:
    """Returns a context that is a named range while the profiler runs, and else does nothing."""
    if _is_profiling():
        return torch.profiler.record_function(f"lazyreduce.{name}")
    return _NO_RANGE


# Process groups


def group_store(group: dist.ProcessGroup) -> "dist.Store | None":
    """Returns the group's own store, or None if the group is unknown or was destroyed."""
    entry = dist.distributed_c10d._world.pg_map.get(group)
    return entry[1] if entry else None


def group_backend(group: dist.ProcessGroup, device_type: str) -> Any:
    return group._get_backend(torch.device(device_type))


def group_timeout(group: dist.ProcessGroup, device_type: str) -> timedelta:
    try:
        return cast(timedelta, group_backend(group, device_type).options._timeout)
    except (AttributeError, RuntimeError):  # Not every backend exposes its timeout.
        return dist.default_pg_timeout


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def collectives_begun(device_type: str) -> int:
    """Counts the collectives that this rank has begun so far, in all of torch's groups."""
    count = 0
    for group in all_groups():
        # A group may have no backend for the device, or one that does not count.
        with suppress(RuntimeError):
            count += group_backend(group, device_type)._get_sequence_number_for_group()
    return count


def abort_all_groups() -> None:
    # torch 2.6 does not take None for the world.
    dist.distributed_c10d._abort_process_group(dist.group.WORLD)


_GLOO_THREADS = 4  # One for each transfer in flight. With two, a link idles between them.


def gloo_options(interfaces: list[str], address: str | None) -> Any:
    """Returns Gloo options to listen on the `interfaces`, or else on the `address`.

    With neither, Gloo listens on the address of the host's name.
    """
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
        gloo.create_device(hostname=address) if address else gloo.create_default_device()
    ]
    options._threads = _GLOO_THREADS * len(options._devices)
    return options


def gloo_options_like(backend: Any) -> Any:
    """Returns Gloo options that listen where an existing Gloo backend does."""
    options = type(backend)._Options()
    options._devices = backend.options._devices
    options._threads = _GLOO_THREADS * len(options._devices)
    return options


_backend_numbers = itertools.count()  # torch tells a process's backends apart by their names.


def backend_maker(name: str, ranks: list[int], device: torch.device) -> Callable[..., Any] | None:
    """Returns a function that makes the named backend from a store, rank, size and timeout.

    The backend joins these global `ranks`, and serves this rank's `device`.
    """
    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:  # Up to torch 2.13, NCCL is no plugin.
        return _make_nccl if name == "nccl" and dist.is_nccl_available() else None
    if not plugin.extended_api:
        return cast(Callable[..., Any], plugin.creator_fn)

    def make(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        options: Any = torch._C._distributed_c10d._DistributedBackendOptions()
        options.store, options.timeout = store, timeout
        options.group_rank, options.group_size, options.global_ranks_in_group = rank, size, ranks
        options.group_id = f"lazyreduce-{next(_backend_numbers)}"
        if device.index is not None and hasattr(options, "process_group"):
            # Newer NCCL backends take their GPU from this group, and would otherwise guess it.
            group = dist.ProcessGroup(store, rank, size)
            group.bound_device_id = device
            options.process_group = group
        return plugin.creator_fn(options, _nccl_options(timeout) if name == "nccl" else None)

    return make


def _make_nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupNCCL(store, rank, size, _nccl_options(timeout))


def _nccl_options(timeout: timedelta) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True  # Otherwise backward's kernels keep ours waiting.
    options._timeout = timeout
    return options


def set_gloo_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


# Optimizers and gradient scalers


@contextmanager
def post_hooks_held_back(optimizer: Optimizer) -> Iterator[list[Callable[..., Any]]]:
    """Keeps the optimizer's step from running its post-hooks, and yields them to the caller."""
    hooks, optimizer._optimizer_step_post_hooks = optimizer._optimizer_step_post_hooks, {}
    try:
        yield list(hooks.values())
    finally:
        optimizer._optimizer_step_post_hooks = hooks


def pre_hooks_of(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_step_pre_hooks.values()


def all_optimizers() -> list[Optimizer]:
    """Returns all optimizers of this process, except those that merely wrap another."""
    return _instances_of(Optimizer, "param_groups")


_TORCHS_OWN = frozenset(kind for kind in vars(torch.optim).values() if isinstance(kind, type))


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer's class is in `torch.optim`.

    A subclass does not count, since it may step in any way.
    """
    return type(optimizer) in _TORCHS_OWN


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    """Returns whether `_apply_optimizer_in_backward` has given this parameter an optimizer."""
    return "_in_backward_optimizers" in vars(parameter)


# If an optimizer has this attribute, a scaler always calls its `step`, even after an overflow.
SCALER_CALLS_STEP = "_step_supports_amp_scaling"


def calling_scaler() -> GradScaler | None:
    """Returns the scaler whose `step` is on the stack.

    A scaler hands itself to the optimizer only by a deprecated protocol.
    """
    return _caller(GradScaler, "step")


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    stage = scaler._per_optimizer_states.get(id(optimizer), {}).get("stage")
    return stage is not None and stage.name == "UNSCALED"


def overflow_flags(scaler: GradScaler, optimizer: Optimizer) -> dict[torch.device, Tensor]:
    """Returns the flags from which `scaler.update` decides, to read or to overwrite."""
    state = scaler._per_optimizer_states[id(optimizer)]
    return cast(dict[torch.device, Tensor], state["found_inf_per_device"])


def check_overflow(scaler: GradScaler, optimizer: Optimizer) -> None:
    scaler._check_inf_per_device(optimizer)


def current_scale(scaler: GradScaler) -> Tensor:
    return cast(Tensor, scaler._get_scale_async())
