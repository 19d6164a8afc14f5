"""Joins the process group that a launcher such as torchrun describes."""

import atexit
import contextlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from .._errors import PeerError
from .._group.rendezvous import fresh_store
from .._options import parse
from .._pipeline.call import call
from .._pipeline.state import state_of


def init(backend: str | None = None, timeout: float | timedelta | None = None) -> torch.device:
    """Joins the launcher's process group, if there is one, and returns this rank's device.

    The backend is NCCL if every rank has a GPU of its own, and otherwise Gloo. `timeout`, in
    seconds, becomes the group's. It is safe to call twice, or without a launcher.
    """
    seconds = parse({"timeout": timeout}).timeout
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device("cpu")
    if gpus:
        local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        device = torch.device("cuda", local_rank % gpus)
        torch.cuda.set_device(device)
    if dist.is_initialized() or not _is_launched():
        return device

    if backend is None:
        gpu_each = 0 < int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus
        backend = "nccl" if gpu_each and dist.is_nccl_available() else "gloo"
    limit = timedelta(seconds=seconds) if seconds else None
    store, rank, size = fresh_store(limit or dist.default_pg_timeout)
    dist.init_process_group(backend, timeout=limit, store=store, rank=rank, world_size=size)
    atexit.register(_leave, os.getpid())
    # All ranks are here now. From here on, one that is missing can say where it is.
    with call("init", {}) as session:
        session.group.exchange(None)
    return device


def _is_launched() -> bool:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return True
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise RuntimeError(
            "WORLD_SIZE is set but RANK is not. Start the script with torchrun, or set RANK, "
            "MASTER_ADDR and MASTER_PORT as well."
        )
    return False


def _leave(owner: int) -> None:
    """Not after a failure: NCCL could wait there for ranks that will never come."""
    if os.getpid() == owner and dist.is_initialized() and not hasattr(sys, "last_value"):
        with contextlib.suppress(PeerError):
            state_of(None).group.begin()  # Raises if the group is unusable.
            dist.destroy_process_group()
