"""An adapter that overlaps, in loops whose ranks or steps differ. It needs no framework."""

import contextlib

import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import counting_early_gradients

from lazyreduce._options import parse
from lazyreduce.integrations._coordinator import Coordinator

STEADY_STEPS = 4


class Loop:
    """Trains lists of three parameters. A backward pass gives each the gradient of its factor."""

    def __init__(self, count=1, weight=1):
        # The first bucket holds the last two parameters, and the first is left to the sync.
        options = parse({"transport": "collective", "bucket_mb": 5e-5, "weight": weight})
        self.coordinator = Coordinator(options, overlaps=True)
        self.models = [nn.ParameterList(torch.ones(8) for _ in range(3)) for _ in range(count)]
        for model in self.models:
            self.coordinator.adopt(model)
        self.optimizer = torch.optim.SGD(nn.ModuleList(self.models).parameters(), 0.1)

    def backward(self, parameters, factor=1, deferring=()):
        """Backward reaches the parameters in reverse. Returns how many were sent early."""
        with contextlib.ExitStack() as stack, counting_early_gradients() as early:
            for model in deferring:
                stack.enter_context(self.coordinator.deferring(model))
            with self.coordinator.backward():
                sum(parameter.sum() * factor for parameter in parameters).backward()
        return early.call_count

    def step(self):
        """Returns the gradients that were stepped on, and zeroes them in place."""
        self.coordinator.before("step", optimizer=self.optimizer)
        grads = [[p.grad.unique().item() for p in model] for model in self.models]
        self.optimizer.step()
        self.coordinator.after_step(self.optimizer)
        self.optimizer.zero_grad(set_to_none=False)
        return grads


@on_ranks(2)
def test_a_rank_that_skips_backward_keeps_the_gradient_tensors_that_the_program_holds():
    loop = Loop()
    for _ in range(STEADY_STEPS):
        early = loop.backward(*loop.models)
        loop.step()
    held = [parameter.grad for parameter in loop.models[0]]
    if dist.get_rank() == 0:
        assert loop.backward(*loop.models) == early == 2
    assert loop.step() == [[0.5] * 3]
    assert all(parameter.grad is grad for parameter, grad in zip(loop.models[0], held))


@on_ranks(2)
def test_early_results_reach_their_own_model_on_a_rank_that_defers_another():
    loop, rank = Loop(2), dist.get_rank()
    first, second = loop.models
    for step in range(STEADY_STEPS + 1):
        loop.backward(first, 1, deferring=loop.models)
        is_unusual = step == STEADY_STEPS and rank == 1
        early = loop.backward(second, 5, deferring=[] if is_unusual else [first])
        assert loop.step() == [[1] * 3, [5] * 3]
    assert early == (2, 0)[rank]


@on_ranks(2)
def test_a_pass_that_only_accumulates_is_not_synced_for_the_sake_of_another_models_overlap():
    loop, rank = Loop(2), dist.get_rank()
    first, second = loop.models
    for _ in range(STEADY_STEPS):
        loop.optimizer.zero_grad()
        loop.backward(first, 1 + rank, deferring=[first])
        assert first[0].grad.unique().item() == 1 + rank
        loop.backward(second, deferring=[first])
        assert loop.step() == [[1.5] * 3, [1] * 3]


@on_ranks(2)
def test_a_gradient_that_only_a_rank_without_weight_has_accumulated_is_dropped_at_the_step():
    loop = Loop(weight=dist.get_rank())
    if dist.get_rank() == 0:
        loop.backward(*loop.models, deferring=loop.models)
    loop.coordinator.before("step", optimizer=loop.optimizer)
    assert [parameter.grad for parameter in loop.models[0]] == [None] * 3
