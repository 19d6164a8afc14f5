"""Saves one of each object that `torch.save` stores under lazyreduce's names.

With a release's package on the path: cd tests; python -m stored.write_files stored/format<N>
"""

import sys
from pathlib import Path

import torch
from torch import nn

import lazyreduce


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))


def loss(model, seed):
    return model(torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))).square().mean()


class Subclass(nn.parallel.DistributedDataParallel):
    """As frameworks have."""


def main(folder):
    from stored.write_files import Subclass  # Under a name that the tests can import.

    with lazyreduce.patch(exclude="2.bias"):
        wrappers = [kind(build()) for kind in (nn.parallel.DistributedDataParallel, Subclass)]
    torch.save(wrappers, folder / "switched.pt")

    model = build()
    wrapper = lazyreduce.DistributedDataParallel(model, exclude="2.bias", bucket_mb=1, tag="kept")
    loss(wrapper, 0).backward()
    torch.save(wrapper, folder / "wrapper.pt")
    torch.save(lazyreduce.sync(model, exclude="2.bias"), folder / "report.pt")

    model = build()
    plain = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer = lazyreduce.wrap_optimizer(plain, model, max_grad_norm=0.5, divisor=4)
    loss(model, 0).backward()
    optimizer.step()
    torch.save({"model": model, "optimizer": optimizer}, folder / "optimizer.pt")

    from lazyreduce.integrations.accelerate import LazyReduceAccelerator

    model, accelerator = build(), LazyReduceAccelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    accelerator.backward(loss(model, 0))
    optimizer.step()
    torch.save({"model": model, "optimizer": optimizer}, folder / "accelerate.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
