"""Trains a model on the ranks beside a single-process twin that sees all ranks' data."""

import contextlib
import copy
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from ranks import from_all_ranks

import lazyreduce
from lazyreduce._reducer.overlap import Overlap
from lazyreduce._reducer.reduce import Reduction


def counting_reductions():
    """Every reduction, inline or in buckets, prepares the gradients once."""
    prepare = Reduction._make_writable
    return mock.patch.object(Reduction, "_make_writable", autospec=True, side_effect=prepare)


@contextlib.contextmanager
def counting_early_gradients():
    """Counts the gradients that have left before an overlap's end.

    In their place, `.grad` holds a NaN without memory.
    """
    counter, close = mock.Mock(), Overlap.close

    def count_and_close(overlap):
        for parameter in overlap.inventory.parameters:
            grad = parameter.grad
            if (
                grad is not None
                and grad.layout is torch.strided
                and grad.ndim
                and not any(grad.stride())
            ):
                counter()
        close(overlap)

    with mock.patch.object(Overlap, "close", count_and_close):
        yield counter


def data(*key, shape=(5, 4)):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)  # Keys are ints.
    return torch.randn(shape, generator=generator)


def adamw(parameters, **options):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, weight_decay=0.2, **options)


def mlp(*widths):
    layers = [torch.nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))


def leaves(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.is_leaf}


def assert_equal_on_all_ranks(tensors, group=None):
    first, *others = from_all_ranks(tensors, group)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)


def assert_matches(model, twin):
    torch.testing.assert_close(leaves(model), leaves(twin), rtol=1e-4, atol=1e-5)
    assert_equal_on_all_ranks(leaves(model))


def mean_over_ranks(loss):
    size = dist.get_world_size()
    return sum(loss(rank) for rank in range(size)) / size


def train_beside_twin(model, loss, *, steps=4, before_step=None, optimizers=None, **options):
    """`loss(model, rank, step)` may return None for a rank that runs no backward."""
    twin, size = copy.deepcopy(model), dist.get_world_size()
    optimizers = optimizers or (lambda m: [adamw(m.parameters())])
    for net, ranks in ((model, [dist.get_rank()]), (twin, range(size))):
        stepping = optimizers(net)
        for step in range(steps):
            if before_step:
                before_step(net, step)
            for optimizer in stepping:
                optimizer.zero_grad()
            for rank in ranks:
                if (value := loss(net, rank, step)) is not None:
                    (value / len(ranks)).backward()
            if net is model:
                lazyreduce.sync(model, **options)
            for optimizer in stepping:
                optimizer.step()
    assert_matches(model, twin)


def with_grad(value, shape=(3,), dtype=torch.float32):
    """A parameter of zeros whose gradient is filled with `value`, or is None."""
    parameter = torch.nn.Parameter(torch.zeros(shape, dtype=dtype))
    if value is not None:
        parameter.grad = torch.full(shape, value, dtype=dtype)
    return parameter


class Sharpness(torch.optim.Optimizer):
    """Like SAM: goes uphill on one gradient, and steps from where it was on the next."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self._parameters, self._before = self.param_groups[0]["params"], []
        self._base = torch.optim.SGD(self._parameters, 0.1)

    def gradient_norm(self):
        return torch.nn.utils.get_total_norm([p.grad for p in self._parameters])

    @torch.no_grad()
    def first_step(self):
        self._before, length = [p.clone() for p in self._parameters], 0.05 / self.gradient_norm()
        for parameter in self._parameters:
            parameter += length * parameter.grad
        self.zero_grad()

    def second_step(self):
        for parameter, before in zip(self._parameters, self._before):
            parameter.data = before
        self._base.step()
        self.zero_grad()
