"""A model under overlap, by the block or by the class."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from training import assert_equal_on_all_ranks, counting_early_gradients, data, mean_over_ranks, mlp

import lazyreduce

OPTIONS = {"transport": "collective", "bucket_mb": 1e-4}
WAYS = pytest.mark.parametrize("way", ["block", "class"])


def plain(net, rank):
    return net(data(rank)).square().mean()


class Run:
    """Has taken enough steps with `loss` for the next to send early."""

    def __init__(self, way="block", loss=plain, model=None, **options):
        self.model = self.net = model or mlp(4, 8, 8, 4)
        self.options, self.block = {**OPTIONS, **options}, None
        if way == "class":
            self.net = lazyreduce.DistributedDataParallel(self.model, overlap=True, **self.options)
        for _ in range(3):
            self.backward(loss)

    def backward(self, loss=plain):
        """Returns how many gradients were sent early."""
        self.model.zero_grad()
        if self.net is self.model:
            self.block = lazyreduce.overlap(self.model, **self.options)
        with counting_early_gradients() as early, self.block or contextlib.nullcontext():
            loss(self.net, dist.get_rank()).backward()
        return early.call_count

    def check(self, loss=plain):
        twin = copy.deepcopy(self.model)
        mean_over_ranks(lambda rank: loss(twin, rank)).backward()
        grads = [parameter.grad for parameter in self.model.parameters()]
        torch.testing.assert_close(grads, [parameter.grad for parameter in twin.parameters()])
        assert_equal_on_all_ranks(grads)
