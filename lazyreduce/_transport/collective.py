"""The transport over torch.distributed: the same calls for NCCL and for Gloo."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._group import gloo
from .._group.link import Link
from .route import Route


class CollectiveTransport:
    def __init__(self, link: Link) -> None:
        self._link = link

    def start(self, flat: Tensor, route: Route, scale: float) -> Callable[[], None]:
        rank, owner = self._link.rank, route.destination
        # Between two ranks, Gloo's reduce sends half as much again as a copy of the other's term.
        if self._link.size == 2 and flat.is_cpu and route.source is None and owner is not None:
            route = Route(source=1 - owner)
            if owner == rank:
                return self._add_other_term(flat, route, scale)
        if scale != 1 and route.starts_at(rank):
            flat.mul_(scale)  # AVG overflows on Gloo, and PREMUL_SUM has been wrong on NCCL.
        return self._launch(flat, route)

    def _add_other_term(self, flat: Tensor, route: Route, scale: float) -> Callable[[], None]:
        term = torch.empty_like(flat)
        wait = self._launch(term, route)

        def add() -> None:
            wait()
            torch.add(term, flat, alpha=scale, out=flat)

        return add

    def _launch(self, flat: Tensor, route: Route) -> Callable[[], None]:
        backend = self._backend(flat.device.type)
        options: Any
        if route.source is not None:
            launch, options = backend.broadcast, dist.BroadcastOptions()
            options.rootRank = route.source
            flat = flat.view(torch.uint8)  # NCCL lacks some dtypes.
        elif route.destination is not None:
            launch, options = backend.reduce, dist.ReduceOptions()
            options.rootRank = route.destination
        else:
            launch, options = backend.allreduce, dist.AllreduceOptions()
        return self._run(launch, flat, options)

    def _backend(self, device_type: str) -> Any:
        link = self._link
        return link.private if device_type == "cpu" and link.carries_cpu_privately else link.group

    def _run(self, launch: Any, flat: Tensor, options: Any) -> Callable[[], None]:
        link, device_type = self._link, flat.device.type
        if self._backend(device_type) is not link.private:
            if link.backend_names[device_type] != "gloo":
                return self._queue(launch, flat, options)
            link.connections.borrowed_gloo.add(device_type)
        options.timeout = gloo.NEVER
        return partial(link.wait_for_gloo, launch([flat], options))

    def _queue(self, launch: Any, flat: Tensor, options: Any) -> Callable[[], None]:
        """On NCCL the wait only orders the current stream; torch's watchdog keeps the time."""
        link = self._link
        work = link.launch(type(options).__name__, flat, partial(launch, [flat], options))
        await_work = link.connections.queued.add(work, flat.device)

        def wait() -> None:
            try:
                await_work()
            except RuntimeError as error:
                raise link.failure(error) from error

        return wait
