"""The device's memory: each of its storages is a label on a host storage, which it keeps alive."""

import weakref

import torch

from . import races
from .stream import NAME, current_stream

_SET = torch.ops.aten.set_.source_Storage_storage_offset
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Usage:
    """The bytes in the device's storages, as `torch.cuda` reports them."""

    allocated = peak = 0

    def add(self, nbytes):
        with races.lock:
            self.allocated += nbytes
            self.peak = max(self.peak, self.allocated)


usage = Usage()


def is_on_device(tensor):
    return tensor.device.type == NAME


def without_data(op, *args, **kwargs):
    """Runs a CPU kernel that touches only sizes, strides and storages on the device's tensors."""
    return op.redispatch(_CPU, *args, **kwargs)


def _label(host):
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host, storage.block = host, races.Block(current_stream(), host.nbytes())
    usage.add(host.nbytes())
    weakref.finalize(storage.block, usage.add, -host.nbytes())
    return storage


def _with_flags_of(source, tensor):
    torch._C._set_conj(tensor, source.is_conj())
    torch._C._set_neg(tensor, source.is_neg())
    return tensor


def on_host(tensor):
    """A CPU tensor on the same memory, at no cost. For the simulation and its tests alone."""
    if not is_on_device(tensor):
        return tensor
    alias, host = torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.untyped_storage().host
    alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_flags_of(tensor, alias)


def follow(tensor, host):
    """Gives a device tensor the memory and the shape of `host`, which a kernel may have resized."""
    storage, wanted = tensor.untyped_storage(), host.untyped_storage()
    has_moved = (storage.data_ptr(), storage.nbytes()) != (wanted.data_ptr(), wanted.nbytes())
    if has_moved or not hasattr(storage, "host"):
        storage = _label(wanted)
    return without_data(_SET, tensor, storage, host.storage_offset(), host.shape, host.stride())


def on_device(host):
    """A device tensor that takes over the memory of `host`."""
    if host.layout is not torch.strided:
        raise NotImplementedError("the simulated device has no sparse tensors")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _with_flags_of(host, follow(tensor, host))


def install():
    """`copy.deepcopy` clones storages, which needs an allocator that only C++ can register."""
    clone = torch.UntypedStorage.clone

    def clone_anywhere(storage):
        return _label(clone(storage.host)) if storage.device.type == NAME else clone(storage)

    torch.UntypedStorage.clone = clone_anywhere
