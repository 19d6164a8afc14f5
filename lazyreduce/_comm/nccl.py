"""Launches, tracks and aborts NCCL's work. "NCCL" means any backend that queues work on a device.

On such a backend, `wait` orders a stream and does not block the host, so the optimizer's step is
queued behind the collective. If a peer is lost, the device stands still until the backend is
aborted, and then runs that step on undefined gradients.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .background import comes_true, finishes, in_background
from .heartbeat import Heartbeat

# Before an abort, how long the device gets to finish the kernels that the host has queued. In a
# healthy job they may wait for slower ranks. After a failure, those ranks may never come.
EXIT_DRAIN_SECONDS = 60.0
FAILURE_DRAIN_SECONDS = 5.0
# Even an abort can wait for the host's other ranks, or for a CUDA graph to be freed.
ABORT_SECONDS = 10.0
# At exit, how long a rank waits for slower ranks, which may be busy saving a model.
EXIT_WAIT_SECONDS = 60.0
# At exit, how long a rank still lets its data flow once another rank, or the store, has gone.
EXIT_LINGER_SECONDS = 5.0


def is_like_nccl(backend_name: str) -> bool:
    """Returns whether a backend queues its work. Gloo and MPI block until the result is there."""
    return backend_name not in ("gloo", "mpi")


def backend_names_of(group: dist.ProcessGroup) -> dict[str, str]:
    """Names the group's backend for each device type, such as {"cuda": "nccl"}."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def backends_in_use() -> set[str]:
    """Returns the names of the backends of all process groups in this process."""
    return {name for group in _torch.all_groups() for name in backend_names_of(group).values()}


def current_stream(device: torch.device | None) -> Any:
    """Returns the device's current stream, or None if it has no streams."""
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


def abort_in_background(abort: Callable[[], Any]) -> None:
    """Calls a function that aborts NCCL, and leaves it behind if it blocks."""
    finishes(in_background(abort), ABORT_SECONDS)


class QueuedWork:
    """Tracks the collectives that the host has queued, and the device may not have finished.

    A collective's handle keeps its tensor alive. So once a stream has been made to wait for the
    collective, we drop the handle and ask that stream instead.
    """

    def __init__(self) -> None:
        self._not_awaited: set[Any] = set()
        self._last_awaited: dict[torch.device, Any] = {}  # For devices that have no streams.
        self._streams: set[Any] = set()

    def add(self, handle: Any) -> None:
        self._not_awaited.add(handle)

    def note_awaited(self, handle: Any, device: torch.device) -> None:
        """Stops holding a handle. Call it after `handle.wait()`, with the same stream current."""
        if self.add_current_stream(device) or handle.is_completed():
            self._last_awaited.pop(device, None)
        else:
            self._last_awaited[device] = handle  # A device finishes its collectives in order.
        self._not_awaited.discard(handle)

    def add_current_stream(self, device: torch.device | None) -> bool:
        """Tracks all work on the device's current stream. Returns whether it has one."""
        if (stream := current_stream(device)) is not None:
            self._streams.add(stream)
        return stream is not None

    def has_finished(self) -> bool:
        # These are copies, since another thread may be queueing more.
        handles, streams = [*self._not_awaited, *self._last_awaited.values()], [*self._streams]
        return all(h.is_completed() for h in handles) and all(s.query() for s in streams)

    def drain(self, seconds: float, device: torch.device | None = None) -> bool:
        """Waits for the work, and for `device`'s current stream. False if the time ran out.

        Call it before an abort: aborting a healthy collective corrupts it on the other ranks too.
        """
        with contextlib.suppress(RuntimeError):  # The device has failed, so nothing more will run.
            self.add_current_stream(device)
            return comes_true(self.has_finished, seconds, pause=0.01)
        return True


class ExitBarrier:
    """Keeps a rank that exits from aborting NCCL while the other ranks still need its data.

    An idle stream does not mean that all was delivered. Between hosts, a thread of NCCL's goes on
    sending after the kernel has ended, and an abort drops the rest. So each rank says in the store
    when its own work has ended, and aborts only once all have said so.
    """

    def __init__(self, heartbeat: Heartbeat, prefix: str, rank: int, size: int) -> None:
        """`prefix` is a part of the store that no earlier group has used."""
        self._heartbeat, self._store = heartbeat, heartbeat.store
        self._prefix, self._rank, self._size = prefix, rank, size
        self.has_arrived = False

    def arrive(self) -> None:
        """Says that this rank's device has finished, and that the rank makes no further call."""

        def post(store: dist.Store) -> None:
            store.compare_set(f"{self._prefix}/first-ended", "", str(self._rank))
            store.add(f"{self._prefix}/ended", 1)

        if not self.has_arrived:
            self.has_arrived = True
            self._store.ask(post)

    def first_to_arrive(self) -> list[int]:
        """Returns the group rank that arrived first, if any. That rank makes no further call."""
        rank = self._store.read(f"{self._prefix}/first-ended")
        return [int(rank)] if rank else []

    def wait(self, has_lost_a_rank: Callable[[], bool], may_host_store: bool) -> None:
        """Returns when all ranks have arrived, or one has given up, or the time is up."""
        all_arrived = self._reaches("ended", self._size, EXIT_WAIT_SECONDS, has_lost_a_rank)
        if not may_host_store:
            self._add("left", 1)
        elif all_arrived:
            # Keep the store up until the others have left. If it ended first, torch would log a
            # stack trace on each rank that still asks it.
            self._reaches("left", self._size - 1, EXIT_LINGER_SECONDS, has_lost_a_rank)

    def _add(self, counter: str, amount: int) -> int | None:
        return self._store.add(f"{self._prefix}/{counter}", amount)

    def _reaches(
        self, counter: str, total: int, seconds: float, has_lost_a_rank: Callable[[], bool]
    ) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.005
        while (count := self._add(counter, 0)) != total:
            if count is None or has_lost_a_rank():
                deadline = min(deadline, time.monotonic() + EXIT_LINGER_SECONDS)
            if time.monotonic() >= deadline or self._heartbeat.announced_failure():
                return False
            time.sleep(pause)
            pause = min(2 * pause, self._heartbeat.roll_call_seconds / 2)
        return True
