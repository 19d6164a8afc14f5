"""Joins the process group that a launcher such as torchrun, srun or mpirun describes.

The ranks first meet in the launcher's store, and choose their backend and GPUs there. Their group
gets a part of the store that no earlier group has used: torchrun keeps its store through a restart,
and Gloo would connect to the addresses left there.

`init` also registers an exit handler, which ends all process groups when the interpreter exits.
"""

import atexit
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ._comm import failure, nccl
from ._comm.background import finishes, in_background, reserve_threads_for_exit
from ._comm.handshake import Handshake
from ._comm.link import end_all_groups, has_uncaught_exception
from ._errors import MismatchError, PeerError, logger, name_ranks, shorten
from ._launch import devices, launchers
from ._launch.devices import Gpus, Placement, Resources, can_use, index_for, place
from ._launch.launchers import Launch
from ._options import parse
from ._reducer.state import all_states, call, state_of
from ._reducer.values import add_across_ranks

_STORE_SECONDS = 5.0  # How long the store gets to say which ranks are absent.
_REFUSALS = {error.__name__: error for error in (MismatchError, ValueError)}

_has_met = False  # Whether this process has met the other ranks before, for an earlier group.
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
            # Make NCCL connect now, where the watchdog finds a lost rank. In the program's first
            # collective, that would hang.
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
    launch: Launch, backend: str | None, timeout: timedelta | None
) -> tuple[torch.device, str | None]:
    """Returns this rank's device, and advice for the case that the backend cannot connect."""
    if launch.address:
        _export(MASTER_ADDR=launch.address[0], MASTER_PORT=launch.address[1])
    gpus, local_rank = devices.visible_gpus(), launch.local_rank
    if gpus and local_rank in _gpu_by_own_local_rank:  # An earlier group has been destroyed.
        gpus, local_rank = replace(gpus, current=_gpu_by_own_local_rank[local_rank]), None
    asked, host_id = backend.lower() if backend else None, os.environ.get("NCCL_HOSTID")
    mine = Resources(socket.gethostname(), local_rank, gpus, asked, host_id)
    store, placement = _meet(launch, mine, timeout or dist.default_pg_timeout)
    if placement.warning:
        logger.warning(placement.warning)
    if launch.address:  # torch, scripts and frameworks read what torchrun would have set.
        _export(LOCAL_RANK=placement.local_rank, LOCAL_WORLD_SIZE=placement.local_size)
        if local_rank is None and placement.gpu is not None:
            _gpu_by_own_local_rank[placement.local_rank] = placement.gpu
    device = _create_group(store, launch, placement, gpus, timeout)
    if launch.address:
        _export(RANK=launch.rank, WORLD_SIZE=launch.size)
    return device, placement.advice


def _export(**variables: object) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})


def _create_group(
    store: dist.Store,
    launch: Launch,
    placement: Placement,
    gpus: Gpus | None,
    timeout: timedelta | None,
) -> torch.device:
    """Selects this rank's device, which it returns, and creates torch's default group."""
    device = devices.select(gpus, placement.gpu)
    create = partial(
        dist.init_process_group,
        placement.backend,
        timeout=timeout,
        store=store,
        rank=launch.rank,
        world_size=launch.size,
        device_id=device if placement.binds_gpu else None,
    )
    if not nccl.is_like_nccl(placement.backend):
        create()
        return device

    def select_and_create() -> None:
        devices.select(gpus, placement.gpu)  # Each thread has a current GPU of its own.
        create()

    reserve_threads_for_exit()
    # With `device_id`, and always from torch 2.15, NCCL connects here, and keeps to no deadline.
    created = in_background(select_and_create)
    limit = timeout or dist.default_pg_timeout
    advice = f"\n{placement.advice}" if placement.advice else ""

    def log_wait() -> None:
        logger.warning("rank %d is waiting for %s to connect.", launch.rank, placement.backend)

    if not _finishes_in_time(created, limit, log_wait):
        raise PeerError(
            f"timed out after {limit.total_seconds():g} s of waiting for {placement.backend} to "
            "connect. A rank may have died; if none has, NCCL_DEBUG=INFO shows where it waits. "
            f"Restart the job.{advice}"
        )
    if error := created.exception():
        error.args = (f"{error}{advice}",) if advice else error.args
        raise error
    return device


def _finishes_in_time(
    future: "Future[Any]", timeout: timedelta, log_wait: Callable[[], None]
) -> bool:
    """Waits, and logs now and then. There is no process group yet, and so no watchdog."""
    deadline = time.monotonic() + timeout.total_seconds()
    while not finishes(future, min(failure.LOG_EVERY_SECONDS, deadline - time.monotonic())):
        if time.monotonic() >= deadline:
            return False
        log_wait()
    return True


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


# The rendezvous, before there is a process group


