"""Nothing edits a gradient before a sync that the program has not called, or sums it twice."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import with_grad

import lazyreduce

SHARD = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
EDITS = {
    "by norm": lambda parameter: nn.utils.clip_grad_norm_(parameter, 2),
    "by value": lambda parameter: nn.utils.clip_grad_value_(parameter, 2),
    "on one rank": lambda parameter: dist.get_rank() and parameter.grad.clamp_(max=2),
}


def wrapped(**options):
    parameter = with_grad(None, (1,))
    return parameter, lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], 1), **options)


def backward(*parameters):
    """The gradient is 1 on rank 0, and 5 on rank 1."""
    ((1 + 4 * dist.get_rank()) * sum(parameters)).sum().backward()


def refused():
    return pytest.raises(RuntimeError, match=r"clipping.*\n  0\n.*max_grad_norm=.*optimizer\.sync")


@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@SHARD
@on_ranks(2)
def test_clipping_before_the_step_raises_on_all_ranks_and_can_be_mended(shard, edit, has_closure):
    parameter, optimizer = wrapped(shard=shard)

    def evaluate():
        backward(parameter)
        EDITS[edit](parameter)

    with refused():
        optimizer.step(evaluate) if has_closure else (evaluate(), optimizer.step())
    assert parameter == 0
    optimizer.sync()
    optimizer.step()
    assert parameter.item() == pytest.approx(-1.5)


@on_ranks(2)
def test_a_parameter_that_is_added_or_unfrozen_later_is_covered():
    frozen = with_grad(None, (1,)).requires_grad_(False)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([frozen], 1))
    frozen.requires_grad_(True)
    optimizer.add_param_group({"params": [added := with_grad(None, (1,))]})
    for parameter in (frozen, added):
        optimizer.zero_grad()
        backward(parameter)
        EDITS["by norm"](parameter)
        with pytest.raises(RuntimeError, match="clipping"):
            optimizer.step()


LEGAL = {
    "clipped after sync": (lambda p, o: (o.sync(), EDITS["by value"](p)), 2),
    "clipped after a plain sync": (lambda p, o: (lazyreduce.sync(p), EDITS["by value"](p)), 2),
    "clipped before sync": (lambda p, o: (EDITS["by value"](p), o.sync()), 1.5),
    "zeroed on one rank": (lambda p, o: dist.get_rank() and p.grad.zero_(), 0.5),
    "zeroed and written": (lambda p, o: (o.zero_grad(False), p.grad.add_(dist.get_rank())), 0.5),
    "assigned by hand": (lambda p, o: setattr(p, "grad", 2 * p.grad), 6),
    "accumulated": (lambda p, o: backward(p), 6),
    "only read": (lambda p, o: nn.utils.get_total_norm([p.grad]), 3),
}


@pytest.mark.parametrize("what", LEGAL)
@SHARD
@on_ranks(2)
def test_what_stays_legal(shard, what):
    (parameter, optimizer), (between, gradient) = wrapped(shard=shard), LEGAL[what]
    for steps in (1, 2):
        backward(parameter)
        between(parameter, optimizer)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert parameter == -steps * gradient


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_a_scaler_is_no_edit(fused):
    parameter, scaler = with_grad(None, (1,)), torch.amp.GradScaler("cpu")
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], 1, fused=fused))
    scaler.scale((1 + 4 * dist.get_rank()) * parameter.sum()).backward()
    scaler.step(optimizer)
    assert parameter == -3


@on_ranks(2)
def test_the_class_has_synced_before_the_edit():
    net = lazyreduce.DistributedDataParallel(model := nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.weight)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters(), 1))
    net(torch.tensor([1.0 + 4 * dist.get_rank()])).backward()
    EDITS["by value"](model.weight)
    optimizer.step()
    assert model.weight == -2


@on_ranks(2)
def test_views_of_a_flat_buffer_are_told_from_an_edit():
    parameters, flat = [with_grad(None, (1,)) for _ in range(3)], torch.zeros(3)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(parameters, 1))
    for parameter, view in zip(parameters, flat.split(1)):
        parameter.grad = view
    backward(*parameters)
    optimizer.step()
    assert parameters == [-3] * 3
    flat.zero_()
    backward(*parameters)
    flat.clamp_(max=2)
    with pytest.raises(RuntimeError, match="clipping"):
        optimizer.step()


@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2)
def test_compiled_autograd_works(fullgraph):
    parameter, optimizer = wrapped()
    torch.compiler.reset()
    compiler = torch.compile(backend="eager", fullgraph=fullgraph)
    with torch._dynamo.compiled_autograd._enable(compiler):
        backward(parameter)
    optimizer.step()
    assert parameter == -3


SUMS = pytest.mark.parametrize(
    "options", [{"divisor": 1}, {"loss_reduction": "sum", "weight": 0.5}]
)
BETWEEN_SYNCS = {
    "nothing": lambda parameter, optimizer: None,
    "backward": lambda parameter, optimizer: backward(parameter),
    "backward on one rank": lambda parameter, optimizer: dist.get_rank() and backward(parameter),
    "clipping and backward": lambda p, optimizer: (EDITS["by norm"](p), backward(p)),
    "a step and backward": lambda parameter, optimizer: (optimizer.step(), backward(parameter)),
}


@pytest.mark.parametrize("between", BETWEEN_SYNCS)
@SUMS
@on_ranks(2)
def test_sync_refuses_to_count_a_sum_twice(options, between):
    backward(parameter := with_grad(None, (1,)))
    lazyreduce.sync(parameter, **options)
    BETWEEN_SYNCS[between](parameter, torch.optim.SGD([parameter], 1))
    before = parameter.grad.clone()
    with pytest.raises(RuntimeError, match="counted again"):
        lazyreduce.sync(parameter, **options)
    assert parameter.grad == before


@on_ranks(2)
def test_so_does_an_optimizer_that_is_wrapped_after_the_sync():
    backward(parameter := with_grad(None, (1,)))
    lazyreduce.sync(parameter, divisor=1)
    with pytest.raises(RuntimeError, match="counted again"):
        lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], 1), divisor=1).step()


RENEWALS = {
    "to None": lambda p: (setattr(p, "grad", None), backward(p)),
    "in place": lambda p: (p.grad.zero_(), backward(p)),
    "through .data": lambda p: (p.grad.data.zero_(), backward(p)),
    "new zeros": lambda p: (setattr(p, "grad", torch.zeros(1)), backward(p)),
    "after a dropped backward": lambda p: (backward(p), p.grad.zero_(), backward(p)),
    "assigned by hand": lambda p: setattr(p, "grad", torch.tensor([1.0 + 4 * dist.get_rank()])),
    "as a CUDA graph does": lambda p: p.grad.data.fill_(1 + 4 * dist.get_rank()),
}


@pytest.mark.parametrize("steps", [True, False])
@pytest.mark.parametrize("renewal", RENEWALS)
@on_ranks(2)
def test_a_sum_may_be_taken_of_each_new_gradient(renewal, steps):
    backward(parameter := with_grad(None, (1,)))
    optimizer = torch.optim.SGD([parameter], 1)
    for _ in range(3):
        lazyreduce.sync(parameter, divisor=1)
        assert parameter.grad == 6
        if steps or "CUDA" in renewal:
            optimizer.step()
        RENEWALS[renewal](parameter)


@on_ranks(2)
def test_the_hook_of_a_sum_keeps_nothing_alive():
    backward(parameter := with_grad(None, (1,)))
    lazyreduce.sync(parameter, divisor=1)
    watchers = [weakref.ref(tensor.untyped_storage()) for tensor in (parameter, parameter.grad)]
    gc.disable()
    try:
        del parameter
        assert [watcher() for watcher in watchers] == [None, None]
    finally:
        gc.enable()


@on_ranks(2)
def test_a_sum_may_be_written_in_place_after_an_update_by_hand():
    parameter = with_grad(0.0, (1,))
    for _ in range(2):
        parameter.grad.copy_(*torch.autograd.grad((1 + 4 * dist.get_rank()) * parameter, parameter))
        lazyreduce.sync(parameter, divisor=1)
        parameter.detach().sub_(parameter.grad)
    assert parameter == -12


@on_ranks(2)
def test_overlap_refuses_to_count_a_sum_twice_though_it_sends_early():
    parameter = with_grad(None, (1,))
    block = lazyreduce.overlap(parameter, divisor=1, transport="collective", bucket_mb=1e-6)
    for _ in range(4):
        parameter.grad = None
        with block:
            backward(parameter)
    with pytest.raises(RuntimeError, match="counted again"), block:
        backward(parameter)


@pytest.mark.parametrize("edited", [slice(None), slice(1, 2)])
@pytest.mark.parametrize("begins", [0, 20])
@on_ranks(2)
def test_an_edit_is_found_among_many_tensors_whenever_it_begins(begins, edited):
    parameters = [with_grad(None, (1,)) for _ in range(200)]
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(parameters, 1))
    with pytest.raises(RuntimeError, match="clipping"):
        for step in range(begins + 1):
            optimizer.zero_grad()
            backward(*parameters[: 150 + step % 2 * 50])
            if step >= begins:
                nn.utils.clip_grad_value_(parameters[edited], 2)
            optimizer.step()
    assert parameters[0] <= -3 * begins


@on_ranks(2)
def test_a_sum_on_another_group_of_the_same_ranks_is_not_summed_again():
    parameter, optimizer = wrapped(divisor=1)
    backward(parameter)
    optimizer.sync(group=dist.new_group())
    with pytest.raises(RuntimeError, match="counted again"):
        optimizer.step()


@on_ranks(4)
def test_a_sum_may_be_taken_in_stages():
    rows, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    columns, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    backward(parameter := with_grad(None, (1,)))
    for group in (rows, columns):
        lazyreduce.sync(parameter, group=group, divisor=1)
    assert parameter.grad == 1 + 5 + 9 + 13
    with pytest.raises(RuntimeError, match="counted again"):  # Each group remembers its own.
        lazyreduce.sync(parameter, group=rows, divisor=1)
