"""The transport over the private channel's tree, for CPU tensors in a large group on NCCL."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._group import gloo
from .._group.link import Link
from .route import Route


class TreeTransport:
    """Sums upwards and hands the sum down, whatever the route. It needs no further connection."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def start(self, flat: Tensor, route: Route, scale: float) -> None:
        sends = route.starts_at(self._link.rank)
        if sends and scale != 1:
            flat.mul_(scale)
        if route.source is not None:
            flat = flat.view(torch.uint8)  # Adding zeros to bytes keeps every bit.
            if not sends:
                flat.zero_()
        subgroups = self._link.connections.subgroups
        for subgroup in subgroups:
            if subgroup.place.is_top:
                self._run(subgroup.backend.allreduce, flat, dist.AllreduceOptions())
            else:
                self._run(subgroup.backend.reduce, flat, dist.ReduceOptions())
        for subgroup in reversed(subgroups):
            if not subgroup.place.is_top:
                self._run(subgroup.backend.broadcast, flat, dist.BroadcastOptions())

    def _run(self, launch: Any, flat: Tensor, options: Any) -> None:
        options.timeout = gloo.NEVER  # The root is the leader by default.
        self._link.wait_for_gloo(launch([flat], options))