def _meet(launch: Launch, mine: Resources, timeout: timedelta) -> tuple[dist.Store, Placement]:
    """Waits for all ranks. Returns a store for the process group, and this rank's placement.

    If the ranks cannot be placed, each raises the same error.
    """
    global _has_met
    met = None
    if _has_met:
        # We may reach the store of the last group just before rank 0 destroys it. Then try again.
        with contextlib.suppress(dist.DistNetworkError):
            met = _meet_once(launch, mine, timeout)
    store, answer = met or _meet_once(launch, mine, timeout)
    _has_met = True
    if "error" in answer:
        raise _REFUSALS[answer["error"]](answer["message"])
    return store, Placement(**answer)


def _meet_once(
    launch: Launch, mine: Resources, timeout: timedelta
) -> tuple[dist.Store, dict[str, Any]]:
    store = _open_store(launch.rank, timeout)
    if launch.size == 1:
        return store, _answers([mine])[0]
    rendezvous = _Rendezvous(dist.PrefixStore(f"lazyreduce-init{launch.job}", store), launch)
    result = in_background(lambda: rendezvous.join(mine))

    def log_wait() -> None:
        absent = _name_absent(rendezvous)
        logger.warning("rank %d is waiting for %s to call lazyreduce.init.", launch.rank, absent)

    try:
        if not _finishes_in_time(result, timeout, log_wait):
            raise PeerError(
                f"timed out after {timeout.total_seconds():g} s of waiting for "
                f"{_name_absent(rendezvous)} to join. Call lazyreduce.init on every rank, or raise "
                "its timeout=."
            )
    finally:
        rendezvous.cancelled.set()
    return result.result()


def _open_store(rank: int, timeout: timedelta) -> dist.Store:
    try:
        # Given the true size, the store's host would wait here, and never say for whom.
        store, _, _ = next(dist.rendezvous("env://", rank, world_size=1, timeout=timeout))
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise type(error)(
            f"rank {rank} could not open the store at {address}: {shorten(str(error))}\n"
            "Set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a port that is free there."
        ) from None
    store.set_timeout(timeout)
    return store


class _Rendezvous:
    """Each rank reports its resources, and rank 0 answers with a placement or an error.

    Only rank 0 reads all reports, so the traffic of the others does not grow with the job.
    """

    def __init__(self, store: dist.Store, launch: Launch) -> None:
        self._store, self._rank, self._size = store, launch.rank, launch.size
        self.cancelled = threading.Event()
        self._handshake = Handshake(store, self._rank, self._size, self.cancelled)
        self._fresh: dist.Store | None = None

    def join(self, mine: Resources) -> tuple[dist.Store, dict[str, Any]]:
        """Waits for all ranks, and returns the group's store and this rank's answer.

        It blocks, so run it in the background. Setting `cancelled` makes it raise.
        """
        store: Any = dist.PrefixStore(self._handshake.fresh_prefix(), self._store)
        self._fresh = store
        store.set(f"resources/{self._rank}", json.dumps(asdict(mine)))
        store.add("reported", 1)
        if self._rank == 0:
            self._handshake.poll(lambda: store.add("reported", 0) == self._size)
            reports = store.multi_get([f"resources/{rank}" for rank in range(self._size)])
            answers = _answers([_decode(report) for report in reports])
            keys = [f"answer/{rank}" for rank in range(self._size)]
            store.multi_set(keys, [json.dumps(answer) for answer in answers])
        self._handshake.poll(lambda: store.check([f"answer/{self._rank}"]))
        answer = json.loads(store.get(f"answer/{self._rank}"))
        if "error" in answer:
            self._let_all_read(store)
        return dist.PrefixStore("group", store), answer

    def absent(self) -> list[int]:
        """Returns the ranks for which `join` is waiting."""
        if (store := self._fresh) is None:
            return self._handshake.absent()
        return [rank for rank in range(self._size) if not store.check([f"resources/{rank}"])] or [0]

    def _let_all_read(self, store: dist.Store) -> None:
        """Keeps rank 0, which may host the store, from raising before all have read the error."""
        if self._rank == 0:
            self._handshake.poll(lambda: store.add("refused", 0) == self._size - 1)
        else:
            with contextlib.suppress(dist.DistNetworkError):  # The store may end before it replies.
                store.add("refused", 1)


def _decode(report: bytes) -> Resources:
    fields = json.loads(report)
    if gpus := fields["gpus"]:
        fields["gpus"] = Gpus(**{**gpus, "identities": tuple(gpus["identities"])})
    return Resources(**fields)


def _answers(ranks: list[Resources]) -> list[dict[str, Any]]:
    """Returns each rank's placement as plain values, or else the same error for every rank."""
    try:
        return [asdict(placement) for placement in place(ranks)]
    except (MismatchError, ValueError) as error:
        return [{"error": type(error).__name__, "message": str(error)}] * len(ranks)


def _name_absent(rendezvous: _Rendezvous) -> str:
    absent = in_background(rendezvous.absent)
    if not finishes(absent, _STORE_SECONDS):
        return "the store's host"
    return name_ranks(absent.result())
