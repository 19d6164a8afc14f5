"""`lazyreduce.init`, and joining again in the same process."""

import atexit
import gc
import os
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from faulty import (
    LOOPBACK,
    TIMEOUT,
    TRANSPORTS,
    eventually,
    fail_in_transfer,
    join,
    launched_ranks,
    launchers_store,
    logged,
    on,
    peer_error,
    raised,
    step,
)
from ranks import Ranks
from together import together

import lazyreduce
from lazyreduce import _torch
from lazyreduce._comm import failure, link, nccl


def init_alone():
    assert lazyreduce.init() == lazyreduce.init()
    assert not dist.is_initialized()
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.grad = torch.ones(1)
    assert lazyreduce.sync(parameter).total_weight == 1


@together
def test_init_without_a_launcher_joins_nothing():
    with Ranks(1, None, LOOPBACK) as ranks:
        ranks.run(init_alone)


@together
def test_init_refuses_half_a_launch():
    with Ranks(1, None, {**LOOPBACK, "WORLD_SIZE": "2"}) as ranks:
        assert "WORLD_SIZE is set but RANK is not" in ranks.run(raised, lazyreduce.init)[0]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("how", ["lazyreduce", "torch"])
@together
def test_a_second_init_needs_no_other_rank(how, size):
    with launched_ranks(size) as ranks:
        ranks.run(join, how)
        on(ranks, [size - 1], lazyreduce.init)
        assert ranks.run(dist.get_world_size) == [size] * size
        ranks.run(step)


@together
def test_the_timeout_of_init_becomes_the_groups():
    # If rank 0 hosted the store, torch's pauses between attempts to connect could use up the 4 s.
    with launchers_store(2) as ranks:
        ranks.run(lazyreduce.init, timeout=4)
        assert "timed out after 4 s" in on(ranks, [1], peer_error)[0]


def init_and_log_soon():
    failure.LOG_EVERY_SECONDS, messages = 0.5, logged()
    return raised(lazyreduce.init, timeout=TIMEOUT), messages


@pytest.mark.parametrize(("host", "present"), [("launcher", 0), ("launcher", 1), ("rank 0", 0)])
@together
def test_init_names_a_rank_that_never_joins(host, present):
    with (launchers_store if host == "launcher" else launched_ranks)(2) as ranks:
        ((message, warnings),) = on(ranks, [present], init_and_log_soon)
        assert message.startswith("PeerError: timed out after 2 s")
        assert f"waiting for rank {1 - present}" in message
        assert f"waiting for rank {1 - present}" in warnings[-1]


def is_destroyed_at_exit(ending):
    registered = []
    atexit.register = lambda *call: registered.append(call)
    lazyreduce.init()
    if ending == "an uncaught exception":
        sys.last_value = ValueError()
    elif ending == "a PeerError":
        if dist.get_rank() == 0:
            fail_in_transfer(MemoryError())
        raised(step)
    for function, *arguments in registered:
        if function.__module__.startswith("lazyreduce"):
            function(*arguments)
    return not dist.is_initialized()


@pytest.mark.parametrize("ending", ["success", "an uncaught exception", "a PeerError"])
@together
def test_init_destroys_its_group_at_exit_unless_that_could_wait_for_others(ending):
    with launched_ranks(2) as ranks:
        assert ranks.run(is_destroyed_at_exit, ending) == [ending == "success"] * 2


def end_with_a_stream_that_is_busy_for(polls, failed=False):
    """How many polls were left when the groups were aborted, and what was logged."""
    dist.init_process_group("gloo")
    left, messages, aborted_at = [None] * polls, logged(), []
    stream = mock.Mock(query=lambda: not left or left.pop())
    dist.get_backend_config = lambda _: "cuda:nccl"
    torch.accelerator.current_stream = lambda _: stream
    _torch.abort_all_groups = lambda: aborted_at.append(len(left))
    nccl.EXIT_DRAIN_SECONDS = 0.1 if polls > 1000 else 60
    link.end_all_groups(torch.device("cuda", 0), failed=failed)
    return aborted_at[0], messages


@pytest.mark.parametrize("polls", [3, 1_000_000])
@together
def test_the_exit_waits_for_queued_collectives_but_not_forever(polls):
    with launched_ranks(1) as ranks:
        ((left, messages),) = on(ranks, [0], end_with_a_stream_that_is_busy_for, polls)
        assert bool(left) == ("still busy" in "".join(messages)) == (polls > 1000)


@together
def test_a_rank_that_has_failed_still_lets_a_transfer_under_way_finish():
    with launched_ranks(1) as ranks:
        assert on(ranks, [0], end_with_a_stream_that_is_busy_for, 3, failed=True) == [(0, [])]


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def live_once(how):
    join(how)
    for transport in TRANSPORTS:
        step(transport=transport)
    dist.destroy_process_group()
    gc.collect()  # The next group needs the port.


def holds_no_more_than(threads, descriptors):
    eventually(lambda: resources()[0] <= threads and resources()[1] <= descriptors)
    assert not [thread for thread in threading.enumerate() if "lazyreduce" in thread.name]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", ["lazyreduce", "torch"])
@together
def test_a_destroyed_group_leaves_no_thread_or_descriptor(how):
    with launched_ranks(2) as ranks:
        ranks.run(live_once, how)
        first = ranks.run(resources)
        for _ in range(3):
            ranks.run(live_once, how)
        for rank, held in enumerate(first):
            on(ranks, [rank], holds_no_more_than, *held)


def join_again(late):
    if dist.get_rank() == late:
        time.sleep(0.5)
    dist.destroy_process_group()
    if os.environ["RANK"] == str(late):
        time.sleep(0.5)
    lazyreduce.init()
    step()


@pytest.mark.parametrize("launch", [launched_ranks, launchers_store])
@pytest.mark.parametrize("after", ["a healthy run", "a PeerError"])
@together
def test_ranks_join_again_on_the_same_port_whoever_is_late(launch, after):
    with launch(2) as ranks:
        ranks.run(lazyreduce.init)
        for late in (0, 1):
            if after == "a PeerError":
                on(ranks, [1], peer_error, timeout=0.1)
            ranks.run(join_again, late)
