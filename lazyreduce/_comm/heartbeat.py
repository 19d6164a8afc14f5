"""Finds out, through the store, which ranks are missing and what they are doing.

A thread on each rank posts a changing status, but only while the rank waits: for the others in
lazyreduce, or inside a call to torch.distributed. A healthy job posts nothing. A rank that has
waited long holds a roll call: it reads all statuses twice, and sees which have not changed.
"""

import contextlib
import gc
import json
import operator
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import abridge, name_ranks, ranks_by_value
from . import gloo
from .background import Poll, comes_true, finishes, in_background
from .handshake import peek

Result = TypeVar("Result")

SILENT_STORE = "the store does not answer: its host, often rank 0, may be gone, stopped or cut off"

_WAITING = "waiting"
_NO_SIGN = "no sign: busy, stopped, cut off, or in a barrier or collective of your own"
_ROLL_CALL_KEY = "roll-call"
_EARLY_STARTS_KEY = "early-starts"
_UNDER_WAY = "calling"
_STORE_SECONDS = 2.0
_DISTRIBUTED = os.path.dirname(dist.__file__)
_FUNCTION = torch.autograd.function.__file__
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Failure(NamedTuple):
    """Why a group became unusable, in the form in which one rank tells the others."""

    reason: str
    lost: tuple[int, ...] = ()  # Global ranks.

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Failure":
        reason, lost = json.loads(text)
        return cls(reason, tuple(lost))


class EarlyStarts(NamedTuple):
    """How far a rank's overlap has got. See `Group.merge_beside_early_transfers`."""

    merges: int  # How many such merges the group had finished by then.
    started: int  # How many early buckets the rank has started.


