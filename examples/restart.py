"""Training that outlives a lost rank: torchrun restarts all ranks, and they load the checkpoint.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/restart.py --shard

Kill a rank while it runs, and it still ends with the weights of an undisturbed run. On several
hosts, the checkpoint must be on a file system that all of them share.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn

import lazyreduce

BATCH = 64


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def batch_of(step):
    """The data follows from the step alone, so a restarted job goes on with the same batches."""
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.sum(1, keepdim=True).sin()


def save(path, model, optimizer, steps_done, rank):
    """Every rank calls this. A crash at any point leaves a whole checkpoint, the old or the new."""
    state = optimizer.full_state_dict()
    unfinished = path.with_name(f"{path.name}.tmp")
    if rank == 0:
        with open(unfinished, "wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": state, "steps": steps_done}, file)
            file.flush()
            os.fsync(file.fileno())
    # On NCCL a lost rank can spoil the last step without an error. This call raises if one is lost.
    lazyreduce.check_replicas(model)
    if rank == 0:
        os.replace(unfinished, path)


def load(path, model, optimizer):
    """Every rank calls this. Returns how many steps are done."""
    steps_done = 0
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        steps_done = checkpoint["steps"]
    lazyreduce.check_replicas(model)  # It raises if some rank has not seen the same file.
    return steps_done


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--save-every", type=int, default=250)
    parser.add_argument("--shard", action="store_true", help="shard the optimizer's state")
    args = parser.parse_args()

    device = lazyreduce.init()
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    model, optimizer = build()
    model.to(device)
    share = len(range(rank, BATCH, size))
    optimizer = lazyreduce.wrap_optimizer(optimizer, model, shard=args.shard, weight=share)
    first = load(args.checkpoint, model, optimizer)
    if rank == 0:
        print(f"starting after {first} steps", flush=True)

    # Nothing catches PeerError: the process exits, and torchrun starts all ranks again.
    for step in range(first + 1, args.steps + 1):
        inputs, targets = (part[rank::size].to(device) for part in batch_of(step))
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if step % args.save_every == 0 or step == args.steps:
            save(args.checkpoint, model, optimizer, step, rank)
            if rank == 0:
                print(f"saved step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
