"""How a bucket's tensors lie in its flat tensor, and the quickest way to put them there."""

import math
from collections.abc import Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import copy_each, without_view_tracking
from .gradients import is_dense

_LEAST_MEAN_RUN = 8  # With shorter runs, a call for each takes longer than it saves.


class _Run(NamedTuple):
    """Neighbours in a flat tensor that have the same shape."""

    members: int
    shape: torch.Size
    gap: int  # How many unused elements follow each member.

    def stacked_in(self, part: Tensor) -> Tensor:
        """Views the run's part of the flat tensor with a first dimension for the members."""
        rows = part.view(self.members, -1)[:, : -self.gap] if self.gap else part
        return rows.view(self.members, *self.shape)


class Packing:
    """The places of some tensors, one after another, in a flat tensor. It holds no tensor.

    For a small tensor, calling torch takes longer than the copy. So one call handles a whole run
    of neighbours that have the same shape, and the plans sort a bucket's members by shape.
    """

    def __init__(
        self, shapes: Sequence[torch.Size], strided_like: Sequence[Tensor] = (), alignment: int = 1
    ) -> None:
        """Members are laid out row-major, or with the strides of the tensors in `strided_like`.

        With equal strides, one kernel copies a whole bucket on an accelerator. Each member begins
        at a multiple of `alignment` elements, which may leave gaps.
        """
        self._runs = [
            _Run(len(list(run)), shape, -math.prod(shape) % alignment)
            for shape, run in groupby(shapes)
        ]
        self._run_numels = [count * (math.prod(shape) + gap) for count, shape, gap in self._runs]
        self.numel, self.has_gaps = sum(self._run_numels), any(run.gap for run in self._runs)
        self._strides = {
            n: member.stride()
            for n, member in enumerate(strided_like)
            if not member.is_contiguous() and is_dense(member)
        }
        has_long_runs = len(shapes) >= _LEAST_MEAN_RUN * len(self._runs)
        self._packs_by_run = has_long_runs and not self._strides

    def views(self, flat: Tensor) -> list[Tensor]:
        """Returns each member's part of `flat`.

        Autograd does not track them as views, so each has its own version, and can be a `.grad`.
        """
        views: list[Tensor] = []
        with without_view_tracking():
            for run, part in zip(self._runs, flat.split_with_sizes(self._run_numels)):
                is_whole = run.members == 1 and not run.gap
                views += [part.view(run.shape)] if is_whole else run.stacked_in(part).unbind()
            for n, strides in self._strides.items():
                views[n] = views[n].as_strided(views[n].shape, strides)
        return views

    def pack(self, flat: Tensor, views: list[Tensor], members: list[Tensor]) -> None:
        """Copies all members into `flat`, whose `views` these are. The gaps stay as they are."""
        if not (self._packs_by_run and flat.is_cpu and flat.dtype is members[0].dtype):
            copy_each(views, members)  # On the CPU, this makes a call for each tensor.
            return
        rest = iter(members)
        for run, part in zip(self._runs, flat.split_with_sizes(self._run_numels)):
            tensors, shape = list(islice(rest, run.members)), run.shape
            if shape and not run.gap:
                torch.cat(tensors, out=part.view(run.members * shape[0], *shape[1:]))
            else:
                torch.stack(tensors, out=run.stacked_in(part))
