import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import data, with_grad

import lazyreduce
from lazyreduce import last_report


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(4, 1, bias=False) for _ in range(3))

    def forward(self, step):
        return self[(step + dist.get_rank()) % 3](data(step)).sum()


@pytest.mark.parametrize("way", ["sync", "overlap", "class", "optimizer", "synced optimizer"])
@on_ranks(2)
def test_it_gives_the_latest_by_any_entry_point(way):
    model = Experts()
    net = lazyreduce.DistributedDataParallel(model) if way == "class" else model
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.named_parameters(), 0.1))
    assert last_report(net) is None
    for step in range(4):
        model.zero_grad()
        if way == "overlap":
            with lazyreduce.overlap(model):
                model(step).backward()
        else:
            net(step).backward()
        if way in ("sync", "synced optimizer"):
            lazyreduce.sync(model)
        if way.endswith("optimizer"):
            optimizer.step()
        assert last_report(net).unused == (f"{(step + 2) % 3}.weight",)
        assert last_report(net) is last_report(model) is last_report(optimizer)


def test_each_parameter_has_the_report_of_its_own_latest_sync():
    first, second = with_grad(1.0), with_grad(2.0)
    for _ in range(2):
        both = lazyreduce.sync([first, second])
        assert last_report(second) is both
        alone = lazyreduce.sync(second)
        assert (last_report(first), last_report(second)) == (both, alone)
        assert last_report([first, second]) is alone


def test_a_new_model_does_not_get_the_report_of_a_freed_one():
    for _ in range(300):
        parameter = with_grad(1.0)
        assert last_report(parameter) is None
        lazyreduce.sync(parameter)
