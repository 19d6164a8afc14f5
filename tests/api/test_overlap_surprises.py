"""Programs that do to an overlap what it does not expect. Each is right, or told why not."""

import contextlib
import copy
import gc
import itertools
import logging
import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from overlapping import OPTIONS, WAYS, Run, plain
from ranks import on_ranks
from torch import nn
from training import assert_equal_on_all_ranks, counting_early_gradients, data, mlp

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


@on_ranks(2)
def test_an_early_gradient_may_lie_on_the_memory_of_a_late_one():
    rank = dist.get_rank()
    model = nn.ParameterDict({"a": torch.ones(8), "b": torch.ones(8), "head": torch.ones(4000)})
    for step in range(4):
        model.zero_grad()
        total = model.a[None] + model.b[None] if step == 3 and rank == 0 else model.a[None]
        with lazyreduce.overlap(model, **OPTIONS):
            ((total * (1.0 + rank)).sum() + model.head.square().sum()).backward()
        assert model.a.grad.tolist() == [1.5] * 8
    assert model.b.grad.tolist() == [0.5] * 8


@WAYS
@on_ranks(2)
def test_gradients_that_are_views_of_a_flat_buffer_stay_there(way):
    run = Run(way)
    sizes = [parameter.numel() for parameter in run.model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(run.model.parameters(), flat.split(sizes)):
        parameter.grad = part.view_as(parameter)
    run.model.zero_grad = flat.zero_
    for _ in range(3):
        run.backward()
        assert torch.equal(flat, torch.cat([grad.flatten() for grad in grads(run.model)]))
    del run.model.zero_grad
    run.check()


@on_ranks(2)
def test_a_hook_that_is_registered_inside_the_block_lasts():
    def mask(parameter):
        if step == 6:
            parameter.grad.zero_()

    sizes = [256, 1024, 1024, 2304]  # The last layer travels in place, and shares its cue.
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(sizes)))
    lazyreduce.broadcast(model)
    for step in range(7):
        model.zero_grad()
        with lazyreduce.overlap(model, transport="collective"):
            for parameter in model.parameters() if step == 4 else ():
                parameter.register_post_accumulate_grad_hook(mask)
            model(torch.ones(2, 256)).sum().backward()
    assert not any(grad.any() for grad in grads(model))


@WAYS
@on_ranks(2)
def test_an_alias_of_an_early_result_stays_the_gradient(way):
    run = Run(way, bucket_mb=3e-4)
    aliases = [grad.detach() for grad in grads(run.model)]
    run.model.zero_grad = lambda: torch._foreach_zero_(grads(run.model))
    for _ in range(3):
        run.backward()
        torch.testing.assert_close(aliases, grads(run.model))
    del run.model.zero_grad
    run.check()


@WAYS
@pytest.mark.parametrize("comm_dtype", [None, torch.bfloat16])
@on_ranks(2)
def test_early_results_are_aligned_as_a_gradient_that_another_rank_holds(way, comm_dtype):
    """Kernels round by the alignment, so clipping would otherwise make the replicas drift."""
    run = Run(way, model=mlp(4, 7, 33, 9, 33, 3), bucket_mb=1e-3, comm_dtype=comm_dtype)
    held = grads(run.model) if dist.get_rank() else []
    if held:
        run.model.zero_grad = lambda: torch._foreach_zero_(held)
    assert run.backward() >= 4
    assert {grad.data_ptr() % 64 for grad in grads(run.model)} == {0}
    assert_equal_on_all_ranks([grad.view(-1) @ grad.view(-1) for grad in grads(run.model)])


@on_ranks(2)
def test_one_tensor_may_be_the_gradient_of_two_parameters():
    pair = nn.ParameterList(torch.ones(8) for _ in range(2))
    for _ in range(4):
        pair[0].grad = pair[1].grad = torch.zeros(8)
        with lazyreduce.overlap(pair, divisor=1, **OPTIONS):
            (pair[0] * (1 + dist.get_rank())).sum().backward()
        assert [grad.tolist() for grad in grads(pair)] == [[3] * 8] * 2


@on_ranks(2)
def test_a_sum_is_not_counted_twice_after_grad_was_replaced():
    run = Run("class", divisor=1)
    for parameter in run.model.parameters():
        parameter.grad = parameter.grad.clamp(-9, 9)
    with pytest.raises(RuntimeError, match="counted again"):
        plain(run.net, 0).backward()


@pytest.mark.parametrize("edit", ["to none", "in place", "replaced", "after a further pass"])
@on_ranks(2)
def test_zeroing_what_has_been_sent_raises_on_all_ranks(edit):
    def loss(net, rank):
        for _ in range(rank * (1 + (edit == "after a further pass"))):
            plain(net, 7).backward()
        if rank and edit == "replaced":
            net[0].bias.grad = torch.zeros(8)
        elif rank:
            net.zero_grad(set_to_none=edit != "in place")
        return plain(net, rank)

    run = Run()
    with pytest.raises(lazyreduce.MismatchError, match="while they were being sent"):
        run.backward(loss)
    run.backward()
    run.check()


