"""Opens, holds and closes this rank's connections to the other ranks of a process group.

It also ends a job. NCCL is aborted then, but only once no rank needs it any longer.
"""

import contextlib
import hashlib
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import logger
from . import gloo, nccl
from .background import TICK_SECONDS, finishes, in_background, reserve_threads_for_exit
from .communicator import Communicator
from .failure import Backends, Watchdog
from .handshake import Handshake, wants_private_channel
from .heartbeat import Failure

Result = TypeVar("Result")


class Link:
    """The communicators and the watchdog of a process group that has several ranks.

    Making a link does not communicate. The group's first message calls `connect`.
    """

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.ranks = dist.get_process_group_ranks(group)
        self.rank, self.size = group.rank(), len(self.ranks)
        self.backends = Backends(group)
        names = self.backends.names
        # Without a private channel, messages use the process group's backend for this device type.
        # A group with two backends has two timeouts, and our waits take that of the same backend.
        self._message_device_type = "cpu" if "cpu" in names else next(iter(names))
        timeout = _torch.group_timeout(group, self._message_device_type).total_seconds()
        # Sibling groups may have been given the same store, but never the same members.
        members = hashlib.sha256(repr(self.ranks).encode()).hexdigest()[:16]
        self._store = dist.PrefixStore(f"lazyreduce/{members}", store)
        self.watchdog = Watchdog(self.backends, self._store, self.rank, self.ranks, timeout)
        # This rank's subgroups of the private channel, from the bottom up. Empty if there is none.
        self.levels: dict[gloo.Place, Communicator] = {}
        # Whether CPU tensors take the private channel, which must then be a single Gloo group.
        self.carries_cpu_privately = False
        self._on_process_group: dict[str, Communicator] = {}

    def connect(self) -> None:
        """Meets the other ranks in the store, and opens the private channel if all ranks can."""
        backends, watchdog, heartbeat = self.backends, self.watchdog, self.watchdog.heartbeat
        handshake = Handshake(self._store, self.rank, self.size, watchdog.has_ended)
        wanted = wants_private_channel()

        def meet() -> tuple[str, list[gloo.Subgroup]]:
            heartbeat.start()
            prefix = handshake.fresh_prefix()
            return prefix, handshake.open_private_channel(prefix, wanted, backends.has_nccl)

        prefix, backends.subgroups = self.wait_for_future(in_background(meet))
        self.levels = {sub.place: Communicator(sub.backend, watchdog) for sub in backends.subgroups}
        if backends.has_nccl:
            reserve_threads_for_exit()
            watchdog.exit_barrier = nccl.ExitBarrier(heartbeat, prefix, self.rank, self.size)
        if self.levels and not gloo.needs_tree(self.size):
            # A CPU backend other than Gloo was chosen for a reason, so it gets the data.
            self.carries_cpu_privately = backends.names.get("cpu", "gloo") == "gloo"
        watchdog.is_connected = True

    def communicator_for(self, device_type: str) -> Communicator | None:
        """Returns the communicator that carries such tensors between all ranks, if there is one."""
        if device_type == "cpu" and self.carries_cpu_privately:
            (of_all_ranks,) = self.levels.values()
            return of_all_ranks
        if device_type not in self._on_process_group and device_type in self.backends.names:
            self.backends.borrow(device_type)
            queued = None if self.backends.names[device_type] == "gloo" else self.backends.queued
            group = self.backends.process_group()
            self._on_process_group[device_type] = Communicator(group, self.watchdog, queued)
        return self._on_process_group.get(device_type)

    def communicator_for_bytes(self) -> tuple[Communicator, torch.device]:
        """Returns a communicator of all ranks for bytes, and the device to put the bytes on."""
        kind = "cpu" if self.carries_cpu_privately else self._message_device_type
        communicator = self.communicator_for(kind)
        assert communicator is not None
        for device in (self.backends.device, self.backends.process_group().bound_device_id):
            if device is not None and device.type == kind:
                return communicator, device
        return communicator, torch.device(kind)

    def open_second_communicator(self, device: torch.device, token: str) -> Communicator | None:
        """Makes another backend for the device's tensors. Returns None if that is not possible.

        Every rank must call this, with the same new `token`, and with no collective of the
        program's under way. Transfers during backward need such a backend: the ranks reach a
        collective of the program's, such as SyncBatchNorm's, between different transfers of ours,
        and on one backend the two would be paired.
        """
        if not self.levels:
            return None
        store, backends = dist.PrefixStore(token, self._store), self.backends
        name = backends.names.get(device.type, "gloo")
        if name == "gloo":
            options = _torch.gloo_options_like(backends.subgroups[0].backend)
            _torch.set_gloo_timeout(options, gloo.NEVER)
            connect = partial(dist.ProcessGroupGloo, store, self.rank, self.size, options)
            backends.second_gloo.append(self.wait_for_future(in_background(connect)))
            return Communicator(backends.second_gloo[-1], self.watchdog)
        if (make := _torch.backend_maker(name, self.ranks, device)) is None:
            return None
        timeout = timedelta(seconds=self.watchdog.default_timeout)
        create = partial(make, store, self.rank, self.size, timeout)
        backends.second_nccl.append(self.wait_for_future(in_background(create)))
        return Communicator(backends.second_nccl[-1], self.watchdog, backends.queued)

    def wait_for_future(self, future: "Future[Result]") -> Result:
        """Waits under the watchdog for a function from `in_background`, and returns its result."""
        return cast(Result, self.watchdog.wait(partial(finishes, future), future.result))

    def wait_for_hook(self, future: Any) -> Any:
        """Waits under the watchdog for a communication hook's future, and returns its value."""
        # The hook may run collectives on the process group, and a failure must abort those too.
        for device_type in self.backends.names:
            self.backends.borrow(device_type)
        # The future's own wait cannot be interrupted, and its error names no rank.
        finished = threading.Event()
        future.add_done_callback(lambda _: finished.set())
        return self.watchdog.wait(partial(finished.wait, TICK_SECONDS), future.wait)

    def break_off(self) -> None:
        """Fails what is pending on our Gloo backends, so that their threads can end."""
        self.watchdog.failure = self.watchdog.failure or Failure("the process group was closed.")
        self.backends.abort_own_gloo()

    @property
    def exit_barrier(self) -> nccl.ExitBarrier | None:
        """Where the ranks meet before they abort NCCL. None without NCCL, or after a failure."""
        return self.watchdog.exit_barrier if self.watchdog.failure is None else None

    def close(self) -> None:
        """Ends our threads and connections. The process group may be gone already."""
        barrier = self.watchdog.exit_barrier
        if self.backends.second_nccl and barrier and not barrier.has_arrived:
            _finish_before_abort(
                self.ranks[self.rank],
                self.backends.queued.drain,
                announce_on=[self],
                wait_on=self,
                failed=has_uncaught_exception() or self.watchdog.failure is not None,
            )
        self.watchdog.close()
        self.backends.close()
        self.levels, self.carries_cpu_privately = {}, False
        del self._store  # A traceback may outlive the group, and must not keep the port in use.


