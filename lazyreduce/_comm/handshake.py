"""The first contact between the ranks of a group, which opens the private channel.

It goes through the store, where it cannot be paired with a collective of the program's. The ranks
vote after each step, so that either all of them get the channel, or none does.
"""

import contextlib
import errno
import ipaddress
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from .._errors import logger, shorten
from .._torch import gloo_options, set_gloo_timeout
from . import gloo
from .background import TICK_SECONDS, finishes, in_background
from .gloo import Place, Subgroup

Result = TypeVar("Result")

CONNECT_SECONDS = 10.0

# Beside its connections, a Gloo device holds a listener, an event loop and a pipe.
_DESCRIPTORS_PER_DEVICE = 6
# Other threads may open this many files while the channel connects.
_SPARE_DESCRIPTORS = 16
# Linux's requests for an interface's flags and address, and the flag of one that is running.
_GET_FLAGS, _GET_ADDRESS, _RUNNING = 0x8913, 0x8915, 0x40


class _NoPrivateChannel(Exception):
    """Some rank could not open its part of the channel. Every rank raises this."""


def peek(store: dist.Store, key: str) -> str:
    """Returns a key's value, or "" for a missing key, for which `Store.get` would wait."""
    return store.get(key).decode() if store.check([key]) else ""


def wants_private_channel() -> bool:
    choice = os.environ.get("LAZYREDUCE_CHANNEL") or "private"
    if choice not in ("private", "group"):
        raise ValueError(f"LAZYREDUCE_CHANNEL must be 'private' or 'group', not {choice!r}.")
    return choice == "private" and dist.is_gloo_available()


class Handshake:
    """The steps by which the ranks meet in the store, and open the private channel.

    A step blocks until all ranks are there, so run it in the background. Setting `cancelled` makes
    it raise.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, cancelled: threading.Event) -> None:
        self._store, self._rank, self._size, self._cancelled = store, rank, size, cancelled

    def open_private_channel(self, prefix: str, wanted: bool, beside_nccl: bool) -> list[Subgroup]:
        """Returns this rank's subgroups, or none unless every rank wants and gets the channel."""
        store = dist.PrefixStore(prefix, self._store)
        address = None
        if wanted:
            # Only a job on NCCL shows that the interface which was chosen for NCCL is reachable.
            address = address_chosen_for_nccl() if beside_nccl else None
            address = address or address_towards_store(store)
        if address and not is_loopback(address):
            store.set("address", address)
        if not self._all_vote_yes(store, "wanted", wanted):
            return []
        # The store's host may know the store by a name that leads to loopback. It then listens
        # on its route to some rank on another host.
        if address and is_loopback(address) and (remote := peek(store, "address")):
            address = address_towards(remote)
        try:
            options = self._on_all_ranks(store, "listening", partial(self._listen, address))
            subgroups = self._on_all_ranks(
                store, "connected", partial(self._try_to_connect, store, options)
            )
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
        # Before torch 2.10, Gloo applies the short deadline for connecting to every later
        # collective. So the first connection was only a trial, and we connect again without one.
        del subgroups, options
        never = time.monotonic() + gloo.NEVER.total_seconds()
        return self._connect(
            dist.PrefixStore("lasting", store), self._listen(address, check=False), never
        )

    def fresh_prefix(self) -> str:
        """Returns a prefix of the store that no earlier run has used, the same on all ranks.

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
        """Returns the ranks for which `fresh_prefix` is waiting."""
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

    def _listen(self, address: str | None, *, check: bool = True) -> dict[Place, Any]:
        """Opens a listening socket for each of this rank's subgroups. Returns Gloo's options."""
        places = gloo.places_of(self._rank, self._size)
        if check:
            check_descriptors(places)
        return {place: gloo_options(chosen_interfaces(), address) for place in places}

    def _try_to_connect(self, store: dist.Store, options: dict[Place, Any]) -> list[Subgroup]:
        # Gloo may take five times its timeout, so it is left behind in a thread of its own.
        seconds = CONNECT_SECONDS + self._size / 100
        attempt = in_background(partial(self._connect, store, options, time.monotonic() + seconds))
        if not finishes(attempt, seconds):
            raise TimeoutError(f"the ranks did not connect within {seconds:.0f} s")
        if error := attempt.exception():
            raise RuntimeError(str(error))  # Raising `error` would put the store in a cycle.
        return attempt.result()

    @staticmethod
    def _connect(store: dist.Store, options: dict[Place, Any], deadline: float) -> list[Subgroup]:
        subgroups = []
        for place, own in options.items():
            # Give Gloo the deadline too: while it waits for a key, no other thread can use the
            # store.
            left = max(deadline - time.monotonic(), TICK_SECONDS)
            set_gloo_timeout(own, timedelta(seconds=left))
            subgroups.append(Subgroup(place, store, own))
        return subgroups

    def _on_all_ranks(self, store: dist.Store, name: str, step: Callable[[], Result]) -> Result:
        """Returns the result of `step`, or raises on every rank if it has failed on any."""
        try:
            result, failed = step(), False
        except (RuntimeError, OSError, ValueError) as error:
            failed = True
            store.compare_set("why", "", f"on the group's rank {self._rank}, {shorten(str(error))}")
        if not self._all_vote_yes(store, name, not failed):
            raise _NoPrivateChannel(peek(store, "why"))
        return result

    def _all_vote_yes(self, store: dist.Store, question: str, yes: bool) -> bool:
        # One counter holds both numbers: it is the votes, plus `base` times the noes.
        base = self._size + 1
        tally = store.add(question, 1 if yes else 1 + base)

        def counted() -> bool:
            nonlocal tally
            if tally % base < self._size:
                tally = store.add(question, 0)
            return tally % base == self._size

        self.poll(counted)
        return tally < base


# What the private channel needs of the host: an address that others reach, and descriptors


def chosen_interfaces() -> list[str]:
    """Returns the interfaces in GLOO_SOCKET_IFNAME. As in torch, one character is ignored."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return [name for name in names.split(",") if name] if len(names) > 1 else []


