"""Many ranks train to equal bits on each transport, and all name the one that is then killed."""

import torch
import torch.distributed as dist
from faulty import TRANSPORTS, fail_in_transfer, new_ranks, peer_error, step
from torch import nn

import lazyreduce

from . import progress, require

_STEPS = 20


def run(size: int) -> str:
    victim = size // 2
    for transport in TRANSPORTS:
        with new_ranks(size) as ranks:
            ranks.run(_train, transport, deadline=180)
            progress(f"{transport}: {_STEPS} steps, equal replicas")
            ranks.run(step, transport=transport)
            ranks.start(fail_in_transfer, "killed", only=[victim])
            ranks.results([victim])
            ranks.start(peer_error, transport=transport)
            for message in ranks.results(set(range(size)) - {victim}):
                require(f"lost the connection to rank {victim}," in message, message)
            progress(f"{transport}: all survivors name the killed rank")
    return f"{size} ranks; equal replicas, and a death named by all, on each transport"


def _train(transport: str) -> None:
    torch.manual_seed(dist.get_rank())
    experts = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))
    optimizer = torch.optim.SGD(experts.parameters(), lr=0.1, momentum=0.9)
    lazyreduce.broadcast(experts)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        expert = experts[int(torch.randint(len(experts), ()))]
        expert(torch.randn(4, 256)).square().mean().backward()
        lazyreduce.sync(experts, transport=transport)
        optimizer.step()
    lazyreduce.check_replicas(experts)
