"""The transfers of one step's early buckets, which every rank starts in the same order."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage

from .._comm.communicator import Route, Work
from .forecast import Forecast

# The memory of the buckets whose views have become gradients.
_results: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()


class EarlyTransfers:
    """One step's early all-reduces. A group has one, for the target that it expects to sync next.

    Each rank starts the buckets at its own pace. Every agreement says how many have been started,
    and ranks that lag send zeros for the rest before any other transfer starts.
    """

    started_in_process: ClassVar[int] = 0  # How many buckets have ever started, in all groups.

    def __init__(self, forecast: Forecast) -> None:
        # The forecast may get a new plan while these transfers are still under way.
        self.forecast, self.buckets = forecast, forecast.buckets
        self._communicator = forecast.communicator
        # A weak reference to the overlap that fills the buckets on this rank. Once it is set, no
        # other overlap may fill them, even if that one fails.
        self.sender: Callable[[], Any] | None = None
        # That overlap has sent gradients, and then missed its sync. So no sync reads these sums.
        self.was_abandoned = False
        # For each bucket that has started: its tensor, its members' parts, and its all-reduces.
        self._flats: list[Any] = []
        self._views: list[list[Tensor] | None] = []
        self._works: list[list[Work]] = []
        self._converted = 0  # How many buckets `convert_finished` has dealt with.

    @property
    def started(self) -> int:
        return len(self._works)

    @property
    def is_complete(self) -> bool:
        """Whether all buckets have been started and waited for."""
        return self.started == len(self.buckets) and not any(self._works)

    def start(self, flat: Tensor, views: list[Tensor] | None, scale: float) -> None:
        """Starts the next bucket, without waiting. `views` are its members' parts of `flat`."""
        assert self._communicator is not None
        bucket = self.buckets[self.started]
        real = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        slices = real.split_with_sizes(bucket.slice_numels)
        works = [self._communicator.start(part, Route(), scale) for part in slices]
        self._flats.append(flat)
        self._views.append(views if flat.dtype is bucket.dtype else None)
        self._works.append(works)
        EarlyTransfers.started_in_process += 1

    def catch_up(self, count: int) -> None:
        """Sends zeros until `count` buckets have started, and waits for those."""
        for index, bucket in enumerate(self.buckets[:count]):
            if index == self.started:
                dtype, device = bucket.wire_dtype, bucket.device
                self.start(torch.zeros(bucket.numel, dtype=dtype, device=device), None, 1.0)
            if self.was_abandoned:  # This rank may be out of memory, so it keeps no bucket.
                self._free(index)
        for index in range(count):
            self._wait_for(index)

    def free_if_abandoned(self) -> None:
        """Frees the finished buckets of a backward that has raised. It waits for no rank."""
        for index in range(self.started) if self.was_abandoned else ():
            if self._has_arrived(index):
                self._free(index)

    def has_finished(self) -> bool:
        return all(map(self._has_arrived, range(self.started)))

    def convert_finished(self, after: float) -> None:
        """Converts finished buckets to their gradients' dtype, to free the copy that was sent."""
        for index in range(self._converted, self.started):
            if self._flats[index].dtype is not self.buckets[index].dtype:
                if not self._has_arrived(index):
                    return
                self._wait_for(index)
                self._convert(index, after)
            self._converted = index + 1

    def take_results(self, index: int, after: float, correction: float) -> list[Tensor]:
        """Returns the sums of a bucket's members, times both factors, and lets go of them."""
        bucket, factor = self.buckets[index], after * correction
        if bucket.wire_dtype is not bucket.dtype:
            self._convert(index, after)  # In two steps on all ranks, so that they round alike.
            factor = correction
        flat, views = self._flats[index], self._views[index]
        self._flats[index] = self._views[index] = None
        _results.add(flat.untyped_storage())
        if factor != 1:
            flat.mul_(factor)
        return views or bucket.packing.views(flat)

    def _has_arrived(self, index: int) -> bool:
        return all(work.has_finished() for work in self._works[index])

    def _free(self, index: int) -> None:
        self._wait_for(index)
        self._flats[index] = self._views[index] = None

    def _wait_for(self, index: int) -> None:
        works = self._works[index]
        while works:
            works[-1].wait()
            works.pop()  # A finished work would keep the bucket alive.

    def _convert(self, index: int, after: float) -> None:
        flat, dtype = self._flats[index], self.buckets[index].dtype
        if flat.dtype is not dtype:
            # `after` may be above 1, so it is applied in the wider dtype, where it cannot overflow.
            wide = flat if flat.dtype.itemsize > dtype.itemsize else flat.to(dtype)
            self._flats[index] = (wide if after == 1 else wide.mul_(after)).to(dtype)


def is_early_result(grad: Tensor) -> bool:
    """Whether a gradient lies in a bucket of ours, and not in a flat buffer of the program's."""
    return grad.untyped_storage() in _results
