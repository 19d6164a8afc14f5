"""The README's comparison: what torch's DDP and lazyreduce each do with the same model."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import adamw, data, leaves, mean_over_ranks, train_beside_twin

FLAGS = ["default", "find_unused_parameters", "static_graph"]
# For each of the flags: DDP trains right, trains wrong without a word, or fails.
ROWS = {
    "unfrozen": ["wrong", "wrong", "wrong"],
    "experts": ["fails", "right", "fails"],
    "reused": ["fails", "fails", "right"],
    "experts reused": ["fails", "fails", "fails"],
    "experts outside": ["fails", "fails", "fails"],
}


class Model(nn.Module):
    def __init__(self, traits):
        super().__init__()
        self.traits, self.first, self.block = traits, nn.Linear(4, 4), nn.Linear(4, 4)
        self.experts = nn.ModuleList(
            nn.Linear(4, 1) for _ in range(4 if "experts" in traits else 1)
        )
        self.prior = nn.Parameter(torch.ones(4)) if "outside" in traits else None
        self.prepare(step=0)

    def prepare(self, step):
        self.first.requires_grad_(step > 0 or "unfrozen" not in self.traits)

    def forward(self, rank, step):
        hidden = self.first(data(rank, step))
        for _ in range(2):
            reused = "reused" in self.traits
            hidden = (
                checkpoint(self.block, hidden, use_reentrant=True) if reused else self.block(hidden)
            )
        return self.experts[(rank + step) % len(self.experts)](hidden).square().mean()


def loss(model, rank, step):
    prior = getattr(model, "module", model).prior
    return model(rank, step) + (0 if prior is None else prior.square().sum())


def outcome_with_torch_ddp(traits, flag):
    model = Model(traits)
    twin, flags = copy.deepcopy(model), {} if flag == "default" else {flag: True}
    wrapped = nn.parallel.DistributedDataParallel(model, **flags)
    optimizer = adamw([*model.parameters(), *twin.parameters()])
    for step in range(4):
        optimizer.zero_grad()
        for net in (model, twin):
            net.prepare(step)
        try:
            loss(wrapped, dist.get_rank(), step).backward()
        except RuntimeError:
            return "fails"
        mean_over_ranks(lambda rank, step=step: loss(twin, rank, step)).backward()
        optimizer.step()
    pairs = zip(leaves(model).values(), leaves(twin).values())
    return "right" if all(torch.allclose(a, b, atol=1e-5) for a, b in pairs) else "wrong"


@pytest.mark.parametrize("traits", ROWS)
def test_torch_ddp_does_what_the_readme_says(traits):
    outcomes = []
    for flag in FLAGS:
        with Ranks(2) as ranks:  # A failure leaves DDP's collectives pending.
            outcomes.append(min(ranks.run(outcome_with_torch_ddp, traits, flag)))
    assert outcomes == ROWS[traits]


@pytest.mark.parametrize("traits", ROWS)
@on_ranks(2)
def test_lazyreduce_trains_as_one_process(traits):
    train_beside_twin(Model(traits), loss, before_step=Model.prepare)
