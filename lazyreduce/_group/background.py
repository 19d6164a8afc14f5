"""Runs calls that may block forever, such as those to a stopped store, off the caller's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> "Future[Result]":
    """An executor would not do: the interpreter waits for its threads before it exits."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            # The traceback would keep the store, and with it the port, in use.
            future.set_exception(error.with_traceback(None))

    threading.Thread(target=run, name="lazyreduce-store", daemon=True).start()
    return future