class GuardedStore:
    """A store whose host may be dead or stopped. A request then gives None, and does not block."""

    def __init__(self, store: dist.Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        self._last_request: Future[Any] | None = None

    @property
    def is_silent(self) -> bool:
        """Whether the last request has failed, or is still unanswered."""
        last = self._last_request
        return last is not None and (not last.done() or last.exception() is not None)

    def ask(self, request: Callable[[dist.Store], Result]) -> Result | None:
        """Calls `request` with the underlying store.

        A request that is not answered in time goes on in the background, and later ones are dropped
        meanwhile. So writes that belong together must be in one request.
        """
        if self.is_silent:  # torch would log a stack trace for each request to a dead store.
            return None
        self._last_request = future = in_background(partial(request, self._store))
        is_answered = finishes(future, self._seconds) and not future.exception()
        return future.result() if is_answered else None

    def read(self, key: str) -> str | None:
        return self.ask(lambda store: peek(store, key))

    def replace(self, key: str, old: str, new: str) -> str | None:
        """Sets a key if it still holds `old`. Returns what it holds afterwards."""
        return self.ask(lambda store: store.compare_set(key, old, new).decode())

    def add(self, key: str, amount: int) -> int | None:
        return self.ask(lambda store: store.add(key, amount))


class Heartbeat:
    """Posts this rank's status and its reason for giving up, and reads those of the others."""

    # The heartbeats of the groups in which this process is waiting. The heartbeat of any other
    # group reads this list, and posts that the rank waits in the wrong group.
    _waiting: ClassVar[list["Heartbeat"]] = []

    def __init__(
        self, store: dist.Store, rank: int, size: int, group_exists: Callable[[], bool]
    ) -> None:
        self._raw_store, self._rank, self._size = store, rank, size
        self._group_exists = group_exists
        self._period = max(0.2, size / 500)
        self.store = GuardedStore(store, _STORE_SECONDS + self._period)
        self._stale_failure: str | None = None  # A failure from an earlier run, or "".
        self._failure_to_repeat: str | None = None
        self.early_starts: EarlyStarts | None = None  # Posted if it lasts, and the rank is busy.
        self._starting = threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def roll_call_seconds(self) -> float:
        """A time that is long enough for every waiting rank to post."""
        return 4 * self._period

    def start(self) -> None:
        """Starts the thread, and notes what an earlier run left in the store. It may block."""
        with self._starting:
            if self._stale_failure is None:
                self._stale_failure = peek(self._raw_store, "failure")
                self._post("")
                self._raw_store.set(_EARLY_STARTS_KEY, "")
                thread = threading.Thread(target=self._beat, name="lazyreduce-watch", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_STORE_SECONDS)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Tells the other ranks, while the block runs, that this rank waits for them."""
        Heartbeat._waiting.append(self)
        try:
            yield
        finally:
            Heartbeat._waiting.remove(self)

    def statuses(self) -> list[str] | None:
        """Returns what each rank has posted last, or None if the store does not answer."""
        keys = [f"status/{rank}" for rank in range(self._size)]

        def read(store: dist.Store) -> list[str]:
            if store.check(keys):
                return [value.decode() for value in store.multi_get(keys)]
            return [peek(store, key) for key in keys]

        return self.store.ask(read)

    def early_starts_of_stuck_rank(self) -> EarlyStarts | None:
        """Returns what a rank has posted last, which may be out of date."""
        posted = self.store.read(_EARLY_STARTS_KEY)
        return EarlyStarts(*json.loads(posted)) if posted else None

    def announced_failure(self) -> Failure | None:
        """Returns why another rank gave up, if one has."""
        return self._unless_stale(self.store.read("failure"))

    def announce(self, failure: Failure, *, repeat: bool) -> Failure:
        """Tells the others why this rank gives up. Returns the first reason that any rank gave.

        A rank that has yet to `start` would take the reason for an earlier run's. With `repeat`,
        the thread posts it again and again, so that such a rank sees it change.
        """
        offered = _with_token(failure.encode())

        def offer(store: dist.Store) -> str:
            self.start()
            stale = self._stale_failure or ""
            return store.compare_set("failure", stale, offered).decode()

        failure = self._unless_stale(self.store.ask(offer)) or failure
        self._failure_to_repeat = failure.encode() if repeat else None
        return failure

    def _unless_stale(self, posted: str | None) -> Failure | None:
        if not posted or self._stale_failure in (None, posted):
            return None
        return Failure.decode(_without_token(posted))

    def _post(self, status: str) -> None:
        self._raw_store.set(f"status/{self._rank}", _with_token(status))

    def _beat(self) -> None:
        previous = previous_starts = None
        with contextlib.suppress(RuntimeError, OSError):  # The store has gone.
            while not self._stopped.wait(self._period) and self._group_exists():
                if self._failure_to_repeat:
                    self._raw_store.set("failure", _with_token(self._failure_to_repeat))
                status = self._status()
                # Post any other call only if it has lasted two beats. A shorter one is not stuck.
                if status is not None and status in (previous, _WAITING):
                    self._post(status)
                starts = self.early_starts
                if starts and starts == previous_starts and status != _WAITING:
                    self._raw_store.set(_EARLY_STARTS_KEY, json.dumps(starts))
                previous, previous_starts = status, starts

    def _status(self) -> str | None:
        if self in Heartbeat._waiting:
            return _WAITING
        if Heartbeat._waiting:
            return "in a lazyreduce call on another group; check group="
        return _blocking_call()


class RollCall:
    """Finds the ranks that keep this one waiting, and meanwhile goes on calling `poll`."""

    def __init__(self, heartbeat: Heartbeat, rank: int, ranks: list[int], poll: Poll) -> None:
        self._heartbeat, self._rank, self._ranks, self._poll = heartbeat, rank, ranks, poll

    def run(self) -> Failure | None:
        """Returns what the absent ranks are doing, or None if the wait has ended meanwhile.

        The result's `reason` has a line for each kind of absence, and `lost` has the silent ranks.
        """
        return self._run_shared() if gloo.needs_tree(len(self._ranks)) else self._run_alone()

    def _run_alone(self) -> Failure | None:
        before = self._heartbeat.statuses()
        if comes_true(self._poll, self._heartbeat.roll_call_seconds):
            return None
        after = self._heartbeat.statuses()
        if before is None or after is None:
            return Failure(SILENT_STORE)
        doing = [
            (_without_token(new) or _NO_SIGN) if new != old else _NO_SIGN
            for old, new in zip(before, after)
        ]
        doing[self._rank] = _WAITING
        grouped = ranks_by_value(self._ranks, doing)
        del grouped[_WAITING]
        lines = abridge([f"{name_ranks(ranks)}: {what}" for what, ranks in grouped.items()])
        text = "\n".join(lines) or "every rank has arrived, but no data moves: check the network"
        return Failure(text, tuple(sorted(grouped.get(_NO_SIGN, ()))))

    def _run_shared(self) -> Failure | None:
        """Lets one rank hold the roll call and post its result. Another takes over if it stalls.

        If every rank read every status, the store's load would grow with the square of the ranks.
        """
        store, seconds = self._heartbeat.store, self._heartbeat.roll_call_seconds
        seen = store.read(_ROLL_CALL_KEY)
        is_under_way = seen is not None and seen.endswith(_UNDER_WAY)
        take_over_at = time.monotonic() + 3 * seconds if is_under_way else 0.0
        while seen is not None:
            if time.monotonic() >= take_over_at:
                claim = _with_token(_UNDER_WAY)
                now = store.replace(_ROLL_CALL_KEY, seen, claim)
                if now == claim:
                    absent = self._run_alone()
                    result = _with_token(absent.encode()) if absent else ""
                    store.replace(_ROLL_CALL_KEY, claim, result)
                    return absent
            elif comes_true(self._poll, seconds / 4):
                return None
            else:
                now = store.read(_ROLL_CALL_KEY)
            if now != seen:
                if now and not now.endswith(_UNDER_WAY):
                    return Failure.decode(_without_token(now))
                seen, take_over_at = now, time.monotonic() + 3 * seconds if now else 0.0
        return Failure(SILENT_STORE)


def _with_token(text: str) -> str:
    """Adds a random word, so that each post differs from the last and shows a live writer."""
    return f"{secrets.token_hex(4)} {text}"


def _without_token(posted: str) -> str:
    return posted.partition(" ")[2]


def _blocking_call() -> str | None:
    """Describes the call to torch.distributed in which the main thread is, if there is one."""
    # In torch 2.6, looking at the frames of a thread that compiles makes its tracing fail.
    if _torch.is_another_thread_compiling():
        return None
    frame: Any = _current_frames().get(threading.main_thread().ident or 0)
    call = None
    # A differentiable collective has a frame of autograd's between two of torch.distributed's.
    while frame is not None and frame.f_code.co_filename.startswith((_DISTRIBUTED, _FUNCTION)):
        if frame.f_code.co_name != "wrapper" and frame.f_code.co_filename != _FUNCTION:
            call = frame.f_code.co_name
        frame = frame.f_back
    if frame is None or call is None or frame.f_code.co_filename.startswith(_PACKAGE):
        return None
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return f"in your own torch.distributed.{call} ({place}), which the other ranks have not entered"


def _current_frames() -> dict[int, Any]:
    # On Python 3.11 a garbage collection can start while this call holds the lock on the list of
    # threads, and then wait for that lock forever (CPython gh-106883).
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        # So the collector is off during the call. `map` runs no bytecode between the three steps,
        # which keeps other threads, and any fork, from finding it off.
        steps: Any = gc.disable, sys._current_frames, gc.enable
        # The result includes this frame. Storing it in a local would make a reference cycle, which
        # would keep all threads' frames alive.
        return cast(dict[int, Any], list(map(operator.call, steps))[1])
    return sys._current_frames()
