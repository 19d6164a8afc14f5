import dataclasses

import pytest
import simulated
import torch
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


@pytest.mark.parametrize(("size", "env"), [(2, {}), (3, {"LAZYREDUCE_CHANNEL": "group"})])
@settings(max_examples=EXAMPLES * 2 // 5)
@given(scenario=scenarios(ENTRY_POINTS, ["auto", "collective"], sparse=False))
def test_parity_holds_on_the_simulated_accelerator(size, env, scenario):
    check_parity(scenario, shared_ranks(size, "simulated", **env), simulated.NAME)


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


@pytest.mark.parametrize(
    ("size", "backend"), [(2, "gloo"), (3, "gloo"), (2, "strict"), (2, "simulated")]
)
def test_overlap_gives_the_result_of_sync_whatever_follows_steady_steps(size, backend):
    ranks, on_cpu, sent_early = shared_ranks(size, backend), backend != "simulated", []
    entry_points = ["sync", "ddp", "optimizer.sync", "shard.sync"]

    @settings(max_examples=EXAMPLES // 3)
    @given(scenario=scenarios(entry_points, ["collective"], sparse=on_cpu))
    def check(scenario):
        sent_early.append(check_overlap(scenario, ranks, "cpu" if on_cpu else "sim"))

    check()
    assert sum(sent_early) > len(sent_early) / 4


@pytest.mark.gpu
@given(scenario=scenarios(["sync", "ddp", "shard.sync"], ["auto"]))
def test_overlap_on_gpus(scenario):
    gpus = min(4, torch.cuda.device_count())
    check_overlap(scenario, shared_ranks(gpus, "nccl") if gpus > 1 else shared_ranks(2), "cuda")


@pytest.mark.gpu
@pytest.mark.skipif(
    torch.cuda.device_count() < 2,
    reason="needs two GPUs: NCCL ranks cannot share one, and a group of one sends nothing",
)
@given(scenario=scenarios(ENTRY_POINTS, ["auto"]))
def test_parity_on_nccl_with_a_rank_per_gpu(scenario):
    check_parity(scenario, shared_ranks(min(4, torch.cuda.device_count()), "nccl"), "cuda")


@pytest.mark.gpu
@given(scenario=scenarios(ENTRY_POINTS, ["auto"]))
def test_parity_with_two_gloo_ranks_on_one_gpu(scenario):
    check_parity(scenario, shared_ranks(2), "cuda")
