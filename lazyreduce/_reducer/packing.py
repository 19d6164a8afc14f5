"""How a bucket's tensors lie in its flat tensor, and the quickest way to put them there."""

import math
from collections.abc import Sequence
from itertools import groupby, islice

import torch
from torch import Tensor

from .._torch import copy_each, without_view_tracking
from .gradients import is_dense

_LEAST_MEAN_RUN = 8  # With shorter runs, a call for each takes longer than it saves.


class Packing:
    """The places of some tensors, one after another, in a flat tensor. It holds no tensor.

    For a small tensor, calling torch takes longer than the copy. So one call handles a whole *run*
    of neighbours that have the same shape, and the plans sort a bucket's members by shape.
    """

    def __init__(self, shapes: Sequence[torch.Size], strided_like: Sequence[Tensor] = ()) -> None:
        """Members are laid out row-major, or with the strides of the tensors in `strided_like`.

        With equal strides, one kernel copies a whole bucket on an accelerator.
        """
        self._runs = [(len(list(run)), shape) for shape, run in groupby(shapes)]
        self._run_numels = [count * math.prod(shape) for count, shape in self._runs]
        self.numel = sum(self._run_numels)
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
            for (count, shape), part in zip(self._runs, flat.split_with_sizes(self._run_numels)):
                views += part.view(count, *shape).unbind() if count > 1 else [part.view(shape)]
            for n, strides in self._strides.items():
                views[n] = views[n].as_strided(views[n].shape, strides)
        return views

    def pack(self, flat: Tensor, views: list[Tensor], members: list[Tensor]) -> None:
        """Copies all members into `flat`, whose `views` these are."""
        if not (self._packs_by_run and flat.is_cpu and flat.dtype is members[0].dtype):
            copy_each(views, members)  # On the CPU, this makes a call for each tensor.
            return
        rest = iter(members)
        for (count, shape), part in zip(self._runs, flat.split_with_sizes(self._run_numels)):
            run = list(islice(rest, count))
            if shape:
                torch.cat(run, out=part.view(count * shape[0], *shape[1:]))
            else:
                torch.stack(run, out=part)
