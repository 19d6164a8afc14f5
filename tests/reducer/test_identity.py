"""Knowing a parameter again leaves no trace on it, and changes nothing in the process."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from ranks import on_ranks
from torch import nn
from training import mlp, with_grad

import lazyreduce


@on_ranks(2)
def test_a_new_parameter_is_never_taken_for_a_freed_one():
    old = [with_grad(1.0) for _ in range(200)]
    for parameter in old:
        parameter.tags = ["decay"]
    lazyreduce.sync(old)
    memory = [parameter.detach() for parameter in old]
    del old, parameter
    assert not any(lazyreduce.last_report(nn.Parameter(tensor)) for tensor in memory)


@pytest.mark.parametrize("attributes", [{}, {"tags": ["decay"]}], ids=["bare", "tagged"])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_copies_and_files_hold_nothing_of_ours(kind, attributes):
    vars(tensor := kind(torch.zeros(2))).update(attributes)
    lazyreduce.sync(tensor)
    assert vars(tensor) == attributes and lazyreduce.last_report(tensor)
    torch.save(tensor, file := io.BytesIO())
    assert b"lazyreduce" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert vars(loaded) == attributes
    for other in (loaded, copy.deepcopy(tensor), copy.copy(tensor)):
        assert type(vars(other)) is dict and lazyreduce.last_report(other) is None


@pytest.mark.parametrize("shard", [False, True])
@on_ranks(2)
def test_a_dropped_model_and_its_attributes_are_freed_without_a_collection(shard):
    model = mlp(4, 4)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.Adam(model.parameters()), model, shard=shard)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    model[0].weight.main_grad = torch.zeros(3)
    watchers = [
        weakref.ref(model[0].weight.untyped_storage()),
        weakref.ref(model[0].weight.main_grad),
    ]
    gc.disable()
    try:
        del model, optimizer
        assert [watcher() for watcher in watchers] == [None, None]
    finally:
        gc.enable()


def test_importing_adds_no_callback_to_the_collector_which_would_swallow_ctrl_c():
    code = (
        "import gc, torch; n = len(gc.callbacks); import lazyreduce; print(len(gc.callbacks) - n)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"
