"""What is synced already, in named cases. test_between_steps.py draws the rest."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import counting_reductions, with_grad

import lazyreduce
from lazyreduce._options import parse
from lazyreduce.integrations._coordinator import Coordinator

ZEROINGS = {
    "to None": lambda p, optimizer: setattr(p, "grad", None),
    "in place": lambda p, optimizer: p.grad is None or p.grad.zero_(),
    "through .data": lambda p, optimizer: p.grad is None or p.grad.data.zero_(),
    "new zeros": lambda p, optimizer: setattr(p, "grad", torch.zeros_like(p)),
    "wrapper": lambda p, optimizer: optimizer.zero_grad(),
    "wrapper, in place": lambda p, optimizer: optimizer.zero_grad(set_to_none=False),
}


def wrapped(**options):
    parameter = with_grad(None, (1,))
    return parameter, lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], 1), **options)


def backward(parameter, gradients):
    (gradients[dist.get_rank()] * parameter).sum().backward()


@pytest.mark.parametrize("zeroing", ZEROINGS)
@pytest.mark.parametrize("kind", ["weight", "divisor", "shard"])
@on_ranks(2)
def test_a_skipped_step_keeps_the_options_however_it_is_zeroed(kind, zeroing):
    options = {"weight": (3, 1)[dist.get_rank()], "shard": kind == "shard"}
    parameter, optimizer = wrapped(**({"divisor": 1} if kind == "divisor" else options))
    for steps_taken in (1, 2):
        backward(parameter, (5, 7))
        optimizer.sync()
        ZEROINGS[zeroing](parameter, optimizer)
        backward(parameter, (0, 4))
        optimizer.step()
        assert parameter == -steps_taken * (4 if kind == "divisor" else 1)
        ZEROINGS[zeroing](parameter, optimizer)


@pytest.mark.parametrize("options", [{"shard": True}, {"divisor": 2}], ids=["sharded", "divisor"])
@pytest.mark.parametrize("edit", ["clipping", "two writes in one backward"])
@on_ranks(2)
def test_no_other_write_passes_for_zeroing(options, edit):
    parameter, optimizer = wrapped(**options)
    backward(parameter, (1, 1))
    optimizer.step()
    inputs = torch.ones(1, requires_grad=True)
    if edit == "clipping":
        backward(parameter, (1, 1))
        nn.utils.clip_grad_value_(parameter, 100)
    else:
        (parameter * checkpoint(parameter.mul, inputs, use_reentrant=True)).sum().backward()
    with pytest.raises(RuntimeError, match=r"counted again.*\n  0\n.*zero_grad"):
        optimizer.step()
    assert parameter == -1


@on_ranks(2)
def test_a_gradient_assigned_after_a_step_is_new_though_backward_has_added_to_the_old_one():
    parameter, optimizer = wrapped(divisor=1)
    for _ in range(2):
        backward(parameter, (5, 7))
        parameter.grad = torch.ones(1)
        optimizer.step()
    assert parameter == -4


@on_ranks(2)
def test_sync_refuses_to_sum_what_the_class_has_summed():
    net = lazyreduce.DistributedDataParallel(nn.Linear(1, 1), divisor=1)
    net(torch.ones(1)).backward()
    with pytest.raises(RuntimeError, match="counted again"):
        lazyreduce.sync(net, divisor=1)


@on_ranks(2)
def test_an_explicit_sum_is_still_known_after_a_wrapper_that_takes_means_has_stepped():
    parameter, optimizer = wrapped()
    backward(parameter, (1, 1))
    lazyreduce.sync(parameter, divisor=1)
    optimizer.step()
    backward(parameter, (1, 1))
    with pytest.raises(RuntimeError, match="counted again"):
        lazyreduce.sync(parameter, divisor=1)


@on_ranks(2)
def test_a_wrapper_lets_go_of_a_parameter_that_its_optimizer_has_dropped():
    parameter, optimizer = wrapped()
    watcher = weakref.ref(parameter.untyped_storage())
    optimizer.param_groups[0]["params"] = [parameter := with_grad(1.0)]
    optimizer.step()
    assert watcher() is None


@on_ranks(2)
def test_an_unrelated_backward_changes_nothing():
    parameter, optimizer = wrapped(divisor=1)
    backward(parameter, (1, 2))
    optimizer.sync()
    if dist.get_rank():
        with_grad(None).sum().backward()
        torch.autograd.grad(parameter.sum(), parameter)
    with counting_reductions() as counter:
        optimizer.step()
    assert (parameter.item(), counter.call_count) == (-3, 0)


@on_ranks(2)
def test_a_backward_is_seen_after_the_parameter_has_changed_its_dtype():
    model = nn.ParameterList([with_grad(None, (1,))])
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model, 1))
    backward(model[0], (1, 1))
    optimizer.sync()
    model.double().float()
    backward(model[0], (0, 4))
    optimizer.step()
    assert model[0] == -3


@on_ranks(2)
def test_a_shard_that_another_models_backward_has_added_to_may_still_be_zeroed():
    """As a critic's is, by the generator's loss."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    net = lazyreduce.DistributedDataParallel(model)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters(), 1), shard=True)
    for zeroes in (True, True, False):
        net(torch.ones(1)).backward()
        if zeroes:
            model.zero_grad(set_to_none=False)
            net(torch.ones(1)).backward()
            optimizer.step()
    with pytest.raises(RuntimeError, match="counted again"):
        optimizer.step()
    assert model.weight == -2


