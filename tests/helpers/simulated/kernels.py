"""The device's kernels: the CPU's, under CUDA's rules."""

import functools

import torch
from torch import Tensor

from . import stream
from .memory import NAME, follow, is_on_device, on_device, on_host, without_data

aten = torch.ops.aten

_VIEWS = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    "set_.source_Tensor",
)
# Torch would compose these of other kernels, or ask for a device's own version.
_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
_FREE = (aten.empty, aten.empty_strided, aten.resize_)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NO_FOREACH_COPY = {
    f"torch.{name}"
    for name in ("float8_e8m0fnu", "float4_e2m1fn_x2", "complex32", "uint16", "uint32", "uint64")
}

_libraries = []  # A library's kernels last as long as it does.


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    return value


def _tensors(value):
    found = []
    _map(found.append, value)
    return found


@functools.cache
def _written(op):
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def _refusing_numbers(op):
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return set()
    return {i for i, a in enumerate(op._schema.arguments) if a.type == torch.TensorType.get()}


def _wrap_numbers(op, args):
    """Where torch has wrapped a number in a tensor, it hands a Python kernel the bare number."""
    return [
        torch.tensor(arg, dtype=torch.result_type(_tensors(args)[0], arg))
        if isinstance(arg, (int, float, complex)) and i in _refusing_numbers(op)
        else arg
        for i, arg in enumerate(args)
    ]


def _check_devices(op, args, kwargs, outputs):
    """As on CUDA, a number in a 0-d CPU tensor may be read, and indices may be on the CPU."""
    if op.overloadpacket in _INDEXING:
        args = (args[0], *args[2:])
    inputs = [tensor for tensor in _tensors([args, list(kwargs.values())]) if tensor.ndim]
    if not all(map(is_on_device, inputs + outputs)):
        raise RuntimeError(
            f"{op}: Expected all tensors to be on the same device, but found {NAME}:0 and cpu"
        )


def _waits(op, args):
    if op.overloadpacket in _INDEXING:
        return any(i.is_cpu or i.dtype is torch.bool for i in _tensors(args[1]))
    return not _WAITING.isdisjoint(op.tags)


def _launches(op, args):
    """A foreach kernel takes one launch only for dense tensors of one dtype and equal strides."""
    if not op.__name__.startswith("_foreach_"):
        return 1
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    alike = all(len({t.stride() for t in row}) == 1 and _is_dense(row[0]) for row in zip(*lists))
    groups = lists if op is aten._foreach_copy_.default else [_tensors(lists)]
    return 1 if alike and all(len({t.dtype for t in g}) == 1 for g in groups) else len(lists[0])


def _is_dense(tensor):
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or on_host(tensor).permute(order).is_contiguous()


def _run(op, *args, **kwargs):
    outputs = _tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in _written(op)])
    _check_devices(op, args, kwargs, outputs)
    inputs, launches = _tensors([args, list(kwargs.values())]), _launches(op, args)
    aliases = {id(tensor): on_host(tensor) for tensor in outputs}

    def lower(tensor):
        return aliases[id(tensor)] if id(tensor) in aliases else on_host(tensor)

    kwargs = {name: _map(lower, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    result = op(*_wrap_numbers(op, _map(lower, args)), **kwargs)
    originals = {id(aliases[id(tensor)]): follow(tensor, aliases[id(tensor)]) for tensor in outputs}
    result = _map(lambda t: originals[id(t)] if id(t) in originals else on_device(t), result)
    if op.overloadpacket not in _FREE:
        stream.launch(op.__name__, inputs, outputs + _tensors(result), launches)
    if _waits(op, args):
        stream.wait_for_device(op.__name__)
    return result


def _copy(source, destination, non_blocking=False):
    source = torch.as_tensor(source)
    kernel = stream.launch("copy", [source], [destination])
    # CUDA's copies to pageable memory block, whatever they are asked.
    pinned = is_on_device(destination) or hasattr(destination.untyped_storage(), "pinned")
    if source.device != destination.device and not (non_blocking and pinned):
        stream.wait_for_device("a blocking copy")
    elif destination.is_cpu:
        stream.download(kernel, destination, on_host(source))
        return destination
    on_host(destination).copy_(on_host(source))
    return destination


def _to_copy(tensor, *, device=None, non_blocking=False, pin_memory=None, **options):
    """Torch's own would ask for pinned memory, which only C++ can supply."""
    result = aten.empty_like(tensor, device=device, **options)
    if non_blocking and result.is_cpu:
        result.untyped_storage().pinned = True
    return result.copy_(tensor, non_blocking)


def _foreach_copy(destinations, sources, non_blocking=False):
    op, args = aten._foreach_copy_.default, (destinations, sources)
    if not all(map(is_on_device, _tensors(args))) or _launches(op, args) > 1:
        for destination, source in zip(*args, strict=True):
            destination.copy_(source, non_blocking)
    elif lacking := {str(destinations[0].dtype), str(sources[0].dtype)} & _NO_FOREACH_COPY:
        raise NotImplementedError(f'"foreach_tensor_copy" not implemented for {lacking.pop()}')
    else:
        _run(op, *args)


def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _is_whole(name):
    """Where a fallback would not be asked, since torch has a generic version in several kernels."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    if name.startswith("_foreach_"):
        return not name.endswith("out")
    return name in _WHOLE or (has("CPU") and has("CompositeExplicitAutogradNonFunctional"))


def install():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"]
    kernels = {name: functools.partial(_run, _op(name)) for name in filter(_is_whole, names)}
    kernels |= {name: functools.partial(without_data, _op(name)) for name in _VIEWS}
    kernels |= {"_copy_from": _copy, "_to_copy": _to_copy, "_foreach_copy_": _foreach_copy}
    kernels["record_stream"] = stream.record_stream
    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries[0].fallback(_run, "PrivateUse1")
    for name, kernel in kernels.items():
        _libraries[1].impl(name, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Torch would resolve these flags by a copy, without end.
        _libraries[1].impl("_copy_from", torch.library.fallthrough_kernel, key)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So `Module.to` keeps each Parameter.
        _libraries[1].impl("_has_compatible_shallow_copy_type", lambda old, new: True, key)
