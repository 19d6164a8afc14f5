"""What NCCL does and Gloo does not, on a stand-in that has the same habits."""

import contextlib

import pytest
import strict_backend
import torch
import torch.distributed as dist
from faulty import (
    fill_gradients,
    launched_ranks,
    logged,
    lost_ranks,
    model,
    on,
    overlapped_step,
    step,
    strike,
)
from strict_backend import HazardousGroup
from together import together

import lazyreduce


def init(**options):
    strict_backend.register_hazardous()
    lazyreduce.init("hazardous", **options)


@contextlib.contextmanager
def joined_ranks(size, **env):
    with launched_ranks(size, **env) as ranks:
        ranks.run(init)
        yield ranks


def overlap_until_steady():
    messages = logged()
    for _ in range(3):
        overlapped_step()
    before = [group.sums for group in HazardousGroup.made]
    overlapped_step()
    return [group.sums > sums for group, sums in zip(HazardousGroup.made, before)], messages


@together
def test_overlap_gets_a_second_communicator_of_a_backend_that_takes_options():
    with joined_ranks(2) as ranks:
        assert ranks.run(overlap_until_steady) == [([False, True], [])] * 2


def sync_while_rank_1_aborts():
    """Returns whether the gradient is right. torch's watchdog aborts without telling anyone."""
    global on_gloo
    on_gloo = dist.new_group(backend="gloo")
    step(group=on_gloo)
    if dist.get_rank() == 1:
        dist.group.WORLD.abort()
    fill_gradients()
    lazyreduce.sync(model(), transport="collective")
    return bool((model().weight.grad == 0.5).all())


def error_of_next_step(backend):
    return lost_ranks(group=on_gloo if backend == "gloo" else None)[0]


@pytest.mark.parametrize("next_call_on", ["the same group", "gloo"])
@together
def test_a_transfer_that_ended_without_an_error_earns_no_promise(next_call_on):
    with joined_ranks(2) as ranks:
        assert ranks.run(sync_while_rank_1_aborts) == [False, False]
        strike(ranks, 1, "killed")
        (message,) = on(ranks, [0], error_of_next_step, next_call_on)
        assert "intact" not in message and "the weights may be wrong" in message
        assert "Let this process exit: torch's NCCL watchdog may end it" in message
