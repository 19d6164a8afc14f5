"""What the private channel needs of the host: an address that others reach, and descriptors."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys

import torch.distributed as dist

from .tree import Place

# Beside its connections, a Gloo device holds a listener, an event loop and a pipe.
_DESCRIPTORS_PER_DEVICE = 6
# For what other threads open meanwhile.
_SPARE_DESCRIPTORS = 16
# Linux's requests for an interface's flags and address, and the flag of one that is running.
_GET_FLAGS, _GET_ADDRESS, _RUNNING = 0x8913, 0x8915, 0x40


def chosen_interfaces() -> list[str]:
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return [name for name in names.split(",") if name] if len(names) > 1 else []  # As torch does.


def address_chosen_for_nccl() -> str | None:
    """The IPv4 address of the first interface that NCCL_SOCKET_IFNAME admits, as NCCL takes it.

    The variable lists prefixes. A leading `^` excludes them, and `=` makes them whole names.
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
    """Their IPv4 addresses by name, in the kernel's order."""
    import fcntl

    found = {}
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in sorted(socket.if_nameindex()):
            request = struct.pack("40s", os.fsencode(name))
            with contextlib.suppress(OSError):  # It has no such address.
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)
                if flags & _RUNNING:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24])
    return found


def address_towards_store(store: dist.Store) -> str | None:
    """None if the store is not on the network, as a file is not."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return address_towards(store.host) if isinstance(store, dist.TCPStore) else None


def address_towards(host: str) -> str | None:
    """This host's address on its route to another. Connecting a datagram socket sends nothing."""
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
    """Raises if they would run out, since Gloo would then abort the process."""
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
