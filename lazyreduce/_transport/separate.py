"""Collectives on a backend of our own, for a thread that works beside backward.

The ranks reach a collective of the user's, such as SyncBatchNorm's, at different points of our
plan. On one backend, the two would be paired.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._group import gloo
from .._group.background import in_background
from .._group.group import Group
from .._group.link import Link
from .collective import CollectiveTransport


class SeparateTransport(CollectiveTransport):
    """It raises the backend's own errors. The caller's thread finds out who is to blame."""

    def __init__(self, link: Link, backend: Any, is_gloo: bool) -> None:
        super().__init__(link)
        self._own_backend, self._is_gloo = backend, is_gloo

    def _backend(self, device_type: str) -> Any:
        return self._own_backend

    def _run(self, launch: Any, flat: Tensor, options: Any) -> Callable[[], None]:
        link = self._link
        if not self._is_gloo:
            return link.connections.queued.add(launch([flat], options), flat.device)
        options.timeout = gloo.NEVER
        work = launch([flat], options)

        def wait_for_work() -> None:
            while not gloo.finishes(work):
                if link.failure_reason is not None:
                    raise RuntimeError("the group has failed")

        return wait_for_work


def open_separate(group: Group, device: torch.device) -> SeparateTransport | None:
    """All ranks call it together. None if we cannot make a second backend of the group's kind."""
    link = group.link
    assert link is not None
    name = link.backend_names.get(device.type, "gloo" if link.private is not None else "")
    make: Any = _torch.backend_maker(name, link.ranks, device)
    if not link.connections.subgroups or (name != "gloo" and make is None):
        return None
    store = dist.PrefixStore(group.shared_token(), link.store)

    def connect() -> Any:
        if name == "gloo":
            options = _torch.gloo_options_like(link.connections.subgroups[0].backend)
            _torch.set_gloo_timeout(options, gloo.NEVER)
            return dist.ProcessGroupGloo(store, link.rank, link.size, options)
        backend = make(store, link.rank, link.size, timedelta(seconds=link.default_timeout))
        # NCCL connects at its first collective, which must not fall beside one of the user's.
        backend.allreduce([torch.zeros(1, device=device)], dist.AllreduceOptions()).wait()
        return backend

    backend = link.wait_for_future(in_background(connect))
    link.connections.separate.append((backend, name == "gloo"))
    return SeparateTransport(link, backend, name == "gloo")
