"""The norm over all ranks, for plain parameters. The tests of meshes have it for DTensors."""

import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from on_meshes import the_mesh
from ranks import from_all_ranks, on_ranks
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import lazyreduce


@functools.cache
def pair_and_across():
    pairs, across = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    return [dist.new_subgroups_by_enumeration(ranks)[0] for ranks in (pairs, across)]


def model_with(**gradients):
    model = nn.ParameterDict({name: torch.zeros(1) for name in gradients})
    for name, value in gradients.items():
        model[name].grad = None if value is None else torch.full((1,), float(value))
    return model


def test_in_one_process_it_is_torchs():
    model, twin = model_with(a=3, b=4, c=None), model_with(a=3, b=4, c=None)
    assert lazyreduce.clip_grad_norm_(model, 1) == nn.utils.clip_grad_norm_(twin.parameters(), 1)
    assert (model["a"].grad, model["b"].grad) == (twin["a"].grad, twin["b"].grad)


@pytest.mark.parametrize("way", ["function", "optimizer", "sharded optimizer"])
@on_ranks(4)
def test_each_value_counts_once_whether_all_ranks_have_it_or_some_or_one(way):
    rank, (pair, _) = dist.get_rank(), pair_and_across()
    model, local = model_with(shared=None, expert=None, own=None), ["expert", "own"]
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    if way != "function":
        options = {"max_grad_norm": 1.0, "exclude": local, "shard": way != "optimizer"}
        optimizer = lazyreduce.wrap_optimizer(optimizer, model, **options)
        assert optimizer.grad_norm is None
    for step in range(1, 3):
        optimizer.zero_grad()
        (2 * rank * (model["shared"] + model["expert"]) + rank * model["own"]).backward()
        lazyreduce.sync(model["expert"], group=pair)
        if way == "function":
            lazyreduce.sync(model, exclude=local)
            norm = lazyreduce.clip_grad_norm_(model, 1.0)
        optimizer.step()
        norm = norm if way == "function" else optimizer.grad_norm
        assert norm == pytest.approx(7) and len(set(from_all_ranks(norm.item()))) == 1
        wanted = {"shared": 3, "expert": (1, 5)[rank // 2], "own": rank}  # 9 + 26 + 14 = 49.
        for name, value in wanted.items():
            assert model[name].item() == pytest.approx(-step * value / 7, abs=1e-5)


@on_ranks(4)
def test_a_gradient_that_was_synced_in_stages_counts_once():
    model = model_with(a=2 * dist.get_rank())
    for group in pair_and_across():
        lazyreduce.sync(model, group=group)
    assert lazyreduce.clip_grad_norm_(model, torch.inf) == 3 == model["a"].grad


@on_ranks(4)
def test_a_parameter_that_is_no_longer_shared_counts_on_each_rank():
    model = model_with(a=0, b=0)
    lazyreduce.sync(model)
    torch.optim.SGD(model.parameters()).step()
    model["b"].grad = torch.ones(1)
    lazyreduce.sync(model, exclude="b")
    assert lazyreduce.clip_grad_norm_(model, torch.inf) == 2


@on_ranks(4)
def test_under_tensor_parallelism_a_wider_group_gives_the_same_norm():
    mesh, model = the_mesh(), model_with(plain=3)
    model["split"] = nn.Parameter(distribute_tensor(torch.zeros(4), mesh["inner"], [Shard(0)]))
    model["split"].grad = torch.full_like(model["split"], 2)
    lazyreduce.sync(model, group=mesh["dp"])
    for group in (mesh["dp"], mesh, None):
        assert lazyreduce.clip_grad_norm_(model, torch.inf, group=group) == 5


@pytest.mark.parametrize("was_broadcast", [True, False])
@on_ranks(4)
def test_clipping_before_the_sync_raises_on_all_ranks(was_broadcast):
    model = model_with(a=5 * (dist.get_rank() == 3))
    if was_broadcast:
        lazyreduce.broadcast(model)
    with pytest.raises(RuntimeError, match=r"no sync has seen.*Call lazyreduce.sync"):
        lazyreduce.clip_grad_norm_(model, 1.0)
    lazyreduce.sync(model)
    assert lazyreduce.clip_grad_norm_(model, 1.0) == 1.25


@on_ranks(4)
def test_ranks_must_pass_one_valid_max_norm():
    lazyreduce.sync(model := model_with(a=1))
    with pytest.raises(lazyreduce.MismatchError, match="max_norm"):
        lazyreduce.clip_grad_norm_(model, 1 + dist.get_rank())
    with pytest.raises(ValueError, match="max_norm must be"):
        lazyreduce.clip_grad_norm_(model, -1)


@on_ranks(4)
def test_grad_norm_is_infinite_after_a_step_that_the_scaler_has_skipped():
    model, scaler = model_with(a=None), torch.amp.GradScaler("cpu")
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters()), max_grad_norm=1)
    for factor in (3.0, torch.inf):
        optimizer.zero_grad()
        scaler.scale(factor * model["a"]).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.grad_norm == factor


def test_clipped_gradients_are_freed_without_a_garbage_collection():
    model = model_with(a=3)
    lazyreduce.clip_grad_norm_(model_with(a=3), 1)  # The first call imports modules.
    grad = weakref.ref(model["a"].grad)
    gc.disable()
    try:
        lazyreduce.clip_grad_norm_(model, 1)
        model.zero_grad()
        assert grad() is None
    finally:
        gc.enable()
