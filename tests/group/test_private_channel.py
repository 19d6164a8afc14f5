"""The ranks use the private channel only if all of them can and want to."""

import os
import resource
import socket
import threading

import pytest
import torch
import torch.distributed as dist
from faulty import (
    TIMEOUT,
    TRANSPORTS,
    join,
    launched_ranks,
    logged,
    new_ranks,
    on,
    peer_error,
    raised,
    set_environment,
    sockets,
    step,
    strike,
)
from together import together

import lazyreduce
from lazyreduce._comm import handshake
from lazyreduce._reducer.state import state_of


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


def assert_all_fall_back(ranks, because):
    ranks.run(logged)
    assert ranks.run(is_private_after_steps) == [False] * ranks.size
    for (warning,) in ranks.run(logged):
        assert because in warning


def stall_while_connecting():
    dist.ProcessGroupGloo = lambda *_: threading.Event().wait()


@together
def test_a_connection_that_ignores_its_deadline_is_left_behind():
    with new_ranks(2) as ranks:
        ranks.run(connect_briefly)
        ranks.run(stall_while_connecting)
        assert_all_fall_back(ranks, "did not connect within 1 s")


@together
def test_an_interface_that_one_rank_lacks_is_named_on_all():
    with new_ranks(2) as ranks:
        on(ranks, [1], set_environment, GLOO_SOCKET_IFNAME="missing0")
        assert_all_fall_back(ranks, "missing0")


def leave_descriptors(free):
    highest = max(map(int, os.listdir("/dev/fd")))
    while os.open(os.devnull, os.O_RDONLY) < highest:  # Fills the gaps.
        pass
    limit = max(map(int, os.listdir("/dev/fd"))) + free
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def is_private_after_a_step():
    step(transport="collective")
    return state_of(None).group.has_fast_channel


@pytest.mark.parametrize("free", [2, 5, 40])
@together
def test_a_rank_that_is_short_of_descriptors_does_not_abort(free):
    with launched_ranks(4) as ranks:
        ranks.run(join, "torch")
        ranks.run(logged)
        on(ranks, [2], leave_descriptors, free)
        assert ranks.run(is_private_after_a_step) == [free == 40] * 4
        for warnings in ranks.run(logged):
            assert free == 40 or "raise `ulimit -n`" in warnings[0]


def addresses_of_the_channel(route, chosen):
    """Every address of 127.0.0.0/8 is this host's on Linux, and none is its name's."""
    if not chosen:
        del os.environ["GLOO_SOCKET_IFNAME"]
    towards = handshake.address_towards
    assert towards(os.environ["MASTER_ADDR"]) == "127.0.0.1"
    handshake.address_towards = lambda host: route[host]
    handshake.is_loopback = lambda address: address == "127.0.0.1"
    asked, options = [], handshake.gloo_options
    handshake.gloo_options = lambda *given: asked.append(given[1]) or options(*given)
    before = sockets()
    assert is_private_after_a_step()
    return asked[0], {address for key, address in sockets().items() if key not in before}


@pytest.mark.skipif(not hasattr(socket, "SO_PEERCRED"), reason="needs Linux's loopback")
@pytest.mark.parametrize("chosen", [False, True])
@together
def test_the_channel_listens_on_the_route_to_the_store_unless_an_interface_is_chosen(chosen):
    with launched_ranks(2) as ranks:
        ranks.run(join, "torch")
        # The store's host reaches it over loopback, and so takes its route to the other rank.
        routes = [{"127.0.0.1": "127.0.0.1", "127.0.0.8": "127.0.0.7"}, {"127.0.0.1": "127.0.0.8"}]
        for rank, route in enumerate(routes):
            ranks.start(addresses_of_the_channel, route, chosen, only=[rank])
        (first, used_by_first), (second, used_by_second) = ranks.results()
        assert (first, second) == ("127.0.0.7", "127.0.0.8")
        assert bool((used_by_first | used_by_second) & {first, second}) != chosen


def sync_in_siblings_that_share_a_store():
    """As `split_group` makes them in torch 2.6 to 2.9."""
    groups, rank = dist.distributed_c10d._world.pg_map, dist.get_rank()
    for trial in range(3):
        group, _ = dist.new_subgroups(2)
        shared = dist.PrefixStore(f"split{trial}", groups[dist.group.WORLD][1])
        groups[group] = groups[group][0], shared
        parameter = torch.nn.Parameter(torch.zeros(1))
        parameter.grad = torch.tensor([10.0**rank])
        lazyreduce.sync(parameter, group=group)
        assert parameter.grad.item() == (5.5, 550)[rank // 2]


@together
def test_sibling_groups_that_share_a_store_keep_their_own_gradients():
    with new_ranks(4) as ranks:
        ranks.run(sync_in_siblings_that_share_a_store)
