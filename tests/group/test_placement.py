"""Which backend and which GPU each rank gets. The GPUs are described, and compute nothing."""

import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from faulty import launched_ranks, logged, on, raised, set_environment, show, step
from together import together

import lazyreduce
from lazyreduce import _init
from lazyreduce._launch import devices
from lazyreduce._launch.devices import Gpus, Resources, place


def rank(host, local_rank, identities, backend=None, **changes):
    gpus = replace(Gpus("cuda", "nccl", True, tuple(identities), 0), **changes)
    return Resources(host, local_rank, gpus if identities else None, backend)


def asking(backend, ranks):
    return [replace(resources, backend=backend) for resources in ranks]


@pytest.mark.parametrize(
    ("ranks", "indices"),
    [
        ([rank("x", 0, "ab"), rank("x", 1, "ab"), rank("y", 0, "cd")], [0, 1, 0]),
        ([rank("x", 0, "a"), rank("x", 1, "b")], [0, 0]),
        (
            [rank("x", local, seen) for local, seen in enumerate(["ab", "ab", "cd", "cd"])],
            [0, 1, 0, 1],
        ),
        ([rank("x", None, "ab"), rank("y", None, "cd"), rank("x", None, "ab")], [0, 0, 1]),
        ([rank("x", None, "abc", current=2), rank("x", None, "abc", current=1)], [2, 1]),
    ],
)
def test_ranks_with_a_gpu_each_get_nccl(ranks, indices):
    expected = [("nccl", index, None) for index in indices]
    assert [(given.backend, given.gpu, given.warning) for given in place(ranks)] == expected


def test_a_gpu_is_bound_only_where_torch_would_guess_another():
    usual = [rank("x", 0, "ab"), rank("x", 1, "ab"), rank("y", 0, "cd"), rank("y", 1, "cd")]
    assert not any(given.binds_gpu for given in place(usual))
    assert all(given.binds_gpu for given in place(usual[::2]))
    assert not any(given.binds_gpu for given in place(asking("gloo", usual[::2])))


NOT_A_GPU_EACH = [
    ([rank("x", 0, "a"), rank("y", 0, "b"), rank("y", 1, "b")], "ranks 1-2 share a GPU on y"),
    ([rank("x", 0, "ab"), rank("x", 1, "ba")], "ranks 0-1 share a GPU"),
    ([rank("container", 0, "a"), rank("another", 0, "a")], "ranks 0-1 share a GPU"),
    ([rank("x", 0, ""), rank("y", 0, "a")], "no GPU is visible on rank 0"),
    ([rank("x", 0, "a"), rank("y", 0, "b", has_backend=False)], "without nccl on rank 1"),
    ([rank("x", 0, "a"), rank("y", 0, "b", type="xpu")], "the device is xpu on rank 1"),
]


@pytest.mark.parametrize(("ranks", "reason"), NOT_A_GPU_EACH)
def test_otherwise_all_get_gloo_and_are_told_why(ranks, reason):
    for given in place(ranks):
        assert given.backend == "gloo"
        assert given.warning.startswith("Gloo will carry GPU tensors") and reason in given.warning


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize(("ranks", "reason"), NOT_A_GPU_EACH)
def test_nccl_is_refused_unless_each_rank_has_a_gpu(ranks, reason, backend):
    with pytest.raises(ValueError, match=reason):
        place(asking(backend, ranks))


def test_gloo_is_remarked_on_only_where_it_has_gpu_tensors_to_carry():
    assert (
        "leave out backend="
        in place(asking("gloo", [rank("x", 0, "a"), rank("x", 1, "b")]))[0].warning
    )
    assert place([rank("x", 0, "a", "gloo")])[0].warning is None
    assert place([rank("x", 0, ""), rank("x", 1, "")])[0].warning is None


def test_a_device_that_gloo_cannot_carry_gives_way_to_the_cpu():
    for given in place([rank("x", local, "a", type="xpu") for local in range(2)]):
        assert (given.backend, given.gpu) == ("gloo", None) and "returns the CPU" in given.warning


def test_a_backend_that_one_rank_asks_for_holds_unless_another_differs():
    assert [given.backend for given in place([rank("x", 0, "a"), rank("x", 1, "b", "gloo")])] == [
        "gloo"
    ] * 2
    with pytest.raises(lazyreduce.MismatchError, match="'gloo' on rank 1"):
        place([rank("x", 0, "a", "nccl"), rank("x", 1, "b", "gloo")])


