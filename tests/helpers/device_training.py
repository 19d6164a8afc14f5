"""Trains on the simulated device or a GPU by any entry point, beside one process on the CPU."""

import contextlib
import copy

import torch
import torch.distributed as dist
from gpu.device import DEVICE
from gpu.watching import counting_syncs, sending_early
from torch import nn
from training import adamw, assert_equal_on_all_ranks, data

CLIP = 0.05
# The first steps verify the parameters and make the optimizer's state.
WARM_UP, STEADY = 3, 14


class Routed(nn.Module):
    """The ranks take different experts in each step, and none takes the last."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 16), nn.Linear(16, 1)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.register_buffer("offset", torch.ones(16))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs, expert):
        self.calls += 1
        hidden = self.experts[expert](self.stem(inputs).tanh() + self.offset)
        return self.head(hidden).square().mean()


def batches(steps, rank=None, device=DEVICE):
    rank = dist.get_rank() if rank is None else rank
    return [(data(rank, step).to(device), (rank + step) % 3) for step in range(steps)]


def on_cpu(model):
    return {name: p.detach().cpu() for name, p in model.named_parameters()}


def train_twin(twin, steps, clip=None):
    optimizer, size = adamw(twin.parameters()), dist.get_world_size()
    for of_all_ranks in zip(*(batches(steps, rank, "cpu") for rank in range(size))):
        optimizer.zero_grad()
        (sum(twin(*batch) for batch in of_all_ranks) / size).backward()
        if clip:
            nn.utils.clip_grad_norm_(twin.parameters(), clip)
        optimizer.step()
    return optimizer


def replica_and_twin():
    """Only the first rank starts as the twin does, so the entry point must broadcast."""
    twin = Routed()
    model = Routed() if dist.get_rank() else copy.deepcopy(twin)
    return model.to(DEVICE), twin


def assert_trained_as(model, twin):
    torch.testing.assert_close(on_cpu(model), on_cpu(twin), rtol=1e-4, atol=1e-5)
    assert_equal_on_all_ranks(on_cpu(model))


def check_steady_training(set_up, clip=None, syncs_per_step=0, overlap=False):
    """`set_up(model)` returns a function that takes a step on a batch.

    With `overlap`, the steady steps must send gradients early.
    """
    model, twin = replica_and_twin()
    step, mine = set_up(model), batches(WARM_UP + STEADY)
    for batch in mine[:WARM_UP]:
        step(*batch)
    with counting_syncs() as syncs, sending_early(model) if overlap else contextlib.nullcontext():
        for batch in mine[WARM_UP:]:
            step(*batch)
    train_twin(twin, len(mine), clip)
    assert_trained_as(model, twin)
    assert syncs.total() == syncs_per_step * STEADY, dict(syncs)
