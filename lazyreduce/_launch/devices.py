"""Finds the GPUs that this process sees, and chooses the backend and each rank's GPU.

"GPU" stands for any kind of accelerator. Nothing here communicates: `place` is a pure function of
what all ranks have reported.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._comm.nccl import is_like_nccl
from .._errors import MismatchError, abridge, compose, name_ranks, ranks_by_value

_CURE = "Start one rank for each GPU, on hosts with the same kind of GPU and build of torch"


@dataclass(frozen=True)
class Gpus:
    """The GPUs that one process sees, and the `backend` that is made for them, such as NCCL.

    `identities` has an entry for each index, equal in all processes that see that same GPU.
    """

    type: str
    backend: str
    has_backend: bool
    identities: tuple[str, ...]
    current: int


def visible_gpus() -> Gpus | None:
    """Returns the GPUs that this process sees, or None if there are none.

    A GPU without a backend of its own, such as Apple's, does not count.
    """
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
    """Names each visible GPU. An index would not do: each task may see another GPU at 0."""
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
    """Returns the GPUs' numbers before masking, for a driver that gives no distinct UUIDs."""
    masks = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
    for mask in (*masks, f"{device_type.upper()}_VISIBLE_DEVICES"):
        if len(listed := os.environ.get(mask, "").replace(",", " ").split()) == count:
            return listed
    return [str(index) for index in range(count)]


def _machine() -> str:
    """Identifies the machine by its kernel, since each container has a host name of its own."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


@dataclass(frozen=True)
class Resources:
    """What a rank has, and which `backend` it asks for.

    `host_id` is its NCCL_HOSTID. NCCL takes ranks whose ids differ to be on different hosts.
    """

    host: str
    local_rank: int | None
    gpus: Gpus | None
    backend: str | None = None
    host_id: str | None = None


@dataclass(frozen=True)
class Placement:
    """The choice for one rank. `gpu` is an index among those that it sees, or None for the CPU.

    With `binds_gpu`, torch must be given that GPU as `device_id`. `advice` is for the error that
    comes if the backend cannot connect.
    """

    backend: str
    gpu: int | None
    local_rank: int
    local_size: int
    warning: str | None = None
    binds_gpu: bool = False
    advice: str | None = None


def place(ranks: Sequence[Resources]) -> list[Placement]:
    """Places each rank. Raises if they ask for different backends, or for one that cannot work."""
    hosts = ranks_by_value(range(len(ranks)), (rank.host for rank in ranks))
    local_ranks, indices = {}, {}
    for neighbours in hosts.values():
        for position, rank in enumerate(neighbours):
            given = ranks[rank].local_rank
            local_ranks[rank] = position if given is None else given
        indices.update(_gpu_indices(ranks, neighbours))

    asked = _asked_backend(ranks)
    obstacles = _obstacles(ranks, indices)
    first = next((rank.gpus for rank in ranks if rank.gpus), None)
    own = first.backend if first else "nccl"
    backend = asked or ("gloo" if obstacles else own)
    if obstacles and own in _backend_names(backend):
        headline = f"backend={backend!r} needs a GPU of its own for each rank."
        raise ValueError(compose(headline, obstacles, f"{_CURE}; or pass backend='gloo'."))

    warning = _warning(first, backend, obstacles) if first and len(ranks) > 1 else None
    uses_nccl = first is not None and is_like_nccl(_backend_for(first.type, backend) or "gloo")
    binds_gpu = uses_nccl and not _can_torch_guess(ranks, indices, local_ranks)
    advice = _advice_on_hidden_gpus(ranks, indices) if uses_nccl else None
    return [
        Placement(
            backend,
            indices[rank] if resources.gpus and can_use(resources.gpus, backend) else None,
            local_ranks[rank],
            len(hosts[resources.host]),
            warning,
            binds_gpu and resources.gpus is not None,
            advice,
        )
        for rank, resources in enumerate(ranks)
    ]


def can_use(gpus: Gpus, backend: str) -> bool:
    """Returns whether the gradients of a rank whose world has this backend may be on its GPU."""
    return any(_backend_for(gpus.type, name) for name in (backend, "gloo"))


def index_for(gpus: Gpus, local_rank: int | None) -> int:
    """Returns the index of a rank's GPU. Without a local rank, it keeps its current one."""
    return gpus.current if local_rank is None else local_rank % len(gpus.identities)


def _gpus_by_rank(ranks: Sequence[Resources]) -> dict[int, Gpus]:
    return {rank: resources.gpus for rank, resources in enumerate(ranks) if resources.gpus}


