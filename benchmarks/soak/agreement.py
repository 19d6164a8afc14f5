"""The agreement's time and bytes grow no faster than the number of tensors."""

import contextlib
import statistics
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from faulty import new_ranks
from torch import nn

import lazyreduce
from lazyreduce._comm.channel import _Hop
from lazyreduce._reducer import steps

from . import progress, require

# How much dearer a tensor may be among ten times as many. Quadratic growth would make it 10.
_TIME_SLACK, _BYTES_SLACK = 3.0, 1.25


class Cost(NamedTuple):
    seconds: float  # Of collecting and agreeing; the transfer is left out.
    sent: int


def run(most: int) -> str:
    costs = {}
    for tensors in (most // 100, most // 10, most):
        # The private channel would send messages through shared memory, which counts no bytes.
        with new_ranks(2, LAZYREDUCE_CHANNEL="group") as ranks:
            costs[tensors] = ranks.run(_measure, tensors, deadline=300)[0]
        cells = [f"{k} {c.seconds * 1e3:.1f} ms, {c.sent:,} B" for k, c in costs[tensors].items()]
        progress(f"{tensors:>7,} tensors: {'; '.join(cells)}")
    for few, many in pairwise(costs):
        for kind, before in costs[few].items():
            after, where = costs[many][kind], f"{kind}, from {few:,} to {many:,} tensors"
            slower, larger = after.seconds / before.seconds, after.sent / before.sent
            require(slower <= _TIME_SLACK * many / few, f"{slower:.0f} times the time: {where}")
            require(larger <= _BYTES_SLACK * many / few, f"{larger:.0f} times the bytes: {where}")
    steady = costs[most]["steady"]
    return f"linear; {most:,} tensors take {steady.seconds * 1e3:.0f} ms and {steady.sent:,} bytes"


def _measure(tensors: int) -> dict[str, Cost]:
    agree, send, costs, frame_sizes = steps.agree_on_target, _Hop._send, [], []

    def counted_send(hop: _Hop, frames: Any, data: bytes) -> None:
        frame_sizes.append(frames.size)  # A frame counts once, however many ranks it goes to.
        send(hop, frames, data)

    def timed_agree(*arguments: Any) -> Any:
        dist.barrier()
        frame_sizes.clear()
        started = time.perf_counter()
        try:
            return agree(*arguments)
        finally:
            costs.append(Cost(time.perf_counter() - started, sum(frame_sizes)))

    def median_of(calls: int, change: bool = False) -> Cost:
        for _ in range(calls):
            if change:
                model[0] = nn.Parameter(torch.zeros(len(model[0]) + 1))
            with contextlib.suppress(lazyreduce.MismatchError):
                # On "shm" no gradients travel inside the agreement, so the bytes are its own.
                lazyreduce.sync(model, transport="shm", verify=not change)
        return Cost(*map(statistics.median_low, zip(*costs[-calls:])))

    model = nn.ParameterList(torch.zeros(1) for _ in range(tensors))
    for parameter in list(model)[dist.get_rank() :: 3]:
        parameter.grad = torch.ones(1)
    lazyreduce.sync(model, transport="shm")
    steps.agree_on_target, _Hop._send = timed_agree, counted_send
    measured = {"steady": median_of(5)}
    measured["changed"] = median_of(3, change=True)
    if dist.get_rank() == 1:
        model.append(torch.zeros(1))
    measured["disagreeing"] = median_of(3)
    return measured
