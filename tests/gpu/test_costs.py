"""Reports peak memory and the host's time for a step, beside DDP's. Neither is a condition."""

import gc
import statistics
import time

import torch
import torch.distributed as dist
from device_training import STEADY, WARM_UP
from ranks import Ranks
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from training import data, mlp

import lazyreduce
from gpu.device import BACKEND, DEVICE, ON_GPU, SIZE
from gpu.watching import sending_early

# On a GPU the gradients fill three buckets of the default size.
LAYERS, WIDTH, OPTIONS = (48, 1024, {}) if ON_GPU else (3, 64, {"bucket_mb": 2**-6})
MODEL_BYTES = LAYERS * WIDTH * (WIDTH + 1) * 4
ALONE, DDP, SYNC, OVERLAP = "no communication", "torch DDP", "lazyreduce.sync", "with overlap"
WRAPPERS = {
    ALONE: lambda model, group: model,
    DDP: lambda model, group: TorchDDP(model, process_group=group),
    "with bucket views": lambda model, group: TorchDDP(
        model, process_group=group, gradient_as_bucket_view=True
    ),
    SYNC: lambda model, group: model,
    "lazyreduce's class": lambda model, group: lazyreduce.DistributedDataParallel(
        model, process_group=group, **OPTIONS
    ),
    OVERLAP: lambda model, group: lazyreduce.DistributedDataParallel(
        model, process_group=group, overlap=True, **OPTIONS
    ),
}


def measure(name):
    """Returns the peak in bytes, the host's median seconds, and a gradient of the last layer."""

    def step():
        """It starts on an idle device, and its time does not include waiting for the device."""
        torch.accelerator.synchronize()
        started = time.perf_counter()
        optimizer.zero_grad()
        net(inputs).square().sum().backward()
        if name == SYNC:
            lazyreduce.sync(model, group=group, **OPTIONS)
        optimizer.step()
        return time.perf_counter() - started

    # A group keeps its buckets, so an earlier contender's would go uncounted in a shared one.
    group, memory = dist.new_group(), torch.get_device_module(DEVICE)
    gc.collect()
    before = memory.memory_allocated()
    model = mlp(*[WIDTH] * (LAYERS + 1)).to(DEVICE)
    inputs = data(dist.get_rank(), shape=(8, WIDTH)).to(DEVICE)
    net, optimizer = WRAPPERS[name](model, group), torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(WARM_UP):
        step()
    memory.reset_peak_memory_stats()
    seconds = statistics.median(step() for _ in range(STEADY if ON_GPU else 2))
    figures = memory.max_memory_allocated() - before, seconds, model[-2].bias.grad.cpu()
    if name == OVERLAP:
        with sending_early(model, group):
            for _ in range(STEADY // 2):
                step()
    return figures


def test_memory_and_host_time_are_reported_for_the_same_training_as_ddps(request):
    with Ranks(SIZE, BACKEND) as ranks:
        ranks.run(measure, ALONE)  # The first matrix products allocate cuBLAS's workspaces.
        results = {name: list(zip(*ranks.run(measure, name))) for name in WRAPPERS}
    lines = [
        f"A step of {LAYERS} x Linear({WIDTH}), {MODEL_BYTES / 2**20:.2f} MiB, on the worst rank"
    ]
    lines.append(f"  {'':<20}{'peak memory':>14}{'host time':>14}")
    for name, (peaks, seconds, _) in results.items():
        lines.append(f"  {name:<20}{max(peaks) / 2**20:10.2f} MiB{max(seconds) * 1e3:11.2f} ms")
    request.node.user_properties.append(("report", "\n".join(lines)))
    wanted = results[DDP][2][0]
    for name, (peaks, _, gradients) in results.items():
        assert min(peaks) > 1.5 * MODEL_BYTES, "the weights and their gradients were not counted"
        for gradient in gradients if name != ALONE else ():
            assert (gradient - wanted).norm() < 1e-3 * wanted.norm(), name