def test_an_answer_stays_short_when_thousands_of_ranks_share_gpus():
    ranks = [rank(f"host{n // 8}", n % 8, [f"gpu{n // 2}"]) for n in range(4096)]
    assert max(len(str(answer)) for answer in _init._answers(ranks)) < 700


def test_a_mac_gets_the_cpu(monkeypatch):
    show(["a"], "mps", patch=monkeypatch.setattr)
    assert lazyreduce.init() == torch.device("cpu")


def test_without_a_launcher_the_local_rank_chooses_the_gpu(monkeypatch):
    selected = show("ab", patch=monkeypatch.setattr)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert lazyreduce.init() == torch.device("cuda", 1) and selected == [1]


def test_a_gpu_is_recognised_without_a_uuid_and_through_its_slices(monkeypatch):
    def identities(visible, uuids, **options):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        show(uuids, patch=monkeypatch.setattr, **options)
        return devices.visible_gpus().identities

    assert identities("0", "a") != identities("0", "b")
    first, second = identities("2,5", ["same", "same"])
    assert first != second and identities("5", ["0000-0000"]) == (second,)
    assert identities("0", "a", name="H100 MIG 1g.10gb") == identities(
        "1", "b", name="H100 MIG 1g.10gb"
    )


def init_seeing(visible, backend=None):
    """The backend that `init` asks torch for, the device, and the warnings. Gloo does the work."""
    selected, messages, asked = show(visible[int(os.environ["RANK"])]), logged(), []
    init_process_group = dist.distributed_c10d.init_process_group

    def on_gloo(backend, **options):
        asked.append(backend)
        init_process_group("gloo", **options)

    dist.init_process_group, dist.is_backend_available = on_gloo, lambda _: True
    device = lazyreduce.init(backend)
    assert lazyreduce.init() == device and set(selected) <= {device.index}
    step()
    return asked[0], str(device), len(messages)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["a", "b"], [("nccl", "cuda:0", 0), ("nccl", "cuda:0", 0)]),
        (["ab", "ab"], [("nccl", "cuda:0", 0), ("nccl", "cuda:1", 0)]),
        (["a", "a"], [("gloo", "cuda:0", 1), ("gloo", "cuda:0", 1)]),
        (["a", ""], [("gloo", "cuda:0", 1), ("gloo", "cpu", 1)]),
    ],
)
@together
def test_real_ranks_choose_together(visible, expected):
    with launched_ranks(2) as ranks:
        assert ranks.run(init_seeing, visible) == expected


def init_again_after_selecting(indices, rejoins):
    """Returns the GPU of each of two calls to `init`, and the one that is current after them."""
    rank = os.environ.pop("RANK")
    set_environment(PMI_RANK=rank, PMI_SIZE="2")  # This launcher gives no local rank.
    selected = show("abc")
    selected.append(indices[int(rank)])
    first = lazyreduce.init("gloo")
    if rejoins:
        dist.destroy_process_group()
    return first.index, lazyreduce.init("gloo").index, selected[-1]


@pytest.mark.parametrize("rejoins", [False, True])
@pytest.mark.parametrize(("indices", "expected"), [((2, 0), (2, 0)), ((2, 2), (0, 1))])
@together
def test_without_a_local_rank_a_second_init_keeps_the_gpu(indices, expected, rejoins):
    with launched_ranks(2) as ranks:
        results = ranks.run(init_again_after_selecting, indices, rejoins)
        assert results == [(index, index, index) for index in expected]


@pytest.mark.parametrize(("host_ids", "expected"), [("xy", "nccl"), ("xx", "gloo")])
@together
def test_ranks_that_nccl_takes_for_separate_hosts_may_share_a_gpu(host_ids, expected):
    with launched_ranks(2, LOCAL_RANK="0") as ranks:
        for rank, host_id in enumerate(host_ids):
            on(ranks, [rank], set_environment, NCCL_HOSTID=host_id)
        for backend, device, _ in ranks.run(init_seeing, ["a", "a"]):
            assert (backend, device) == (expected, "cuda:0")


@together
def test_every_rank_hears_of_a_refusal_and_may_try_again():
    with launched_ranks(3) as ranks:
        (message,) = set(ranks.run(raised, init_seeing, ["a", "b", "b"], "NCCL"))
        assert message.startswith("ValueError") and "ranks 1-2 share a GPU" in message
        assert {backend for backend, _, _ in ranks.run(init_seeing, ["a", "b", "b"])} == {"gloo"}
