"""Starts collectives, and hands out the `Work` with which to wait for them.

This is the only module that launches a collective on a backend of torch's. The program's process
group, each Gloo group of the private channel, and overlap's second backend get a `Communicator`.
"""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from . import gloo, nccl
from .background import comes_true, finishes
from .failure import Watchdog


class Route(NamedTuple):
    """Where a tensor travels, in group ranks.

    Without a source, all ranks' tensors are summed. Without a destination, all get the result.
    """

    source: int | None = None
    destination: int | None = None

    def starts_at(self, rank: int) -> bool:
        return self.source is None or self.source == rank

    def ends_at(self, rank: int) -> bool:
        return self.destination is None or self.destination == rank


class Work:
    """An operation that has been started. Leave its tensors alone until `wait` has returned."""

    def __init__(self, finish: Callable[[], Any] | None, handle: Any = None) -> None:
        """`handle` is the backend's own object for the operation."""
        self._finish, self._handle = finish, handle
        self.lent: Tensor | None = None  # The backend's tensor, which `wait` leaves without memory.

    def has_finished(self) -> bool:
        """Returns whether the operation has ended, well or badly. It does not wait."""
        return self._handle is None or bool(self._handle.is_completed())

    def wait(self) -> None:
        """Makes the result ready for use, or raises PeerError. A later call does nothing.

        On NCCL this orders the current stream, and does not block the host. It may be called from
        another thread than the one that started the operation, but by one thread at a time.
        """
        if self._finish is not None:
            self._finish()
            if self.lent is not None:
                self.lent.set_()  # type: ignore[call-overload]
            self._finish = self._handle = self.lent = None


FINISHED = Work(None)  # What a transport returns if the result is there already.


class Transport(Protocol):
    """A way to move flat tensors: a `Communicator`, the tree, or shared memory."""

    def start(self, flat: Tensor, route: Route, scale: float) -> Work:
        """Sends `scale * flat` along `route`, in place. All destinations get the same bits.

        Every rank must start the same transfers in the same order. On a rank that is no
        destination, `flat` is undefined afterwards.
        """


