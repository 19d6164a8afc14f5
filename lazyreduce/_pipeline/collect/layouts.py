"""How a tensor lies in memory, and conversions between the sparse layouts."""

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def as_coo(sparse: Tensor) -> Tensor:
    sparse = sparse.detach()
    return (sparse if sparse.is_sparse else sparse.to_sparse()).coalesce()


def coo(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False
    )


def in_layout_of(tensor: Tensor, sparse: Tensor) -> Tensor:
    """A COO tensor in the compressed layout of `tensor`, if that has one."""
    if tensor.layout in (torch.strided, torch.sparse_coo):
        return sparse
    blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = tuple(tensor.detach().values().shape[1:3]) if blocked else None
    return sparse.to_sparse(layout=tensor.layout, blocksize=blocksize)
