"""What this process can see of its host's GPUs, or of accelerators of another kind."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Gpus:
    """`identities` has an entry for each index, equal in all processes that see that same GPU."""

    type: str
    backend: str
    has_backend: bool
    identities: tuple[str, ...]
    current: int


def visible_gpus() -> Gpus | None:
    """None also for an accelerator that has no collectives of its own, such as Apple's."""
    if not torch.accelerator.is_available():
        return None
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    try:
        backend = dist.get_default_backend_for_device(accelerator)
    except ValueError:
        return None
    if backend == "gloo" or not (identities := _identities(accelerator.type)):
        return None
    current = torch.accelerator.current_device_index()
    return Gpus(accelerator.type, backend, dist.is_backend_available(backend), identities, current)


def select(gpus: Gpus | None, index: int | None) -> torch.device:
    """Makes a GPU the current one, and returns it; or the CPU if there is no `index`."""
    if gpus is None or index is None:
        return torch.device("cpu")
    torch.accelerator.set_device_index(index)
    return torch.device(gpus.type, index)


def _identities(device_type: str) -> tuple[str, ...]:
    """An index would not do: a launcher may show each task another GPU as its number 0."""
    describe = getattr(
        torch.get_device_module(device_type), "get_device_properties", lambda _: None
    )
    properties: list[Any] = [describe(index) for index in range(torch.accelerator.device_count())]
    names = [str(getattr(gpu, "uuid", "")) for gpu in properties]
    if not all(name.strip("0-") for name in names) or len(set(names)) < len(names):
        names = _numbers_on_host(device_type, len(names))
    for index, gpu in enumerate(properties):
        # The slices of one GPU have UUIDs of their own, but NCCL takes them for the same.
        if "MIG" in getattr(gpu, "name", "").split():
            names[index] = (
                f"MIG {getattr(gpu, 'pci_domain_id', '')}:{getattr(gpu, 'pci_bus_id', '')}"
            )
    machine = _machine()
    return tuple(f"{machine} {name}" for name in names)


def _numbers_on_host(device_type: str, count: int) -> list[str]:
    """For a driver that gives no UUIDs, or the same one to all."""
    masks = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
    for mask in (*masks, f"{device_type.upper()}_VISIBLE_DEVICES"):
        if len(listed := os.environ.get(mask, "").replace(",", " ").split()) == count:
            return listed
    return [str(index) for index in range(count)]


def _machine() -> str:
    """Containers on one machine have host names of their own, but share its kernel."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
