"""The first contact between the ranks of a group.

It goes through the store, where it cannot collide with a collective of the user's.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from .._errors import logger, shorten
from .._torch import gloo_options, set_gloo_timeout
from . import gloo, network, tree
from .background import in_background
from .subgroup import Subgroup

Result = TypeVar("Result")

CONNECT_SECONDS = 10.0


class _NoPrivateChannel(Exception):
    """Raised on all ranks together."""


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

    def open_private_channel(self, prefix: str, wanted: bool, beside_nccl: bool) -> list[Subgroup]:
        """This rank's part of the channel if every rank wants and gets its own, or else nothing."""
        store = dist.PrefixStore(prefix, self._store)
        address = None
        if wanted:
            # Only a job on NCCL shows that the interface which was chosen for NCCL is reachable.
            address = network.address_chosen_for_nccl() if beside_nccl else None
            address = address or network.address_towards_store(store)
        if address and not network.is_loopback(address):
            store.set("address", address)
        if not self._all_say(store, "wanted", wanted):
            return []
        # The store's own host may know it by a name that leads to loopback.
        if address and network.is_loopback(address) and (remote := peek(store, "address")):
            address = network.address_towards(remote)
        try:
            options = self._all_do(store, "listening", partial(self._listen, address))
            subgroups = self._all_do(store, "connected", partial(self._try, store, options))
        except _NoPrivateChannel as reason:
            logger.warning(
                "lazyreduce could not open its private channel (%s), and uses the process group "
                "itself.%s If the network is the cause, set GLOO_SOCKET_IFNAME to a reachable "
                "interface.",
                str(reason),
                " On NCCL that makes the host wait for the GPU in every step." * beside_nccl,
            )
            return []
        if gloo.TAKES_TIMEOUT_PER_CALL:
            return subgroups
        # The short deadline would hold for every call, so that connection was only a trial.
        del subgroups, options
        never = time.monotonic() + gloo.NEVER.total_seconds()
        return self._connect(
            dist.PrefixStore("lasting", store), self._listen(address, check=False), never
        )

    def fresh_prefix(self) -> str:
        """A prefix of the store that no earlier run has used, the same on all ranks.

        The store may hold a prefix from before a restart. So each rank posts a random token under
        the one that it finds, and accepts that prefix only once rank 0 has echoed the token.
        """
        store: Any = self._store
        token = secrets.token_hex(8)
        if self._rank == 0:
            store.set("prefix", token)
            keys = [f"{token}/here/{rank}" for rank in range(1, self._size)]
            self.poll(lambda: store.check(keys))
            answers = [f"{token}/seen/{rank}" for rank in range(1, self._size)]
            store.multi_set(answers, [theirs.decode() for theirs in store.multi_get(keys)])
            return token

        prefix = ""

        def seen() -> bool:
            nonlocal prefix
            if (offered := peek(store, "prefix")) != prefix:
                prefix = offered
                store.set(f"{prefix}/here/{self._rank}", token)
            return peek(store, f"{prefix}/seen/{self._rank}") == token

        self.poll(seen)
        return prefix

    def absent(self) -> list[int]:
        """The ranks for which `fresh_prefix` is waiting."""
        store, prefix = self._store, peek(self._store, "prefix")
        others = range(1, self._size) if prefix else ()
        return [rank for rank in others if not store.check([f"{prefix}/here/{rank}"])] or [0]

    def poll(self, done: Callable[[], bool]) -> None:
        """Waits until `done`, and asks less often the more ranks share the store."""
        pause = 0.001
        while not done():
            if self._cancelled.wait(pause):
                raise InterruptedError("the handshake was cancelled")
            pause = min(2 * pause, 0.05 + self._size / 5000)

    def _listen(self, address: str | None, *, check: bool = True) -> dict[tree.Place, Any]:
        places = tree.places_of(self._rank, self._size)
        if check:
            network.check_descriptors(places)
        return {place: gloo_options(network.chosen_interfaces(), address) for place in places}

    def _try(self, store: dist.Store, options: dict[tree.Place, Any]) -> list[Subgroup]:
        # Gloo may take five times its timeout, so it is left behind in a thread of its own.
        seconds = CONNECT_SECONDS + self._size / 100
        attempt = in_background(partial(self._connect, store, options, time.monotonic() + seconds))
        if wait([attempt], seconds).not_done:
            raise TimeoutError(f"the ranks did not connect within {seconds:.0f} s")
        if error := attempt.exception():
            raise RuntimeError(str(error))  # Raising it here would tie the store into a cycle.
        return attempt.result()

    @staticmethod
    def _connect(
        store: dist.Store, options: dict[tree.Place, Any], deadline: float
    ) -> list[Subgroup]:
        subgroups = []
        for place, own in options.items():
            # While Gloo waits for a key, nothing else in this process can use the store.
            left = max(deadline - time.monotonic(), gloo.TICK_SECONDS)
            set_gloo_timeout(own, timedelta(seconds=left))
            subgroups.append(Subgroup(place, store, own))
        return subgroups

    def _all_do(self, store: dist.Store, name: str, step: Callable[[], Result]) -> Result:
        try:
            result, failed = step(), False
        except (RuntimeError, OSError, ValueError) as error:
            failed = True
            store.compare_set("why", "", f"on the group's rank {self._rank}, {shorten(str(error))}")
        if not self._all_say(store, name, not failed):
            raise _NoPrivateChannel(peek(store, "why"))
        return result

    def _all_say(self, store: dist.Store, question: str, yes: bool) -> bool:
        # One counter holds the number of votes, and above it the number of noes.
        base = self._size + 1
        tally = store.add(question, 1 if yes else 1 + base)

        def counted() -> bool:
            nonlocal tally
            if tally % base < self._size:
                tally = store.add(question, 0)
            return tally % base == self._size

        self.poll(counted)
        return tally < base