def address_chosen_for_nccl() -> str | None:
    """Returns the IPv4 address of the first interface that NCCL_SOCKET_IFNAME admits.

    The variable is read as NCCL reads it. It lists prefixes. A leading `^` excludes them, and `=`
    makes them whole names.
    """
    choice = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if len(choice) < 2 or sys.platform != "linux":
        return None
    excludes, choice = choice.startswith("^"), choice.removeprefix("^")
    is_exact, listed = choice.startswith("="), choice.removeprefix("=").split(",")
    prefixes = tuple(filter(None, listed))
    for name, address in _running_interfaces().items():
        if (name in prefixes if is_exact else name.startswith(prefixes)) != excludes:
            return address
    return None


def _running_interfaces() -> dict[str, str]:
    """Returns the IPv4 address of each running interface, by name, in the kernel's order."""
    import fcntl

    found = {}
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in sorted(socket.if_nameindex()):
            request = struct.pack("40s", os.fsencode(name))
            with contextlib.suppress(OSError):  # The interface has no IPv4 address.
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)
                if flags & _RUNNING:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24])
    return found


def address_towards_store(store: dist.Store) -> str | None:
    """Returns this host's address on its route to the store, or None if that is no TCPStore."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return address_towards(store.host) if isinstance(store, dist.TCPStore) else None


def address_towards(host: str) -> str | None:
    """Returns this host's address on its route to `host`. The datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        # Gloo needs all ranks in one family, so all try IPv4 first.
        for family, kind, _, _, target in sorted(
            socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def check_descriptors(places: list[Place]) -> None:
    """Raises if these subgroups would use up the file descriptors, which makes Gloo abort."""
    if sys.platform == "win32":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    each = sum(len(place.peers) + _DESCRIPTORS_PER_DEVICE for place in places)
    needed = each * max(1, len(chosen_interfaces())) + _SPARE_DESCRIPTORS
    try:
        free = limit - sum(int(name) < limit for name in os.listdir("/dev/fd"))
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            return
        free = 0
    if limit != resource.RLIM_INFINITY and free < needed:
        raise OSError(f"it needs {needed} file descriptors, and {free} are free; raise `ulimit -n`")
