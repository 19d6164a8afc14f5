import dataclasses

import pytest
import simulated
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import shared_ranks

from parity.harness import ENTRY_POINTS, check_overlap, check_parity, check_resuming
from parity.scenarios import scenarios

EXAMPLES = settings().max_examples


@pytest.mark.parametrize("transports", [["collective"], ["auto", "shm"]], ids="-".join)
@pytest.mark.parametrize("size", [2, 3, 4])
@given(data=st.data())
def test_many_ranks_train_as_one_process(size, transports, data):
    check_parity(data.draw(scenarios(ENTRY_POINTS, transports)), shared_ranks(size))


@pytest.mark.parametrize(("size", "channel"), [(2, "private"), (3, "group"), (4, "private")])
@settings(max_examples=EXAMPLES // 2)
@given(scenario=scenarios(ENTRY_POINTS, ["collective"]))
def test_parity_holds_under_the_rules_of_nccl(size, channel, scenario):
    check_parity(scenario, shared_ranks(size, "strict", LAZYREDUCE_CHANNEL=channel))


@settings(max_examples=EXAMPLES * 2 // 5)
@given(scenario=scenarios(ENTRY_POINTS, ["auto", "collective"], sparse=False))
def test_parity_holds_on_the_simulated_accelerator_without_the_private_channel(scenario):
    check_parity(scenario, shared_ranks(3, "simulated", LAZYREDUCE_CHANNEL="group"), simulated.NAME)


@settings(max_examples=EXAMPLES // 2)
@given(scenario=scenarios(ENTRY_POINTS, ["auto"]))
def test_a_group_of_one_trains_as_one_process(scenario):
    check_parity(scenario, shared_ranks(1))


@given(
    scenario=scenarios(["shard", "shard.sync"], ["auto", "collective"]),
    sizes=st.permutations([1, 2, 3, 4]),
)
def test_sharded_state_resumes_on_another_number_of_ranks(scenario, sizes):
    scenario = dataclasses.replace(scenario, set_to_none=True)  # Checkpoints hold no gradients.
    check_resuming(scenario, shared_ranks(sizes[0]), shared_ranks(sizes[1]))


@pytest.mark.parametrize(("size", "backend"), [(2, "gloo"), (3, "gloo"), (2, "strict")])
def test_overlap_gives_the_result_of_sync_whatever_follows_steady_steps(size, backend):
    ranks, sent_early = shared_ranks(size, backend), []
    entry_points = ["sync", "ddp", "optimizer.sync", "shard.sync"]

    @settings(max_examples=EXAMPLES // 3)
    @given(scenario=scenarios(entry_points, ["collective"]))
    def check(scenario):
        sent_early.append(check_overlap(scenario, ranks, "cpu"))

    check()
    assert sum(sent_early) > len(sent_early) / 4
