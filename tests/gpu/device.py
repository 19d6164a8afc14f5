"""Chooses the device and the ranks. `make test-gpu` sets TEST_DEVICE=cuda."""

import os

import simulated
import torch
import torch.distributed as dist
from ranks import on_ranks

DEVICE = os.environ.get("TEST_DEVICE", simulated.NAME)
ON_GPU = DEVICE == "cuda"
BACKEND = "nccl" if ON_GPU else "simulated"
GPUS = torch.cuda.device_count() if ON_GPU else 1
SIZE = int(os.environ.get("TEST_RANKS", max(2, GPUS)))

on_device = on_ranks(SIZE, BACKEND)

# The simulated device has no sparse tensors, nor the pinned memory that DDP needs to find unused
# parameters, and Dynamo would trace into its kernels. Without a GPU, such tests run on CPU tensors
# over the stand-in for NCCL.
GPU_OR_CPU = DEVICE if ON_GPU else "cpu"
on_gpu_or_cpu = on_ranks(SIZE, "nccl" if ON_GPU else "strict")

# Buckets so small that overlap fills several before the backward of a tiny model has ended.
SMALL_BUCKETS = {"bucket_mb": 2**-14, "transport": "collective"}


def assert_backend():
    """Gloo carries CUDA tensors too, so a run that fell back to it would pass and prove nothing."""
    assert str(dist.get_backend_config()) == ("cuda:nccl" if ON_GPU else f"{DEVICE}:strict")


def lag(times=1):
    """Holds the current stream back for some 20 ms, so that a race on a GPU gives wrong values.

    The simulated device finds a race however the timing falls.
    """
    if ON_GPU:
        torch.cuda._sleep(times * 40_000_000)
