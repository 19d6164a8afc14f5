"""Finds out, through the store, which ranks are missing and what they are doing.

A thread on each rank posts a changing status, but only while the rank waits: for the others in
lazyreduce, or inside a call to torch.distributed. A healthy job posts nothing.
"""

import contextlib
import gc
import operator
import os
import secrets
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar, cast

import torch.distributed as dist

from .. import _torch
from .background import in_background
from .failure import Failure
from .handshake import peek

Result = TypeVar("Result")

SILENT_STORE = "the store does not answer: its host, often rank 0, may be gone, stopped or cut off"
WAITING = "waiting"

_STORE_SECONDS = 2.0
_DISTRIBUTED = os.path.dirname(dist.__file__)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _current_frames() -> dict[int, Any]:
    # On 3.11 a collection can start while this call holds the lock on the list of threads, and
    # then wait for that lock forever (CPython gh-106883).
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        # No bytecode runs between the three, so no other thread, or fork, finds the collector off.
        steps: Any = gc.disable, sys._current_frames, gc.enable
        # In a local, the result would hold this frame, and so all threads' frames, in a cycle.
        return cast(dict[int, Any], list(map(operator.call, steps))[1])
    return sys._current_frames()


def _blocking_call() -> str | None:
    """Describes the call to torch.distributed in which the main thread is, if there is one."""
    if _torch.is_another_thread_compiling():  # A look at its frames fails torch 2.6's tracing.
        return None
    frame: Any = _current_frames().get(threading.main_thread().ident or 0)
    call = None
    while frame is not None and frame.f_code.co_filename.startswith(_DISTRIBUTED):
        if frame.f_code.co_name != "wrapper":
            call = frame.f_code.co_name
        frame = frame.f_back
    if frame is None or call is None or frame.f_code.co_filename.startswith(_PACKAGE):
        return None
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return f"in your own torch.distributed.{call} ({place}), which the other ranks have not entered"


def with_token(text: str) -> str:
    """Differs each time, which shows that the writer is alive."""
    return f"{secrets.token_hex(4)} {text}"


def without_token(value: str) -> str:
    return value.partition(" ")[2]


class Heartbeat:
    # Lets the other groups' threads say that this rank waits in the wrong one.
    _waiting_in: "Heartbeat | None" = None

    def __init__(
        self, store: dist.Store, rank: int, size: int, group_exists: Callable[[], bool]
    ) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._group_exists = group_exists
        self._period = max(0.2, size / 500)
        self._old_reason: str | None = None
        self._repeated_reason: str | None = None
        self._request: Future[Any] | None = None
        self._starting = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lazyreduce-watch", daemon=True)

    @property
    def roll_call_seconds(self) -> float:
        """Long enough for every waiting rank to post."""
        return 4 * self._period

    @property
    def store_is_silent(self) -> bool:
        last = self._request
        return last is not None and (not last.done() or last.exception() is not None)

    def start(self) -> None:
        """Blocks on the store. What an earlier run left there is set aside."""
        with self._starting:
            if self._old_reason is None:
                self._old_reason = peek(self._store, "failure")
                self._post("")
                self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_STORE_SECONDS)

    def set_waiting(self, waiting: bool) -> None:
        Heartbeat._waiting_in = self if waiting else None

    def statuses(self) -> list[str] | None:
        keys = [f"status/{rank}" for rank in range(self._size)]

        def read() -> list[str]:
            if self._store.check(keys):
                return [value.decode() for value in self._store.multi_get(keys)]
            return [peek(self._store, key) for key in keys]

        return self._ask(read)

    def read(self, key: str) -> str | None:
        return self._ask(lambda: peek(self._store, key))

    def replace(self, key: str, old: str, new: str) -> str | None:
        """Sets a key if it still holds `old`. Returns what it holds afterwards."""
        return self._ask(lambda: self._store.compare_set(key, old, new).decode())

    def add(self, key: str, amount: int) -> int | None:
        return self._ask(lambda: self._store.add(key, amount))

    def announced(self) -> Failure | None:
        """Why another rank gave up, if one has."""
        return self._if_new(self.read("failure"))

    def announce(self, failure: Failure, *, repeat: bool) -> Failure:
        """Tells the others why this rank gives up. The first reason holds for all.

        A rank that has yet to `start` would take it for an earlier run's, unless we `repeat` it.
        """
        offered = with_token(failure.encode())

        def offer() -> str:
            self.start()
            return self._store.compare_set("failure", self._old_reason or "", offered).decode()

        failure = self._if_new(self._ask(offer)) or failure
        self._repeated_reason = failure.encode() if repeat else None
        return failure

    def _if_new(self, reason: str | None) -> Failure | None:
        if not reason or self._old_reason in (None, reason):
            return None
        return Failure.decode(without_token(reason))

    def _ask(self, request: Callable[[], Result]) -> Result | None:
        """None if the store is dead or stuck."""
        if self.store_is_silent:  # torch would log a stack trace for each request to a dead one.
            return None
        self._request = future = in_background(request)
        wait([future], _STORE_SECONDS + self._period)
        return future.result() if future.done() and not future.exception() else None

    def _post(self, status: str) -> None:
        self._store.set(f"status/{self._rank}", with_token(status))

    def _watch(self) -> None:
        previous = None
        with contextlib.suppress(RuntimeError, OSError):  # The store has gone.
            while not self._stopped.wait(self._period) and self._group_exists():
                if self._repeated_reason:
                    self._store.set("failure", with_token(self._repeated_reason))
                status = self._status()
                if status is not None and status in (previous, WAITING):
                    self._post(status)
                previous = status

    def _status(self) -> str | None:
        if Heartbeat._waiting_in is self:
            return WAITING
        if Heartbeat._waiting_in is not None:
            return "in a lazyreduce call on another group; check group="
        return _blocking_call()
