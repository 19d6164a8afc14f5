"""The connection to a group's other ranks, and the one way in which we wait for them."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import torch.distributed as dist

from .. import _torch
from .._errors import PeerError, compose, logger, name_ranks, shorten
from . import gloo
from .background import in_background
from .handshake import Handshake, wants_private_channel
from .heartbeat import SILENT_STORE, Heartbeat

LOG_EVERY_SECONDS = 60.0

# A rank that has finished its last call may exit while its data is still on the way to us.
_EXIT_GRACE_SECONDS = 5.0
# A data loader's workers hold a dead rank's Gloo connections open until they notice, within 5 s.
_ORPHAN_SECONDS = 10.0
_UNUSABLE = "The process group is unusable. You can still save a checkpoint; then restart the job."


def _exists(group: dist.ProcessGroup | None) -> bool:
    return group is not None and _torch.group_store(group) is not None


class Link:
    """Holds its group weakly, so that `destroy_process_group` frees the group."""

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.ranks = dist.get_process_group_ranks(group)
        self.rank, self.size = group.rank(), len(self.ranks)
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.backend_names = dict(pairs)
        # NCCL's timeout is the shorter of a mixed group's two; waiting on the CPU takes the CPU's.
        self.device_type = "cpu" if "cpu" in self.backend_names else next(iter(self.backend_names))
        self.default_timeout = _torch.group_timeout(group, self.device_type).total_seconds()
        self.timeout = self.default_timeout
        self.private: Any = None
        # The device types for which the group's own Gloo backend may have work of ours pending.
        self.borrowed_gloo: set[str] = set()
        self.connected = False
        self.failure_reason: str | None = None
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._group = weak_group = weakref.ref(group)
        self._store = dist.PrefixStore("lazyreduce", store)
        self._heartbeat = Heartbeat(
            self._store, self.rank, self.ranks, lambda: _exists(weak_group())
        )
        self._closed = threading.Event()

    @property
    def group(self) -> Any:
        return self._group()

    @property
    def carries_cpu_privately(self) -> bool:
        """A CPU backend other than Gloo was chosen for a reason, so it gets the data."""
        return self.private is not None and self.backend_names.get("cpu", "gloo") == "gloo"

    def connect(self) -> None:
        handshake = Handshake(self._store, self.rank, self.size, self._closed)
        wanted, heartbeat = wants_private_channel(), self._heartbeat

        def meet() -> Any:
            heartbeat.start()
            return handshake.open_private_channel(wanted)

        future = in_background(meet)

        def met() -> bool:
            if wait([future], gloo.TICK_SECONDS).not_done:
                return False
            self.private = future.result()
            return True

        self.wait(met)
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

    def failure(self, error: BaseException) -> PeerError:
        """Finds the cause of a broken transfer, and gives up."""
        # A rank that gives up announces why before it disconnects. One that dies cannot.
        deadline = time.monotonic() + self._heartbeat.roll_call_seconds
        if isinstance(error, ConnectionError):
            deadline += _ORPHAN_SECONDS
        while True:
            closed = self._disconnected()
            if reason := self._heartbeat.failure_reason():
                return self._give_up(reason)
            if closed:
                return self._lost(closed)
            if time.monotonic() >= deadline:
                return self._broken(f"a transfer failed: {shorten(str(error))}")
            time.sleep(gloo.TICK_SECONDS / 2)

    def leave(self, error: BaseException) -> None:
        """Releases the others when this rank drops out of a call for a reason of its own."""
        if self.failure_reason is None:
            reason = shorten(f"{type(error).__name__}: {error}".removesuffix(": "))
            self._give_up(f"rank {self.ranks[self.rank]} left the call with {reason}\n{_UNUSABLE}")

    def close(self) -> None:
        self._closed.set()
        self._heartbeat.stop()
        self.private = None
        # A traceback may outlive the group, and must not keep the store's port in use.
        del self._store, self._heartbeat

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
                closed = self._disconnected()
                if reason := self._heartbeat.failure_reason():
                    raise self._give_up(reason)
                first_loss = first_loss or (waited if closed else None)
                if first_loss and waited >= first_loss + _EXIT_GRACE_SECONDS:
                    raise self._lost(closed)
            if waited < min(last_roll_call, next_log):
                continue
            absent = self._roll_call(done)
            if absent is None:
                return
            if waited >= last_roll_call:
                if closed := self._disconnected():
                    raise self._lost(closed)
                headline = f"timed out after {timeout:g} s of waiting for other ranks."
                cure = f"Make the same calls on every rank, or raise timeout=. {_UNUSABLE}"
                raise self._give_up(compose(headline, absent, cure))
            headline = f"rank {self.ranks[self.rank]} has waited {waited:.0f} s for other ranks."
            cure = f"lazyreduce goes on waiting, for {timeout:g} s in all."
            logger.warning(compose(headline, absent, cure))
            next_log = waited + LOG_EVERY_SECONDS

    def _time_allowed(self) -> tuple[float, float]:
        """The timeout, and when to find out who is to blame for it."""
        on_groups_gloo = self.borrowed_gloo or (self.private is None and self._gloo() is not None)
        if gloo.TAKES_TIMEOUT_PER_CALL or not (self.connected and on_groups_gloo):
            return self.timeout, self.timeout
        # Gloo's own timeout closes every connection, after which all ranks would look dead.
        limit = self.default_timeout
        ahead_of_gloo = max(limit / 2, limit - 3 * self._heartbeat.roll_call_seconds)
        return min(self.timeout, limit), min(self.timeout, ahead_of_gloo)

    def _roll_call(self, done: Callable[[], bool]) -> list[str] | None:
        """Who is absent; or None if the wait ended meanwhile."""
        before = self._heartbeat.statuses()
        deadline = time.monotonic() + self._heartbeat.roll_call_seconds
        while time.monotonic() < deadline:
            if done():
                return None
        return self._heartbeat.describe_absent(before, self._heartbeat.statuses())

    def _gloo(self) -> Any:
        """The Gloo backend, if any, whose connections tell whether the peers are alive."""
        if self.private is None and self.backend_names.get("cpu") == "gloo":
            return _torch.group_backend(self.group, "cpu")
        return self.private

    def _disconnected(self) -> list[int]:
        backend = self._gloo()
        return [] if backend is None else gloo.disconnected(backend, self._peers)

    def _lost(self, closed: list[int]) -> PeerError:
        names = name_ranks(self.ranks[rank] for rank in closed)
        # Should the store have died too, this lets the others look before we disconnect as well.
        time.sleep(3 * gloo.TICK_SECONDS)
        return self._broken(
            f"lost the connection to {names}, which died or exited; the cause is in the log "
            f"there. If it only ran out of data, use lazyreduce.lockstep."
        )

    def _broken(self, headline: str) -> PeerError:
        # Without the store, a rank that gave up on its host looks like the cause.
        details = [SILENT_STORE] if self._heartbeat.store_is_silent else []
        return self._give_up(compose(headline, details, _UNUSABLE))

    def _give_up(self, reason: str) -> PeerError:
        self.failure_reason = reason
        try:
            self.failure_reason = self._heartbeat.announce(reason, repeat=not self.connected)
        finally:
            self._closed.set()
            if self.connected and (backend := self._gloo()) is not None:
                gloo.abort(backend, self._peers)
            for device_type in self.borrowed_gloo:
                gloo.abort(_torch.group_backend(self.group, device_type), self._peers)
        return PeerError(self.failure_reason)
