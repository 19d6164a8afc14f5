"""Carries out an early plan in a thread of its own, so that backward never waits for a peer."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._comm.background import in_background
from .._comm.nccl import current_stream
from .buckets import BucketRunner
from .gradients import is_dense, is_fit, own_copy
from .inventory import Inventory
from .plan import Plan, Transfer
from .records import indices_in, mask_at, mask_of

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2


class Sender:
    """Every rank sends the whole plan, in order: zeros for what it has not got by `release`."""

    def __init__(
        self,
        inventory: Inventory,
        plan: Plan,
        runner: BucketRunner,
        before: float,
        after: float,
        stream: Any,
    ) -> None:
        """`stream` is the program's, on a device that has streams."""
        self.inventory, self.payload_bytes = inventory, plan.payload_bytes
        self.planned = frozenset(i for transfer in plan.transfers for i in transfer.positions)
        self._link, self._device = runner.group.link, inventory.manifest.accelerator
        self._grads: list[Any] = [None] * len(inventory.parameters)
        self._taken: dict[int, Any] = {}  # On a device, each with the stream that wrote it.
        self._allocated: set[int] = set()  # The results whose memory belongs to the side stream.
        self._changed, self._is_released = threading.Condition(), False
        self._awaited = self._last_taken = -1
        self._stream: Any = None
        self._done = in_background(lambda: self._run(plan, runner, before, after, stream))

    @property
    def taken(self) -> int:
        return mask_at(self._taken)

    def take(self, position: int, grad: Tensor) -> None:
        self._grads[position] = grad
        stream = None if grad.is_cpu else current_stream(self._device)
        with self._changed:
            self._taken[position], self._last_taken = stream, position
            if position == self._awaited:
                self._changed.notify()

    def release(self) -> None:
        with self._changed:
            self._is_released = True
            self._changed.notify()

    @property
    def has_results(self) -> bool:
        return bool(self._grads)

    def ends_within(self, seconds: float) -> bool:
        self.release()
        return bool(wait([self._done], seconds).done)

    def wait_for_thread(self) -> None:
        assert self._link is not None
        self._link.wait_for_future(self._done)

    def wait(self) -> None:
        self.wait_for_thread()
        if self._stream is not None:
            current_stream(self._device).wait_stream(self._stream)

    def in_terms_of(self, inventory: Inventory, mask: int) -> int:
        """The target may have gained or lost parameters since the plan was made."""
        if inventory.keys == self.inventory.keys:
            return mask
        members = {id(self.inventory.parameters[i]) for i in indices_in(mask)}
        return mask_of([id(parameter) in members for parameter in inventory.parameters])

    def add_results(self, taken_anywhere: int) -> None:
        """What no rank had is dropped, and so stays None."""
        self.wait()
        for i in indices_in(taken_anywhere):
            parameter, result = self.inventory.parameters[i], self._grads[i]
            if self._stream is not None and i in self._allocated and not result.is_cpu:
                # Once the program frees it, the side stream could reuse it under queued reads.
                result.record_stream(current_stream(self._device))
            if not is_fit(parameter, result, result.dtype):  # It was converted meanwhile.
                result = own_copy(parameter, result, result.dtype)
            parameter.grad = result if parameter.grad is None else result.add_(parameter.grad)
        self._grads = []

    @torch.no_grad()
    def _run(
        self, plan: Plan, runner: BucketRunner, before: float, after: float, stream: Any
    ) -> None:
        if stream is not None:
            # Waiting for a transfer orders a stream, which must not be that of backward.
            self._stream = runner.staging.side_stream(self._device)
            torch.accelerator.set_stream(self._stream)  # With its device, for this thread alone.
            # The program's collectives go first, since NCCL can deadlock if the ranks run those
            # of two communicators in different orders.
            self._stream.wait_stream(stream)
        manifest = self.inventory.manifest
        runner.move(self._as_ready(plan.transfers), self._grads, before, after, layout=manifest)

    def _as_ready(self, transfers: tuple[Transfer, ...]) -> Iterator[Transfer]:
        for transfer in transfers:
            if not transfer.start:
                with self._changed:
                    # The last to come first, so that backward wakes us once for a bucket.
                    for self._awaited in reversed(transfer.positions):
                        while self._awaited not in self._taken and not self._is_released:
                            self._changed.wait()
                self._make_writable(transfer.positions)
            yield transfer

    def _make_writable(self, positions: tuple[int, ...]) -> None:
        grads, taken = self._grads, [i for i in positions if i in self._taken]
        shared = [i for i in taken if self._shares_memory(i)]
        if self._stream is not None:
            # Only now: memory that the host has let go of may still be read by queued kernels.
            for stream in {self._taken[i] for i in taken} - {None}:
                self._stream.wait_stream(stream)
            for i in [i for i in taken if self._taken[i] is not None]:
                grads[i].record_stream(self._stream)
        for i in shared:
            grads[i] = self._blank(i).copy_(grads[i])
        for i in [i for i in positions if i not in self._taken]:
            grads[i] = self._blank(i).zero_()

    def _shares_memory(self, position: int) -> bool:
        """The node that wrote a gradient holds on to its memory until its hooks have returned."""
        pause = _FIRST_PAUSE
        while True:
            has_moved_on = self._is_released or self._last_taken != position
            if (is_own := _torch.has_own_memory(self._grads[position])) or has_moved_on:
                return not is_own
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _blank(self, position: int) -> Tensor:
        """Laid out as the ranks have agreed, whatever has become of the parameter since."""
        self._allocated.add(position)
        manifest = self.inventory.manifest
        spec, strides = manifest.specs[position], manifest.strides[position]
        if strides and is_dense(torch.empty_strided(spec.shape, strides, device="meta")):
            return torch.empty_strided(
                spec.shape, strides, dtype=spec.grad_dtype, device=spec.device
            )
        return torch.empty(spec.shape, dtype=spec.grad_dtype, device=spec.device)
