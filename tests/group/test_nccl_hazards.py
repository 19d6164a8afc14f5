"""What NCCL does and Gloo does not, on a stand-in that has the same habits."""

import contextlib
import os
import signal
import threading

import pytest
import strict_backend
import torch
import torch.distributed as dist
from faulty import (
    TIMEOUT,
    fill_gradients,
    launched_ranks,
    logged,
    lost_ranks,
    model,
    on,
    overlapped_step,
    raised,
    step,
    strike,
)
from strict_backend import HazardousGroup
from together import together

import lazyreduce
from lazyreduce._group import link


def init(**options):
    link._EXIT_GRACE_SECONDS = 0.5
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


def fail_when_connecting(operation, fault):
    connect = HazardousGroup.connect

    def connect_or_fail(group, launched):
        if launched == operation:
            os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        connect(group, launched)

    HazardousGroup.connect = connect_or_fail


def save_sharded():
    optimizer = torch.optim.SGD(model().parameters())
    lazyreduce.wrap_optimizer(optimizer, model(), shard=True).full_state_dict()


def launch_for_the_first_time(operation):
    calls = {
        "all_reduce": lambda: step(group=group, transport="collective"),
        "broadcast": lambda: lazyreduce.DistributedDataParallel(model(), transport="collective"),
        "gather": save_sharded,
    }
    group = dist.new_group()
    return raised(calls[operation])


@pytest.mark.parametrize("operation", ["all_reduce", "broadcast", "gather"])
@together
def test_a_rank_that_dies_while_nccl_connects_is_named(operation):
    with joined_ranks(2) as ranks:
        on(ranks, [1], fail_when_connecting, operation, "killed")
        ranks.start(launch_for_the_first_time, operation)
        assert ranks.results([0])[0].startswith("PeerError: lost the connection to rank 1,")


def agree_over_a_new_group():
    return lost_ranks(group=dist.new_group(), timeout=TIMEOUT)[0]


@together
def test_an_agreement_over_nccl_keeps_its_deadline_while_nccl_connects():
    with joined_ranks(2, LAZYREDUCE_CHANNEL="group") as ranks:
        on(ranks, [1], fail_when_connecting, "all_gather", "stopped")
        ranks.start(agree_over_a_new_group)
        assert ranks.results([0])[0].startswith("timed out after 2 s")


def threads_that_launch_a_steady_step():
    step(transport="collective")
    threads = set()
    HazardousGroup.connect = lambda *_: threads.add(threading.current_thread())
    step(transport="collective")
    return threads == {threading.current_thread()}


@together
def test_a_steady_step_launches_from_its_own_thread():
    with joined_ranks(2) as ranks:
        assert all(ranks.run(threads_that_launch_a_steady_step))
