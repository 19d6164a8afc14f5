"""What the private channel needs of the host: an address that others reach, and descriptors."""

import contextlib
import errno
import ipaddress
import os
import socket
import sys

import torch.distributed as dist

from .tree import Place

# Beside its connections, a Gloo device holds a listener, an event loop and a pipe.
_DESCRIPTORS_PER_DEVICE = 6
# For what other threads open meanwhile.
_SPARE_DESCRIPTORS = 16


def chosen_interfaces() -> list[str]:
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return [name for name in names.split(",") if name] if len(names) > 1 else []  # As torch does.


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
