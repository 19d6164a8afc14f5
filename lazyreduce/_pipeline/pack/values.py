"""Copies or averages values, not gradients: for `broadcast`, buffers and the sharded step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._comm.communicator import Route
from ..._torch import inner_tensors
from ..collect.layouts import as_coo, in_layout_of
from ..collect.manifest import Spec
from ..plan import BucketKey, Item, schedule
from . import sparse
from .buckets import BucketRunner

# In these, a buffer that is equal on all ranks comes back from the mean exactly.
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def copy_values(runner: BucketRunner, entries: Sequence[tuple[Spec, Tensor, int]]) -> None:
    """Each tensor takes the value that it has on its source rank, bit for bit."""
    dense = [(s, t, Route(source)) for s, t, source in entries if t.layout is torch.strided]
    _move(runner, dense, lambda dtype: dtype, 1.0)
    if len(dense) < len(entries):
        _copy_sparse(runner, [entry for entry in entries if entry[1].layout is not torch.strided])


def average_values(
    runner: BucketRunner, entries: Sequence[tuple[Spec, Tensor]], share: float
) -> None:
    """`share` is this rank's. At 0 its values are left out, NaNs too."""
    if share == 0:
        for _, tensor in entries:
            tensor.data.zero_()

    def widen(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype.itemsize < 4 else _WIDER.get(dtype, dtype)

    _move(runner, [(spec, tensor, Route()) for spec, tensor in entries], widen, share or 1.0)


def _move(
    runner: BucketRunner,
    entries: list[tuple[Spec, Tensor, Route]],
    wire_dtype: Callable[[torch.dtype], torch.dtype],
    scale: float,
) -> None:
    if runner.group.size == 1 or not entries:
        return
    tensors: list[Tensor] = []
    items, stand_ins = [], []
    for spec, tensor, route in entries:
        # Through .data, so that a graph which has saved a buffer stays valid.
        for part in inner_tensors(tensor.data):
            if 0 in part.stride() or part.is_conj() or part.is_neg():
                stand_ins.append((part, torch.empty_like(part).copy_(part).contiguous()))
                part = stand_ins[-1][1]
            key = BucketKey(spec.place, part.dtype, wire_dtype(part.dtype), route)
            items.append(Item(len(tensors), part.numel(), key))
            tensors.append(part)
    runner.move(schedule(items, runner.bucket_mb), tensors, scale)
    for part, stand_in in stand_ins:
        # An expanded tensor stores one element for all along such a dimension.
        stored = tuple(slice(None if stride else 1) for stride in part.stride())
        part[stored].copy_(stand_in[stored])


def _copy_sparse(runner: BucketRunner, entries: list[tuple[Spec, Tensor, int]]) -> None:
    group = runner.group
    mine = [as_coo(t) if source == group.rank else None for _, t, source in entries]
    sizes = group.exchange([None if t is None else tuple(t.indices().shape) for t in mine])
    sums = []
    for position, (spec, _, source) in enumerate(entries):
        sparse_dim, rows = sizes[source][position]
        counts = [rows * (rank == source) for rank in range(group.size)]
        sums.append(
            sparse.SparseSum(spec, spec.dtype, spec.dtype, sparse_dim, counts, mine[position])
        )
    for (_, tensor, _), result in zip(entries, sparse.add_up(runner, sums, 1.0, 1.0)):
        result = in_layout_of(tensor, result)
        if not tensor.is_sparse:
            tensor.resize_as_sparse_(result)
        tensor.copy_(result)
