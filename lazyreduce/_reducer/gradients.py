"""This rank's gradients: what to tell the others of them, and how they lie in memory."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import gradients_of, local, metadata_guard, sparse_values, storage_address
from .inventory import Inventory, parameters_of
from .manifest import Manifests
from .records import indices_in, mask_at, mask_of


class GradientFormat(NamedTuple):
    """Describes a rank's gradient that is sparse, or has another dtype than the manifest says."""

    rank: int
    position: int
    dtype: str
    sparse_dim: int | None = None
    rows: int = 0


class LocalGradients(NamedTuple):
    grads: list[Any]  # Tensor or None; sparse ones are coalesced copies.
    present: int  # The mask of those that are not None.
    may_need_copy: Sequence[int] = ()  # The positions of those that may fail `is_writable`.
    formats: Sequence[GradientFormat] = ()
    unusual: int = 0  # The mask of those in `formats`.


def find_gradients(manifests: Manifests, inventory: Inventory, rank: int) -> LocalGradients:
    """Looks at this rank's gradients. It changes nothing, since the ranks have yet to agree."""
    manifest, strided = inventory.manifest, torch.strided
    grads = gradients_of(inventory.parameters)
    flags = [grad is not None for grad in grads]
    present, existing = mask_of(flags), list(compress(grads, flags))
    guard = manifests.gradient_guard(manifest, present)
    if guard and guard[0](*existing):
        return LocalGradients(grads, present)

    expected = zip(grads, manifest.shapes, manifest.strides, manifest.grad_dtypes)
    may_need_copy = [
        i
        for i, (grad, shape, stride, dtype) in enumerate(expected)
        if grad is not None
        and (
            grad.layout is not strided
            or grad.dtype is not dtype
            or grad.shape != shape
            or grad.stride() != stride
            or _is_read_only(grad)
        )
    ]
    formats = []
    for i in may_need_copy:
        grad, spec = grads[i], manifest.specs[i]
        if grad.shape != spec.shape:
            raise ValueError(
                f"{spec.name} has shape {tuple(spec.shape)}, but its gradient "
                f"{tuple(grad.shape)}. After resizing a parameter, set its .grad to None."
            )
        dtype = str(grad.dtype).removeprefix("torch.")
        if grad.layout is not strided:
            grad = grads[i] = as_coo(grad)
            formats.append(GradientFormat(rank, i, dtype, grad.sparse_dim(), len(grad.values())))
        elif grad.dtype is not spec.grad_dtype:
            formats.append(GradientFormat(rank, i, dtype))
    if not may_need_copy and (is_like := metadata_guard(existing)):
        guard[:] = [is_like]
    unusual = mask_at(found.position for found in formats)
    return LocalGradients(grads, present, may_need_copy, formats, unusual)


def _is_read_only(grad: Tensor) -> bool:
    """Whether a gradient is in a graph, is a lazy conjugate or negative, or has no memory."""
    return (
        grad.requires_grad
        or grad.is_conj()
        or grad.is_neg()
        or (not grad.data_ptr() and grad.numel() > 0)
    )


def values_of(grad: Any) -> Tensor:
    """Returns a dense gradient, or this rank's shard of it, or a sparse one's stored values."""
    return local(grad).detach() if grad.layout is torch.strided else sparse_values(grad)


def has_nonzero(grad: Any) -> Tensor:
    """Returns a 0-d tensor: whether any value is not zero. Reading it waits for the device."""
    values = values_of(grad)
    # On the CPU `any` copies the tensor, and on CUDA `count_nonzero` does, at 9 bytes a value.
    return values.count_nonzero() > 0 if values.is_cpu else values.any()


