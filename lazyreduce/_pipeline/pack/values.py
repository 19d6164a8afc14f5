"""Copies or averages values, not gradients: for `broadcast`, buffers and the sharded step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._torch import inner_tensors
from ..._transport.route import Route
from ..collect.layouts import as_coo, in_layout_of
from ..collect.manifest import Spec
from ..plan import BucketKey, Item, schedule
from ..state import GroupState
from . import sparse
from .buckets import BucketRunner

# In these, a buffer that is equal on all ranks comes back from the mean exactly.
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


@dataclass(frozen=True)
class Copier:
    session: GroupState
    runner: BucketRunner
    bucket_mb: float | None = None

    def broadcast(
        self, specs: Sequence[Spec], tensors: Sequence[Tensor], sources: Sequence[int]
    ) -> None:
        """Each tensor takes the value that it has on its source, bit for bit."""
        entries = list(zip(specs, tensors, sources))
        dense = [(s, t, Route(source)) for s, t, source in entries if t.layout is torch.strided]
        self._move(dense, lambda dtype: dtype, 1.0)
        if len(dense) < len(entries):
            self._broadcast_sparse([e for e in entries if e[1].layout is not torch.strided])

    def average(self, specs: Sequence[Spec], tensors: Sequence[Tensor], share: float) -> None:
        """`share` is this rank's. At 0 its values are left out, NaNs too."""
        if share == 0:
            for tensor in tensors:
                tensor.data.zero_()

        def widen(dtype: torch.dtype) -> torch.dtype:
            return torch.float32 if dtype.itemsize < 4 else _WIDER.get(dtype, dtype)

        self._move([(s, t, Route()) for s, t in zip(specs, tensors)], widen, share or 1.0)

    def _move(
        self,
        entries: list[tuple[Spec, Tensor, Route]],
        wire_dtype: Callable[[torch.dtype], torch.dtype],
        scale: float,
    ) -> None:
        if self.session.group.size == 1:
            return
        tensors: list[Tensor] = []
        parcels, stand_ins = [], []
        for spec, tensor, route in entries:
            # Through .data, so that a graph which has saved a buffer stays valid.
            for part in inner_tensors(tensor.data):
                if 0 in part.stride() or part.is_conj() or part.is_neg():
                    stand_ins.append((part, torch.empty_like(part).copy_(part).contiguous()))
                    part = stand_ins[-1][1]
                lane = BucketKey(spec.place, part.dtype, wire_dtype(part.dtype), route)
                parcels.append(Item(len(tensors), part.numel(), lane))
                tensors.append(part)
        self.runner.move(schedule(parcels, self.bucket_mb), tensors, scale)
        for part, stand_in in stand_ins:
            # An expanded tensor stores one element for all along such a dimension.
            stored = tuple(slice(None if stride else 1) for stride in part.stride())
            part[stored].copy_(stand_in[stored])

    def _broadcast_sparse(self, entries: list[tuple[Spec, Tensor, int]]) -> None:
        session = self.session
        mine = [as_coo(t) if source == session.group.rank else None for _, t, source in entries]
        sizes = session.group.exchange(
            [None if t is None else tuple(t.indices().shape) for t in mine]
        )
        sums = []
        for position, (spec, _, source) in enumerate(entries):
            sparse_dim, rows = sizes[source][position]
            counts = [rows * (rank == source) for rank in range(session.group.size)]
            sums.append(
                sparse.SparseSum(spec, spec.dtype, spec.dtype, sparse_dim, counts, mine[position])
            )
        results = sparse.add_up(self.runner, sums, 1.0, 1.0, self.bucket_mb)
        for (_, tensor, _), result in zip(entries, results):
            result = in_layout_of(tensor, result)
            if not tensor.is_sparse:
                tensor.resize_as_sparse_(result)
            tensor.copy_(result)
