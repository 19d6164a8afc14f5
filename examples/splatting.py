"""Gaussian splatting in two dimensions, whose parameters and optimizer state grow and shrink.

    python examples/splatting.py
    torchrun --standalone --nproc-per-node 2 examples/splatting.py

A sync takes the parameters as it finds them, so nothing is rebuilt after a densification. The ranks
only have to densify alike: by statistics that cover all ranks' views, and with one seed.
"""

import os

import torch
from torch import nn

import lazyreduce

STEPS, DENSIFY_EVERY, PIXELS = 100, 20, 64


def draw_views(step, count):
    """Returns the pixels that each view of this step sees of a ring, and their brightness."""
    pixels = torch.rand(count, PIXELS, 2, generator=torch.Generator().manual_seed(step)) * 2 - 1
    return pixels, (-(pixels.norm(dim=-1) - 0.6).square() * 40).exp()


def render(splats, means, pixels):
    distances = ((pixels[:, None] - means) / splats["log_scales"].exp()).square().sum(-1)
    return (-distances).exp() @ splats["opacities"]


@torch.no_grad()
def densify(splats, optimizer, pull, step):
    """Drops the faint splats, and splits in two those that the views pull at hardest."""
    pull = lazyreduce.mean(pull)  # Each rank has seen other views.
    is_visible = splats["opacities"] > 0.05
    is_split = is_visible & (pull > pull.median())
    kept, split = (is_visible & ~is_split).nonzero()[:, 0], is_split.nonzero()[:, 0].repeat(2)
    children = {name: values[split] for name, values in splats.items()}
    dice = torch.Generator().manual_seed(step)  # The same on all ranks.
    offsets = torch.randn(len(split), 2, generator=dice).to(pull.device)
    children["means"] += 0.5 * offsets * children["log_scales"].exp()
    children["log_scales"] -= 0.4

    for name, old in list(splats.items()):
        splats[name] = new = nn.Parameter(torch.cat([old[kept], children[name]]))
        optimizer.state[new] = state = optimizer.state.pop(old)
        for moment in ("exp_avg", "exp_avg_sq"):
            state[moment] = torch.cat([state[moment][kept], torch.zeros_like(children[name])])
    optimizer.param_groups[0]["params"] = list(splats.values())


def train(device, rank, ranks, views_per_rank=2):
    torch.manual_seed(0)
    splats = nn.ParameterDict(
        {
            "means": torch.rand(16, 2) * 2 - 1,
            "log_scales": torch.full((16, 2), -1.5),
            "opacities": torch.full((16,), 0.3),
        }
    ).to(device)
    lazyreduce.broadcast(splats)
    optimizer = torch.optim.Adam(splats.parameters(), lr=0.02, eps=1e-5)
    pull = 0
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        views, loss = list(zip(*draw_views(step, ranks * views_per_rank)))[rank::ranks], 0
        for pixels, brightness in views:
            means = splats["means"].clone()  # A copy for each view, whose own gradient we need.
            means.retain_grad()
            error = (render(splats, means, pixels.to(device)) - brightness.to(device)).square()
            error.mean().backward()
            pull, loss = pull + means.grad.norm(dim=1), loss + error.mean().detach()
        lazyreduce.sync(splats, weight=len(views), loss_reduction="sum")
        optimizer.step()
        if step % DENSIFY_EVERY == 0:
            loss = lazyreduce.mean(loss / len(views))
            if rank == 0:
                print(f"step {step}: {len(pull)} splats, loss {loss:.4f}")
            if step < STEPS:
                densify(splats, optimizer, pull, step)
                pull = 0
    lazyreduce.check_replicas([splats, optimizer])
    return splats


if __name__ == "__main__":
    device = lazyreduce.init()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    splats = train(device, rank, ranks)
    if rank == 0:
        print(lazyreduce.summary(splats))
