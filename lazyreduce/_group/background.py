"""Runs calls that may block forever, such as those to a stopped store, off the caller's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")

# At exit, a request to the store and the aborts of two communicators may each block for good.
_SPARE_THREADS = 3

_spares: list[threading.Thread] = []
_for_spares: "SimpleQueue[Callable[[], None]]" = SimpleQueue()


def reserve_threads_for_exit() -> None:
    """Starts idle threads for `in_background`, since Python 3.12.1 starts none as it exits."""
    _spares[:] = [thread for thread in _spares if thread.is_alive()]  # A fork loses them.
    while len(_spares) < _SPARE_THREADS:
        _spares.append(threading.Thread(target=_serve, name="lazyreduce-spare", daemon=True))
        _spares[-1].start()


def _serve() -> None:
    while True:
        _for_spares.get()()


def in_background(function: Callable[[], Result]) -> "Future[Result]":
    """An executor would not do: the interpreter waits for its threads before it exits."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            # The traceback would keep the store, and with it the port, in use.
            future.set_exception(error.with_traceback(None))

    try:
        threading.Thread(target=run, name="lazyreduce-store", daemon=True).start()
    except RuntimeError:
        if not any(thread.is_alive() for thread in _spares):
            raise
        _for_spares.put(run)
    return future
