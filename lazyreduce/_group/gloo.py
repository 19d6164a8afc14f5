"""What Gloo has no interface for: pausing a wait, seeing a dead peer, cancelling."""

import contextlib
import ctypes
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch

# We keep the time ourselves, since Gloo's own timeout names no rank.
NEVER = timedelta(days=20)
TICK_SECONDS = 0.1
# Older versions ignore a collective's timeout, and keep to the one that the group was made with.
TAKES_TIMEOUT_PER_CALL = torch.__version__ >= "2.10"

_TICK = timedelta(seconds=TICK_SECONDS)
_UNUSED_TAG = 0x1A2B3C4D


def finishes(work: Any) -> bool:
    """Waits one tick, which leaves a collective running. Raises if the collective failed."""
    try:
        work.wait(_TICK)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _listen(backend: Any, peer: int) -> Any:
    return backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)


def disconnected(backend: Any, peers: Iterable[int]) -> list[int]:
    """The peers whose connection has closed: a receive from one is refused at once."""
    closed = []
    for peer in peers:
        try:
            _listen(backend, peer)
        except RuntimeError:
            closed.append(peer)
    return closed


def abort(backend: Any, peers: Iterable[int]) -> None:
    """Fails the pending collectives here and on the peers."""
    for peer in peers:
        # Gloo closes all of a group's connections when a receive times out.
        with contextlib.suppress(RuntimeError):
            _listen(backend, peer).wait(timedelta(milliseconds=1))
    keep_forever(backend)


def keep_forever(backend: Any) -> None:
    """Prevents the destructor, which joins threads that may never wake, and so blocks exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
