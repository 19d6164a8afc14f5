"""Buffers at torch's timing, and `join`, on an accelerator."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from device_training import (
    WARM_UP,
    assert_trained_as,
    batches,
    check_steady_training,
    replica_and_twin,
)
from training import adamw

from gpu.device import SIZE, SMALL_BUCKETS, on_device
from gpu.watching import sending_early
from lazyreduce import DistributedDataParallel as DDP


def stepper(net, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        net(*batch).backward()
        optimizer.step()

    return step


@on_device
def test_until_a_rank_joins_the_host_never_waits_for_the_device():
    def set_up(model):
        net = DDP(model, buffers="forward")
        stack.enter_context(net.join())
        return stepper(net, adamw(net.parameters()))

    with contextlib.ExitStack() as stack:
        check_steady_training(set_up)


@pytest.mark.parametrize("overlap", [False, True])
@on_device
def test_a_joined_rank_follows_the_other(overlap):
    counts, (model, twin) = [9] + [12] * (SIZE - 1), replica_and_twin()
    net = DDP(model, buffers="forward", overlap=overlap, **SMALL_BUCKETS)
    step = stepper(net, torch.optim.SGD(net.parameters(), 0.1))
    mine = batches(counts[dist.get_rank()])
    with net.join():
        for batch in mine[:WARM_UP]:
            step(*batch)
        with sending_early(model) if overlap else contextlib.nullcontext():
            for batch in mine[WARM_UP:]:
                step(*batch)
    of_ranks = [batches(count, rank, "cpu") for rank, count in enumerate(counts)]
    step = stepper(
        lambda i: sum(twin(*own[i]) for own in of_ranks if i < len(own)) / SIZE,
        torch.optim.SGD(twin.parameters(), 0.1),
    )
    for i in range(counts[-1]):
        step(i)
    assert_trained_as(model, twin)
    assert model.calls.item() == counts[-1]
