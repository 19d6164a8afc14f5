"""This rank's gradients: what to tell the others of them, and making them safe to write to."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import metadata_guard, storage_address
from ..masks import indices_in, mask_of
from .inventory import Inventory, parameters_of
from .layouts import as_coo, coo, in_layout_of, is_dense
from .manifest import Manifest


class GradientFormat(NamedTuple):
    """A gradient that is not what the manifest leads one to expect. It travels as a tuple."""

    dtype: str
    sparse_dim: int | None
    rows: int


class LocalGradients(NamedTuple):
    grads: list[Any]  # Tensor or None; sparse ones are coalesced copies.
    present: int
    suspects: list[int]  # Those that may need a copy before they can be written to.
    formats: dict[int, tuple[Any, ...]]


def survey(inventory: Inventory) -> LocalGradients:
    """Changes nothing: the ranks have not agreed yet."""
    manifest, strided = inventory.manifest, torch.strided
    grads: list[Any] = [parameter.grad for parameter in inventory.parameters]
    flags = [grad is not None for grad in grads]
    present, existing = mask_of(flags), list(compress(grads, flags))
    likenesses = _regular_likenesses(manifest, present)
    if likenesses and likenesses[0](*existing):
        return LocalGradients(grads, present, [], {})

    expected = zip(grads, manifest.shapes, manifest.strides, manifest.grad_dtypes)
    suspects = [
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
    formats: dict[int, tuple[Any, ...]] = {}
    for i in suspects:
        grad, spec = grads[i], manifest.specs[i]
        if grad.shape != spec.shape:
            raise ValueError(
                f"{spec.name} has shape {tuple(spec.shape)}, but its gradient "
                f"{tuple(grad.shape)}. After resizing a parameter, set its .grad to None."
            )
        dtype = str(grad.dtype).removeprefix("torch.")
        if grad.layout is not strided:
            grad = grads[i] = as_coo(grad)
            formats[i] = tuple(GradientFormat(dtype, grad.sparse_dim(), len(grad.values())))
        elif grad.dtype is not spec.grad_dtype:
            formats[i] = tuple(GradientFormat(dtype, None, 0))
    if not suspects:
        likenesses[:] = [metadata_guard(existing)]
    return LocalGradients(grads, present, suspects, formats)


@lru_cache(maxsize=16)
def _regular_likenesses(manifest: Manifest, present: int) -> list[Callable[..., bool]]:
    """A place to keep the test for gradients like the last that were all found in order."""
    return []


def _is_read_only(grad: Tensor) -> bool:
    """In a graph, a lazy conjugate or negative, or one of autograd's zeros without memory."""
    return (
        grad.requires_grad
        or grad.is_conj()
        or grad.is_neg()
        or (not grad.data_ptr() and grad.numel() > 0)
    )


def blank_gradient(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Uninitialised, in the layout that autograd gives, on which fused optimizers rely."""
    shape, device = parameter.shape, parameter.device
    if parameter.layout is torch.strided and is_dense(parameter):
        return torch.empty_strided(shape, parameter.stride(), dtype=dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device)


def own_copy(parameter: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    return blank_gradient(parameter, dtype).copy_(grad.to_dense())


def is_fit(parameter: Tensor, grad: Tensor, dtype: torch.dtype) -> bool:
    """Whether the result can be written into `grad`, leaving aside who shares its memory."""
    if grad.layout is not torch.strided or grad.dtype is not dtype or _is_read_only(grad):
        return False
    if parameter.layout is not torch.strided or not is_dense(parameter):
        return grad.is_contiguous()
    dimensions = zip(grad.shape, grad.stride(), parameter.stride())
    return all(size == 1 or mine == wanted for size, mine, wanted in dimensions)


def overlapping(tensors: list[Tensor], bystanders: Sequence[Tensor] = ()) -> list[int]:
    """The positions of the strided tensors that overlap an earlier one, or a bystander."""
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


def zero_gradients(inventory: Inventory, mask: int) -> None:
    """Zeros of the kind that backward would have produced."""
    sparse = _sparse_by_nature(inventory)
    for i in indices_in(mask):
        parameter, dtype = inventory.parameters[i], inventory.manifest.grad_dtypes[i]
        if parameter.layout is torch.strided and id(parameter) not in sparse:
            parameter.grad = blank_gradient(parameter, dtype).zero_()
            continue
        sparse_dim = 1 if parameter.layout is torch.strided else parameter.sparse_dim()
        no_rows = torch.empty(sparse_dim, 0, dtype=torch.int64, device=parameter.device)
        values = no_rows.new_empty(0, *parameter.shape[sparse_dim:], dtype=dtype)
        parameter.grad = in_layout_of(parameter, coo(no_rows, values, parameter.shape).coalesce())


def _sparse_by_nature(inventory: Inventory) -> set[int]:
    """The ids of the parameters that only sparse embeddings use, or that SparseAdam steps."""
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
