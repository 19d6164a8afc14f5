"""Overlap's own communicator, as only a backend without a GPU can show it."""

import torch.distributed as dist
from gpu.device import SMALL_BUCKETS
from gpu.watching import sending_early
from ranks import on_ranks
from simulated import NAME
from strict_backend import StrictGroup
from training import data, mlp

import lazyreduce


def step(model, device, **options):
    model.zero_grad()
    with lazyreduce.overlap(model, **SMALL_BUCKETS, **options):
        model(data(0).to(device)).sum().backward()


@on_ranks(2, "simulated")
def test_overlap_leaves_no_collective_unawaited():
    """This includes the one that connects its communicator, whose result nobody reads."""
    model, group, before = mlp(4, 4).to(NAME), dist.new_group(), StrictGroup.in_flight
    for _ in range(4):
        step(model, NAME, group=group)
        assert StrictGroup.in_flight == before


@on_ranks(2)
def test_early_sends_are_seen_on_a_backend_written_in_cpp():
    """The GPU tests watch NCCL through the base class that it shares with Gloo."""
    model = mlp(4, 8, 8, 4)
    for _ in range(3):
        step(model, "cpu")
    with sending_early(model):
        for _ in range(8):
            step(model, "cpu")
