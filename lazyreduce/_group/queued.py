"""Transfers on a backend such as NCCL, whose `wait` orders a stream and does not block.

The optimizer's step is queued behind them. If a peer is lost, the device stands still until the
communicator is aborted, and then runs that step on undefined gradients.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .background import in_background
from .gloo import TICK_SECONDS

# For the kernels of a healthy backward pass, which the host may be ahead of.
DRAIN_SECONDS = 5.0
_ABORT_SECONDS = 10.0


def is_queueing(backend_name: str) -> bool:
    """Whether a backend is like NCCL. On Gloo and MPI, `wait` blocks until the result is there."""
    return backend_name not in ("gloo", "mpi")


def backends_in_use() -> set[str]:
    """The names of the backends of all this process's groups."""
    configs = map(dist.get_backend_config, _torch.all_groups())
    return {pair.partition(":")[2] for config in configs for pair in config.split(",")}


def current_stream(device: torch.device | None) -> Any:
    """None for a device without streams."""
    if device is None or device.type == "cpu":
        return None
    has_streams = hasattr(getattr(torch, device.type, None), "Stream")
    return torch.accelerator.current_stream(device) if has_streams else None


def launch_in_background(launch: Callable[[], Any], device: torch.device) -> "Future[Any]":
    """Queues a collective behind the caller's current stream, but from another thread."""
    stream = current_stream(device)

    @torch.no_grad()
    def run() -> Any:
        if stream is not None:
            torch.accelerator.set_stream(stream)
        return launch()

    return in_background(run)


def comes_true(condition: Callable[[], bool]) -> bool:
    """Polls a stream or a `Work` for one tick."""
    deadline = time.monotonic() + TICK_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(5e-5)
    return True


class QueuedTransfers:
    """Where it can, it asks a stream and drops the handle, which would keep a tensor alive."""

    def __init__(self) -> None:
        self._not_awaited: set[Any] = set()
        self._last_awaited: dict[torch.device, Any] = {}
        self._streams: set[Any] = set()

    def add(self, work: Any, device: torch.device) -> Callable[[], None]:
        """Returns what to call in place of `work.wait`."""
        self._not_awaited.add(work)

        def await_work() -> None:
            work.wait()
            self._not_awaited.discard(work)
            if self.watch(device) or work.is_completed():
                self._last_awaited.pop(device, None)
            else:
                self._last_awaited[device] = work  # They finish in order.

        return await_work

    def watch(self, device: torch.device) -> bool:
        """From now on, waits for all that is on the device's current stream, if it has one."""
        if (stream := current_stream(device)) is not None:
            self._streams.add(stream)
        return stream is not None

    def have_finished(self) -> bool:
        works = [*self._not_awaited, *self._last_awaited.values()]
        return all(w.is_completed() for w in works) and all(s.query() for s in self._streams)

    def drain(self) -> None:
        """Waits a few seconds at most. Aborting a healthy transfer spoils it on other ranks too."""
        deadline = time.monotonic() + DRAIN_SECONDS
        with contextlib.suppress(RuntimeError):  # The device has failed.
            while not self.have_finished() and time.monotonic() < deadline:
                time.sleep(0.01)


def abort(group: Any, device_type: str) -> None:
    """Frees the device, and spares `destroy_process_group` a wait for the lost ranks."""

    def run() -> None:
        # In torch 2.6 only the backend has the method.
        (group if hasattr(group, "abort") else _torch.group_backend(group, device_type)).abort()

    wait([in_background(run)], _ABORT_SECONDS)


def abort_backend(backend: Any) -> None:
    wait([in_background(lambda: backend.abort())], _ABORT_SECONDS)
