"""The tree that a large group's channel forms, here with a fan-out of two or three."""

import math
import os
import tempfile
import time

import pytest
import torch.distributed as dist
from faulty import (
    TIMEOUT,
    TRANSPORTS,
    eventually,
    fail_in_transfer,
    join,
    launched_ranks,
    lost_ranks,
    new_ranks,
    on,
    set_fan_out,
    sockets,
    step,
    strike,
    strike_self,
    timeout_for,
)
from together import together

from lazyreduce._comm import gloo, handshake
from lazyreduce._comm.heartbeat import Heartbeat
from lazyreduce._reducer.state import state_of


def tree_of(size, fan_out=2, **env):
    ranks = new_ranks(size, **env)
    ranks.run(set_fan_out, fan_out)
    return ranks


@pytest.mark.parametrize("size", [2, 8, 9, 63, 64, 65, 513, 4096])
def test_the_subgroups_form_one_tree_of_logarithmic_depth(size):
    places = [gloo.places_of(rank, size) for rank in range(size)]
    for rank, own in enumerate(places):
        assert 1 <= len(own) <= math.ceil(math.log2(size) / 3)
        assert all(place.position == 0 and not place.is_top for place in own[:-1])
        assert own[-1].is_top or own[-1].position > 0
        for place in own:
            assert place.members[place.position] == rank and len(place.members) <= 8
            for member in place.members:
                assert place.name in [other.name for other in places[member]]
    assert len({own[-1].name for own in places if own[-1].is_top}) == 1


def merge_in_every_way():
    group, rank, size = state_of(None).group, dist.get_rank(), dist.get_world_size()
    before = len(sockets())
    for length in (1, 1000, 1, 100_000, 3):
        assert group.merge(str(rank) * length, "".join) == "".join(
            str(other) * length for other in range(size)
        )
        # A subgroup's message may be longer than the result.
        shortest = group.merge("x" * length * (size - rank) * 9, min)
        assert shortest == "x" * length * 9
        assert group.exchange([rank] * length) == [[other] * length for other in range(size)]
    assert group.failures("no" if rank % 2 else None) == dict.fromkeys(range(1, size, 2), "no")
    connections = len(sockets()) - before
    # Ranks in different calls get something, and are in step afterwards.
    group.merge("x" * 999 * rank, min if rank % 2 else "".join)
    for transport in TRANSPORTS:
        step(transport=transport)
    assert not group.has_fast_channel
    return connections


@pytest.mark.parametrize(
    ("fan_out", "connections"),
    [(2, [2, 1, 1]), (2, [3, 1, 2, 1, 3, 1, 1]), (3, [4, 2, 2, 4, 2, 2, 2])],
    ids=str,
)
@together
def test_a_tree_merges_in_rank_order_and_connects_only_neighbours(fan_out, connections):
    with tree_of(len(connections), fan_out) as ranks:
        assert ranks.run(merge_in_every_way) == connections


@together
def test_a_large_group_merges_without_a_private_channel():
    with tree_of(3, LAZYREDUCE_CHANNEL="group") as ranks:
        assert ranks.run(merge_in_every_way) == [0] * 3


def connect_with_deadline(seconds):
    handshake.CONNECT_SECONDS = seconds
    step()
    assert state_of(None).group.link.levels


@together
def test_the_wait_for_a_leader_may_outlast_the_deadline_for_connecting():
    with tree_of(3) as ranks:
        ranks.run(connect_with_deadline, 4)
        ranks.start(step, only=[0, 1])
        time.sleep(5)
        ranks.start(step, only=[2])
        ranks.results()


def assert_all_name(outcomes, victim, fault):
    blame = f"connection to rank {victim}," if fault == "killed" else f"  rank {victim}: no sign"
    for message, lost in outcomes:
        assert blame in message
        assert lost == (victim,)


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize("when", ["between calls", "in a transfer"])
@pytest.mark.parametrize("fault", ["killed", "stopped"])
@together
def test_a_lost_rank_is_named_by_those_that_are_no_neighbours(fault, when, victim):
    with tree_of(5) as ranks:
        ranks.run(step)
        options = {"transport": "collective", "timeout": timeout_for(fault)}
        if when == "between calls":
            strike(ranks, victim, fault)
        else:
            on(ranks, [victim], fail_in_transfer, fault)
            ranks.start(step, only=[victim], **options)
        assert_all_name(on(ranks, {*range(5)} - {victim}, lost_ranks, **options), victim, fault)


@together
def test_the_death_of_the_stores_host_is_passed_on_through_the_tree():
    with launched_ranks(4) as ranks:
        ranks.run(set_fan_out, 2)
        ranks.run(join)
        ranks.run(dist.barrier)
        strike(ranks, 0, "killed")
        assert_all_name(on(ranks, [1, 2, 3], lost_ranks), 0, "killed")


def count_readings_of_all_statuses():
    readings, statuses = [], Heartbeat.statuses
    Heartbeat.statuses = lambda heartbeat: readings.append(1) or statuses(heartbeat)
    dist.barrier(waiting)
    return lost_ranks(timeout=TIMEOUT), len(readings)


def join_waiting(members):
    global waiting
    waiting = dist.new_group(members)


@together
def test_the_ranks_share_a_roll_call_and_the_absent_rank_hears_of_it():
    with tree_of(7) as ranks:
        ranks.run(step)
        ranks.run(join_waiting, range(6))
        outcomes, readings = zip(*on(ranks, range(6), count_readings_of_all_statuses))
        assert_all_name([*outcomes, *on(ranks, [6], lost_ranks)], 6, "late")
        assert 2 <= sum(readings) < 2 * 6


def stop_in_the_roll_call(folder):
    def stop(_):
        os.mkdir(os.path.join(folder, "stopping"))
        strike_self("stopped")

    Heartbeat.statuses = stop
    step(timeout=0.1)


@together
def test_another_rank_takes_over_the_roll_call_of_one_that_stops():
    with tree_of(3) as ranks, tempfile.TemporaryDirectory() as folder:
        ranks.run(step)
        ranks.start(stop_in_the_roll_call, folder, only=[1])
        eventually(lambda: os.listdir(folder))
        ((message, lost),) = on(ranks, [0], lost_ranks, timeout=TIMEOUT)
        assert "  ranks 1-2: no sign" in message
        assert lost == (1, 2)
