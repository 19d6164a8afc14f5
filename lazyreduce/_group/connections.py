"""All that joins this rank to the others: who has left it, and how to break it off."""

import time
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from . import gloo, queued
from .failure import Failure
from .subgroup import Subgroup


class Connections:
    """Holds its group weakly, so that `destroy_process_group` frees the group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._peers = [rank for rank in range(group.size()) if rank != group.rank()]
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.backend_names = dict(pairs)
        self.subgroups: list[Subgroup] = []  # The private channel, from the bottom up.
        # The device types for which the group's own Gloo backend may have work of ours pending.
        self.borrowed_gloo: set[str] = set()
        self.separate: list[tuple[Any, bool]] = []  # Backends for overlap, and whether it is Gloo.
        self.queued = queued.QueuedTransfers()

    @property
    def group(self) -> Any:
        return self._group()

    @property
    def on_groups_gloo(self) -> set[str]:
        """The device types for which our transfers or messages use the group's own Gloo."""
        has_messages = not self.subgroups and self.backend_names.get("cpu") == "gloo"
        return self.borrowed_gloo | {"cpu"} if has_messages else self.borrowed_gloo

    @property
    def has_separate_nccl(self) -> bool:
        return not all(is_gloo for _, is_gloo in self.separate)

    def departed(self) -> tuple[list[int], Failure | None]:
        """The neighbours that have gone without a word, and the reason of one that gave up."""
        if not self.subgroups:
            return self.closed_in_group(), None
        gone = {rank: text for sub in self.subgroups for rank, text in sub.departed().items()}
        reason = next(filter(None, gone.values()), None)
        silent = [rank for rank, text in gone.items() if not text]
        return silent, Failure.decode(reason) if reason else None

    def closed_in_group(self) -> list[int]:
        """The ranks that the group's own Gloo has lost. It probes them all, which is slow."""
        for device_type in self.on_groups_gloo:
            return gloo.disconnected(_torch.group_backend(self.group, device_type), self._peers)
        return []

    def release_others(self, failure: Failure) -> None:
        """Fails what is pending on Gloo, here and on the peers."""
        for subgroup in self.subgroups:
            subgroup.send_reason(failure.encode())
        if self.subgroups:
            time.sleep(gloo.TICK_SECONDS)  # Closing discards what the network has yet to deliver.
        self.abort_own()
        for device_type in self.on_groups_gloo:
            gloo.abort(_torch.group_backend(self.group, device_type), self._peers)

    def abort_own(self) -> None:
        for subgroup in self.subgroups:
            subgroup.abort()
        for backend in [backend for backend, is_gloo in self.separate if is_gloo]:
            gloo.abort(backend, self._peers)

    def close_separate(self) -> None:
        """Destroying an NCCL backend waits for the other ranks, so it is aborted."""
        backends, self.separate = self.separate, []
        for backend in [backend for backend, is_gloo in backends if not is_gloo]:
            queued.abort_backend(backend)
            gloo.keep_forever(backend)

    def release_device(self, device: torch.device | None) -> None:
        """Aborts a backend such as NCCL, once its work has had time to finish."""
        others = [kind for kind, name in self.backend_names.items() if name != "gloo"]
        if not others:
            return
        try:
            if device is not None:  # A collective of the user's may be stuck there too.
                self.queued.watch(device)
            self.queued.drain()
        finally:
            if "mpi" not in self.backend_names.values():  # Its abort ends the whole job.
                queued.abort(self.group, others[0])
            for backend in [backend for backend, is_gloo in self.separate if not is_gloo]:
                queued.abort_backend(backend)
