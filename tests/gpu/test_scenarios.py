"""Drawn models, schedules and options through every way in, against one process on the CPU."""

import pytest
from hypothesis import given, seed, settings
from parity.harness import ENTRY_POINTS, check_overlap, check_parity
from parity.scenarios import MOST_RANKS, scenarios
from ranks import shared_ranks

from gpu.device import BACKEND, DEVICE, ON_GPU, SIZE

EXAMPLES = settings().max_examples * (15 if ON_GPU else 7) // 100


def for_drawn_scenarios(entry_point, check):
    """Returns what `check` returned for each scenario."""
    results = []

    @settings(max_examples=EXAMPLES)
    @given(scenario=scenarios([entry_point], ["auto"], sparse=ON_GPU))
    def run(scenario):
        results.append(check(scenario, shared_ranks(min(SIZE, MOST_RANKS), BACKEND), DEVICE))

    # Without a seed of its own, each entry point would be given the same scenarios.
    (seed(ENTRY_POINTS.index(entry_point))(run) if settings().derandomize else run)()
    return results


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_the_ranks_train_as_one_process(entry_point):
    assert for_drawn_scenarios(entry_point, check_parity)


@pytest.mark.parametrize("entry_point", ["sync", "ddp", "optimizer.sync", "shard.sync"])
def test_with_overlap_the_ranks_train_as_one_process(entry_point):
    assert any(for_drawn_scenarios(entry_point, check_overlap)), "nothing was sent early"
