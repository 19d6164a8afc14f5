"""Small CPU gradients travel inside the agreement's message, which saves a round trip.

A rank sends them before it knows what the others have. They are used only if all sent the same set.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from .._comm.group import Group
from .._options import Options
from .._torch import copy_each, profiled
from .gradients import LocalGradients
from .manifest import Manifest
from .packing import Packing
from .plan import Scaling
from .records import indices_in, joined, same_unless_empty

_MOST_BYTES_RECEIVED = 256 << 10
_NOT_SENT = -1  # The mask of a rank that has gradients, and has kept them out of its message.


class InlineMessage(NamedTuple):
    """The gradients in a message. A rank that has none leaves the mask at 0."""

    mask: Annotated[int, same_unless_empty]
    terms: Annotated[Sequence[tuple[float, Any]], joined] = ()  # Each rank's `weight` and bytes.

    def has_all_of(self, mask: int) -> bool:
        """Whether every rank that has gradients has sent exactly those of `mask`."""
        return mask != 0 and self.mask == mask


class _Rows:
    """A matrix with a row for each rank's flat gradients. This rank packs its own into row 0."""

    def __init__(self, manifest: Manifest, indices: list[int], ranks: int) -> None:
        dtype, packing = manifest.grad_dtypes[0], Packing([manifest.shapes[i] for i in indices])
        self._indices, self.nbytes = indices, packing.numel * dtype.itemsize
        self._memory = memoryview(bytearray(ranks * self.nbytes))
        self._matrix = torch.frombuffer(self._memory, dtype=dtype).view(ranks, -1)
        self._rows = self._matrix.unbind()
        # The ranks' factors are cached as a tensor too: making it costs more than multiplying.
        self._factors: list[float] = []
        self._factor_column = self._matrix.new_zeros(ranks, 1)
        self._views = packing.views(self._rows[0])

    def pack(self, grads: list[Tensor]) -> memoryview:
        copy_each(self._views, [grads[i] for i in self._indices])
        return self._memory[: self.nbytes]

    def add_up(self, inline: InlineMessage, scaling: Scaling, grads: list[Tensor]) -> None:
        # Separate products and sums round alike on every processor; fused ones do not.
        for row, (_, sent) in enumerate(inline.terms):
            self._memory[row * self.nbytes : (row + 1) * self.nbytes] = sent
        if (factors := [scaling.before(weight) for weight, _ in inline.terms]) != self._factors:
            self._factors = factors
            self._factor_column.zero_()[: len(factors), 0] = self._matrix.new_tensor(factors)
        self._matrix.mul_(self._factor_column)
        total, *others = self._rows[: len(factors)]
        for values in others:
            total.add_(values)
        if scaling.after != 1:
            total.mul_(scaling.after)
        copy_each([grads[i] for i in self._indices], self._views)


class InlineGradients:
    """Packs a group's gradients into its messages, and adds up those that come back."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._rows_for = lru_cache(maxsize=8)(_rows_for)

    def propose(
        self,
        manifest: Manifest,
        gradients: LocalGradients,
        options: Options,
        held: int,
        wanted: bool,
    ) -> InlineMessage:
        """Returns this rank's part of the message, with the `held` gradients if they qualify."""
        if not (held := held & ~gradients.unusual):
            return InlineMessage(0)
        is_plain = wanted and manifest.is_plain_cpu
        is_allowed = not (options.comm_dtype or options.comm_hook) and options.transport != "shm"
        if is_plain and is_allowed and self._group.has_fast_channel:
            rows = self._rows_for(manifest, held, self._group.size, options.bucket_mb)
            if rows is not None:
                return InlineMessage(held, [(options.weight, rows.pack(gradients.grads))])
        return InlineMessage(_NOT_SENT)

    def add_up(
        self,
        manifest: Manifest,
        inline: InlineMessage,
        options: Options,
        scaling: Scaling,
        grads: list[Tensor],
    ) -> int:
        """Writes the result to `grads`, and returns its size in bytes."""
        rows = self._rows_for(manifest, inline.mask, self._group.size, options.bucket_mb)
        assert rows is not None
        with profiled("unpack"):
            rows.add_up(inline, scaling, grads)
        return rows.nbytes


def _rows_for(manifest: Manifest, mask: int, ranks: int, bucket_mb: float | None) -> _Rows | None:
    """Returns None if the gradients of `mask` are too large for a message."""
    limit = _MOST_BYTES_RECEIVED / (ranks - 1)
    if bucket_mb is not None:
        limit = min(limit, bucket_mb * (1 << 20))
    indices = indices_in(mask)
    nbytes = sum(map(manifest.numels.__getitem__, indices)) * manifest.grad_dtypes[0].itemsize
    return _Rows(manifest, indices, ranks) if 0 < nbytes <= limit else None
