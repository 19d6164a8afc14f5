import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.utils.data import DataLoader, IterableDataset

import lazyreduce


@on_ranks(3)
def test_ranks_that_run_out_idle_until_the_longest_has_finished():
    items = [None] * [0, 1, 3][dist.get_rank()]
    paced = lazyreduce.lockstep(items)
    if dist.get_rank() == 0:
        assert len(paced) == 3  # As a progress bar would ask, on one rank alone.
    for _ in range(2):
        assert list(paced) == [(None, step < len(items)) for step in range(3)]


@on_ranks(2)
def test_shortest_stops_all_ranks_with_the_first():
    paced = lazyreduce.lockstep(range(2 + 3 * dist.get_rank()), until="shortest")
    assert (len(paced), list(paced)) == (2, [(0, True), (1, True)])


class Stream(IterableDataset):
    def __iter__(self):
        assert torch.is_grad_enabled()
        yield from range(3)


@on_ranks(2)
def test_the_result_has_no_length_if_any_input_has_none():
    paced = lazyreduce.lockstep(DataLoader(Stream()) if dist.get_rank() else [5])
    assert not hasattr(paced, "__len__")
    assert [active for _, active in paced] == [True, *[bool(dist.get_rank())] * 2]


@on_ranks(2)
def test_a_loader_that_fails_on_one_rank_stops_all():
    with pytest.raises(lazyreduce.MismatchError, match=r"rank 1 .*ZeroDivisionError"):
        list(lazyreduce.lockstep(1 / (x - dist.get_rank()) for x in (3, 1)))


def test_alone_it_yields_every_item():
    assert list(lazyreduce.lockstep(iter("ab"))) == [("a", True), ("b", True)]
