"""A rank of a training script, from `lazyreduce.init` to the interpreter's exit."""

import contextlib
import os
import signal
import sys
import time

import simulated
import strict_backend
import torch
import torch.distributed as dist
from device_training import STEADY, WARM_UP, batches, on_cpu, replica_and_twin, train_twin
from training import adamw

import lazyreduce
from gpu.device import DEVICE, ON_GPU, SIZE, SMALL_BUCKETS, assert_backend, lag
from gpu.watching import sending_early

STEPS = WARM_UP + STEADY // 2 + 1


def die(*_):
    time.sleep(0.3)  # NCCL may still be sending this rank's part of the barrier.
    os.kill(os.getpid(), signal.SIGKILL)


def main(ending):
    """The last rank's device is slow in the last step, unless `ending` says when it is killed."""
    if not ON_GPU:
        simulated.install()
        strict_backend.register(DEVICE)
    assert lazyreduce.init(timeout=60).type == DEVICE
    assert_backend()
    torch.manual_seed(0)
    (model, twin), overlap = replica_and_twin(), ending != "between steps"
    net = lazyreduce.DistributedDataParallel(model, overlap=overlap, **SMALL_BUCKETS)
    optimizer, mine = adamw(model.parameters()), batches(STEPS)
    is_last = dist.get_rank() == SIZE - 1

    def train(some_batches):
        for batch in some_batches:
            optimizer.zero_grad()
            net(*batch).backward()
            optimizer.step()

    train(mine[:WARM_UP])
    with sending_early(model) if overlap else contextlib.nullcontext():
        train(mine[WARM_UP:-1])
    dist.barrier()
    print("trained", flush=True)
    if is_last and ending == "between steps":
        die()
    if is_last:
        model.stem.bias.register_hook(die if ending == "in backward" else lambda _: lag(50))
    train(mine[-1:])
    simulated.raise_if_raced()
    # The others exit at once, with their last transfers still queued, and this rank needs them.
    if is_last:
        train_twin(twin, STEPS)
        torch.testing.assert_close(on_cpu(model), on_cpu(twin), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    main(sys.argv[1])
