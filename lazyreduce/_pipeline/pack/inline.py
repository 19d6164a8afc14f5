"""Small CPU gradients ride with the agreement, which saves a round trip.

Each rank offers them before it knows the others' terms. They are used only if all offers match.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._options import Options
from ..._torch import copy_each, profiled
from ..collect.gradients import LocalGradients
from ..collect.manifest import Manifest
from ..masks import indices_in
from ..plan import Scaling
from ..state import GroupState

_MOST_BYTES_RECEIVED = 256 << 10


class Seat:
    """Room for one set of gradients from every rank. Each rank writes its own to the first row."""

    def __init__(self, manifest: Manifest, indices: list[int], ranks: int) -> None:
        dtype, numels = manifest.grad_dtypes[0], [manifest.numels[i] for i in indices]
        self.indices, self.nbytes = indices, sum(numels) * dtype.itemsize
        self._memory = memoryview(bytearray(ranks * self.nbytes))
        self._table = torch.frombuffer(self._memory, dtype=dtype).view(ranks, -1)
        self._rows = self._table.unbind()
        # Kept as a tensor, since making one from a number costs more than the product.
        self._factors: list[float] = []
        self._factor_column = self._table.new_zeros(ranks, 1)
        parts = self._rows[0].split(numels)
        self._views = [part.view(manifest.shapes[i]) for part, i in zip(parts, indices)]

    def offer(self, grads: list[Tensor]) -> memoryview:
        copy_each(self._views, [grads[i] for i in self.indices])
        return self._memory[: self.nbytes]

    def land(self, offers: list[bytes | None], scaling: Scaling, grads: list[Tensor]) -> None:
        # Separate products and sums round alike on every processor; fused ones do not.
        with profiled("unpack"):
            terms = [(sent, before) for sent, before in zip(offers, scaling.before) if sent]
            for row, (sent, _) in enumerate(terms):
                self._memory[row * self.nbytes : (row + 1) * self.nbytes] = sent
            if (factors := [before * scaling.after for _, before in terms]) != self._factors:
                self._factors = factors
                self._factor_column.zero_()[: len(terms), 0] = self._table.new_tensor(factors)
            self._table.mul_(self._factor_column)
            for row_tensor in self._rows[1 : len(terms)]:
                self._rows[0].add_(row_tensor)
            copy_each([grads[i] for i in self.indices], self._views)


@lru_cache(maxsize=8)
def _seat(manifest: Manifest, mask: int, ranks: int, limit: float, owner: int) -> Seat | None:
    """`owner` keeps groups apart, which may sync in different threads."""
    indices = indices_in(mask)
    nbytes = sum(map(manifest.numels.__getitem__, indices)) * manifest.grad_dtypes[0].itemsize
    return Seat(manifest, indices, ranks) if 0 < nbytes <= limit else None


def seat_for(session: GroupState, manifest: Manifest, mask: int, options: Options) -> Seat | None:
    """None if these gradients cannot ride. The answer is the same on all ranks that ask."""
    if not (mask and manifest.is_plain_cpu and session.group.has_fast_channel):
        return None
    if options.comm_dtype is not None or options.transport == "shm":
        return None
    limit = _MOST_BYTES_RECEIVED / (session.group.size - 1)
    if options.bucket_mb is not None:
        limit = min(limit, options.bucket_mb * (1 << 20))
    return _seat(manifest, mask, session.group.size, limit, id(session))


def offer(session: GroupState, manifest: Manifest, survey: LocalGradients, options: Options) -> Any:
    seat = None if survey.formats else seat_for(session, manifest, survey.present, options)
    return seat and seat.offer(survey.grads)


def can_land(held: list[int], everything: int, offers: list[bytes | None]) -> bool:
    return everything != 0 and all(
        mask == 0 or (mask == everything and sent) for mask, sent in zip(held, offers)
    )
