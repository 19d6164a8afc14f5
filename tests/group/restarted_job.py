"""For torchrun: the last rank dies in the first attempt, and rank 0 is late for the second."""

import os
import time

import torch
import torch.distributed as dist

import lazyreduce

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt and rank == 0:
    time.sleep(1)  # Meanwhile the store offers only what the first attempt left.
lazyreduce.init(timeout=60)
if not attempt and rank == dist.get_world_size() - 1:
    os._exit(1)
parameter = torch.nn.Parameter(torch.zeros(1 << 18))
parameter.grad = torch.full_like(parameter, rank)
lazyreduce.sync(parameter)
os.write(1, f"attempt {attempt}: {parameter.grad.mean()}\n".encode())
