"""A rank that is alive but does not come: late, interrupted, or in a collective of its own."""

import os
import signal
import tempfile
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from faulty import (
    TIMEOUT,
    TRANSPORTS,
    eventually,
    fail_in_transfer,
    launched_ranks,
    logged,
    new_ranks,
    on,
    peer_error,
    raised,
    step,
    strike,
)
from together import together

import lazyreduce
from lazyreduce._comm import failure, handshake
from lazyreduce._reducer.state import state_of

CHANNELS = ["private", "group"]
CALLS = ["first", "later"]


def ranks_at(call, size=3, channel="private"):
    ranks = new_ranks(size, LAZYREDUCE_CHANNEL=channel)
    if call == "later":
        ranks.run(step)
    return ranks


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("call", CALLS)
@together
def test_a_timeout_names_the_absent_rank_which_hears_of_it_when_it_comes(call, channel):
    with ranks_at(call, channel=channel) as ranks:
        messages = on(ranks, [0, 2], peer_error, timeout=TIMEOUT)
        for message in messages + on(ranks, [1], peer_error):
            assert "timed out after 2 s" in message
            assert "  rank 1: no sign" in message


@together
def test_the_shortest_timeout_ends_the_wait_of_all():
    with ranks_at("later") as ranks:
        ranks.start(peer_error, only=[0])
        ranks.start(peer_error, timeout=TIMEOUT, only=[1])
        assert all("  rank 2: no sign" in message for message in ranks.results([0, 1]))


def in_group_with_timeout(seconds):
    global short_group
    short_group = dist.new_group(timeout=timedelta(seconds=seconds))
    step(group=short_group, timeout=60)


def time_out_in_short_group():
    return peer_error(group=short_group)


@pytest.mark.parametrize("channel", CHANNELS)
@together
def test_the_default_timeout_is_the_groups(channel):
    with ranks_at("first", channel=channel) as ranks:
        ranks.run(in_group_with_timeout, 4)
        for message in on(ranks, [0, 1], time_out_in_short_group):
            assert "timed out after 4 s" in message
            assert "  rank 2: no sign" in message


def log_soon():
    failure.LOG_EVERY_SECONDS = 1
    logged()


def step_once_others_have_logged(folder):
    eventually(lambda: len(os.listdir(folder)) == 2)
    step()


def step_and_tell_of_logs(folder):
    def tell():
        eventually(lambda: len(logged()) >= 2)
        open(os.path.join(folder, str(dist.get_rank())), "w").close()

    threading.Thread(target=tell).start()
    step()
    return logged()


@pytest.mark.parametrize("call", CALLS)
@together
def test_a_long_wait_logs_who_is_missing_and_goes_on(call):
    with ranks_at(call) as ranks, tempfile.TemporaryDirectory() as folder:
        ranks.run(log_soon)
        ranks.start(step_once_others_have_logged, folder, only=[0])
        ranks.start(step_and_tell_of_logs, folder, only=[1, 2])
        for messages in ranks.results()[1:]:
            assert "  rank 0: no sign" in messages[1]
            assert "goes on waiting" in messages[1]
        ranks.run(step)


def connect_with_deadline(seconds):
    handshake.CONNECT_SECONDS = seconds
    step()
    assert state_of(None).group.has_fast_channel


@together
def test_a_wait_may_outlast_the_deadline_for_connecting():
    with new_ranks(2) as ranks:
        ranks.run(connect_with_deadline, 3)
        ranks.start(step, only=[0])
        time.sleep(4.5)
        ranks.start(step, only=[1])
        ranks.results()


def interrupted_step():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    failure.LOG_EVERY_SECONDS, messages = 0.5, logged()

    def interrupt():
        eventually(lambda: messages)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    return raised(step)


@pytest.mark.parametrize("call", CALLS)
@together
def test_ctrl_c_ends_a_wait_and_releases_the_others(call):
    with ranks_at(call) as ranks:
        ranks.start(peer_error, only=[0])
        assert on(ranks, [1], interrupted_step) == ["KeyboardInterrupt: "]
        for message in ranks.results([0]) + on(ranks, [2], peer_error):
            assert "rank 1 left the call with KeyboardInterrupt" in message


