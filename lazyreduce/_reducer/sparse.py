"""Sums sparse tensors by sending their indices and values as dense ones, which NCCL can carry."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._comm.communicator import Route
from .buckets import BucketRunner
from .gradients import coo, empty_coo
from .manifest import Spec
from .plan import BucketKey, Item, schedule


@dataclass(frozen=True)
class SparseSum:
    """A sum of the ranks' sparse tensors, as all ranks know it before anything is sent."""

    spec: Spec
    dtype: torch.dtype
    wire_dtype: torch.dtype
    sparse_dim: int
    counts: list[int]  # How many rows each rank has.
    mine: Tensor | None  # This rank's term.

    @property
    def row_shape(self) -> torch.Size:
        return self.spec.shape[self.sparse_dim :]

    @property
    def wider_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, self.wire_dtype)

    @property
    def bytes_as_rows(self) -> int:
        row_bytes = math.prod(self.row_shape) * self.wire_dtype.itemsize
        return sum(self.counts) * (row_bytes + 8 * self.sparse_dim)

    @property
    def bytes_as_dense(self) -> int:
        rows = math.prod(self.spec.shape[: self.sparse_dim])
        return math.prod(self.spec.shape) * self.wire_dtype.itemsize + 4 * rows

    @property
    def goes_dense(self) -> bool:
        # A broadcast delivers each row once, but an all-reduce moves the dense bytes twice.
        return self.bytes_as_rows > 2 * self.bytes_as_dense

    @property
    def payload_bytes(self) -> int:
        return self.bytes_as_dense if self.goes_dense else self.bytes_as_rows


def add_up(
    runner: BucketRunner, sums: list[SparseSum], before: float, after: float
) -> list[Tensor]:
    """Returns each sum, scaled as in `BucketRunner.move`. Every rank must call this.

    The results are coalesced, since a GPU would add repeated rows with different rounding on each
    rank.
    """
    carriers = _DenseCarriers(runner.group.rank, before)
    unpackers = [carriers.add_dense(s) if s.goes_dense else carriers.add_rows(s) for s in sums]
    if runner.transports:
        runner.move(
            schedule(carriers.items, runner.bucket_mb, zeros_elsewhere=True), carriers.tensors
        )
    results = []
    for total, unpack in zip(sums, unpackers):
        result = _merge(total, unpack())
        if after != 1:
            result.values().mul_(after)
        results.append(result.to(total.dtype))
    return results


_Rows = tuple[Tensor, Tensor]  # Indices, in order and each once, and their values.
_Unpacker = Callable[[], list[_Rows]]


def _merge(total: SparseSum, terms: list[_Rows]) -> Tensor:
    shape, dtype = total.spec.shape, total.wider_dtype
    if not terms:
        return empty_coo(shape, total.sparse_dim, dtype, total.spec.device)
    indices, values = terms[0]
    if len(terms) > 1:  # A lone term may be most of a table, which `cat` would copy.
        indices, values = torch.cat([t[0] for t in terms], 1), torch.cat([t[1] for t in terms])
    return coo(indices, values.to(dtype), shape).coalesce()


class _DenseCarriers:
    """The dense tensors in which sparse ones travel.

    Each `add_` method packs one sum, and returns a function that unpacks its terms once they have
    arrived.
    """

    def __init__(self, rank: int, scale: float) -> None:
        self._rank, self._scale = rank, scale
        self.tensors: list[Tensor] = []
        self.items: list[Item] = []

    def add_rows(self, total: SparseSum) -> _Unpacker:
        """Has each rank broadcast its values and indices, together in one block of bytes."""
        parts = []
        for rank, count in enumerate(total.counts):
            if count:
                split = count * math.prod(total.row_shape) * total.wire_dtype.itemsize
                start = -(-split // 8) * 8
                size = start + 8 * total.sparse_dim * count
                block = torch.zeros(size, dtype=torch.uint8, device=total.spec.device)
                values = block[:split].view(total.wire_dtype).view(count, *total.row_shape)
                indices = block[start:].view(torch.int64).view(total.sparse_dim, count)
                if rank == self._rank and total.mine is not None:
                    indices.copy_(total.mine.indices())
                    values.copy_(self._scaled(total))
                self._add(total, Route(rank), block)
                parts.append((indices, values))
        return lambda: parts

    def add_dense(self, total: SparseSum) -> _Unpacker:
        """Has the ranks sum the whole tensor, and count for each row how many have it."""
        shape, device = total.spec.shape, total.spec.device
        values = torch.zeros(shape, dtype=total.wire_dtype, device=device)
        # A row of zeros is not a missing row: SparseAdam steps the one and not the other.
        present = torch.zeros(shape[: total.sparse_dim], dtype=torch.int32, device=device)
        if total.mine is not None:
            rows = tuple(total.mine.indices())
            values[rows], present[rows] = self._scaled(total), 1
        self._add(total, Route(), values, present)

        def unpack() -> list[_Rows]:
            indices = present.nonzero().T
            return [(indices, values[tuple(indices)])]

        return unpack

    def _scaled(self, total: SparseSum) -> Tensor:
        assert total.mine is not None
        values = total.mine.values().to(total.wider_dtype)
        return (values if self._scale == 1 else values * self._scale).to(total.wire_dtype)

    def _add(self, total: SparseSum, route: Route, *tensors: Tensor) -> None:
        for tensor in tensors:
            key = BucketKey(total.spec.place, tensor.dtype, tensor.dtype, route)
            self.items.append(Item(len(self.tensors), tensor.numel(), key))
            self.tensors.append(tensor)
