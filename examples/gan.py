"""A Wasserstein GAN with a gradient penalty, which learns a Gaussian around (2, -1).

    torchrun --standalone --nproc-per-node 2 examples/gan.py

The critic runs three times for each backward, and once more for the generator's. Each player is
synced just before its own step, so the gradients that the other's loss leaves in it never travel.
"""

import os

import torch
from torch import nn

import lazyreduce

STEPS, CRITIC_STEPS, BATCH = 250, 3, 64

device = lazyreduce.init()
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(rank)  # Each rank draws its own data.
centre = torch.tensor([2.0, -1.0], device=device)

generator = nn.Linear(2, 2).to(device)
critic = nn.Sequential(nn.Linear(2, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)).to(device)
lazyreduce.broadcast([generator, critic])
optimizers = {
    generator: torch.optim.Adam(generator.parameters(), lr=1e-2, betas=(0.0, 0.9)),
    critic: torch.optim.Adam(critic.parameters(), lr=1e-2, betas=(0.0, 0.9)),
}


def noise(count=BATCH):
    return torch.randn(count, 2, device=device)


def update(player, loss):
    player.zero_grad()
    loss.backward()
    lazyreduce.sync(player)
    optimizers[player].step()


def gradient_penalty(real, fake):
    between = torch.lerp(real, fake, torch.rand(BATCH, 1, device=device)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


for step in range(STEPS + 1):
    if rank == 0 and step % 50 == 0:
        error = (generator(noise(4096)).mean(0) - centre).norm()
        print(f"step {step}: error {error.item():.3f}")
    for _ in range(CRITIC_STEPS):
        real, fake = centre + 0.5 * noise(), generator(noise()).detach()
        distance = critic(real).mean() - critic(fake).mean()
        update(critic, 0.1 * gradient_penalty(real, fake) - distance)
    update(generator, -critic(generator(noise())).mean())

lazyreduce.check_replicas([generator, critic])
