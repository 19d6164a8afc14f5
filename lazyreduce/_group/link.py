"""The connection to a group's other ranks, and the one way in which we wait for them."""

import hashlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import PeerError, compose, logger, name_ranks, shorten
from . import gloo, queued, tree
from .background import in_background, reserve_threads_for_exit
from .connections import Connections
from .ending import Ending
from .failure import Failure
from .handshake import Handshake, wants_private_channel
from .heartbeat import SILENT_STORE, Heartbeat
from .roll_call import RollCall

Result = TypeVar("Result")

LOG_EVERY_SECONDS = 60.0

# A rank that has finished its last call may exit while its data is still on the way to us.
_EXIT_GRACE_SECONDS = 5.0
# A data loader's workers hold a dead rank's Gloo connections open until they notice, within 5 s.
_ORPHAN_SECONDS = 10.0
_INTACT = "The weights are intact: you can still save them, and then restart the job."
_RESTART = "Do not save them; restart the job from its last checkpoint."
_OVERWRITTEN = f"The weights were being sent, and may be partly overwritten. {_RESTART}"
# An aborted NCCL kernel skips its arithmetic, but lets its neighbours finish without an error. A
# lost rank cannot tell us whether it aborted first, so no finished transfer proves anything.
_QUEUED = (
    "On NCCL a lost rank can leave wrong sums without an error, so the weights may be wrong. "
    f"{_RESTART} Let this process exit: torch's NCCL watchdog may end it at any moment."
)


def _exists(group: dist.ProcessGroup | None) -> bool:
    return group is not None and _torch.group_store(group) is not None


