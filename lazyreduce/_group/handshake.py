"""The first contact between the ranks of a group.

It goes through the store, where it cannot collide with a collective of the user's.
"""

import os
import secrets
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._errors import logger, shorten
from . import gloo

CONNECT_SECONDS = 10.0


def peek(store: dist.Store, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""


def wants_private_channel() -> bool:
    choice = os.environ.get("LAZYREDUCE_CHANNEL") or "private"
    if choice not in ("private", "group"):
        raise ValueError(f"LAZYREDUCE_CHANNEL must be 'private' or 'group', not {choice!r}.")
    return choice == "private" and dist.is_gloo_available()


class Handshake:
    """Blocks until all ranks are there, so it runs in the background until `cancelled`."""

    def __init__(self, store: dist.Store, rank: int, size: int, cancelled: threading.Event) -> None:
        self._store, self._rank, self._size, self._cancelled = store, rank, size, cancelled

    def open_private_channel(self, wanted: bool) -> Any:
        """A Gloo group of our own if every rank wants one and gets one, or else None."""
        store = dist.PrefixStore(self.fresh_prefix(), self._store)
        if not self._all_say(store, "wanted", wanted):
            return None
        try:
            private = self._connect(store, timedelta(seconds=CONNECT_SECONDS + self._size / 10))
            reason = "it failed on another rank"
        except RuntimeError as error:
            private, reason = None, shorten(str(error))
        if self._all_say(store, "connected", private is not None):
            if gloo.TAKES_TIMEOUT_PER_CALL:
                return private
            # The short deadline would hold for every call, so that connection was only a trial.
            return self._connect(dist.PrefixStore("lasting", store), gloo.NEVER)
        logger.warning(
            "lazyreduce could not open its private channel (%s), and uses the process group "
            "itself. Setting GLOO_SOCKET_IFNAME to a reachable interface may help.",
            reason,
        )
        return None

    def fresh_prefix(self) -> str:
        """A store outlives restarts, so each rank believes only an answer to its own nonce."""
        store, nonce = self._store, secrets.token_hex(8)
        if self._rank == 0:
            store.set("prefix", nonce)
            keys = [f"{nonce}/here/{rank}" for rank in range(1, self._size)]
            self._poll(lambda: store.check(keys))
            store.set(f"{nonce}/seen", b" ".join(store.multi_get(keys)).decode())
            return nonce

        prefix = ""

        def seen() -> bool:
            nonlocal prefix
            if (offered := peek(store, "prefix")) != prefix:
                prefix = offered
                store.set(f"{prefix}/here/{self._rank}", nonce)
            return nonce in peek(store, f"{prefix}/seen")

        self._poll(seen)
        return prefix

    def absent(self) -> list[int]:
        """The ranks for which `fresh_prefix` is waiting."""
        store, prefix = self._store, peek(self._store, "prefix")
        others = range(1, self._size) if prefix else ()
        return [rank for rank in others if not store.check([f"{prefix}/here/{rank}"])] or [0]

    def _connect(self, store: dist.Store, timeout: timedelta) -> Any:
        private: Any = dist.ProcessGroupGloo(store, self._rank, self._size, timeout)
        private.barrier().wait()  # Gloo may connect lazily.
        return private

    def _all_say(self, store: dist.Store, question: str, yes: bool) -> bool:
        # One counter holds the number of votes, and above it the number of noes.
        base = self._size + 1
        tally = store.add(question, 1 if yes else 1 + base)

        def counted() -> bool:
            nonlocal tally
            if tally % base < self._size:
                tally = store.add(question, 0)
            return tally % base == self._size

        self._poll(counted)
        return tally < base

    def _poll(self, done: Callable[[], bool]) -> None:
        pause = 0.001
        while not done():
            if self._cancelled.wait(pause):
                raise InterruptedError("the handshake was cancelled")
            pause = min(2 * pause, 0.05 + self._size / 5000)
