"""How a tensor lies in memory, and conversions between the sparse layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._torch import storage_address


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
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
    """A COO tensor in the compressed layout of `tensor`, if that has one."""
    if tensor.layout in (torch.strided, torch.sparse_coo):
        return sparse
    blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = tuple(tensor.detach().values().shape[1:3]) if blocked else None
    return sparse.to_sparse(layout=tensor.layout, blocksize=blocksize)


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