def _gpu_indices(ranks: Sequence[Resources], neighbours: list[int]) -> dict[int, int]:
    """Returns the GPU of each rank on one host.

    Ranks without a local rank keep their current GPUs, unless two would have the same.
    """
    seen = {rank: gpus for rank in neighbours if (gpus := ranks[rank].gpus)}
    current = {gpus.identities[gpus.current] for gpus in seen.values()}
    indices = {}
    for position, (rank, gpus) in enumerate(seen.items()):
        local_rank = ranks[rank].local_rank
        if local_rank is None and len(current) < len(seen):
            local_rank = position
        indices[rank] = index_for(gpus, local_rank)
    return indices


def _can_torch_guess(
    ranks: Sequence[Resources], indices: dict[int, int], local_ranks: dict[int, int]
) -> bool:
    """Returns whether torch finds every rank's GPU without `device_id`, which is best avoided.

    torch's guess is the global rank, or from torch 2.15 the local rank, modulo the number of GPUs.
    With `device_id`, torch 2.7.0 can hang in NCCL's non-blocking mode, and up to 2.14 the ranks
    outside a new Gloo group wait for its members to split the NCCL communicator.
    """
    return all(
        index_for(gpus, rank) == index_for(gpus, local_ranks[rank]) == indices[rank]
        for rank, gpus in _gpus_by_rank(ranks).items()
    )


def _advice_on_hidden_gpus(ranks: Sequence[Resources], indices: dict[int, int]) -> str | None:
    """Returns advice for a failure to connect, if a host's ranks do not see each other's GPUs.

    NCCL reaches a GPU that CUDA_VISIBLE_DEVICES hides, but fails if a cgroup denies it.
    """
    seen = _gpus_by_rank(ranks)
    hosts = ranks_by_value(seen, (ranks[rank].host_id or ranks[rank].host for rank in seen))
    for who in hosts.values():
        used = {seen[rank].identities[indices[rank]] for rank in who}
        if not all(used.issubset(seen[rank].identities) for rank in who):
            return (
                f"On {ranks[who[0]].host}, {name_ranks(who)} do not see each other's GPUs, which "
                "can keep NCCL from connecting. Under srun, use --gpus-per-node in place of "
                "--gpus-per-task, or add --gpu-bind=none."
            )
    return None


def _asked_backend(ranks: Sequence[Resources]) -> str | None:
    asked = ranks_by_value(range(len(ranks)), (rank.backend for rank in ranks))
    asked.pop(None, None)
    if len(asked) > 1:
        lines = abridge([f"{name!r} on {name_ranks(who)}" for name, who in asked.items()])
        cure = "Pass the same backend= to lazyreduce.init on every rank."
        raise MismatchError(compose("the ranks ask for different backends.", lines, cure))
    return next(iter(asked), None)


def _obstacles(ranks: Sequence[Resources], indices: dict[int, int]) -> list[str]:
    """Returns a line for each reason why the GPUs' own backend cannot be used."""
    seen = _gpus_by_rank(ranks)
    lines = []
    if without := [rank for rank in range(len(ranks)) if rank not in seen]:
        lines.append(f"no GPU is visible on {name_ranks(without)}")
    kinds = ranks_by_value(seen, (gpus.type for gpus in seen.values()))
    if len(kinds) > 1:
        lines += [f"the device is {kind} on {name_ranks(who)}" for kind, who in kinds.items()]
    if lacking := [rank for rank, gpus in seen.items() if not gpus.has_backend]:
        lines.append(f"torch was built without {seen[lacking[0]].backend} on {name_ranks(lacking)}")
    used = ((ranks[rank].host_id, gpus.identities[indices[rank]]) for rank, gpus in seen.items())
    for who in ranks_by_value(seen, used).values():
        if len(who) > 1:
            lines.append(f"{name_ranks(who)} share a GPU on {ranks[who[0]].host}")
    return abridge(lines)


def _warning(gpus: Gpus, backend: str, obstacles: list[str]) -> str | None:
    if not can_use(gpus, backend):
        headline = f"lazyreduce.init returns the CPU: {backend} cannot carry {gpus.type} tensors."
    elif _backend_for(gpus.type, backend) == "gloo":
        headline = f"Gloo will carry GPU tensors through the CPU, more slowly than {gpus.backend}."
    else:
        return None
    if not obstacles:
        return f"{headline} To use {gpus.backend}, leave out backend=."
    return compose(headline, obstacles, f"{_CURE}, to use {gpus.backend}.")


def _backend_names(backend: str) -> list[str]:
    """Returns the backends in a string such as 'nccl' or 'cpu:gloo,cuda:nccl'."""
    return [part.rpartition(":")[2] for part in backend.split(",")]


def _backend_for(device_type: str, backend: str) -> str | None:
    if ":" in backend:
        pairs = (part.partition(":") for part in backend.split(","))
        return next((name for device, _, name in pairs if device == device_type), None)
    return backend if device_type in dist.Backend.backend_capability.get(backend, ()) else None
