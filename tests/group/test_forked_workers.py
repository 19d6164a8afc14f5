"""A forked child, such as a data loader's worker, inherits a rank's connections."""

import functools

import pytest
from faulty import TRANSPORTS, fail_in_transfer, new_ranks, on, peer_error, raised, step
from together import together
from torch.utils.data import DataLoader, IterableDataset

import lazyreduce


def loader(data=range(4), **options):
    return DataLoader(data, num_workers=1, multiprocessing_context="fork", **options)


def train(transport):
    for _ in range(3):
        for _ in lazyreduce.lockstep(loader()):
            step(transport=transport)


@pytest.mark.parametrize("transport", TRANSPORTS)
@together
def test_workers_that_come_and_go_leave_the_ranks_connected(transport):
    with new_ranks(2) as ranks:
        ranks.run(train, transport)


@functools.cache
def persistent_loader():
    return loader(persistent_workers=True)


def start_worker():
    list(persistent_loader())


@pytest.mark.parametrize("transport", TRANSPORTS)
@together
def test_a_worker_does_not_hide_the_death_of_its_rank(transport):
    with new_ranks(2) as ranks:
        ranks.run(step, transport=transport)
        on(ranks, [1], start_worker)
        on(ranks, [1], fail_in_transfer, "killed")
        ranks.start(peer_error, transport=transport)
        assert "lost the connection to rank 1," in ranks.results([0])[0]


class InLockstep(IterableDataset):
    def __iter__(self):
        return (item for item, _ in lazyreduce.lockstep(range(4)))


def read_in_lockstep():
    return raised(list, loader(InLockstep(), timeout=20))


@pytest.mark.parametrize("steps", [0, 1])
@together
def test_a_call_from_a_worker_is_refused(steps):
    with new_ranks(2) as ranks:
        if steps:
            ranks.run(step)
        for message in ranks.run(read_in_lockstep):
            assert "this process was forked from a rank" in message
        ranks.run(step)