@on_ranks(2)
def test_gradients_that_are_clipped_in_the_block_in_each_step_are_left_to_the_sync():
    model = mlp(4, 8, 4)
    for _ in range(4):
        model.zero_grad()
        with counting_early_gradients() as early, lazyreduce.overlap(model, **OPTIONS):
            plain(model, 0).backward()
            nn.utils.clip_grad_norm_(model[0].parameters(), 1e-3)
        assert nn.utils.get_total_norm(grads(model[0])) == pytest.approx(1e-3, rel=1e-3)
    assert early.call_count == 2


@on_ranks(4)
def test_blocks_on_two_groups_may_be_nested():
    rank, weight = dist.get_rank(), nn.Parameter(torch.ones(8))
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for _ in range(4):
        weight.grad = None
        with (
            lazyreduce.overlap(weight, group=columns[rank % 2], **OPTIONS),
            lazyreduce.overlap(weight, group=rows[rank // 2], **OPTIONS),
        ):
            (weight * rank).sum().backward()
        assert weight.grad.tolist() == [1.5] * 8


@on_ranks(2)
def test_a_sync_of_what_has_been_sent_is_refused():
    run = Run()
    run.model.zero_grad()
    with (
        pytest.raises(RuntimeError, match="while an overlap was sending"),
        lazyreduce.overlap(run.model, **OPTIONS),
    ):
        plain(run.model, 0).backward()
        lazyreduce.sync(run.model)
    run.backward()
    run.check()


@on_ranks(2)
def test_a_parameter_may_get_other_strides_in_the_block_on_one_rank():
    weight, values = nn.Parameter(torch.ones(8, 8)), torch.arange(64.0).view(8, 8)
    for step in range(4):
        weight.grad = None
        with lazyreduce.overlap(weight, **OPTIONS):
            if step == 3 and dist.get_rank():
                weight.data = weight.data.t().contiguous().t()
            (weight * values).sum().backward()
        torch.testing.assert_close(weight.grad, values)
        assert weight.grad.stride() == weight.stride()


@on_ranks(2)
def test_the_class_does_not_wait_in_backward_for_a_rank_that_is_in_a_collective():
    class Model(nn.ModuleList):
        def forward(self, inputs):
            hidden = self[0](inputs)
            hidden.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
            self.stored = (self[1](hidden) if dist.get_rank() else hidden).sum()

    model = Model(nn.Linear(4, 4) for _ in range(2))
    net = DDP(model, overlap=True, **OPTIONS)
    for _ in range(4):
        model.zero_grad()
        net(data(dist.get_rank()))
        model.stored.backward()
        assert_equal_on_all_ranks(grads(model))


@on_ranks(2)
def test_a_collective_may_lie_between_two_classes_that_the_ranks_reach_in_different_orders():
    nets = [DDP(nn.Linear(4, 4), overlap=True, **OPTIONS) for _ in range(2)]
    for _ in range(4):
        outputs = {
            i: nets[i](data(dist.get_rank())) for i in ([1, 0] if dist.get_rank() else [0, 1])
        }
        outputs[0].grad_fn.register_hook(lambda *_: dist.all_reduce(torch.ones(1)))
        sum(output.sum() for output in outputs.values()).backward()
        assert_equal_on_all_ranks(grads(nn.ModuleList(nets)))


@on_ranks(2)
def test_an_exception_before_another_call_in_the_block_keeps_the_ranks_in_step():
    first, second, done = mlp(4, 4), mlp(4, 3), []
    for step in range(4):
        with (
            contextlib.suppress(ZeroDivisionError, lazyreduce.MismatchError),
            lazyreduce.overlap(first, tag=step, **OPTIONS),
        ):
            loss = second(first(data(step))).sum() * (1 / (step != 1 or dist.get_rank()))
            with lazyreduce.overlap(second, **OPTIONS):
                (loss * (1 / (step != 2 or dist.get_rank()))).backward()
            done.append(step)
    assert done == [0, 3]


@on_ranks(2)
def test_the_class_says_why_one_rank_cannot_try_its_backward_again():
    run = Run("class")
    if dist.get_rank():
        inputs = data(9).requires_grad_()
        inputs.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.net(inputs).sum().backward()
    with pytest.raises(lazyreduce.MismatchError, match="raised on some ranks only"):
        run.backward()
    run.backward()
    run.check()


@on_ranks(2)
def test_two_classes_may_share_a_layer():
    shared = nn.Linear(4, 4)
    models = [nn.Sequential(shared, nn.Linear(4, 1 + i, bias=False)) for i in range(2)]
    nets = [DDP(model, overlap=True, **OPTIONS) for model in models]
    for _ in range(5):
        nn.ModuleList(models).zero_grad()
        sum(net(data(dist.get_rank())).sum() for net in nets).backward()
        wanted = sum(model[1].weight.sum(0) for model in models) * len(data(0))
        torch.testing.assert_close(shared.bias.grad, wanted)
        assert_equal_on_all_ranks(shared.weight.grad)


@on_ranks(2)
def test_a_second_class_may_share_a_layer_in_some_steps_only():
    shared = nn.Linear(4, 8)
    models = nn.ModuleList(nn.Sequential(shared, nn.Linear(8, 8)) for _ in range(2))
    twins, nets = copy.deepcopy(models), [DDP(m, overlap=True, **OPTIONS) for m in models]
    for used in [[1]] * 3 + [[0, 1]] * 2 + [[1]]:
        models.zero_grad()
        twins.zero_grad()
        sum(plain(nets[i], dist.get_rank()) for i in used).backward()
        sum(plain(twins[i], rank) / 2 for i in used for rank in range(2)).backward()
        torch.testing.assert_close(grads(models), grads(twins))


@on_ranks(2)
def test_a_rank_that_lags_catches_up_in_an_agreement_inside_the_block():
    run, rank = Run(), dist.get_rank()
    run.model.zero_grad()
    with lazyreduce.overlap(run.model, **OPTIONS):
        if rank == 0:
            plain(run.model, rank).backward()
        lazyreduce.broadcast(mlp(4, 4))
        if rank == 1:
            plain(run.model, rank).backward()
    run.check()


@on_ranks(2, "strict")
def test_beside_a_collective_in_backward_nccl_sends_nothing_early_and_says_why():
    def loss(net, rank):
        hidden = net[:2](data(rank))
        hidden.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        return net[2:](hidden).square().mean()

    run = Run()
    with mock.patch.object(logging.getLogger("lazyreduce"), "warning") as warning:
        assert [run.backward(loss) for _ in range(4)] == [4, 0, 0, 0]
    assert warning.call_count == 1 and "SyncBatchNorm" in warning.call_args[0][0]
    run.check(loss)


@on_ranks(2)
def test_unverified_twins_may_be_reached_in_different_orders():
    models = [nn.Linear(4, 1, bias=False) for _ in range(2)]
    nets = [DDP(model, overlap=True, verify=False, **OPTIONS) for model in models]
    orders = [[0, 1]] * 3 + [[1, 0]] * 3 + [[1, 0] if dist.get_rank() else [0, 1]]
    for order in orders:
        nn.ModuleList(models).zero_grad()
        sum(nets[i](torch.ones(4) + i).sum() for i in order).backward()
        assert [model.weight.grad.unique().item() for model in models] == [1, 2]


@on_ranks(2)
def test_a_rank_without_weight_does_not_keep_its_gradients_beside_the_results():
    run = Run(weight=dist.get_rank())
    run.model.zero_grad()
    with lazyreduce.overlap(run.model, **run.options):
        plain(run.model, dist.get_rank()).backward()
        kept = [grad.untyped_storage().nbytes() for grad in grads(run.model)]
    assert kept == [4] * 6
    run.check(lambda net, _: plain(net, 1))


@on_ranks(2)
def test_a_shard_that_was_zeroed_in_place_gives_zeros_though_its_owner_has_no_weight():
    pair = nn.ParameterList(torch.ones(64) for _ in range(2))
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(pair, 0.1), shard=True)
    for _ in range(3):
        with counting_early_gradients() as early, lazyreduce.overlap(pair, **OPTIONS):
            sum(parameter.sum() for parameter in pair).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    with lazyreduce.overlap(pair, weight=dist.get_rank(), **OPTIONS):
        pass
    assert early.call_count == 2
    torch.testing.assert_close(grads(pair), [torch.zeros(64)] * 2)


@on_ranks(2)
def test_a_failed_step_is_freed_without_the_garbage_collector():
    """After running out of memory, the next try needs it."""

    def step():
        activations = model(data(0))
        watchers.append(weakref.ref(activations))
        with lazyreduce.overlap(model):
            raise ZeroDivisionError

    model, watchers = mlp(4, 8, 4), []
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            step()
        assert watchers[0]() is None
    finally:
        gc.enable()


_FAILING_JOB = """
import contextlib, sys, torch, torch.distributed as dist, lazyreduce
rank, path = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
options = {"overlap": True, "transport": "collective", "bucket_mb": 0.01}
net = lazyreduce.DistributedDataParallel(model, **options)
for step in range(4):
    model.zero_grad()
    inputs = torch.ones(2, 512, requires_grad=True)
    hook = model[2 * rank].bias.register_hook(lambda grad: grad * (1 / (3 - step)))
    with contextlib.suppress(ZeroDivisionError):
        net(inputs).sum().backward()
    hook.remove()
"""


def test_a_program_ends_cleanly_with_the_transfers_of_a_failed_backward_under_way(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-c", _FAILING_JOB, rank, tmp_path / "store"] for rank in "01"]
    jobs = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [job.wait(120) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
