"""The one way to wait for other ranks, and what happens when one of them is lost.

`Watchdog.wait` polls, so Ctrl-C works. When a wait lasts, it looks for closed connections and keeps
the timeout. The first rank to give up announces its reason and aborts its `Backends`, which makes
the waits of the other ranks fail too. All then raise the same `PeerError`.
"""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import PeerError, compose, logger, name_ranks, shorten
from . import gloo, nccl
from .background import TICK_SECONDS, Poll
from .heartbeat import SILENT_STORE, Failure, Heartbeat, RollCall

LOG_EVERY_SECONDS = 60.0

# A rank that has finished its last call may exit while its data is still on the way to us.
_EXIT_GRACE_SECONDS = 5.0
# A data loader's workers hold a dead rank's Gloo connections open for up to 5 s, until they exit.
_ORPHAN_SECONDS = 10.0
_INTACT = "The weights are intact: you can still save them, and then restart the job."
_RESTART = "Do not save them; restart the job from its last checkpoint."
_OVERWRITTEN = f"The weights were being sent, and may be partly overwritten. {_RESTART}"
# An aborted NCCL kernel skips its arithmetic, but lets its neighbours finish without an error. A
# lost rank cannot tell us whether it aborted first, so no finished transfer proves anything.
_UNTRUSTED = (
    "On NCCL a lost rank can leave wrong sums without an error, so the weights may be wrong. "
    f"{_RESTART} Let this process exit: torch's NCCL watchdog may end it at any moment."
)


class Backends:
    """Every backend on which a group's work may be pending, to probe for dead ranks and to abort.

    It owns the backends that lazyreduce has made. It holds the program's process group weakly, so
    that `destroy_process_group` frees that group.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.process_group: Callable[[], Any] = weakref.ref(group)
        self._peers = [rank for rank in range(group.size()) if rank != group.rank()]
        self.names = nccl.backend_names_of(group)  # The process group's, by device type.
        self.has_nccl = any(map(nccl.is_like_nccl, self.names.values()))
        self.subgroups: list[gloo.Subgroup] = []  # The private channel, from the bottom up.
        # The backends of the second communicators, which carry overlap's transfers.
        self.second_gloo: list[Any] = []
        self.second_nccl: list[Any] = []
        self.queued = nccl.QueuedWork()
        self.device: torch.device | None = None  # The parameters' accelerator, once we know it.
        self._borrowed_gloo: set[str] = set()

    def process_group_exists(self) -> bool:
        group = self.process_group()
        return group is not None and _torch.group_store(group) is not None

    def borrow(self, device_type: str) -> None:
        """Notes that work of ours may run on the process group's backend for this device type."""
        if self.names.get(device_type) == "gloo":
            self._borrowed_gloo.add(device_type)

    @property
    def borrowed_gloo(self) -> set[str]:
        """The device types for which our transfers or messages use the process group's Gloo."""
        has_messages = not self.subgroups and self.names.get("cpu") == "gloo"
        return self._borrowed_gloo | {"cpu"} if has_messages else self._borrowed_gloo

    def departed(self) -> tuple[list[int], Failure | None]:
        """Returns the neighbours that disconnected with no reason, and any reason that one gave.

        A neighbour is a rank that shares a subgroup of the private channel with this one. Without
        that channel, all ranks are neighbours.
        """
        if not self.subgroups:
            return self.disconnected_from_process_group(), None
        gone = {rank: text for sub in self.subgroups for rank, text in sub.departed().items()}
        reason = next(filter(None, gone.values()), None)
        silent = [rank for rank, text in gone.items() if not text]
        return silent, Failure.decode(reason) if reason else None

    def disconnected_from_process_group(self) -> list[int]:
        """Returns the ranks that the process group's Gloo has lost. Probing them all is slow."""
        for device_type in self.borrowed_gloo:
            return gloo.disconnected(self._backend_for(device_type), self._peers)
        return []

    def abort_gloo(self, failure: Failure) -> None:
        """Sends the neighbours our reason, and fails what is pending on Gloo on every rank."""
        for subgroup in self.subgroups:
            subgroup.send_reason(failure.encode())
        if self.subgroups:
            time.sleep(TICK_SECONDS)  # Closing discards what the network has yet to deliver.
        self.abort_own_gloo()
        for device_type in self.borrowed_gloo:
            gloo.abort(self._backend_for(device_type), self._peers)

    def abort_own_gloo(self) -> None:
        for subgroup in self.subgroups:
            gloo.abort(subgroup.backend, subgroup.place.peers)
        for backend in self.second_gloo:
            gloo.abort(backend, self._peers)

    def abort_nccl(self) -> None:
        """Aborts NCCL, or else the device and `destroy_process_group` would wait for lost ranks."""
        device_types = [kind for kind, name in self.names.items() if name != "gloo"]
        if not device_types:
            return

        def abort_process_group() -> None:
            group = self.process_group()  # In torch 2.6 only its backend has the method.
            (group if hasattr(group, "abort") else self._backend_for(device_types[0])).abort()

        try:
            # A collective of the program's may be under way on the parameters' stream too.
            self.queued.drain(nccl.FAILURE_DRAIN_SECONDS, self.device)
        finally:
            if "mpi" not in self.names.values():  # MPI's abort ends the whole job.
                nccl.abort_in_background(abort_process_group)
            self._abort_second_nccl()

    def close(self) -> None:
        """Frees our backends. Destroying one of NCCL waits for the others, so it is aborted."""
        self._abort_second_nccl()
        self.subgroups, self.second_gloo = [], []

    def _abort_second_nccl(self) -> None:
        while self.second_nccl:
            backend = self.second_nccl.pop()
            gloo.keep_forever(backend)
            if abort := getattr(backend, "abort", None):
                nccl.abort_in_background(abort)

    def _backend_for(self, device_type: str) -> Any:
        return _torch.group_backend(self.process_group(), device_type)


