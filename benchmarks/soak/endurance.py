"""Many syncs of a changing model leave memory, threads and file descriptors flat."""

import ctypes
import functools
import gc
import mmap
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from faulty import TRANSPORTS, new_ranks
from torch import nn

import lazyreduce

from . import progress, require

_STAGES = 10
_WARM_UP = 6000  # Syncs in which the bounded caches fill.
# The heap fragments by a few MiB; the count of Python's objects shows a smaller leak.
_MOST_GROWTH_MIB = 8
_MOST_NEW_OBJECTS = 2000


class Usage(NamedTuple):
    mib: float
    objects: int
    threads: int
    descriptors: int


def run(syncs: int) -> str:
    stage = syncs // _STAGES
    with new_ranks(2) as ranks:
        baseline = ranks.run(_train, range(-_WARM_UP, 0), deadline=180)
        progress("    warmed up: " + "; ".join(map(_describe, baseline)))
        for start in range(0, stage * _STAGES, stage):
            usages = ranks.run(_train, range(start, start + stage), deadline=60 + stage / 20)
            progress(f"{start + stage:>7,} syncs: " + "; ".join(map(_describe, usages)))
    pairs = list(zip(baseline, usages))
    growth = max(last.mib - warm.mib for warm, last in pairs)
    require(growth < _MOST_GROWTH_MIB, f"memory grew by {growth:.1f} MiB")
    objects = max(last.objects - warm.objects for warm, last in pairs)
    require(objects < _MOST_NEW_OBJECTS, f"Python holds {objects:,} more objects")
    require(all(last.threads <= warm.threads for warm, last in pairs), "threads grew")
    require(all(last.descriptors <= warm.descriptors for warm, last in pairs), "descriptors grew")
    change = f"{growth:+.1f} MiB, {objects:+} objects, no more threads or descriptors"
    return f"{stage * _STAGES:,} syncs; {change}"


def _describe(usage: Usage) -> str:
    return f"{usage.mib:.1f} MiB, {usage.threads} threads, {usage.descriptors} descriptors"


@functools.cache
def _model() -> nn.ParameterDict:
    return nn.ParameterDict({"large": nn.Parameter(torch.zeros(80_000))})


def _change(model: nn.ParameterDict, step: int, shared: random.Random) -> None:
    """Names and shapes never come back, so a cache that keeps them all would show."""
    small = [name for name in model if name != "large"]
    if len(small) > 6:
        del model[small.pop(shared.randrange(len(small)))]
    model[f"added{step}"] = nn.Parameter(torch.zeros(shared.randint(1, 40), shared.randint(1, 40)))
    if small:
        model[shared.choice(small)] = nn.Parameter(torch.zeros(shared.randint(1, 999)))
        model[shared.choice(small)].requires_grad_(shared.random() < 0.5)


def _train(steps: range) -> Usage:
    model, rank, shared = _model(), dist.get_rank(), random.Random(steps.start)
    for step in steps:
        if step % 20 == 0:
            _change(model, step, shared)
        # Half of the steps use the same small parameters on both ranks, and so travel inline.
        alike, expected = shared.random() < 0.5, []
        for name, parameter in model.items():
            users = shared.choice([(), (0, 1)] if alike else [(), (0,), (1,), (0, 1)])
            if not parameter.requires_grad or (alike and name == "large"):
                users = ()
            parameter.grad = torch.full_like(parameter, rank + 1) if rank in users else None
            expected.append(sum(user + 1 for user in users) / 2)
        lazyreduce.sync(model, tag=step, transport=shared.choice(TRANSPORTS))
        found = [0 if p.grad is None else p.grad.view(-1)[-1].item() for p in model.values()]
        require(found == expected, f"step {step} gave {found}, not {expected}")
    return _usage()


def _usage() -> Usage:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps freed pages resident.
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, descriptors = (len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd"))
    return Usage(pages * mmap.PAGESIZE / (1 << 20), sys.getallocatedblocks(), threads, descriptors)
