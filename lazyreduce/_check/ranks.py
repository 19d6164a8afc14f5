"""Gathers values from the ranks, prints them on the first, and describes the ranks' setup.

Values are gathered through torch alone, since lazyreduce is what the check tests.
"""

import os
import platform
import socket
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import lazyreduce

from .._comm.shm import SharedMemoryTransport
from .._errors import abridge, name_ranks, ranks_by_value
from .._reducer.state import state_of

_MOST_LISTED = 8


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: Any) -> list[Any]:
    values = [value] * count_ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def say(*lines: str) -> None:
    if own_rank() == 0:
        print(*lines, sep="\n", flush=True)


def summarize(values: Sequence[Hashable]) -> list[str]:
    """Returns a line for each distinct value with the ranks that have it, but only a few lines."""
    holders = ranks_by_value(range(len(values)), values)
    if len(holders) == 1:
        return [str(values[0])]
    lines = [f"{value} ({name_ranks(ranks)})" for value, ranks in holders.items()]
    return abridge(lines, _MOST_LISTED)


# The software, the machines, and how the ranks communicate.

_VARIABLES = ("LAZYREDUCE_", "NCCL_", "TORCH_NCCL_", "GLOO_", "OMP_NUM_THREADS")


def describe(device: torch.device) -> None:
    """Prints the ranks' setup. What needs no sync comes first, in case the first sync fails."""
    backend = str(dist.get_backend_config()) if dist.is_initialized() else "none"
    variables = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_VARIABLES))
    say("lazyreduce check", "")
    _show(
        versions=_versions(device),
        system=platform.platform(),
        ranks=f"{count_ranks()}" if count_ranks() > 1 else "1, so no communication is checked",
        hosts=socket.gethostname(),
        devices=_device_name(device),
        backend=backend,
        variables=" ".join(variables) or "none",
    )
    lazyreduce.broadcast(torch.zeros(1, device=device))  # The first call opens the channel.
    _show(**_channel_and_transport(device))


def _show(**topics: str) -> None:
    of_all_ranks = gather(topics)
    for topic in topics:
        lines = summarize([theirs[topic] for theirs in of_all_ranks])
        say(*(f"  {'' if i else topic:<10} {line}" for i, line in enumerate(lines)))


def _versions(device: torch.device) -> str:
    versions: dict[str, object] = {
        "lazyreduce": lazyreduce.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    if device.type == "cuda":
        versions["ROCm" if torch.version.hip else "CUDA"] = torch.version.hip or torch.version.cuda
        if dist.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu, threads per rank: {torch.get_num_threads()}"
    indexed = torch.empty(0, device=device).device
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{indexed} {get_name(indexed)}" if get_name else str(indexed)


def _channel_and_transport(device: torch.device) -> dict[str, str]:
    """Names how messages and tensors travel. Every rank must call this: it may open a transport."""
    state = state_of(None)
    if state.group.link is None:
        return {"channel": "none", "transport": "none"}
    transport = state.transports.choose([device.type], "auto")[device.type]
    return {
        "channel": "private" if state.group.link.levels else "the process group",
        "transport": "shm" if isinstance(transport, SharedMemoryTransport) else "collective",
    }
