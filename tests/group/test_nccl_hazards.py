"""What NCCL does and Gloo does not, on a stand-in that has the same habits."""

import contextlib

import strict_backend
from faulty import (
    launched_ranks,
    logged,
    overlapped_step,
)
from strict_backend import HazardousGroup
from together import together

import lazyreduce


def init(**options):
    strict_backend.register_hazardous()
    lazyreduce.init("hazardous", **options)


@contextlib.contextmanager
def joined_ranks(size, **env):
    with launched_ranks(size, **env) as ranks:
        ranks.run(init)
        yield ranks


def overlap_until_steady():
    messages = logged()
    for _ in range(3):
        overlapped_step()
    before = [group.sums for group in HazardousGroup.made]
    overlapped_step()
    return [group.sums > sums for group, sums in zip(HazardousGroup.made, before)], messages


@together
def test_overlap_gets_a_second_communicator_of_a_backend_that_takes_options():
    with joined_ranks(2) as ranks:
        assert ranks.run(overlap_until_steady) == [([False, True], [])] * 2
