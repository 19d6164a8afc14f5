"""A rank that is killed or stopped, at each point of a job and in each kind of call."""

import functools
import os
import re
import signal

import pytest
import torch
import torch.distributed as dist
from faulty import (
    TIMEOUT,
    TRANSPORTS,
    fail_in_transfer,
    fill_gradients,
    join,
    launched_ranks,
    model,
    new_ranks,
    on,
    peer_error,
    raised,
    step,
    strike,
    timeout_for,
)
from together import together
from torch.optim.optimizer import register_optimizer_step_post_hook

import lazyreduce
from lazyreduce._comm.transports import Transports
from lazyreduce._reducer.state import state_of

FAULTS = ["killed", "stopped"]


def assert_blamed(messages, victim, fault):
    blame = (
        f"lost the connection to rank {victim}," if fault == "killed" else f"  rank {victim}: no"
    )
    for message in messages:
        assert blame in message


@pytest.mark.parametrize("channel", ["private", "group"])
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("fault", FAULTS)
@together
def test_a_rank_lost_before_a_call_is_named(fault, steps, channel):
    with new_ranks(3, LAZYREDUCE_CHANNEL=channel) as ranks:
        if steps:
            ranks.run(step)
        strike(ranks, 1, fault)
        assert_blamed(on(ranks, [0, 2], peer_error, timeout=timeout_for(fault)), 1, fault)


@pytest.mark.parametrize(("victim", "channel"), [(0, "private"), (2, "private"), (1, "group")])
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", FAULTS)
@together
def test_a_rank_lost_in_a_transfer_is_named(fault, transport, victim, channel):
    with new_ranks(3, LAZYREDUCE_CHANNEL=channel) as ranks:
        ranks.run(step, transport=transport)
        on(ranks, [victim], fail_in_transfer, fault)
        ranks.start(peer_error, transport=transport, timeout=timeout_for(fault))
        assert_blamed(ranks.results({0, 1, 2} - {victim}), victim, fault)
        if fault == "stopped":
            os.kill(ranks.processes[victim].pid, signal.SIGCONT)
            assert_blamed(ranks.results([victim]), victim, fault)


@pytest.mark.parametrize("when", ["before the first call", "between calls", *TRANSPORTS])
@pytest.mark.parametrize("fault", FAULTS)
@together
def test_the_loss_of_the_stores_host_is_survived(fault, when):
    with launched_ranks(3) as ranks:
        ranks.run(join, "torch" if when == "before the first call" else "lazyreduce")
        ranks.run(dist.barrier)
        options = {"timeout": timeout_for(fault)}
        if when in TRANSPORTS:
            options["transport"] = when
            on(ranks, [0], fail_in_transfer, fault)
            ranks.start(step, only=[0], **options)
        else:
            strike(ranks, 0, fault)
        for message in on(ranks, [1, 2], peer_error, **options):
            assert "the store does not answer: its host, often rank 0" in message
            if fault == "killed":
                # With no store to ask, a survivor that gave up first looks as dead as the host.
                assert re.search("lost the connection to ranks? 0", message)


@together
def test_a_survivor_that_comes_late_does_not_blame_the_other_survivors():
    with new_ranks(3) as ranks:
        ranks.run(step)
        strike(ranks, 2, "killed")
        assert_blamed(on(ranks, [0], peer_error) + on(ranks, [1], peer_error), 2, "killed")


@functools.cache
def entry_point(name):
    """A call that communicates, ready to be made again and again."""
    if name in ("broadcast", "check_replicas"):
        return functools.partial(getattr(lazyreduce, name), model())
    if name == "lockstep":
        return functools.partial(next, iter(lazyreduce.lockstep(range(9))))
    if name == "module":
        wrapped = lazyreduce.DistributedDataParallel(model())
        return lambda: wrapped(torch.ones(512)).sum().backward()
    inner = torch.optim.Adam(model().parameters())
    optimizer = lazyreduce.wrap_optimizer(inner, model(), shard=name == "shard", bucket_mb=0.125)
    return lambda: (fill_gradients(), optimizer.step())


def enter(name):
    entry_point(name)()


def fail_in_entry_point(name):
    if name == "lockstep":  # A generator that has raised is finished.
        return raised(entry_point(name))
    return peer_error(entry_point(name))


def shorten_default_timeout():
    state_of(None).group.link.watchdog.default_timeout = TIMEOUT


ENTRY_POINTS = ["broadcast", "check_replicas", "lockstep", "optimizer", "shard", "module"]


@pytest.mark.parametrize("name", ENTRY_POINTS)
@together
def test_every_call_names_a_dead_rank(name):
    with new_ranks(2) as ranks:
        ranks.run(enter, name)
        strike(ranks, 1, "killed")
        assert_blamed(on(ranks, [0], fail_in_entry_point, name), 1, "killed")


@pytest.mark.parametrize("name", ENTRY_POINTS)
@together
def test_every_call_times_out_on_a_rank_in_a_barrier(name):
    with new_ranks(2) as ranks:
        ranks.run(enter, name)
        ranks.run(shorten_default_timeout)
        ranks.start(dist.barrier, only=[1])
        (message,) = on(ranks, [0], fail_in_entry_point, name)
        assert message.startswith("PeerError: timed out")
        assert "rank 1: in your own torch.distributed.barrier" in message


def use_only(transport):
    choose = Transports.choose
    Transports.choose = lambda transports, devices, _: choose(transports, devices, transport)


def fail_in_transfer_of(name):
    # A rank may finish its part of a broadcast, and hear of the death only in its next call.
    return peer_error(lambda: [enter(name) for _ in range(1 + (name == "broadcast"))])


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("name", ["broadcast", "optimizer", "shard", "module"])
@together
def test_every_transfer_names_a_rank_that_dies_in_it(name, transport):
    with new_ranks(3) as ranks:
        ranks.run(use_only, transport)
        ranks.run(enter, name)
        on(ranks, [1], fail_in_transfer, "killed", after=0)
        ranks.start(fail_in_transfer_of, name)
        assert_blamed(ranks.results([0, 2]), 1, "killed")


def die_after_own_step():
    register_optimizer_step_post_hook(lambda *_: fail_in_transfer("killed", after=0))


@pytest.mark.parametrize("transport", TRANSPORTS)
@together
def test_a_death_while_stepped_shards_are_sent_back_is_named(transport):
    with new_ranks(2) as ranks:
        ranks.run(use_only, transport)
        ranks.run(enter, "shard")
        on(ranks, [1], die_after_own_step)
        ranks.start(raised, enter, "shard")
        assert_blamed(ranks.results([0]), 1, "killed")