class Link:
    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.ranks = dist.get_process_group_ranks(group)
        self.rank, self.size = group.rank(), len(self.ranks)
        self.connections = Connections(group)
        self.backend_names = self.connections.backend_names
        self.has_nccl = any(map(queued.is_queueing, self.backend_names.values()))  # Or its like.
        # NCCL's timeout is the shorter of a mixed group's two; waiting on the CPU takes the CPU's.
        self.device_type = "cpu" if "cpu" in self.backend_names else next(iter(self.backend_names))
        self.default_timeout = _torch.group_timeout(group, self.device_type).total_seconds()
        self.timeout = self.default_timeout
        self.preferred_device: torch.device | None = None
        # The private channel's Gloo group, if a single one holds all ranks.
        self.private: Any = None
        self.connected = False
        self.overwrites_weights = False
        self.failure_reason: str | None = None
        self.lost_ranks: tuple[int, ...] = ()
        # Sibling groups may have been given the same store, but never the same members.
        members = hashlib.sha256(repr(self.ranks).encode()).hexdigest()[:16]
        self.store = dist.PrefixStore(f"lazyreduce/{members}", store)
        weak_group = weakref.ref(group)
        self._heartbeat = Heartbeat(self.store, self.rank, self.size, lambda: _exists(weak_group()))
        self._closed = threading.Event()
        self._ending: Ending | None = None  # Once it is connected, if the group has NCCL.
        self._launched: set[tuple[str, torch.device, int]] = set()

    @property
    def group(self) -> Any:
        return self.connections.group

    @property
    def carries_cpu_privately(self) -> bool:
        """A CPU backend other than Gloo was chosen for a reason, so it gets the data."""
        return self.private is not None and self.backend_names.get("cpu", "gloo") == "gloo"

    def connect(self) -> None:
        handshake = Handshake(self.store, self.rank, self.size, self._closed)
        wanted, heartbeat = wants_private_channel(), self._heartbeat

        def meet() -> Any:
            heartbeat.start()
            prefix = handshake.fresh_prefix()
            return prefix, handshake.open_private_channel(prefix, wanted, self.has_nccl)

        prefix, subgroups = self.wait_for_future(in_background(meet))
        self.connections.subgroups = subgroups
        if self.has_nccl:
            reserve_threads_for_exit()
            self._ending = Ending(heartbeat, prefix, self.rank, self.size)
        if subgroups and not tree.is_large(self.size):
            self.private = subgroups[0].backend
        self.connected = True

    def wait(self, done: Callable[[], bool]) -> None:
        """Calls `done`, which may block for a tick, until it is true; or raises PeerError."""
        try:
            if not done():
                self._wait_long(done)
        except PeerError:
            raise
        except (RuntimeError, OSError) as error:
            raise self.failure(error) from error
        finally:
            self._heartbeat.set_waiting(False)

    def wait_for_gloo(self, work: Any) -> None:
        self.wait(lambda: gloo.finishes(work))

    def wait_for_future(self, future: "Future[Result]") -> Result:
        def is_done() -> bool:
            if wait([future], gloo.TICK_SECONDS).not_done:
                return False
            future.result()
            return True

        self.wait(is_done)
        return future.result()

    def launch(self, operation: str, tensor: torch.Tensor, launch: Callable[[], Any]) -> Any:
        """Queues a collective on the group's own NCCL, and returns its `Work`.

        NCCL builds its communicator in the first launch, and connects each algorithm when an
        operation or a size first calls for it. Both block with no deadline. So the first launch of
        an operation at each power of two runs in a thread, while this one watches the other ranks.
        """
        kind = operation, tensor.device, tensor.nbytes.bit_length()
        try:
            if kind in self._launched:
                return launch()
            future = queued.launch_in_background(launch, tensor.device)
            self.wait(lambda: bool(wait([future], gloo.TICK_SECONDS).done))
            self._launched.add(kind)
            return future.result()
        except dist.DistError as error:  # This rank is not to blame, so it looks for who is.
            raise self.failure(error) from error

    def wait_for_device(self) -> None:
        """Call it before a copy to or from the device, which could not be interrupted."""
        self.wait(lambda: queued.comes_true(self.connections.queued.have_finished))

    def wait_for_queued(self, work: Any) -> None:
        """Blocks the host until a collective from `launch` has finished."""
        self.wait(lambda: queued.comes_true(work.is_completed) and (work.wait(), True)[1])

    def failure(self, error: BaseException) -> PeerError:
        """Finds the cause of a broken transfer, and gives up."""
        # A rank that gives up announces why before it disconnects. One that dies cannot.
        deadline = time.monotonic() + self._heartbeat.roll_call_seconds
        if isinstance(error, ConnectionError):
            deadline += _ORPHAN_SECONDS
        while True:
            closed, told = self._find_departed()
            if told:
                return self._give_up(told)
            if closed:
                return self._lost(closed)
            if time.monotonic() >= deadline:
                # In a tree, a transfer may have broken on a rank that is no neighbour.
                if closed := self.connections.closed_in_group():
                    return self._lost(closed)
                return self._broken(f"a transfer failed: {shorten(str(error))}")
            time.sleep(self._heartbeat.roll_call_seconds / 16)

    def leave(self, error: BaseException) -> None:
        """Releases the others when this rank drops out of a call for a reason of its own."""
        if self.failure_reason is None:
            reason = shorten(f"{type(error).__name__}: {error}".removesuffix(": "))
            own = self.ranks[self.rank]
            self._give_up(Failure(f"rank {own} left the call with {reason}", (own,)))

    def break_off(self) -> None:
        """Ends what other threads have pending on our own backends. The group may be gone."""
        self.failure_reason = self.failure_reason or "the process group was closed."
        self.connections.abort_own()

    def announce_end(self) -> None:
        """On NCCL, tells the others that this rank's device has finished its part for good."""
        if self._ending and not self._ending.is_announced and self.failure_reason is None:
            self._ending.announce()

    def wait_for_others_to_end(self) -> None:
        """Call it after `announce_end`, and before aborting a healthy NCCL."""
        if self._ending and self.failure_reason is None:
            is_first = self.ranks[self.rank] == 0
            self._ending.wait_for_others(lambda: bool(self.connections.departed()[0]), is_first)

    def close(self) -> None:
        if self.connections.has_separate_nccl and self._ending and not self._ending.is_announced:
            self.connections.queued.drain()
            self.announce_end()
            if not hasattr(sys, "last_value"):  # An uncaught exception sets it.
                self.wait_for_others_to_end()
        self._closed.set()
        self._heartbeat.stop()
        self.connections.close_separate()
        self.private, self.connections.subgroups = None, []
        # A traceback may outlive the group, and must not keep the store's port in use.
        del self.store, self._heartbeat
        self._ending = None

    def _wait_long(self, done: Callable[[], bool]) -> None:
        self._heartbeat.set_waiting(True)
        started = time.monotonic() - gloo.TICK_SECONDS
        next_log, next_check = LOG_EVERY_SECONDS, 1.0
        first_loss = None
        timeout, last_roll_call = self._time_allowed()
        while not done():
            waited = time.monotonic() - started
            if waited >= next_check:
                next_check = waited + self._heartbeat.roll_call_seconds + waited / 100
                closed, told = self._find_departed()
                if told:
                    raise self._give_up(told)
                first_loss = first_loss or (waited if closed else None)
                if first_loss and waited >= first_loss + _EXIT_GRACE_SECONDS:
                    raise self._lost(closed)
            if waited < min(last_roll_call, next_log):
                continue
            absent = RollCall(self._heartbeat, self.rank, self.ranks, done).run()
            if absent is None:
                return
            lines = absent.reason.splitlines()
            if waited >= last_roll_call:
                closed, told = self._find_departed()
                if told or closed:
                    raise self._give_up(told) if told else self._lost(closed)
                headline = f"timed out after {timeout:g} s of waiting for other ranks."
                cure = "Make the same calls on every rank, or raise timeout=."
                raise self._give_up(Failure(compose(headline, lines, cure), absent.lost))
            headline = f"rank {self.ranks[self.rank]} has waited {waited:.0f} s for other ranks."
            cure = f"lazyreduce goes on waiting, for {timeout:g} s in all."
            logger.warning(compose(headline, lines, cure))
            next_log = waited + LOG_EVERY_SECONDS

    def _time_allowed(self) -> tuple[float, float]:
        """The timeout, and when to find out who is to blame for it."""
        if gloo.TAKES_TIMEOUT_PER_CALL or not (self.connected and self.connections.on_groups_gloo):
            return self.timeout, self.timeout
        # Gloo's own timeout closes every connection, after which all ranks would look dead.
        limit = self.default_timeout
        ahead_of_gloo = max(limit / 2, limit - 3 * self._heartbeat.roll_call_seconds)
        return min(self.timeout, limit), min(self.timeout, ahead_of_gloo)

    def _find_departed(self) -> tuple[list[int], Failure | None]:
        """The neighbours that have died or exited, and why another rank gave up, if one has."""
        closed, reason = self.connections.departed()
        if self._ending and not closed:  # A rank that waits to exit keeps its connections open.
            closed = self._ending.first_ended()
        return closed, self._heartbeat.announced() or reason

    def _lost(self, closed: list[int]) -> PeerError:
        lost = tuple(sorted(self.ranks[rank] for rank in closed))
        # Should the store have died too, this lets the others look before we disconnect as well.
        time.sleep(3 * gloo.TICK_SECONDS)
        return self._broken(
            f"lost the connection to {name_ranks(lost)}, which died or exited; the cause is in the "
            f"log there. If it only ran out of data, use lazyreduce.lockstep.",
            lost,
        )

    def _broken(self, headline: str, lost: tuple[int, ...] = ()) -> PeerError:
        # Without the store, a rank that gave up on its host may look like the cause.
        detail = f"\n  {SILENT_STORE}" if self._heartbeat.store_is_silent else ""
        return self._give_up(Failure(headline + detail, lost))

    def _give_up(self, failure: Failure) -> PeerError:
        self.failure_reason, self.lost_ranks = failure
        try:
            failure = self._heartbeat.announce(failure, repeat=not self.connected)
            self.failure_reason, self.lost_ranks = failure
        finally:
            self._closed.set()
            if self.connected:
                self.connections.release_others(failure)
            self.connections.release_device(self.preferred_device)
        weights = _OVERWRITTEN if self.overwrites_weights else _INTACT
        # The weights may also have been trained through another group than this one.
        if self.has_nccl or any(map(queued.is_queueing, queued.backends_in_use())):
            weights = _QUEUED
        self.failure_reason = f"{failure.reason}\nThe process group is unusable. {weights}"
        return PeerError(self.failure_reason, self.lost_ranks)
