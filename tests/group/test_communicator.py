"""Starting a transfer and waiting for its `Work`, on the second communicator that overlap uses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from faulty import TIMEOUT, lost_ranks, new_ranks, on, raised, step, strike, timeout_for
from together import together

from lazyreduce._comm.communicator import Route
from lazyreduce._reducer.state import state_of


def open_second_communicator():
    global second, started
    step(transport="collective")
    second, started = state_of(None).transports.second(torch.device("cpu"), "collective"), []


def start(*routes):
    for route in routes:
        flat = torch.full((1000,), dist.get_rank() + 1.0)
        started.append((flat, second.start(flat, route, 0.5)))


def wait_for_all(timeout=None):
    state_of(None).group.begin(timeout)
    for _, work in started:
        work.wait()
    return [flat.unique().tolist() for flat, _ in started]


def in_another_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args, **kwargs).result()


@together
def test_a_start_needs_no_other_rank_and_another_thread_can_wait_for_it():
    with new_ranks(2) as ranks:
        ranks.run(open_second_communicator)
        for rank in range(2):  # The first has returned before the second begins.
            on(ranks, [rank], in_another_thread, start, Route(), Route(1), Route())
        assert ranks.run(wait_for_all) == [[[1.5], [1.0], [1.5]]] * 2


@together
def test_a_second_wait_does_not_add_again():
    with new_ranks(2) as ranks:
        ranks.run(open_second_communicator)
        ranks.run(start, Route(destination=0))
        for _ in range(2):
            assert ranks.run(wait_for_all)[0] == [[1.5]]


@pytest.mark.parametrize("fault", ["killed", "stopped"])
@together
def test_a_wait_in_any_thread_names_a_lost_rank(fault):
    with new_ranks(2) as ranks:
        ranks.run(open_second_communicator)
        on(ranks, [0], start, Route())
        strike(ranks, 1, fault)
        options = {"timeout": timeout_for(fault)}
        ((_, lost),) = on(ranks, [0], in_another_thread, lost_ranks, wait_for_all, **options)
        assert lost == (1,)


def wait_in_two_threads():
    with ThreadPoolExecutor(2) as threads:
        state_of(None).group.begin(TIMEOUT)
        return list(threads.map(raised, [work.wait for _, work in started]))


@together
def test_two_threads_that_wait_for_a_lost_rank_raise_the_same_error():
    with new_ranks(2) as ranks:
        ranks.run(open_second_communicator)
        on(ranks, [0], start, Route(), Route())
        strike(ranks, 1, "stopped")
        ((first, other),) = on(ranks, [0], wait_in_two_threads)
        assert first == other and first.startswith("PeerError: timed out")
        assert first.count("The process group is unusable") == 1
