"""Brings each rank's bytes to the first rank alone."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .._group import gloo
from .._group.channel import device_in_group
from .._group.group import Group
from .raw import to_bytes

_ROUND_BYTES = 64 << 20  # What the first rank receives at a time.


def gather_bytes(group: Group, data: memoryview) -> list[bytearray]:
    """Every rank's data on the first rank, and an empty list on the others."""
    link, lengths = group.link, group.exchange(len(data))
    if link is None:
        return [bytearray(data)]
    is_gloo = link.carries_cpu_privately or link.backend_names.get("cpu") == "gloo"
    backend = link.private if link.carries_cpu_privately else link.group
    device = torch.device("cpu") if is_gloo else device_in_group(link)
    if is_gloo and backend is not link.private:
        link.connections.borrowed_gloo.add("cpu")
    if not is_gloo:
        link.wait_for_device()
    room = min(max(lengths), max(1 << 16, _ROUND_BYTES // group.size))
    received = [bytearray() for _ in lengths] if group.rank == 0 else []
    for start in range(0, max(lengths), room):
        padded = bytearray(data[start : start + room]).ljust(room, b"\0")
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        pieces = [torch.empty_like(mine) for _ in received]
        options: Any = dist.GatherOptions()
        options.rootRank = 0
        launch = partial(backend.gather, [pieces] if pieces else [], [mine], options)
        if is_gloo:
            options.timeout = gloo.NEVER
            link.wait_for_gloo(launch())
        else:
            link.wait_for_queued(link.launch("gather", mine, launch))
        for whole, piece, length in zip(received, pieces, lengths):
            whole += to_bytes(piece[: max(0, length - start)].cpu())
    return received