class Communicator:
    """Launches collectives on one backend. Ranks are counted as that backend counts them.

    Starting an operation waits for no other rank, except where NCCL itself does: while it connects.
    The backend is held weakly, so a communicator in an old traceback keeps no connection open.
    """

    def __init__(
        self, backend: Any, watchdog: Watchdog, queued: nccl.QueuedWork | None = None
    ) -> None:
        """`queued` tracks the backend's unfinished collectives. Pass None if it is Gloo."""
        self._backend, self._watchdog, self._queued = weakref.ref(backend), watchdog, queued
        self.rank, self.size = backend.rank(), backend.size()
        self.is_gloo = queued is None
        # The method, device and power of two of the size, for each launch that NCCL has connected.
        self._kinds_launched: set[tuple[str, torch.device, int]] = set()

    def start(self, flat: Tensor, route: Route, scale: float) -> Work:
        """See `Transport.start`."""
        source, destination = route
        if scale != 1 and source in (None, self.rank):
            # The backend cannot scale for us: AVG overflows on Gloo, and PREMUL_SUM has given wrong
            # results on NCCL.
            flat.mul_(scale)
        if source is not None:
            return self.broadcast(flat, source)
        return self.all_reduce(flat) if destination is None else self.reduce(flat, destination)

    def all_reduce(self, flat: Tensor) -> Work:
        options = _options(dist.AllreduceOptions, self.is_gloo)
        return self._launch_in_place("allreduce", flat, options)

    def reduce(self, flat: Tensor, root: int) -> Work:
        options = _options(dist.ReduceOptions, self.is_gloo, root)
        return self._launch_in_place("reduce", flat, options)

    def broadcast(self, flat: Tensor, root: int) -> Work:
        flat = flat.view(torch.uint8)  # NCCL lacks some dtypes.
        options = _options(dist.BroadcastOptions, self.is_gloo, root)
        return self._launch_in_place("broadcast", flat, options)

    def all_to_all(self, received: Tensor, sent: Tensor) -> Work:
        """Sends each rank its part of `sent`. Both tensors have an equal part for each rank."""
        options = _options(dist.AllToAllOptions, self.is_gloo)
        return self._launch("alltoall_base", sent, received, sent, [], [], options)

    def scatter_from_first(self, received: Tensor, sent: Tensor) -> Work:
        """Gives every rank a copy of what the first rank has in `sent`."""
        parts = [[sent] * self.size] if self.rank == 0 else []
        options = _options(dist.ScatterOptions, self.is_gloo, 0)
        return self._launch("scatter", received, [received], parts, options)

    def gather_to_first(self, received: list[Tensor], sent: Tensor) -> Work:
        """Gathers `sent` into the first rank's `received`. The other ranks pass an empty list.

        The wait blocks the host, on NCCL too.
        """
        parts = [received] if received else []
        options = _options(dist.GatherOptions, self.is_gloo, 0)
        return self._launch("gather", sent, parts, [sent], options, blocks_host=True)

    def all_gather(self, received: list[Tensor], sent: Tensor) -> Work:
        """Gathers `sent` into every rank's `received`.

        The wait blocks the host, on NCCL too. On Gloo, `all_to_all` takes fewer round trips.
        """
        return self._launch("allgather", sent, [received], [sent], blocks_host=True)

    def connect_for(self, numels: list[int], dtype: torch.dtype, device: torch.device) -> None:
        """Has NCCL connect for all-reduces of these sizes, so that starting one will not wait.

        Every rank must call this.
        """
        for numel in () if self.is_gloo else numels:
            kind = "allreduce", device, (numel * dtype.itemsize).bit_length()
            if kind not in self._kinds_launched:
                self.all_reduce(torch.zeros(numel, dtype=dtype, device=device)).wait()

    def wait_for_device(self) -> None:
        """Waits for the queued collectives, before a copy between the host and the device.

        That copy would wait for them too, but with no timeout and no way to interrupt it.
        """
        if self._queued is not None:
            self._watchdog.wait(partial(comes_true, self._queued.has_finished))

    def _launch_in_place(self, method: str, flat: Tensor, options: Any) -> Work:
        """Lends the backend a tensor of its own on the memory of `flat`, until the wait.

        A backend may keep its tensor for a while after the wait, as Gloo's thread does. That would
        delay freeing the memory, and overlap would take it for an alias that the program holds.
        """
        lent = flat.data
        work = self._launch(method, lent, [lent], options)
        work.lent = lent
        return work

    def _launch(
        self, method: str, tensor: Tensor, *arguments: Any, blocks_host: bool = False
    ) -> Work:
        """Calls a method of the backend. `tensor` tells the collective's device and size."""
        launch, wait = getattr(self._backend(), method), self._watchdog.wait
        if self._queued is None:
            handle = launch(*arguments)
            return Work(partial(wait, partial(gloo.finishes, handle)), handle)
        handle = self._launch_on_nccl(method, tensor, partial(launch, *arguments))
        if blocks_host:
            return Work(
                partial(wait, partial(comes_true, handle.is_completed), handle.wait), handle
            )
        self._queued.add(handle)
        return Work(partial(self._order_stream_after, handle, tensor.device, self._queued), handle)

    def _launch_on_nccl(self, method: str, tensor: Tensor, launch: Callable[[], Any]) -> Any:
        """Calls `launch`, and returns NCCL's handle.

        NCCL builds its communicator in the first launch, and connects each algorithm when an
        operation or a size first calls for it. Both block with no deadline. So the first launch of
        an operation at each power of two runs in a thread, while this one watches the other ranks.
        """
        kind = method, tensor.device, tensor.nbytes.bit_length()
        try:
            if kind in self._kinds_launched:
                return launch()
            future = nccl.launch_in_background(launch, tensor.device)
            self._watchdog.wait(partial(finishes, future))
            self._kinds_launched.add(kind)
            return future.result()
        except dist.DistError as error:  # Any other error is this rank's own fault.
            self._watchdog.blame(error)

    def _order_stream_after(
        self, handle: Any, device: torch.device, queued: nccl.QueuedWork
    ) -> None:
        """Makes the current stream wait for a collective.

        The host does not wait here, so it is torch's NCCL watchdog that keeps the timeout.
        """
        try:
            handle.wait()
            queued.note_awaited(handle, device)
        except RuntimeError as error:
            self._watchdog.blame(error)


@functools.cache
def _options(kind: type, is_gloo: bool, root: int | None = None) -> Any:
    """Returns a collective's options. Backends only read them, so one object serves every call."""
    options = kind()
    if root is not None:
        options.rootRank = root
    if is_gloo:
        options.timeout = gloo.NEVER
    return options
