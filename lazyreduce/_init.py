"""Joins the process group that a launcher such as torchrun, srun or mpirun describes.

`init` also registers an exit handler, which ends all process groups when the interpreter exits.
"""

import atexit
import os
import socket
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from ._comm.link import end_all_groups, has_uncaught_exception
from ._errors import PeerError, logger
from ._launch import devices, launchers
from ._launch.devices import Resources, can_use, index_for
from ._launch.rendezvous import create_group, meet
from ._options import parse
from ._reducer.state import all_states, call, state_of
from ._reducer.values import add_across_ranks

# If the launcher gives no local rank, `init` exports one of its own, which need not be the index of
# the rank's GPU. This maps that local rank to the GPU, so that a later call does not switch GPUs.
_gpu_by_own_local_rank: dict[int, int] = {}


def init(backend: str | None = None, timeout: float | timedelta | None = None) -> torch.device:
    """Joins the launcher's process group, if there is one, and returns this rank's device.

    The ranks choose the backend together: NCCL if each has a GPU of its own, and otherwise Gloo.
    `timeout`, in seconds, becomes the group's. It is safe to call twice, or without a launcher.
    """
    seconds = parse({"timeout": timeout}).timeout
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name such as 'gloo', or None, not {backend!r}.")
    if dist.is_initialized():
        return _device_without_joining()
    if (launch := launchers.find_launch()) is None:
        if launchers.has_unjoined_tasks():
            logger.warning("WORLD_SIZE is 1, so this task runs alone. Unset it to join the others.")
        return _device_without_joining()

    device, advice = _join(launch, backend, timedelta(seconds=seconds) if seconds else None)
    state_of(None)  # Exit handlers run in reverse order, and `_leave` needs this state still open.
    atexit.register(_leave, os.getpid(), device)
    # Connect while all ranks are here. That starts the heartbeats, so that a rank that is missing
    # from a later call can say where it is.
    with call("init", {}, if_lost=advice) as state:
        state.group.exchange(None)
        if state.group.uses_nccl_for(device):
            # NCCL connects now, under our watch, and not in the program's first collective.
            add_across_ranks(state, torch.zeros(1, device=device), "collective")
    return device


def _device_without_joining() -> torch.device:
    gpus = devices.visible_gpus()
    if gpus is None or (dist.is_initialized() and not can_use(gpus, dist.get_backend_config())):
        return torch.device("cpu")
    local_rank = launchers.local_rank()
    if local_rank in _gpu_by_own_local_rank:
        return devices.select(gpus, _gpu_by_own_local_rank[local_rank])
    return devices.select(gpus, index_for(gpus, local_rank))


def _join(
    launch: launchers.Launch, backend: str | None, timeout: timedelta | None
) -> tuple[torch.device, str | None]:
    """Returns this rank's device, and advice for the case that the backend cannot connect."""
    if launch.address:
        _export(MASTER_ADDR=launch.address[0], MASTER_PORT=launch.address[1])
    gpus, local_rank = devices.visible_gpus(), launch.local_rank
    if gpus and local_rank in _gpu_by_own_local_rank:  # An earlier group has been destroyed.
        gpus, local_rank = replace(gpus, current=_gpu_by_own_local_rank[local_rank]), None
    asked, host_id = backend.lower() if backend else None, os.environ.get("NCCL_HOSTID")
    mine = Resources(socket.gethostname(), local_rank, gpus, asked, host_id)
    store, placement = meet(launch, mine, timeout or dist.default_pg_timeout)
    if placement.warning:
        logger.warning(placement.warning)
    if launch.address:  # torch, scripts and frameworks read what torchrun would have set.
        _export(LOCAL_RANK=placement.local_rank, LOCAL_WORLD_SIZE=placement.local_size)
        if local_rank is None and placement.gpu is not None:
            _gpu_by_own_local_rank[placement.local_rank] = placement.gpu
    device = create_group(store, launch, placement, gpus, timeout)
    if launch.address:
        _export(RANK=launch.rank, WORLD_SIZE=launch.size)
    return device, placement.advice


def _export(**variables: object) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})


def _leave(owner: int, device: torch.device) -> None:
    """Ends all groups at exit, but only in the process `owner`: a fork inherits this handler."""
    if os.getpid() != owner or not dist.is_initialized():
        return
    failed = has_uncaught_exception()
    try:
        state_of(None).group.begin()
    except PeerError:
        failed = True
    links = [state.group.link for state in all_states() if state.group.link]
    end_all_groups(device, links, failed=failed)
