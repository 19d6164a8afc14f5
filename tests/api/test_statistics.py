"""By default, the running statistics of norm layers are averaged, and other buffers left alone."""

import copy

import pytest
import torch
import torch.distributed as dist
from loops import Loop, ways
from ranks import from_all_ranks, on_ranks
from torch import nn
from training import assert_equal_on_all_ranks, data, mlp

import lazyreduce


@ways("sync", "overlap", "optimizer", "sharded")
@on_ranks(2)
def test_the_running_mean_is_that_of_one_process(way):
    twin = copy.deepcopy(model := mlp(4, 4).insert(0, nn.BatchNorm1d(4)))
    loop = Loop(model, way)
    model[0].register_buffer("queue", torch.full((2,), float(dist.get_rank())))
    loop.run(5)
    for step in range(5):
        twin(torch.cat([data(rank, step) for rank in (0, 1)]))
    torch.testing.assert_close(model[0].running_mean, twin[0].running_mean)
    assert model[0].queue.tolist() == [dist.get_rank()] * 2
    del model[0].queue
    assert_equal_on_all_ranks(model.state_dict())


@on_ranks(3)
def test_they_are_weighted_and_an_idle_rank_is_left_out():
    norms = nn.ModuleList(
        [nn.InstanceNorm1d(1, track_running_stats=True), nn.BatchNorm1d(1).double()]
    )
    for norm in norms:
        norm.running_var.fill_((torch.nan, 1, 5)[dist.get_rank()])
        norm.num_batches_tracked.fill_(dist.get_rank())
    lazyreduce.sync(norms, weight=(0, 3, 1)[dist.get_rank()])
    assert [(norm.running_var, norm.num_batches_tracked) for norm in norms] == [(2, 1)] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@on_ranks(3)
def test_statistics_that_are_equal_stay_so_bit_for_bit(dtype):
    norm = nn.BatchNorm1d(1000, dtype=dtype)
    norm.running_mean.normal_(), norm.running_var.exponential_()
    norm.running_var[0] = torch.inf
    before = copy.deepcopy(norm.state_dict())
    lazyreduce.sync(norm, weight=(1, 3, 7)[dist.get_rank()])
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["module", "glob", "parameters", "buffers=None"])
@on_ranks(2)
def test_a_layer_that_is_a_ranks_own_keeps_its_statistics(how):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    model(data(dist.get_rank()))
    exclude = {"module": model[0], "glob": "0.*", "parameters": model[0].parameters()}
    lazyreduce.sync(model, **{"exclude": exclude[how]} if how in exclude else {"buffers": None})
    are_equal = [torch.equal(*from_all_ranks(norm.running_var)) for norm in model]
    assert are_equal == [False, how in exclude]


@on_ranks(2)
def test_an_optimizer_that_is_wrapped_without_the_model_finds_its_norm_layers():
    model, other = mlp(4, 4).insert(0, nn.BatchNorm1d(4)), nn.BatchNorm1d(4)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))
    other(model(data(dist.get_rank()))).sum().backward()
    assert optimizer.sync().reduced == ("0", "1", "2", "3")
    assert_equal_on_all_ranks(model.state_dict())
    assert not torch.equal(*from_all_ranks(other.running_mean))
