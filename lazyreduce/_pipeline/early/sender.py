"""Carries out an early plan in a thread of its own, so that backward never waits for a peer."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

import torch

from ... import _torch
from ..._errors import PeerError
from ..._group import gloo
from ..._group.background import in_background
from ..._group.queued import has_streams
from ..collect.gradients import blank_gradient, own_copy
from ..collect.inventory import Inventory
from ..masks import indices_in, mask_at, mask_of
from ..pack.buckets import BucketRunner
from ..plan import Plan, Transfer

# The node that wrote a gradient holds a second reference to its memory until its hooks return.
_PAUSES = (0, 1e-4, 1e-3)
_ALREADY_REDUCED = (
    "The overlap had already reduced some gradients, so zero them before the next backward."
)


class Sender:
    """Every rank sends the whole plan, in order: zeros for what it has not got by `release`."""

    def __init__(
        self, inventory: Inventory, plan: Plan, runner: BucketRunner, before: float, after: float
    ) -> None:
        self.inventory, self.payload_bytes = inventory, plan.payload_bytes
        self.planned = frozenset(i for transfer in plan.transfers for i in transfer.positions)
        self._link, self._device = runner.group.link, inventory.manifest.accelerator
        self._grads: list[Any] = [None] * len(inventory.parameters)
        self._taken: dict[int, Any] = {}  # On a device, each with the event of its write.
        self._changed, self._is_released = threading.Condition(), False
        self._awaited: int | None = None
        self._stream: Any = None
        self._began = self._event()
        self._done = in_background(lambda: self._run(plan, runner, before, after))

    @property
    def taken(self) -> int:
        return mask_at(self._taken)

    def take(self, position: int) -> None:
        parameter = self.inventory.parameters[position]
        self._grads[position], parameter.grad = parameter.grad, None
        event = None if parameter.is_cpu else self._event()
        with self._changed:
            self._taken[position] = event
            if position == self._awaited:
                self._changed.notify()

    def release(self) -> None:
        with self._changed:
            self._is_released = True
            self._changed.notify()

    @property
    def has_results(self) -> bool:
        return bool(self._grads)

    @property
    def is_collecting(self) -> bool:
        return not self._is_released

    def wait(self) -> None:
        def is_done() -> bool:
            if wait([self._done], gloo.TICK_SECONDS).not_done:
                return False
            self._done.result()
            return True

        assert self._link is not None
        self._link.wait(is_done)
        if self._stream is not None:
            torch.accelerator.current_stream(self._device).wait_stream(self._stream)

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
            parameter.grad = result if parameter.grad is None else result.add_(parameter.grad)
        self._grads = []

    def _event(self) -> Any:
        if self._device is None or not has_streams(self._device):
            return None
        return torch.accelerator.current_stream(self._device).record_event()

    @torch.no_grad()
    def _run(self, plan: Plan, runner: BucketRunner, before: float, after: float) -> None:
        if self._began is not None:
            # Waiting for a transfer orders a stream, which must not be that of backward.
            self._stream = runner.staging.side_stream(self._device)
            torch.accelerator.set_stream(self._stream)  # With its device, for this thread alone.
            self._stream.wait_event(self._began)
        manifest = self.inventory.manifest
        runner.move(self._as_ready(plan.transfers), self._grads, before, after, layout=manifest)

    def _as_ready(self, transfers: tuple[Transfer, ...]) -> Iterator[Transfer]:
        for transfer in transfers:
            for position in () if transfer.start else transfer.positions:
                with self._changed:
                    self._awaited = position
                    while position not in self._taken and not self._is_released:
                        self._changed.wait()
                self._make_writable(position)
            yield transfer

    def _make_writable(self, position: int) -> None:
        parameter, grad = self.inventory.parameters[position], self._grads[position]
        dtype = self.inventory.manifest.grad_dtypes[position]
        if grad is None:
            self._grads[position] = blank_gradient(parameter, dtype).zero_()
            return
        if (written := self._taken[position]) is not None:
            self._stream.wait_event(written)
            grad.record_stream(self._stream)
        for pause in _PAUSES:
            if pause:
                time.sleep(pause)
            if _torch.has_own_memory(grad):
                return
        self._grads[position] = own_copy(parameter, grad, dtype)


@contextlib.contextmanager
def restoring_on_error(sender: Sender | None) -> Iterator[None]:
    """Around the sync that ends an overlap. What was taken comes back, though reduced."""
    try:
        yield
    except Exception as error:
        if sender is not None and sender.has_results and not isinstance(error, PeerError):
            sender.add_results(mask_at(sender.planned))
            error.args = (f"{error}\n{_ALREADY_REDUCED}",)
        raise
