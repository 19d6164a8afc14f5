"""Buffers at torch's timing, and `join`, on the simulated accelerator."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from device_training import assert_trained_as, batches, check_steady_training, replica_and_twin
from ranks import on_ranks
from training import adamw

from lazyreduce import DistributedDataParallel as DDP


def stepper(net, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        net(*batch).backward()
        optimizer.step()

    return step


@on_ranks(2, "simulated")
def test_until_a_rank_joins_the_host_never_waits_for_the_device():
    def set_up(model):
        net = DDP(model, buffers="forward")
        stack.enter_context(net.join())
        return stepper(net, adamw(net.parameters()))

    with contextlib.ExitStack() as stack:
        check_steady_training(set_up)


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2, "simulated")
def test_a_joined_rank_follows_the_other(overlap):
    counts, (model, twin) = (4, 7), replica_and_twin()
    net = DDP(model, buffers="forward", overlap=overlap)
    step = stepper(net, torch.optim.SGD(net.parameters(), 0.1))
    with net.join():
        for batch in batches(counts[dist.get_rank()]):
            step(*batch)
    of_ranks = [batches(count, rank, "cpu") for rank, count in enumerate(counts)]
    step = stepper(
        lambda i: sum(twin(*own[i]) for own in of_ranks if i < len(own)) / 2,
        torch.optim.SGD(twin.parameters(), 0.1),
    )
    for i in range(7):
        step(i)
    assert_trained_as(model, twin)
    assert model.calls.item() == 7
