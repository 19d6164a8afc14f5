"""What a PeerError tells: who is lost, and whether the weights can be saved."""

import pickle

import pytest
import torch
import torch.distributed as dist
from faulty import (
    LOOPBACK,
    TIMEOUT,
    fail_in_transfer,
    lost_ranks,
    new_ranks,
    on,
    raised,
    step,
    strike,
)
from ranks import Ranks
from together import together

import lazyreduce
from lazyreduce._comm import heartbeat, nccl
from lazyreduce._reducer.state import state_of

PROMISE = "The weights are intact"


def test_the_error_keeps_its_message_and_ranks_in_a_pickle():
    error = pickle.loads(pickle.dumps(lazyreduce.PeerError("gone", ranks=[3, 5])))
    assert (str(error), error.ranks) == ("gone", (3, 5))
    assert lazyreduce.PeerError("gone").ranks == ()


def join_subgroup():
    global subgroup
    subgroup = dist.new_group([1, 2, 3])
    if dist.get_rank():
        step(group=subgroup)


def in_subgroup(function, *args, **options):
    return function(*args, group=subgroup, **options)


@pytest.mark.parametrize("fault", ["killed", "stopped", "left"])
@together
def test_all_survivors_list_the_lost_rank_by_its_global_number(fault):
    with new_ranks(4) as ranks:
        ranks.run(join_subgroup)
        if fault == "left":
            on(ranks, [2], fail_in_transfer, MemoryError())
            ranks.start(in_subgroup, raised, step, only=[2])
        else:
            strike(ranks, 2, fault)
        timeout = TIMEOUT if fault == "stopped" else None
        for message, lost in on(ranks, [1, 3], in_subgroup, lost_ranks, timeout=timeout):
            assert lost == (2,)
            assert PROMISE in message


@together
def test_a_rank_that_is_seen_in_its_own_collective_is_not_lost():
    with new_ranks(2) as ranks:
        ranks.run(step)
        ranks.start(dist.barrier, only=[1])
        ((message, lost),) = on(ranks, [0], lost_ranks, timeout=TIMEOUT)
        assert "rank 1: in your own" in message
        assert lost == ()


def overwrite(inside):
    group = state_of(None).group
    group.begin()
    with group.overwriting_weights():
        if inside:
            group.exchange(None)
    group.exchange(None)


@pytest.mark.parametrize("inside", [False, True])
@together
def test_nothing_is_promised_while_the_weights_are_overwritten(inside):
    with new_ranks(2) as ranks:
        ranks.run(overwrite, inside)
        strike(ranks, 1, "killed")
        ((message, _),) = on(ranks, [0], lost_ranks, overwrite, inside=inside)
        assert (PROMISE in message) != inside
        assert ("partly overwritten" in message) == inside


class QueuedWork(dist.Work):
    def __init__(self, group):
        super().__init__()
        self._group = group

    def is_completed(self):
        return self._group.state != "stuck"

    def wait(self, timeout=None):
        if self._group.state == "broken":
            raise dist.DistBackendError("remote process exited")
        return True


class QueueingGroup(dist.ProcessGroup):
    """As on NCCL, `wait` returns at once, and an abort ends what is stuck. It moves no data."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.state = "healthy"

    def getBackendName(self):
        return "queueing"

    def allreduce(self, tensors, options):
        return QueuedWork(self)

    def abort(self):
        self.state = "aborted"


def join_queueing_group():
    global subgroup
    dist.Backend.register_backend("queueing", QueueingGroup, devices=["cpu"])
    subgroup = dist.new_group(backend="queueing")
    nccl.FAILURE_DRAIN_SECONDS = 0.1


def queue_transfer(state=None):
    subgroup.state = state or subgroup.state
    parameter = torch.nn.Parameter(torch.zeros(9))
    parameter.grad = torch.ones(9)
    lazyreduce.sync(parameter, group=subgroup, transport="collective", verify=False)


def fail_after_queueing(state=None):
    subgroup.state = state or subgroup.state
    return *lost_ranks(queue_transfer), subgroup.state


@together
def test_a_queueing_backend_is_aborted_whether_or_not_its_transfer_finishes():
    with Ranks(4, env=LOOPBACK) as ranks:
        ranks.run(join_queueing_group)
        for rank, state in enumerate(["healthy", "stuck", "stuck", "healthy"]):
            ranks.start(queue_transfer, state, only=[rank])
        ranks.results()
        strike(ranks, 3, "killed")
        for rank, state in enumerate(["healthy", "stuck", "healthy"]):  # The last one was slow.
            ranks.start(fail_after_queueing, state, only=[rank])
        messages, lost, states = zip(*ranks.results([0, 1, 2]))
        assert all("the weights may be wrong" in message for message in messages)
        assert set(lost) == {(3,)}
        assert set(states) == {"aborted"}


@together
def test_a_backend_that_raises_for_a_dead_rank_does_not_put_the_blame_on_a_survivor():
    with Ranks(2, env=LOOPBACK) as ranks:
        ranks.run(join_queueing_group)
        on(ranks, [1], fail_in_transfer, "killed", after=0)
        ranks.start(queue_transfer, only=[1])
        ((_, lost, _),) = on(ranks, [0], fail_after_broken_wait)
        assert lost == (1,)


def fail_after_broken_wait():
    heartbeat.Heartbeat.roll_call_seconds = 8  # The other rank may be slow to die.
    return fail_after_queueing("broken")