def some_values_of(grad: Any) -> Tensor:
    """Returns a copy of a few values from all over the gradient."""
    values = values_of(grad).flatten()
    return values[:: len(values) // 64 | 1].clone()


def blank_gradient(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns an uninitialised gradient with autograd's strides, which fused optimizers need."""
    shape, device = parameter.shape, parameter.device
    if parameter.layout is torch.strided and is_dense(parameter):
        return torch.empty_strided(shape, parameter.stride(), dtype=dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device)


def writable_copy(parameter: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    return blank_gradient(parameter, dtype).copy_(grad.to_dense())


def is_writable(parameter: Tensor, grad: Tensor, dtype: torch.dtype) -> bool:
    """Whether a sync can write its result into `grad`. This does not check for shared memory."""
    if grad.layout is not torch.strided or grad.dtype is not dtype or _is_read_only(grad):
        return False
    if parameter.layout is not torch.strided or not is_dense(parameter):
        return grad.is_contiguous()
    dimensions = zip(grad.shape, grad.stride(), parameter.stride())
    return all(size == 1 or mine == wanted for size, mine, wanted in dimensions)


def zero_gradients(inventory: Inventory, mask: int) -> None:
    """Gives the parameters in `mask` zeros of the kind that backward would have produced."""
    sparse = ids_with_sparse_gradients(inventory)
    for i in indices_in(mask):
        parameter, dtype = inventory.parameters[i], inventory.manifest.grad_dtypes[i]
        if parameter.layout is torch.strided and id(parameter) not in sparse:
            parameter.grad = blank_gradient(parameter, dtype).zero_()
            continue
        sparse_dim = 1 if parameter.layout is torch.strided else parameter.sparse_dim()
        zeros = empty_coo(parameter.shape, sparse_dim, dtype, parameter.device)
        parameter.grad = in_layout_of(parameter, zeros)


def ids_with_sparse_gradients(inventory: Inventory) -> set[int]:
    """Returns the ids of the parameters that only sparse embeddings use, or SparseAdam steps."""
    uses: dict[bool, set[int]] = {True: set(), False: set()}
    for _, root in inventory.scope.modules:
        for module in root.modules():
            sparse = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
            uses[sparse].update(map(id, module.parameters(recurse=False)))
    found = uses[True] - uses[False]
    for _, part in inventory.scope.parts:
        optimizer = getattr(part, "optimizer", part)  # Ours, or a framework's wrapper.
        if isinstance(optimizer, torch.optim.SparseAdam):
            found.update(map(id, parameters_of(optimizer)))
    return found


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory without gaps, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def as_coo(sparse: Tensor) -> Tensor:
    sparse = sparse.detach()
    return (sparse if sparse.is_sparse else sparse.to_sparse()).coalesce()


def coo(
    indices: Tensor, values: Tensor, shape: torch.Size, is_coalesced: bool | None = None
) -> Tensor:
    return torch.sparse_coo_tensor(
        indices,
        values,
        shape,
        device=values.device,
        check_invariants=False,
        is_coalesced=is_coalesced,
    )


def empty_coo(
    shape: torch.Size, sparse_dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    no_rows = torch.empty(sparse_dim, 0, dtype=torch.int64, device=device)
    return coo(no_rows, no_rows.new_empty(0, *shape[sparse_dim:], dtype=dtype), shape).coalesce()


def in_layout_of(tensor: Tensor, sparse: Tensor) -> Tensor:
    """Converts a COO tensor to the compressed layout of `tensor`, if that has one."""
    if tensor.layout in (torch.strided, torch.sparse_coo):
        return sparse
    blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = tuple(tensor.detach().values().shape[1:3]) if blocked else None
    return sparse.to_sparse(layout=tensor.layout, blocksize=blocksize)


def sharing_memory(tensors: list[Tensor], bystanders: Sequence[Tensor] = ()) -> list[int]:
    """Returns the positions of the tensors to copy so that none overlaps another or a bystander."""
    addresses = set(map(storage_address, tensors))
    if len(addresses) == len(tensors) and addresses.isdisjoint(map(storage_address, bystanders)):
        return []

    def extent(tensor: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    avoided = [extent(t) for t in bystanders if storage_address(t) in addresses]
    found, end = [], 0
    for (start, stop), position in sorted(
        (extent(t), i) for i, t in enumerate(tensors) if t.numel()
    ):
        if start < end or any(start < b and a < stop for a, b in avoided):
            found.append(position)
        else:
            end = stop
    return found
