"""PPO, which learns to steer points to the origin.

    python examples/ppo.py
    torchrun --standalone --nproc-per-node 2 examples/ppo.py

Each rank plays its own environments. What decides an update must be the same on all ranks: the
observation normaliser, the scale of the advantages, the norm that clips, and the KL divergence that
ends an update early. The target network needs no sync, since it follows weights that are equal.
"""

import copy
import os

import torch
from torch import nn
from torch.distributions import Normal

import lazyreduce

UPDATES, EPOCHS, HORIZON, DISCOUNT, MOST_KL, NOISE = 15, 8, 8, 0.8, 0.02, 0.5


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("moments", torch.tensor([[0.0, 0.0], [9.0, 9.0]]))

    def update(self, states):
        own = torch.stack([states, states.square()]).flatten(1, -2).mean(1)
        self.moments.lerp_(lazyreduce.mean(own), 0.2)

    def forward(self, states):
        mean, square = self.moments
        return (states - mean) * (square - mean.square() + 1e-6).rsqrt()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.normaliser, self.actor = Normaliser(), nn.Linear(2, 2)
        nn.init.zeros_(self.actor.weight)
        nn.init.zeros_(self.actor.bias)
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
        self.target = copy.deepcopy(self.critic).requires_grad_(False)

    def policy(self, states):
        return Normal(self.actor(self.normaliser(states)), NOISE)


@torch.no_grad()
def play(agent, dice):
    """Returns the states, with the one after the last action, and the actions."""
    states, actions = [3 * dice[0]], []
    for noise in dice[1:]:
        actions.append(agent.policy(states[-1]).mean + NOISE * noise)
        states.append(states[-1] + 0.5 * actions[-1])
    return torch.stack(states), torch.stack(actions)


def update(agent, optimizer, states, actions, rewards):
    """Returns the number of steps that it took."""
    with torch.no_grad():
        old = agent.policy(states[:-1]).log_prob(actions).sum(-1)
        values = agent.target(agent.normaliser(states))[..., 0]
        returns = rewards + DISCOUNT * values[1:]
        advantages = returns - values[:-1]
        advantages -= lazyreduce.mean(advantages.mean())
        advantages /= lazyreduce.mean(advantages.square().mean()).sqrt()
    for epoch in range(EPOCHS):
        log_ratio = agent.policy(states[:-1]).log_prob(actions).sum(-1) - old
        ratio = log_ratio.exp()
        # By its own estimate, each rank would stop at a different step.
        if lazyreduce.mean((ratio - 1 - log_ratio).mean()) > MOST_KL:
            return epoch
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        error = (agent.critic(agent.normaliser(states[:-1]))[..., 0] - returns).square().mean()
        optimizer.zero_grad()
        (error - gain).backward()
        optimizer.step()  # It syncs, and then clips the averaged gradients.
    return EPOCHS


def train(device, rank, ranks, environments_per_rank=64):
    torch.manual_seed(0)
    agent = Agent().to(device)
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=0.03, eps=1e-5)
    optimizer = lazyreduce.wrap_optimizer(optimizer, agent, max_grad_norm=0.5)
    for number in range(UPDATES):
        dice = torch.randn(HORIZON + 1, ranks * environments_per_rank, 2)[:, rank::ranks]
        states, actions = play(agent, dice.to(device))
        rewards = -0.1 * states[1:].norm(dim=-1)
        steps = update(agent, optimizer, states, actions, rewards)
        agent.normaliser.update(states)
        with torch.no_grad():
            for target, online in zip(agent.target.parameters(), agent.critic.parameters()):
                target.lerp_(online, 0.5)
        distance = lazyreduce.mean(states[-1].norm(dim=-1).mean())
        if rank == 0:
            print(f"update {number}: {steps} steps, distance {distance:.3f}")
    lazyreduce.check_replicas(agent, include_buffers=True)
    return agent


if __name__ == "__main__":
    device = lazyreduce.init()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    agent = train(device, rank, ranks)
    if rank == 0:
        print(lazyreduce.summary(agent))
