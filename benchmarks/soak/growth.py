"""A rank's bytes and connections for a steady agreement grow with the logarithm of the ranks."""

import math
import re
import resource
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from faulty import join, launched_ranks, sockets
from torch import nn

import lazyreduce
from lazyreduce._reducer.state import state_of

from . import progress, require

_SIZES = (8, 16, 32, 64)
_TENSORS = 1000
_WARM_UP, _STEPS = 9, 11
# A level of the tree fills up in steps. From 16 ranks to 64, linear growth would need 2.8.
_SLACK = 1.4


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float  # Unlike the time, it depends little on how many ranks share a core.
    sent: int  # As the kernel counts, so with Gloo's headers.
    connections: int


def run() -> str:
    most = {}
    for size in _SIZES:
        with launched_ranks(size) as ranks:
            ranks.run(join, "torch", deadline=300)
            costs = ranks.run(_measure, deadline=300)
        most[size] = Cost(*map(max, zip(*costs)))
        usual = Cost(*map(statistics.median_low, zip(*costs)))
        progress(f"{size} ranks, the median: {_describe(usual)}")
        progress(f"{size} ranks, the most:   {_describe(most[size])}")
    # Eight ranks need no tree, so the next size is the yardstick.
    _, base, *larger = _SIZES
    for size in larger:
        allowed = _SLACK * math.log(size) / math.log(base)
        for what in ("sent", "connections"):
            growth = getattr(most[size], what) / getattr(most[base], what)
            require(growth <= allowed, f"{what}: {growth:.1f} times from {base} ranks to {size}")
    return f"logarithmic; on {_SIZES[-1]} ranks at most {_describe(most[_SIZES[-1]])}"


def _describe(cost: Cost) -> str:
    times = f"{cost.seconds * 1e3:.1f} ms ({cost.processor_seconds * 1e3:.1f} ms of CPU)"
    return f"{times}, {cost.sent:,} B sent, {cost.connections} connections"


def _counters() -> tuple[float, float, int]:
    written = re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0]
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return time.perf_counter(), usage.ru_utime + usage.ru_stime, int(written)


def _measure() -> Cost:
    channel: Any = state_of(None).group.channel
    merge, merges, steps = channel.merge, [], []

    def measured_merge(*arguments: Any, **options: Any) -> Any:
        dist.barrier()  # Leaves out the wait for ranks that are still collecting.
        before = _counters()
        merged = merge(*arguments, **options)
        merges.append([now - then for now, then in zip(_counters(), before)])
        dist.barrier()  # And the work of those that have gone on.
        return merged

    channel.merge = measured_merge
    model = nn.ParameterList(torch.zeros(1) for _ in range(_TENSORS))
    connections = len(sockets())
    for _ in range(_WARM_UP + _STEPS):
        merges.clear()
        for parameter in model:
            parameter.grad = torch.ones_like(parameter)
        # On "shm" no gradients travel inside the agreement, so the bytes are its own.
        lazyreduce.sync(model, transport="shm")
        steps.append(list(map(sum, zip(*merges))))
    seconds, processor_seconds, sent = map(statistics.median_low, zip(*steps[_WARM_UP:]))
    return Cost(seconds, processor_seconds, sent, len(sockets()) - connections)
