"""Overlap on a device that is short of memory: a loop that catches the error goes on."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from faulty import eventually
from torch import nn
from training import assert_equal_on_all_ranks, data, mean_over_ranks

import lazyreduce
from gpu.device import DEVICE, ON_GPU, SMALL_BUCKETS, on_device
from lazyreduce._reducer import overlap
from lazyreduce._reducer.state import state_of


class Layers(nn.ModuleList):
    """Calls `in_backward[n]` when backward has passed the layers after layer n."""

    def __init__(self, width, depth):
        super().__init__(nn.Linear(width, width) for _ in range(depth))
        self.in_backward = {}

    def forward(self, hidden):
        for n, layer in enumerate(self):
            hidden = layer(hidden).tanh()
            if action := self.in_backward.get(n):
                hidden.register_hook(lambda _, action=action: action())
        return hidden.square().mean()


class Loop:
    """Has taken enough steps for the next to send early."""

    def __init__(self, way, width=8, depth=4, **options):
        self.twin, self.options = Layers(width, depth), {**SMALL_BUCKETS, **options}
        self.model = self.net = copy.deepcopy(self.twin).to(DEVICE)
        if way == "class":
            self.net = lazyreduce.DistributedDataParallel(self.model, overlap=True, **self.options)
        self.inputs = data(dist.get_rank(), shape=(4, width)).to(DEVICE)
        mean_over_ranks(lambda rank: self.twin(data(rank, shape=(4, width)))).backward()
        self.go_on()

    def backward(self, in_backward=()):
        self.model.zero_grad()
        self.model.in_backward, block = dict(in_backward), contextlib.nullcontext()
        if self.net is self.model:
            block = lazyreduce.overlap(self.model, **self.options)
        loss = self.net(self.inputs)
        with block:
            loss.backward()

    def go_on(self):
        for _ in range(4):
            self.backward()
            grads = [parameter.grad.cpu() for parameter in self.model.parameters()]
            torch.testing.assert_close(grads, [p.grad for p in self.twin.parameters()])
            assert_equal_on_all_ranks(grads)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def free_cached_memory():
    """CUDA's allocator does this before it gives up. It waits for all of the device's kernels."""
    if ON_GPU:
        torch.cuda.synchronize()
    eventually(state_of(None).group.early.has_finished)


@pytest.mark.parametrize("kind", ["plain", "wrapped", "sharded"])
@on_device
def test_a_step_may_follow_at_once_on_a_backward_that_has_raised(kind):
    """Autograd's device thread lets go of the pass only after the caller has the error."""
    loop = Loop("class")
    optimizer = torch.optim.SGD(loop.model.parameters(), 0.0)
    if kind != "plain":
        optimizer = lazyreduce.wrap_optimizer(optimizer, shard=kind == "sharded")
    for _ in range(10):
        with pytest.raises(torch.OutOfMemoryError):
            loop.backward({0: run_out_of_memory})
        optimizer.zero_grad()
        optimizer.step()
        loop.go_on()


@on_device
def test_a_step_may_follow_while_the_traceback_holds_the_overlap():
    def pack_twice(*arguments):
        return pack(*arguments) if packs.call_count <= 2 else run_out_of_memory()

    loop, pack = Loop("class"), overlap._pack
    with (
        mock.patch.object(overlap, "_pack", side_effect=pack_twice) as packs,
        pytest.raises(torch.OutOfMemoryError) as kept,
    ):
        loop.backward()
    loop.model.zero_grad()
    torch.optim.SGD(loop.model.parameters(), 0.1).step()
    assert kept.traceback
    loop.go_on()


@pytest.mark.parametrize("way", ["block", "class"])
@on_device
def test_a_rank_that_waits_for_its_device_is_released_by_those_that_failed_sooner(way):
    loop = Loop(way)
    with pytest.raises(torch.OutOfMemoryError):
        if dist.get_rank():
            loop.backward({2: run_out_of_memory})
        else:
            loop.backward({0: lambda: run_out_of_memory(free_cached_memory())})
    loop.go_on()


@on_device
def test_a_rank_that_waits_for_its_device_is_released_by_those_that_have_joined():
    loop = Loop("class")
    with loop.net.join():
        if not dist.get_rank():
            loop.backward({0: free_cached_memory})
    loop.go_on()


@pytest.mark.parametrize(("way", "layer"), [("class", 0), ("block", 0), ("block", 7)])
@on_device
def test_the_buckets_of_a_failed_backward_are_not_kept(way, layer):
    loop, device = Loop(way, width=256, depth=8, bucket_mb=0.25), torch.get_device_module(DEVICE)
    gradient_bytes = sum(parameter.nbytes for parameter in loop.model.parameters())
    loop.model.zero_grad()
    before, is_failing = device.memory_allocated(), way == "class" or dist.get_rank() == 0
    with pytest.raises(torch.OutOfMemoryError if is_failing else lazyreduce.MismatchError):
        loop.backward({layer: run_out_of_memory} if is_failing else {})
    eventually(state_of(None).group.early.has_finished)
    loop.model.zero_grad()
    loop.net(loop.inputs)
    assert device.memory_allocated() - before < gradient_bytes / 4
    loop.go_on()
