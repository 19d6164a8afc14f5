"""An ordinary training loop, through any way in."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from training import data

import lazyreduce
from lazyreduce._options import parse
from lazyreduce.integrations._coordinator import Coordinator

WAYS = ["sync", "by hand", "overlap", "class", "switch", "optimizer", "sharded", "adapter"]


def ways(*names, without=()):
    return pytest.mark.parametrize("way", [way for way in names or WAYS if way not in without])


class Loop:
    """`optimizer` is the plain one. "by hand" calls `sync`, and has no optimizer."""

    def __init__(self, model, way, optimizer=None, lr=0.1, **options):
        self.model = self.net = model
        self.way, self.lr, self.options, self.steps = way, lr, options, 0
        if way != "by hand":
            self.optimizer = optimizer or torch.optim.SGD(model.parameters(), lr)
        if way == "class":
            self.net = lazyreduce.DistributedDataParallel(model, **options)
        elif way == "switch":
            with lazyreduce.patch(**options):
                self.net = torch.nn.parallel.DistributedDataParallel(model)
        elif way in ("optimizer", "sharded"):
            shard = way == "sharded"
            self.optimizer = lazyreduce.wrap_optimizer(
                self.optimizer, model, shard=shard, **options
            )
        elif way == "adapter":
            self.coordinator = Coordinator(parse(options))
            self.coordinator.adopt(model)
        else:
            lazyreduce.broadcast(model)

    def loss(self):
        return self.net(data(dist.get_rank(), self.steps)).square().mean()

    def backward(self, loss):
        if self.way == "overlap":
            block = lazyreduce.overlap(self.model, transport="collective", **self.options)
        else:
            block = self.coordinator.backward() if self.way == "adapter" else None
        with block or contextlib.nullcontext():
            loss.backward()
        if self.way in ("sync", "by hand"):
            lazyreduce.sync(self.model, **self.options)

    def step(self):
        self.steps += 1
        if self.way == "adapter":
            self.coordinator.before("step")
        if self.way != "by hand":
            return self.optimizer.step()
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.data = parameter.data - self.lr * parameter.grad

    def run(self, steps, loss=None, before_step=None, after_step=None):
        for _ in range(steps):
            (self.model if self.way == "by hand" else self.optimizer).zero_grad()
            self.backward((loss or self.loss)())
            if before_step:
                before_step()
            self.step()
            if after_step:
                after_step()


@contextlib.contextmanager
def drift_warnings():
    """Elsewhere in the tests, a DriftWarning is an error."""
    messages = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in said if w.category is lazyreduce.DriftWarning]
