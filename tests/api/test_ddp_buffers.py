"""Buffers at torch's timing, and buffer hooks, beside torch's own class."""

import contextlib
import copy
import random
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, from_all_ranks, inline_and_in_buckets, on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.nn.parallel.distributed import _BufferCommHookLocation as Location
from training import data

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, inputs):
        output = self.norm(self.linear(inputs - self.centre)).sin()
        self.centre = self.centre.lerp(inputs.mean(0), 0.5)  # A new tensor each time.
        return output.mean()


def differs(tensor):
    return not torch.equal(*from_all_ranks(tensor))


def everything_seen(wrap, seed):
    """Each rank's outputs and state, through a drawn mix of what scripts do."""
    torch.manual_seed(0)
    net, draw, seen = wrap(Model()), random.Random(seed), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(40):
        inputs = data(dist.get_rank(), step)
        action = draw.choice(["step", "step", "no_sync", "no_grad", "eval", "edit", "switch"])
        if action == "edit":
            net.module.norm.running_mean += inputs[0]
        elif action == "switch":
            net.broadcast_buffers = draw.random() < 0.7
        else:
            context = {"no_sync": net.no_sync, "no_grad": torch.no_grad}
            with context.get(action, contextlib.nullcontext)():
                loss = net.train(action != "eval")(inputs)
                if loss.requires_grad:
                    loss.backward()
            seen.append(loss.detach())
        if action in ("step", "eval"):
            optimizer.step()
            optimizer.zero_grad()
        seen.append((copy.deepcopy(net.state_dict()), int(net.will_sync_module_buffers())))
    return seen


@pytest.mark.parametrize("overlap", [False, True])
@inline_and_in_buckets(2)
def test_every_rank_sees_the_buffers_that_torch_would_give_it(overlap):
    ours = everything_seen(partial(DDP, overlap=overlap), overlap)
    torch.testing.assert_close(ours, everything_seen(TorchDDP, overlap))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_a_frozen_teacher_has_its_buffers_broadcast(compiled):
    def run(wrap):
        torch.manual_seed(0)
        net = wrap(Model()).requires_grad_(False)
        net = torch.compile(net, backend="eager") if compiled and wrap is DDP else net
        outputs = [net(data(dist.get_rank(), step)) for step in range(3)]
        with torch.no_grad():
            return outputs + [net(data(dist.get_rank(), step)) for step in range(3)]

    torch.testing.assert_close(run(DDP), run(TorchDDP))


@pytest.mark.parametrize("flag", ["broadcast_buffers", "forward_sync_buffers"])
@on_ranks(2)
def test_torchs_arguments_switch_it_off(flag):
    net = DDP(Model(), **{flag: False})
    net.module.norm.running_mean += dist.get_rank()
    net.eval()(data(0)).backward()
    assert differs(net.module.norm.running_mean)
    setattr(net, flag, True)
    net(data(0))
    assert not differs(net.module.norm.running_mean)


@pytest.mark.parametrize("off", [False, 0])
@on_ranks(2)
def test_without_broadcast_buffers_each_rank_keeps_its_own_at_wrapping(off):
    model = Model()
    model.norm.running_mean += dist.get_rank()
    DDP(model, broadcast_buffers=off)
    assert differs(model.norm.running_mean)


@on_ranks(2)
def test_it_honours_exclude_and_weight_and_survives_a_copy():
    rank = dist.get_rank()
    net = copy.deepcopy(DDP(Model(), exclude="*.running_var", weight=rank))
    for buffer in net.buffers():
        buffer.fill_(rank + 1)
    net.eval()(data(0)).backward()
    assert (net.module.norm.running_mean[0], net.module.norm.running_var[0]) == (2, rank + 1)


@on_ranks(2)
def test_counts_that_the_program_adds_up_after_the_step_are_each_ranks_own():
    class Counting(nn.Linear):
        def forward(self, inputs):
            self.counts += len(inputs)
            return super().forward(inputs).sum()

    module = Counting(4, 4)
    module.register_buffer("counts", torch.zeros(()))
    net = DDP(module)
    for _ in range(3):
        net(torch.ones(1 + dist.get_rank(), 4)).backward()
        dist.all_reduce(module.counts)
        assert module.counts == 3
        module.counts.zero_()


@on_ranks(2)
def test_a_cache_that_the_first_forward_makes_may_differ_in_size():
    class Caching(nn.Linear):
        def forward(self, inputs):
            self.table = torch.ones(len(inputs), 1) if self.table is None else self.table
            return super().forward(inputs * self.table).sum()

    module, rows = Caching(4, 4), 1 + dist.get_rank()
    module.register_buffer("table", None, persistent=False)
    net = DDP(module)
    for _ in range(3):
        net(torch.ones(rows, 4)).backward()
    assert len(module.table) == rows and not differs(module.weight.grad)


@on_ranks(2)
def test_without_buffers_to_share_a_rank_may_run_a_forward_alone():
    for net in (DDP(nn.Linear(4, 4)), DDP(Model(), exclude=["centre", "norm.*"])):
        if dist.get_rank() == 0:
            net(data(0))
        dist.barrier()


@on_ranks(2)
def test_a_forward_on_one_rank_alone_is_not_paired_with_a_sync():
    net = DDP(Model())
    loss = net(data(0))
    message = r"disagree about a forward.*\n.*buffers on rank 0, sync on rank 1\n.*\.module"
    with pytest.raises(lazyreduce.MismatchError, match=message):
        net(data(0)) if dist.get_rank() == 0 else loss.backward()


def forward_alone():
    net = DDP(Model())
    net._options = lazyreduce._options.parse({"timeout": 0.2}, net._options)
    if dist.get_rank() == 0:
        with pytest.raises(lazyreduce.PeerError, match=r"(?s)timed out.*rank 1.*\.module"):
            net(data(0))


def test_a_forward_on_one_rank_alone_times_out_and_names_the_others():
    with Ranks(2) as ranks:
        ranks.run(forward_alone)


def test_only_the_class_takes_the_timing_of_forward():
    with pytest.raises(ValueError, match="forward"):
        lazyreduce.sync(Model(), buffers="forward")
    with pytest.raises(ValueError, match=r"'forward', .*not 'backward'"):
        DDP(Model(), buffers="backward")


@pytest.mark.parametrize("location", list(Location))
@pytest.mark.parametrize(
    "wrap", [DDP, partial(DDP, buffers="broadcast")], ids=["default", "broadcast"]
)
@on_ranks(2)
def test_a_buffer_hook_takes_the_place_of_the_broadcast(wrap, location):
    def average(calls, buffers):
        calls.append(list(buffers))
        for buffer in buffers.values():
            if buffer.is_floating_point():
                dist.all_reduce(buffer.data.div_(2))

    def with_hook(kind, calls):
        def build(module):
            net = kind(module)
            net._register_buffer_comm_hook(calls, average, location)
            return net

        return build

    ours, theirs = [], []
    seen = everything_seen(with_hook(wrap, ours), 2)
    torch.testing.assert_close(seen, everything_seen(with_hook(TorchDDP, theirs), 2))
    assert ours == theirs != []


@on_ranks(2)
def test_a_buffer_hook_may_write_in_place_and_backward_awaits_its_futures():
    net, future = DDP(Model()), torch.futures.Future()

    def hook(_, buffers):
        buffers["norm.running_var"].mul_(1)  # Backward has saved it.
        return [future]

    net._register_buffer_comm_hook(None, hook)
    loss = net(data(0))
    threading.Timer(0.1, future.set_exception, [ZeroDivisionError()]).start()
    with pytest.raises(ZeroDivisionError):
        loss.backward()
