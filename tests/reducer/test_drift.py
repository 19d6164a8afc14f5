"""Replicas that come to differ are an error, and right programs are left in peace."""

import contextlib
import copy
import logging
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from loops import Loop, drift_warnings, ways
from ranks import from_all_ranks, on_ranks, shared_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from training import Sharpness, adamw, data, mlp

import lazyreduce
from lazyreduce._reducer import verify


def drift(pattern="drifted apart"):
    return pytest.raises(lazyreduce.MismatchError, match=pattern)


def sync_often(target, count):
    for _ in range(count):
        lazyreduce.sync(target)


@pytest.mark.parametrize("after", range(1, 7))
@ways()
@on_ranks(3)
def test_drift_as_a_whole_raises_on_all_ranks_within_ten_syncs(way, after):
    model = mlp(4, 4, 4)
    loop = Loop(model, way)
    loop.run(after)
    for parameter in model.parameters():
        parameter.detach().add_(dist.get_rank() // 2 * 1e-3)
    with drift(r"0\.weight  differs between ranks 0-1 \| rank 2") as caught:
        loop.run(10)
    assert len(set(from_all_ranks(str(caught.value)))) == 1
    with drift():  # Catching the error is no cure.
        loop.run(10)
    lazyreduce.broadcast(model)
    loop.run(10)


@on_ranks(2)
def test_the_message_lists_the_causes_and_no_gradient_is_changed():
    parameter = nn.Parameter(torch.zeros(3))
    lazyreduce.sync(parameter)
    parameter.data += dist.get_rank()
    with drift("optimizer state.*random numbers.*max_norm.*skipped batch"):
        for _ in range(10):
            parameter.grad = torch.full((3,), float(dist.get_rank()))
            lazyreduce.sync(parameter)
    assert parameter.grad.tolist() == [dist.get_rank()] * 3


@on_ranks(2)
def test_a_warning_says_about_when_it_began_is_logged_once_and_comes_anew_after_a_broadcast():
    model = mlp(4, 4)
    loop = Loop(model, "sync", verify="warn")
    for began in (20, 70):
        loop.run(20)
        model[0].bias.data += dist.get_rank()
        logging_ = mock.patch.object(logging.getLogger("lazyreduce"), "warning")
        with logging_ as logged, drift_warnings() as messages:
            loop.run(30)
        logged.assert_called_once_with(*messages)
        first, last = map(int, re.findall(r"sync (\d+)", messages[0]))
        assert began - 15 <= first <= began < last <= began + 15, messages
        lazyreduce.broadcast(model)


@pytest.mark.parametrize(("verify", "warnings"), [("warn", 1), (False, 0)])
@ways()
@on_ranks(2)
def test_verify_makes_it_a_warning_or_nothing(way, verify, warnings):
    with drift_warnings() as messages:
        Loop(mlp(4, 4), way, lr=0.1 + dist.get_rank(), verify=verify).run(20)
    assert len(messages) == warnings


@pytest.mark.parametrize("position", [0, 333, 999])
@on_ranks(2)
def test_one_value_among_a_thousand_tensors_is_found_within_a_hundred_syncs(position):
    model = nn.ParameterList(torch.ones(64) for _ in range(1000))
    sync_often(model, 6)
    if dist.get_rank():
        model[position].data[7] = torch.nextafter(torch.tensor(1.0), torch.tensor(2.0))
    with drift(f"in 1 of 1000 .*\n  {position}  differs"):
        sync_often(model, 100)


@on_ranks(2)
def test_a_small_trained_part_of_a_frozen_model_is_found_within_ten_syncs():
    model = mlp(*[4] * 200).requires_grad_(False)
    model[-2].requires_grad_(True)
    with drift():
        Loop(model, "optimizer", lr=0.1 + dist.get_rank()).run(10)


@on_ranks(2)
def test_every_row_of_a_large_tensor_is_sampled_in_time():
    table = nn.Parameter(torch.zeros(3000, 64))
    lazyreduce.sync(table)
    table.data[1502, 9] = dist.get_rank()
    with drift():
        sync_often(table, 24)


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("change", ["resized", "replaced", "added", "removed"])
@on_ranks(2)
def test_the_watch_goes_on_while_other_tensors_change(change, every):
    model = nn.ParameterDict({f"kept{i:02}": torch.ones(2) for i in range(20)})
    model.update({f"spare{i}": torch.ones(2) for i in range(200 // every * (change == "removed"))})
    model["changing"] = torch.ones(1)

    def run(steps):
        for step in steps:
            lazyreduce.sync(model)
            if step % every == 0 and change == "resized":
                model["changing"].data = torch.ones(step + 2)
            elif step % every == 0 and change == "removed":
                del model[f"spare{step // every}"]
            elif step % every == 0:
                model["changing" if change == "replaced" else f"new{step}"] = torch.ones(1)

    run(range(20))
    model["kept17"].data += dist.get_rank()
    with drift("kept17  differs"):
        run(range(20, 200))


@on_ranks(2)
def test_each_of_two_targets_that_share_a_layer_is_watched():
    shared, first, second = mlp(4, 4), mlp(4, 4), mlp(4, 4)
    sync_often([shared, first], 1), sync_often([shared, second], 1)
    first[0].bias.data += dist.get_rank()
    with drift(r"1\.0\.bias"):
        for _ in range(30):
            sync_often([shared, second], 1), sync_often([shared, first], 1)


@ways("class", "optimizer", "sharded")
@on_ranks(2)
def test_a_forward_that_writes_weights_is_found(way):
    model = nn.Embedding(4, 8, max_norm=0.5)
    loop = Loop(model, way)
    with drift("different values|max_norm"):
        loop.run(10, lambda: loop.net(torch.tensor([dist.get_rank()])).sum())


@pytest.mark.parametrize("setting", ["lr", "weight_decay", "tensor lr"])
@on_ranks(2)
def test_a_sharded_step_refuses_settings_that_differ_before_it_steps(setting):
    model = mlp(4, 4)
    loop = Loop(model, "sharded")
    loop.run(2)
    value = 0.1 + dist.get_rank()
    name, value = ("lr", torch.tensor(value)) if setting == "tensor lr" else (setting, value)
    loop.optimizer.param_groups[0][name], before = value, model[0].weight.clone()
    with drift(f"learning rate.*\n  {name} of group 0  differs"):
        loop.run(1)
    assert torch.equal(model[0].weight, before)
    lazyreduce.broadcast(loop.optimizer)
    loop.run(2)


@pytest.mark.parametrize("backend", ["gloo", "simulated"])
def test_a_sharded_step_finds_a_model_that_one_rank_has_loaded_through_data(backend):
    shared_ranks(2, backend).run(load_through_data, "cpu" if backend == "gloo" else "sim")


def test_a_sharded_step_compares_a_learning_rate_that_is_on_the_device():
    shared_ranks(2, "simulated").run(change_rate_on_device)


def change_rate_on_device():
    model, rate = mlp(4, 4, 4).to("sim"), torch.tensor(0.1, device="sim")
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters(), rate), shard=True)

    def train():
        for _ in range(5):
            optimizer.zero_grad()
            model(data(dist.get_rank()).to("sim")).sum().backward()
            optimizer.step()

    train()
    rate.mul_(1 + dist.get_rank())
    with drift("a setting such as lr"):
        train()
    rate.fill_(0.1)
    train()  # The error does not come again from the samples that were still on their way.


def load_through_data(device):
    loop = Loop(model := mlp(4, 4, 4).to(device), "sharded")

    def loss():
        return model(data(dist.get_rank()).to(device)).sum()

    loop.run(3, loss)
    for parameter in model.parameters():
        parameter.data += dist.get_rank()
    with drift("sharded step mixes them"):
        loop.run(1 if device == "cpu" else 5, loss)


@on_ranks(2)
def test_a_sharded_step_finds_an_edit_to_a_weight_that_is_stepped_only_later():
    model = mlp(4, 4, 4)
    # In a used group, the rotating spot check might come to that weight a step sooner.
    loop = Loop(model, "sharded", group=dist.new_group())
    loop.run(1)
    model[2].requires_grad_(False).bias.add_(dist.get_rank())
    loop.run(1)
    model.requires_grad_(True)
    with drift(r"mixes them.\n  2\.bias  differs"):
        loop.run(1)


def with_temperature(way, make=adamw, **options):
    model, temperature = mlp(4, 4), nn.Parameter(torch.zeros(4))
    if options.pop("excluded", False):
        options["exclude"] = temperature
    loop = Loop(model, way, make([*model.parameters(), temperature]), **options)
    return loop, temperature, lambda: (loop.loss() * temperature.exp()).sum()


@ways("sync", "overlap", "class", "switch", "adapter")
@on_ranks(2)
def test_a_parameter_that_only_shares_the_optimizer_is_watched(way):
    loop, _, loss = with_temperature(way)
    with drift(r"no sync has seen.\n  parameter 2 of AdamW, \(4,\)  differs.*\n.*criterion"):
        loop.run(10, loss)


@pytest.mark.parametrize("how", ["gradient", "value", "excluded", "own group", "ZeRO"])
@ways("sync", "class")
@on_ranks(2)
def test_no_alarm_for_such_a_parameter_if_the_program_takes_care_of_it(way, how):
    make = (lambda p: ZeroRedundancyOptimizer(p, torch.optim.AdamW)) if how == "ZeRO" else adamw
    loop, temperature, loss = with_temperature(way, make, excluded=how == "excluded")
    own_group = dist.new_subgroups(1)[0] if how == "own group" else None

    def before_step():
        if how in ("gradient", "ZeRO"):
            dist.all_reduce(temperature.grad)
        elif how == "own group":
            lazyreduce.sync(temperature, group=own_group)

    loop.run(20, loss, before_step, lambda: how == "value" and dist.broadcast(temperature.data, 0))
    assert torch.equal(*from_all_ranks(temperature)) == (how not in ("excluded", "own group"))


@ways()
@on_ranks(2)
def test_no_alarm_for_excluded_parameters_swapped_averages_or_work_on_a_copy(way):
    model = mlp(4, 4, 4)
    loop, average = Loop(model, way, exclude="2.*"), copy.deepcopy(model.state_dict())

    def validate():
        if dist.get_rank() == 0:
            live, private = copy.deepcopy((model.state_dict(), model))
            model.load_state_dict(average)
            model.load_state_dict(live)
            private(data(0)).sum().backward()
            adamw(private.parameters()).step()

    loop.run(20, after_step=validate)
    lazyreduce.check_replicas(model, exclude="2.*")


@ways()
@on_ranks(2)
def test_no_alarm_for_weights_that_are_clamped_alike(way):
    model = mlp(4, 4)
    Loop(model, way).run(20, after_step=lambda: model[0].weight.detach().clamp_(-0.01, 0.01))
    assert model[0].weight.abs().max() <= 0.01
    lazyreduce.check_replicas(model)


@pytest.mark.parametrize(("micro_batches", "skipped_steps"), [(1, 0), (16, 0), (40, 0), (4, 12)])
@on_ranks(2)
def test_no_alarm_for_sam_with_accumulation_and_steps_that_a_scaler_skips(
    micro_batches, skipped_steps
):
    model = mlp(4, 4)
    net, optimizer = lazyreduce.DistributedDataParallel(model), Sharpness(model.parameters())
    optimizer._base.param_groups[0]["lr"] = 0.001

    def train(steps):
        for step in steps:
            with net.no_sync():
                net(data(dist.get_rank(), step)).sum().backward()
            home = copy.deepcopy(model.state_dict())
            optimizer.first_step()
            for i in range(micro_batches):
                net(data(dist.get_rank(), step, i)).sum().backward()
            if step < skipped_steps:
                model.load_state_dict(home), model.zero_grad()
            else:
                optimizer.second_step()

    train(range(skipped_steps + 3))
    lazyreduce.check_replicas(model)
    for parameter in model.parameters():
        parameter.data += dist.get_rank()
    with drift():
        train(range(20, 30))


@pytest.mark.parametrize("kind", ["ZeRO", "sent after the step", "subgroup", "torch's DDP"])
@on_ranks(2)
def test_no_alarm_for_other_ways_of_stepping(kind):
    model, rank = mlp(4, 4), dist.get_rank()
    lazyreduce.broadcast(model)
    net = nn.parallel.DistributedDataParallel(model) if kind == "torch's DDP" else model
    group = dist.new_group([0, 1]) if kind == "subgroup" else None
    optimizer = adamw(model.parameters())
    if kind == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    elif kind == "sent after the step":
        optimizer = adamw([list(model.parameters())[rank]])
    for step in range(24):
        model.zero_grad()
        net(data(rank, step)).sum().backward()
        if net is model:
            lazyreduce.sync(model, group=group)
        optimizer.step()
        for owner, parameter in enumerate(model.parameters() if "sent" in kind else ()):
            dist.broadcast(parameter.data, owner)
    lazyreduce.check_replicas(model)


@on_ranks(2)
def test_what_was_just_broadcast_is_not_read_in_full_again():
    model = nn.Linear(512, 512)
    lazyreduce.broadcast(model)
    with mock.patch.object(verify, "checksum", wraps=verify.checksum) as spy:
        lazyreduce.sync(model)
    assert [call.args[1] for call in spy.call_args_list] == [8192, 8192]


@pytest.mark.parametrize("how", ["load_state_dict", ".data", "last row", "one value"])
@ways("sync", "class", "optimizer", "adapter")
@on_ranks(2)
def test_a_checkpoint_loaded_on_one_rank_before_the_first_step_raises(way, how):
    model = mlp(4, 1024)
    loop = Loop(model, way)
    if dist.get_rank() and how == "load_state_dict":
        model.load_state_dict(mlp(4, 1024).state_dict())
    elif dist.get_rank() and how == ".data":
        model[0].weight.data.normal_()
    elif dist.get_rank() and how == "last row":
        model[0].weight.data[-1] = 9
    elif dist.get_rank():
        model[0].weight.detach()[1, 1] = 9
    with pytest.raises(lazyreduce.MismatchError, match=r"0\.weight  differs"):
        loop.run(1)


@pytest.mark.parametrize("verifies", [True, False])
@on_ranks(2)
def test_with_sync_sam_works_or_the_error_names_the_cure(verifies):
    model = mlp(4, 4)
    lazyreduce.broadcast(model)
    optimizer = Sharpness(model.parameters())
    refusal = pytest.raises(lazyreduce.MismatchError, match="SAM, pass verify=False")
    with refusal if verifies else contextlib.nullcontext():
        for step in range(10):
            model(data(dist.get_rank(), step)).sum().backward()
            optimizer.first_step()
            model(data(dist.get_rank(), step)).sum().backward()
            lazyreduce.sync(model, verify=verifies)
            optimizer.second_step()
        lazyreduce.check_replicas(model)


@ways()
@on_ranks(2)
def test_what_the_model_tells_ddp_to_ignore_stays_each_ranks_own(way):
    model = mlp(4, 4, 4)
    model._ddp_params_and_buffers_to_ignore = ["2.bias"]
    nn.init.constant_(model[2].bias, dist.get_rank())
    Loop(model, way, lr=1e-3).run(10)
    assert model[2].bias.round().tolist() == [dist.get_rank()] * 4
    assert lazyreduce.last_report(model).reduced == ("0.weight", "0.bias", "2.weight")


@on_ranks(2)
def test_an_adapter_finds_weights_that_hooks_have_stepped_though_no_gradient_is_left():
    def step_now(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    loop = Loop(model := mlp(4, 4), "adapter", torch.optim.SGD([torch.zeros(1)]))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step_now)
    with pytest.raises(lazyreduce.MismatchError, match=r"0\.weight  differs"):
        loop.run(10)
