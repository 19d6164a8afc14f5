"""The options of a Gloo group, which torch keeps under private names."""

from datetime import timedelta
from typing import Any

import torch


def gloo_options(interfaces: list[str], address: str | None) -> Any:
    """Listens on the interfaces; or else on the address; or else on that of the host's name."""
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
        gloo.create_device(hostname=address) if address else gloo.create_default_device()
    ]
    options._threads = 2 * len(options._devices)
    return options


def set_gloo_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout
