import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from torch import nn
from training import (
    adamw,
    assert_equal_on_all_ranks,
    assert_matches,
    counting_reductions,
    data,
    mean_over_ranks,
    mlp,
    with_grad,
)

import lazyreduce

SHARD = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])


def loss(model, rank, step=0):
    return model(data(rank, step)).square().mean()


def pair(shard=False, fused=False, **options):
    model = mlp(4, 8, 2)
    twin = copy.deepcopy(model)
    optimizer = adamw(model.parameters(), fused=fused)
    optimizer = lazyreduce.wrap_optimizer(optimizer, model, shard=shard, **options)
    return model, optimizer, twin, adamw(twin.parameters(), fused=fused)


def backward_of_all(twin, step=0):
    mean_over_ranks(lambda rank: loss(twin, rank, step)).backward()


@pytest.mark.parametrize("synced_by", ["optimizer.sync", "lazyreduce.sync", "module wrapper"])
@SHARD
@on_ranks(2)
def test_sync_then_clip_then_step_sends_the_gradients_once(synced_by, shard):
    model, optimizer, twin, twin_optimizer = pair(shard)
    forward = lazyreduce.DistributedDataParallel(model) if synced_by == "module wrapper" else model
    with counting_reductions() as counter:
        for step in range(3):
            model.zero_grad()
            loss(forward, dist.get_rank(), step).backward()
            if synced_by != "module wrapper":
                optimizer.sync() if synced_by == "optimizer.sync" else lazyreduce.sync(model)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            twin.zero_grad()
            backward_of_all(twin, step)
            nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
            twin_optimizer.step()
    assert counter.call_count == 3
    assert_matches(model, twin)


@pytest.mark.parametrize("change", ["backward", "replace"])
@on_ranks(2)
def test_a_change_on_one_rank_after_a_sync_gets_the_weighted_mean_again(change):
    rank, parameter = dist.get_rank(), with_grad(4.0 * dist.get_rank())
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], lr=1), weight=1 + 2 * rank)
    optimizer.sync()
    assert parameter.grad[0] == 3
    if rank and change == "backward":
        (10 * parameter).sum().backward()
    elif rank:
        parameter.grad = parameter.grad + 10
    optimizer.step()
    assert parameter.tolist() == [-10.5] * 3


@pytest.mark.parametrize("options", [{"loss_reduction": "sum"}, {"divisor": 1}])
@on_ranks(2)
def test_backward_after_a_sum_raises_everywhere_until_the_gradients_are_zeroed(options):
    parameter = with_grad(1.0)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], lr=1), divisor=1)
    optimizer.sync(**options)
    if dist.get_rank():
        parameter.sum().backward()
    with pytest.raises(RuntimeError, match="would be counted again"):
        optimizer.step()
    assert parameter[0] == 0
    optimizer.zero_grad()
    parameter.sum().backward()
    optimizer.step()
    assert parameter[0] == -2


@SHARD
@on_ranks(2)
def test_step_syncs_what_an_earlier_sync_left_out(shard):
    first, second = with_grad(dist.get_rank()), with_grad(dist.get_rank())
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([first, second], lr=1), shard=shard)
    lazyreduce.sync(first, divisor=1)
    optimizer.step()
    assert (first[0], second[0]) == (-1, -0.5)


@pytest.mark.parametrize("attached_to", ["wrapper", "inner"])
@SHARD
@on_ranks(2)
def test_schedulers_added_groups_and_reloaded_state_are_followed(attached_to, shard):
    model = mlp(4, 8, 2)
    twin = copy.deepcopy(model)
    inner, twin_optimizer = adamw(model[0].parameters()), adamw(twin[0].parameters())
    optimizer = lazyreduce.wrap_optimizer(inner, model, shard=shard)
    runs = [
        (model, optimizer, optimizer if attached_to == "wrapper" else inner),
        (twin, twin_optimizer, twin_optimizer),
    ]
    for net, stepper, scheduled in runs:
        scheduler = torch.optim.lr_scheduler.StepLR(scheduled, 1, 0.5)
        for step in range(4):
            if step == 1:
                stepper.add_param_group({"params": net[2].parameters(), "lr": 0.1})
            if step == 2:
                state = stepper.full_state_dict() if net is model else stepper.state_dict()
                stepper.load_state_dict(from_all_ranks(state)[0])
            net.zero_grad()
            loss(net, dist.get_rank(), step).backward() if net is model else backward_of_all(
                net, step
            )
            stepper.step()
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # Such as "step() before optimizer.step()".
                scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.02 / 16
    assert_matches(model, twin)


@pytest.mark.parametrize("style", ["step alone", "max_grad_norm", "by hand"])
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@SHARD
@on_ranks(2)
def test_an_inf_on_one_rank_skips_the_step_everywhere_and_scales_stay_equal(style, fused, shard):
    clipping = {"max_grad_norm": 0.05} if style == "max_grad_norm" else {}
    model, optimizer, twin, twin_optimizer = pair(shard, fused, **clipping)
    scaler, rank = torch.amp.GradScaler("cpu", init_scale=1024), dist.get_rank()
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss(model, rank, step)).backward()
        if (rank, step) == (1, 1):
            model[0].bias.grad[0] = torch.inf
        if style == "by hand":
            optimizer.sync()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            twin.zero_grad()
            backward_of_all(twin, step)
            nn.utils.clip_grad_norm_(twin.parameters(), 1e9 if style == "step alone" else 0.05)
            twin_optimizer.step()
    assert scaler.get_scale() == 512
    assert_matches(model, twin)


@pytest.mark.parametrize("idle", ["no gradients", "nan with weight 0"])
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_a_rank_that_is_left_out_does_not_lower_the_scale(idle, fused):
    rank = dist.get_rank()
    model, optimizer, twin, twin_optimizer = pair(fused=fused, weight=rank)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaled = scaler.scale(loss(model, rank) * (1 if rank else torch.nan))
    if rank or idle != "no gradients":
        scaled.backward()
    scaler.step(optimizer)
    scaler.update()
    loss(twin, 1).backward()
    twin_optimizer.step()
    assert scaler.get_scale() == 1024
    assert_matches(model, twin)


@SHARD
@on_ranks(2)
def test_unscaling_before_any_sync_raises_on_every_rank(shard):
    model, optimizer, twin, _ = pair(shard)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss(model, dist.get_rank())).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match=r"optimizer\.sync\(\).*max_grad_norm"):
        scaler.step(optimizer)
    assert_matches(model, twin)
    optimizer.step()
    assert not torch.equal(model[0].bias, twin[0].bias)


@SHARD
@on_ranks(2)
def test_a_closure_returns_the_loss_weighted_as_its_gradients(shard):
    rank, parameter = dist.get_rank(), with_grad(None, ())
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], lr=1), shard=shard)

    def closure():
        optimizer.zero_grad()
        value = (parameter + 1) * 4 * rank
        value.backward()
        optimizer.sync(weight=1 + 2 * rank)
        return value

    assert optimizer.step(closure) == 3
    assert parameter == -3


@SHARD
@on_ranks(2)
def test_excluded_parameters_are_stepped_locally_and_count_in_the_norm(shard):
    rank = dist.get_rank()
    shared, own = with_grad(2.0, (1,)), with_grad([3.0, 6.0][rank], (1,))
    optimizer = torch.optim.SGD([shared, own], lr=7)
    lazyreduce.wrap_optimizer(optimizer, exclude=own, max_grad_norm=1, shard=shard).step()
    assert [shared.item(), own.item()] == pytest.approx([-2, [-3, -6][rank]], rel=1e-5)


@on_ranks(2)
def test_the_model_lends_names_and_buffers_and_is_broadcast_whole():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = lazyreduce.wrap_optimizer(adamw(model[1].parameters()), model, buffers="mean")
    loss(model, dist.get_rank()).backward()
    assert optimizer.sync().reduced == ("1.weight", "1.bias")
    optimizer.step()
    assert_equal_on_all_ranks(model.state_dict())


def test_the_wrapper_is_an_optimizer_that_forwards_attributes_and_hooks():
    parameter = with_grad(1.0)
    inner = torch.optim.SGD([parameter], lr=1, momentum=0.5)
    optimizer, calls = lazyreduce.wrap_optimizer(inner), []
    optimizer.note = "kept"
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert (inner.note, calls, optimizer.state is inner.state) == ("kept", [1], True)
    torch.testing.assert_close(optimizer.state_dict()["state"], inner.state_dict()["state"])
    for clone in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        (cloned,) = clone.param_groups[0]["params"]
        cloned.grad = torch.ones(3)
        clone.step()
        assert (cloned[0], parameter[0]) == (-2.5, -1)
    with pytest.raises(TypeError, match="wrapped already"):
        lazyreduce.wrap_optimizer(optimizer)


def test_an_optimizer_that_ignores_its_closure_is_reported():
    class Careless(torch.optim.SGD):
        def step(self, closure=None):
            return super().step()

    with pytest.raises(RuntimeError, match="without calling the closure"):
        lazyreduce.wrap_optimizer(Careless([with_grad(1.0)])).step(lambda: 0.0)


@pytest.mark.parametrize("options", [{"shard": True}, {"divisor": 2}], ids=["sharded", "divisor"])
@pytest.mark.parametrize("how", ["second optimizer", "no zero_grad", "zeroed in place"])
@on_ranks(2)
def test_a_gradient_that_cannot_be_reduced_twice_is_not(options, how):
    model = nn.ParameterList([with_grad(1.0)])
    first, second = (
        lazyreduce.wrap_optimizer(torch.optim.SGD(model, lr=1), **options) for _ in range(2)
    )
    first.step()
    if how == "zeroed in place":
        model.zero_grad(set_to_none=False)
    if how != "second optimizer":
        model[0].sum().backward()
    if how == "zeroed in place":
        first.step()
        assert model[0][0] == -2
    else:
        with pytest.raises(RuntimeError, match="left from the last step"):
            (second if how == "second optimizer" else first).step()
        assert model[0][0] == -1


@on_ranks(2)
def test_the_buffers_of_a_rank_that_an_earlier_sync_left_out_do_not_spread():
    model = nn.BatchNorm1d(4)
    optimizer = lazyreduce.wrap_optimizer(adamw(model.parameters()), model, buffers="broadcast")
    model(data(1) * (1 if dist.get_rank() else torch.nan)).sum().backward()
    lazyreduce.sync(model, weight=dist.get_rank())
    optimizer.step()
    torch.testing.assert_close(model.running_mean, 0.1 * data(1).mean(0))


@on_ranks(2)
def test_unscaling_the_plain_optimizer_raises_on_every_rank():
    inner, scaler = adamw([with_grad(1.0)]), torch.amp.GradScaler("cpu")
    optimizer = lazyreduce.wrap_optimizer(inner)
    scaler.scale(torch.ones(()))
    optimizer.sync()
    scaler.unscale_(inner)
    with pytest.raises(RuntimeError, match="unscaled twice"):
        scaler.step(optimizer)


@on_ranks(2)
def test_state_that_only_one_rank_has_is_caught_when_wrapping():
    inner = adamw([with_grad(1.0)])
    if dist.get_rank():
        inner.step()
    with pytest.raises(lazyreduce.MismatchError, match=r"with optimizer state  \[\] on rank 0"):
        lazyreduce.wrap_optimizer(inner)


@pytest.mark.parametrize(
    ("results", "wanted"),
    [([1.0, 2], 1.5), ([None, 3.0], 1.5), ([(1, 2)] * 2, (1, 2)), ([None] * 2, None)],
)
@on_ranks(2)
def test_a_closure_may_return_a_number_nothing_or_anything(results, wanted):
    optimizer = lazyreduce.wrap_optimizer(adamw([with_grad(1.0)]))
    assert optimizer.step(lambda: results[dist.get_rank()]) == wanted