@pytest.mark.parametrize("only_rank_0", ["scaler", "closure"])
@on_ranks(2)
def test_what_chooses_a_collective_is_agreed_on(only_rank_0):
    parameter, optimizer = wrapped()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(parameter.sum()).backward()
    with pytest.raises(lazyreduce.MismatchError, match=f"{only_rank_0} +True on rank 0"):
        if dist.get_rank():
            optimizer.step()
        else:
            scaler.step(optimizer) if only_rank_0 == "scaler" else optimizer.step(lambda: 1.0)
    assert parameter == 0


@pytest.mark.parametrize("transport", ["auto", "shm"])
@pytest.mark.parametrize(
    ("gradients", "weights", "options", "wanted"),
    [
        ((1.0, 2.0), (1e307, 1e307), {}, 1.5),
        ((1.0, 2.0), (1e308, 1e308), {}, ValueError),
        ((1.0, 100.0), (10, 5e-324), {}, 1.0),
        ((3e38, -2.9e38), (1, 1), {"divisor": 0.5}, 2e37),
        ((0.0, 0.0), (1, 1), {"divisor": 1e-60}, ValueError),
        ((1.0, 2.0), (1, 1), {"bucket_mb": 1e308, "timeout": 1e300}, 1.5),
        ((1.0, 2.0), (1, 1), {"timeout": 10**400}, ValueError),
    ],
)
@on_ranks(2)
def test_a_number_that_is_accepted_gives_the_right_result(
    gradients, weights, options, wanted, transport
):
    rank = dist.get_rank()
    parameter, options = with_grad(gradients[rank], (1,)), {**options, "weight": weights[rank]}
    if wanted is ValueError:
        with pytest.raises(ValueError, match=r"finite|beyond the range"):
            lazyreduce.sync(parameter, transport=transport, **options)
        wanted = gradients[rank]
    else:
        lazyreduce.sync(parameter, transport=transport, **options)
    assert parameter.grad.item() == pytest.approx(wanted, rel=1e-3)


@on_ranks(2)
def test_a_wrapper_that_is_dropped_leaves_no_hook_and_keeps_nothing_alive():
    parameter, optimizer = wrapped(divisor=1)
    backward(parameter, (1, 1))
    optimizer.step()
    watchers = weakref.ref(parameter), weakref.ref(parameter.grad)
    del parameter, optimizer
    gc.collect()
    assert [watcher() for watcher in watchers] == [None, None]


@pytest.mark.parametrize("entry_point", ["sync", "class", "optimizer"])
@on_ranks(2)
def test_conversions_that_swap_tensors_work_between_steps(entry_point):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    net, optimizer = model, torch.optim.SGD(model.parameters(), 1)
    if entry_point == "class":
        net = lazyreduce.DistributedDataParallel(model, divisor=1)
    elif entry_point == "optimizer":
        optimizer = lazyreduce.wrap_optimizer(optimizer, divisor=1)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for dtype in (torch.float64, torch.float32, torch.float32):
            model.to(dtype).zero_grad()
            net(torch.ones(1, dtype=dtype) + dist.get_rank()).backward()
            if entry_point == "sync":
                lazyreduce.sync(model, divisor=1)
            optimizer.step()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model.weight == -9


@pytest.mark.parametrize("entry_point", ["class", "optimizer.sync", "sharded"])
@on_ranks(2)
def test_a_parameter_may_be_resized_between_steps(entry_point):
    model = nn.Linear(1, 1, bias=False)
    net, optimizer = model, torch.optim.SGD(model.parameters(), 1)
    if entry_point == "class":
        net = lazyreduce.DistributedDataParallel(model)
    else:
        optimizer = lazyreduce.wrap_optimizer(optimizer, shard=entry_point == "sharded")
    for rows in (1, 2, 3):
        model.weight.data, model.weight.grad = torch.zeros(rows, 1), None
        net(torch.ones(1) + 2 * dist.get_rank()).sum().backward()
        if entry_point == "optimizer.sync":
            optimizer.sync()
        optimizer.step()
        assert model.weight.tolist() == [[-2]] * rows


@on_ranks(2)
def test_what_autograd_grad_gives_may_be_added_by_hand_after_a_sync():
    parameter, optimizer = wrapped()
    backward(parameter, (1, 3))
    optimizer.sync()
    parameter.grad.data += torch.autograd.grad(dist.get_rank() * parameter.sum(), parameter)[0]
    optimizer.step()
    assert parameter == -2.5


@pytest.mark.parametrize("options", [{}, {"divisor": 1}], ids=["mean", "divisor"])
@on_ranks(2)
def test_an_adapter_syncs_gradients_that_are_assigned_in_each_step(options):
    model = nn.ParameterList([with_grad(None, (1,))])
    coordinator, optimizer = Coordinator(parse(options)), torch.optim.SGD(model, 1)
    coordinator.adopt(model)
    for _ in range(3):
        model[0].grad = torch.tensor([2.0 * dist.get_rank()])
        coordinator.before("step", optimizer=optimizer)
        optimizer.step()
    assert model[0] == (-6 if options else -3)


@on_ranks(2)
def test_an_attribute_that_a_parameter_gets_after_a_sync_is_freed_with_it():
    parameter = with_grad(1.0)
    lazyreduce.sync(parameter)
    parameter.main_grad = torch.zeros(3)
    watcher = weakref.ref(parameter.main_grad)
    del parameter
    gc.collect()
    assert watcher() is None