class Watchdog:
    """Keeps the timeout of one group's waits, and turns any failure of them into a `PeerError`."""

    def __init__(
        self, backends: Backends, store: dist.Store, rank: int, ranks: list[int], timeout: float
    ) -> None:
        self._backends, self._rank, self._ranks = backends, rank, ranks
        self.heartbeat = Heartbeat(store, rank, len(ranks), backends.process_group_exists)
        self.timeout = self.default_timeout = timeout
        self.overwrites_weights = False
        self.is_connected = False  # Whether the ranks have finished their handshake.
        self.exit_barrier: nccl.ExitBarrier | None = None  # A connected group on NCCL has one.
        self.failure: Failure | None = None  # Once it is set, the group is unusable.
        self.has_ended = threading.Event()  # Set when the group fails or is closed.
        self.in_long_wait: Callable[[], None] | None = None  # Called about once a second.
        self._giving_up = threading.Lock()

    def wait(self, poll: Poll, result: Callable[[], Any] | None = None) -> Any:
        """Calls `poll` until it is true, and then returns what `result` does.

        Raises PeerError if a rank is lost, the timeout passes, or either function raises.
        """
        try:
            if not poll():
                self._wait_and_watch(poll)
            return result and result()
        except PeerError:
            raise
        except (RuntimeError, OSError) as error:
            self.blame(error)

    def blame(self, error: BaseException) -> NoReturn:
        """Finds the rank that caused a backend's error, gives up, and raises PeerError."""
        with self.heartbeat.waiting():
            raise self._give_up(self._find_cause(error)) from error

    def leave(self, error: BaseException) -> None:
        """Releases the others when this rank drops out of a call for a reason of its own."""
        if self.failure is None:
            reason = shorten(f"{type(error).__name__}: {error}".removesuffix(": "))
            own = self._ranks[self._rank]
            self._give_up(Failure(f"rank {own} left the call with {reason}", (own,)))

    def close(self) -> None:
        self.has_ended.set()
        self.heartbeat.stop()
        # A traceback may outlive the group, and must not keep the store's port in use.
        del self.heartbeat
        self.exit_barrier = None

    def _wait_and_watch(self, poll: Poll) -> None:
        with self.heartbeat.waiting():
            if failure := self._watch(poll):
                raise self._give_up(failure)

    def _watch(self, poll: Poll) -> Failure | None:
        """Goes on with a wait that has lasted a tick. Returns why it has failed, if it has."""
        started = time.monotonic() - TICK_SECONDS
        next_log, next_check = LOG_EVERY_SECONDS, 1.0
        first_loss = None
        timeout, last_roll_call = self._time_allowed()
        while not poll():
            waited = time.monotonic() - started
            if waited >= next_check:
                next_check = waited + self.heartbeat.roll_call_seconds + waited / 100
                dead, announced = self._find_departed()
                first_loss = first_loss or (waited if dead else None)
                if announced or (first_loss and waited >= first_loss + _EXIT_GRACE_SECONDS):
                    return announced or self._death_of(dead)
                if in_long_wait := self.in_long_wait:
                    self.in_long_wait = None  # It may wait too.
                    in_long_wait()
                    self.in_long_wait = in_long_wait
            if waited < min(last_roll_call, next_log):
                continue
            absent = RollCall(self.heartbeat, self._rank, self._ranks, poll).run()
            if absent is None:
                return None
            lines = absent.reason.splitlines()
            if waited >= last_roll_call:
                if failure := self._failure_of_departed():
                    return failure
                headline = f"timed out after {timeout:g} s of waiting for other ranks."
                cure = "Make the same calls on every rank, or raise timeout=."
                return Failure(compose(headline, lines, cure), absent.lost)
            headline = f"rank {self._ranks[self._rank]} has waited {waited:.0f} s for other ranks."
            cure = f"lazyreduce goes on waiting, for {timeout:g} s in all."
            logger.warning(compose(headline, lines, cure))
            next_log = waited + LOG_EVERY_SECONDS
        return None

    def _time_allowed(self) -> tuple[float, float]:
        """Returns the timeout, and after how long to hold the roll call that explains it."""
        if gloo.TAKES_TIMEOUT_PER_CALL or not (self.is_connected and self._backends.borrowed_gloo):
            return self.timeout, self.timeout
        # Gloo's own timeout closes every connection, after which all ranks would look dead.
        limit = self.default_timeout
        ahead_of_gloo = max(limit / 2, limit - 3 * self.heartbeat.roll_call_seconds)
        return min(self.timeout, limit), min(self.timeout, ahead_of_gloo)

    def _find_cause(self, error: BaseException) -> Failure:
        # A rank that gives up announces why before it disconnects. One that dies cannot.
        deadline = time.monotonic() + self.heartbeat.roll_call_seconds
        if isinstance(error, ConnectionError):
            deadline += _ORPHAN_SECONDS
        while True:
            if failure := self._failure_of_departed():
                return failure
            if time.monotonic() >= deadline:
                # In a tree, a transfer may have broken on a rank that is no neighbour.
                if dead := self._backends.disconnected_from_process_group():
                    return self._death_of(dead)
                return self._with_note_on_store(f"a transfer failed: {shorten(str(error))}")
            time.sleep(self.heartbeat.roll_call_seconds / 16)

    def _failure_of_departed(self) -> Failure | None:
        """Returns the failure that a rank has announced, or else the death of a neighbour."""
        dead, announced = self._find_departed()
        return announced or (self._death_of(dead) if dead else None)

    def _find_departed(self) -> tuple[list[int], Failure | None]:
        """Returns the neighbours that have died or exited, and why a rank gave up, if one has."""
        if self.failure is not None:  # Another thread has given up, and closed our connections.
            return [], self.failure
        dead, reason = self._backends.departed()
        if self.exit_barrier and not dead:  # A rank that waits to exit keeps its connections open.
            dead = self.exit_barrier.first_to_arrive()
        return dead, self.heartbeat.announced_failure() or reason

    def _death_of(self, dead: list[int]) -> Failure:
        lost = tuple(sorted(self._ranks[rank] for rank in dead))
        # Let the others see the dead rank before we disconnect too. If the store has died with it,
        # closed connections may be all that they can go by.
        time.sleep(3 * TICK_SECONDS)
        return self._with_note_on_store(
            f"lost the connection to {name_ranks(lost)}, which died or exited; the cause is in the "
            f"log there. If it only ran out of data, use lazyreduce.lockstep.",
            lost,
        )

    def _with_note_on_store(self, headline: str, lost: tuple[int, ...] = ()) -> Failure:
        # Say if the store is silent. The true cause may then be its host, and the rank that we name
        # may only have given up on that host.
        note = f"\n  {SILENT_STORE}" if self.heartbeat.store.is_silent else ""
        return Failure(headline + note, lost)

    def _give_up(self, failure: Failure) -> PeerError:
        """Makes the group unusable on every rank. If two threads get here, the first decides."""
        with self._giving_up:
            if self.failure is None:
                self.failure = failure  # Set at once, in case Ctrl-C interrupts what follows.
                try:
                    failure = self.heartbeat.announce(failure, repeat=not self.is_connected)
                    self.failure = failure
                finally:
                    self.has_ended.set()
                    if self.is_connected:
                        self._backends.abort_gloo(failure)
                    self._backends.abort_nccl()
                outlook = f"The process group is unusable. {self._state_of_weights()}"
                self.failure = Failure(f"{failure.reason}\n{outlook}", failure.lost)
            return PeerError(self.failure.reason, self.failure.lost)

    def _state_of_weights(self) -> str:
        # The weights may also have been trained through another group than this one.
        if self._backends.has_nccl or any(map(nccl.is_like_nccl, nccl.backends_in_use())):
            return _UNTRUSTED
        return _OVERWRITTEN if self.overwrites_weights else _INTACT
