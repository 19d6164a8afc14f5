"""Turns calls that may block forever into waits that can be interrupted and given up.

Such a call runs in a daemon thread, and the caller polls for its end.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

TICK_SECONDS = 0.1
# Returns whether something has finished, after blocking for about one tick at most.
Poll = Callable[[], bool]

# At exit, three calls may each block a thread forever: a request to the store, and the aborts of
# two communicators.
_SPARE_THREADS = 3

_spares: list[threading.Thread] = []
_jobs_for_spares: "SimpleQueue[Callable[[], None]]" = SimpleQueue()


def in_background(function: Callable[[], Result]) -> "Future[Result]":
    """Runs `function` in a daemon thread. Python would wait for an executor's threads at exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            # The traceback would keep the store alive, and with it the store's port in use.
            future.set_exception(error.with_traceback(None))

    try:
        threading.Thread(target=run, name="lazyreduce-background", daemon=True).start()
    except RuntimeError:
        if not any(thread.is_alive() for thread in _spares):
            raise
        _jobs_for_spares.put(run)
    return future


def reserve_threads_for_exit() -> None:
    """Starts idle threads for `in_background`, since Python 3.12.1 starts none as it exits."""
    _spares[:] = [thread for thread in _spares if thread.is_alive()]  # None survives a fork.
    while len(_spares) < _SPARE_THREADS:
        _spares.append(threading.Thread(target=_serve, name="lazyreduce-spare", daemon=True))
        _spares[-1].start()


def _serve() -> None:
    while True:
        _jobs_for_spares.get()()


def finishes(future: "Future[Any]", seconds: float = TICK_SECONDS) -> bool:
    """Returns whether the future gets a result or an error within that time."""
    return not wait([future], seconds).not_done


def comes_true(
    condition: Callable[[], bool], seconds: float = TICK_SECONDS, pause: float = 5e-5
) -> bool:
    """Tests `condition` every `pause` seconds, until it is true or the time is up."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
    return True
