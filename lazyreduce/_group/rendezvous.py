"""Gives a new process group a part of the launcher's store that no earlier group has used.

torchrun keeps its store through a restart, and Gloo would connect to the addresses left there.
"""

import contextlib
import threading
import time
from concurrent.futures import wait
from datetime import timedelta

import torch.distributed as dist

from .._errors import PeerError, logger, name_ranks
from . import link
from .background import in_background
from .handshake import Handshake

_STORE_SECONDS = 5.0

_has_joined = False


def fresh_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The store, this rank and the world's size, once all ranks are there."""
    global _has_joined
    if _has_joined:
        # We may reach the store of the last group just before rank 0 destroys it.
        with contextlib.suppress(dist.DistNetworkError):
            return _meet(timeout)
    joined = _meet(timeout)
    _has_joined = True
    return joined


def _meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    if size == 1:
        return store, rank, size
    store, cancelled = dist.PrefixStore("lazyreduce-init", store), threading.Event()
    handshake = Handshake(store, rank, size, cancelled)
    prefix, seconds = in_background(handshake.fresh_prefix), timeout.total_seconds()
    deadline = time.monotonic() + seconds
    try:
        while wait([prefix], min(link.LOG_EVERY_SECONDS, deadline - time.monotonic())).not_done:
            absent = _name_absent(handshake)
            if time.monotonic() >= deadline:
                raise PeerError(
                    f"timed out after {seconds:g} s of waiting for {absent} to join. Call "
                    "lazyreduce.init on every rank, or raise its timeout=."
                )
            logger.warning("rank %d is waiting for %s to call lazyreduce.init.", rank, absent)
    finally:
        cancelled.set()
    return dist.PrefixStore(prefix.result(), store), rank, size


def _name_absent(handshake: Handshake) -> str:
    absent = in_background(handshake.absent)
    return (
        name_ranks(absent.result()) if wait([absent], _STORE_SECONDS).done else "the store's host"
    )