# The end of a job


def has_uncaught_exception() -> bool:
    """Returns whether the interpreter is exiting because of an exception."""
    return hasattr(sys, "last_value")


def end_all_groups(device: torch.device, links: Sequence[Link] = (), *, failed: bool) -> None:
    """Destroys Gloo groups, and aborts NCCL once the ranks no longer need each other.

    An exit handler cannot tell the end of a job from `sys.exit` on this rank alone, so it must not
    depend on another rank. Destroying an NCCL group is a collective, and left to its destructor it
    warns and may block. That is why NCCL is aborted.
    """
    groups = _torch.all_groups()
    backends = nccl.backends_in_use()
    if not any(map(nccl.is_like_nccl, backends)):
        if not failed:
            dist.destroy_process_group()
        return
    of_world = (link for link in links if link.backends.process_group() is dist.group.WORLD)
    _finish_before_abort(
        dist.get_rank(),
        partial(nccl.QueuedWork().drain, device=device),
        announce_on=links,
        wait_on=next(of_world, None),
        failed=failed,
    )
    if "mpi" not in backends:  # MPI's abort ends the whole job.
        # Python may refuse a new thread now, and none is reserved if `init` chose Gloo.
        with contextlib.suppress(RuntimeError):
            nccl.abort_in_background(_torch.abort_all_groups)
    if dist.is_initialized():  # The abort has failed, and the destructors might block.
        for group in groups:
            gloo.keep_forever(group)


def _finish_before_abort(
    global_rank: int,
    drain: Callable[[float], bool],
    *,
    announce_on: Sequence[Link],
    wait_on: Link | None,
    failed: bool,
) -> None:
    """Waits for this rank's device, tells the other ranks so, and waits until they say the same.

    `drain` waits for the device for some seconds, and returns whether it has finished. If this rank
    has `failed`, its pending work may wait for ranks that never come. It then waits only briefly
    for its device, and not at all for the other ranks.
    """
    if failed:
        drain(nccl.FAILURE_DRAIN_SECONDS)
    elif not drain(nccl.EXIT_DRAIN_SECONDS):
        logger.warning(
            "rank %d aborts NCCL, though its GPU is still busy after %g s. That can leave wrong "
            "results on this rank and on slower ones: call torch.distributed.barrier() before the "
            "script ends or destroys its group.",
            global_rank,
            nccl.EXIT_DRAIN_SECONDS,
        )
    for link in announce_on:
        if link.exit_barrier:
            link.exit_barrier.arrive()
    if wait_on and wait_on.exit_barrier and not failed:
        wait_on.exit_barrier.wait(
            has_lost_a_rank=lambda: bool(wait_on.backends.departed()[0]),
            may_host_store=global_rank == 0,
        )