def interrupted_before_any_contact():
    def parameters():
        raise KeyboardInterrupt
        yield

    return raised(lazyreduce.sync, parameters())


@together
def test_ctrl_c_before_the_first_contact_releases_the_others():
    with new_ranks(2) as ranks:
        assert on(ranks, [1], interrupted_before_any_contact) == ["KeyboardInterrupt: "]
        assert "rank 1 left the call with KeyboardInterrupt" in on(ranks, [0], peer_error)[0]


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("transport", TRANSPORTS)
@together
def test_an_exception_in_a_transfer_reaches_the_others(transport, channel):
    with ranks_at("later", channel=channel) as ranks:
        on(ranks, [1], fail_in_transfer, MemoryError("no room"))
        ranks.start(peer_error, transport=transport, only=[0, 2])
        assert on(ranks, [1], raised, step, transport=transport) == ["MemoryError: no room"]
        for message in ranks.results([0, 2]):
            assert "rank 1 left the call with MemoryError: no room" in message


def differentiable_collective():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        differentiable.all_reduce(torch.ones(1000, requires_grad=True))


@together
def test_a_rank_in_a_differentiable_collective_is_found_at_its_own_line():
    with launched_ranks(2) as ranks:
        ranks.run(lazyreduce.init)
        ranks.start(raised, differentiable_collective, only=[1])
        (message,) = on(ranks, [0], peer_error, timeout=TIMEOUT)
        assert "in your own torch.distributed.all_reduce (test_absent_ranks.py:" in message


def own_collective(name):
    dist.barrier() if name == "barrier" else dist.all_reduce(torch.ones(1000))


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("name", ["barrier", "all_reduce"])
@together
def test_a_rank_in_a_collective_of_its_own_is_found_there(name, channel):
    with launched_ranks(3, LAZYREDUCE_CHANNEL=channel) as ranks:
        ranks.run(lazyreduce.init)
        ranks.start(raised, own_collective, name, only=[1])
        for message in on(ranks, [0, 2], peer_error, timeout=TIMEOUT):
            assert f"rank 1: in your own torch.distributed.{name} (test_absent_ranks.py:" in message
        assert ranks.processes[1].is_alive()


@pytest.mark.parametrize("name", ["barrier", "all_reduce"])
@together
def test_a_collective_is_suspected_of_a_rank_that_has_never_called(name):
    with new_ranks(2) as ranks:
        ranks.start(raised, own_collective, name, only=[1])
        (message,) = on(ranks, [0], peer_error, timeout=TIMEOUT)
        assert "rank 1: no sign" in message
        assert "in a barrier or collective of your own" in message
        assert ranks.processes[1].is_alive()


def join_subgroup(members, call):
    global subgroup
    subgroup = dist.new_group(members)
    if call == "later" and dist.get_rank() in members:
        step(group=subgroup)


def fail_in_subgroup(**options):
    return peer_error(group=subgroup, **options)


@pytest.mark.parametrize("call", CALLS)
@together
def test_a_subgroup_names_global_ranks_and_spares_the_world(call):
    with new_ranks(4) as ranks:
        ranks.run(join_subgroup, [1, 3], call)
        assert "  rank 3: no sign" in on(ranks, [1], fail_in_subgroup, timeout=TIMEOUT)[0]
        ranks.run(step)


@together
def test_a_death_in_a_subgroup_names_the_global_rank():
    with new_ranks(4) as ranks:
        ranks.run(join_subgroup, [1, 3], "later")
        strike(ranks, 3, "killed")
        assert "lost the connection to rank 3," in on(ranks, [1], fail_in_subgroup)[0]


@together
def test_a_rank_that_waits_in_another_group_is_found_there():
    with ranks_at("later", 2) as ranks:
        ranks.run(join_subgroup, [0, 1], "later")
        ranks.start(peer_error, only=[0])
        (message,) = on(ranks, [1], fail_in_subgroup, timeout=TIMEOUT)
        assert "rank 0: in a lazyreduce call on another group" in message
