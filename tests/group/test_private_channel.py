"""The ranks use the private channel only if all of them can and want to."""

import os

import pytest
import torch.distributed as dist
from faulty import (
    TIMEOUT,
    TRANSPORTS,
    logged,
    new_ranks,
    on,
    peer_error,
    raised,
    set_environment,
    step,
    strike,
)
from together import together

from lazyreduce._group import handshake
from lazyreduce._pipeline.state import state_of


def is_private_after_steps():
    for transport in TRANSPORTS:
        step(transport=transport)
    return state_of(None).group.has_fast_channel


@pytest.mark.parametrize("refusing", [[], [0], [2], [0, 1, 2]], ids=str)
@together
def test_one_rank_that_asks_for_the_group_decides_for_all(refusing):
    with new_ranks(3) as ranks:
        on(ranks, refusing, set_environment, LAZYREDUCE_CHANNEL="group")
        assert ranks.run(is_private_after_steps) == [not refusing] * 3


def break_channel(when):
    real = dist.ProcessGroupGloo

    def connect(*args):
        if when == "after connecting":
            real(*args).barrier().wait()
        raise RuntimeError("no route to host")

    dist.ProcessGroupGloo = connect


def connect_briefly():
    handshake.CONNECT_SECONDS = 1
    return logged()


@pytest.mark.parametrize("then", ["killed", "stopped"])
@pytest.mark.parametrize("when", ["before connecting", "after connecting"])
@together
def test_a_channel_that_fails_on_one_rank_is_dropped_by_all(when, then):
    with new_ranks(3) as ranks:
        ranks.run(connect_briefly)
        on(ranks, [1], break_channel, when)
        assert ranks.run(is_private_after_steps) == [False] * 3
        for (warning,) in ranks.run(logged):
            assert warning.startswith("lazyreduce could not open its private channel")
        strike(ranks, 2, then)
        for message in on(ranks, [0, 1], peer_error, timeout=TIMEOUT):
            assert "rank 2" in message


def die_while_connecting():
    dist.ProcessGroupGloo = lambda *_: os._exit(1)


@together
def test_a_rank_that_dies_while_connecting_is_named():
    with new_ranks(2) as ranks:
        on(ranks, [1], die_while_connecting)
        ranks.start(peer_error)
        assert "lost the connection to rank 1," in ranks.results([0])[0]


@together
def test_a_bad_channel_on_all_ranks_is_a_value_error():
    with new_ranks(2, LAZYREDUCE_CHANNEL="gruop") as ranks:
        for message in ranks.run(raised, step):
            assert message.startswith("ValueError: LAZYREDUCE_CHANNEL must be")


@together
def test_a_bad_channel_on_one_rank_does_not_leave_the_others_waiting():
    with new_ranks(2) as ranks:
        on(ranks, [1], set_environment, LAZYREDUCE_CHANNEL="gruop")
        assert on(ranks, [1], raised, step)[0].startswith("ValueError")
        (message,) = on(ranks, [0], peer_error)
        assert "rank 1 left the call with ValueError: LAZYREDUCE_CHANNEL" in message
