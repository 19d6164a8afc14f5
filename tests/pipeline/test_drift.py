"""Replicas that come to differ are named, and right programs are left in peace."""

import contextlib
import copy
import logging
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from torch import nn
from training import Sharpness, adamw, data, mlp

import lazyreduce
from lazyreduce._options import parse
from lazyreduce._pipeline.agree import verify
from lazyreduce.integrations._coordinator import Coordinator

ENTRY_POINTS = pytest.mark.parametrize(
    "entry_point", ["sync", "by hand", "class", "optimizer", "sharded", "adapter"]
)


def trainer(model, entry_point, lr=0.1, **options):
    """Returns a function that takes one step."""
    net, optimizer = model, torch.optim.SGD(model.parameters(), lr)
    coordinator = Coordinator(parse(options))
    if entry_point == "class":
        net = lazyreduce.DistributedDataParallel(model, **options)
    elif entry_point in ("optimizer", "sharded"):
        shard = entry_point == "sharded"
        optimizer = lazyreduce.wrap_optimizer(optimizer, model, shard=shard, **options)
    elif entry_point == "adapter":
        coordinator.adopt(model)
    else:
        lazyreduce.broadcast(model)

    def step(number):
        optimizer.zero_grad()
        net(data(dist.get_rank(), number)).square().mean().backward()
        if entry_point in ("sync", "by hand"):
            lazyreduce.sync(model, **options)
        elif entry_point == "adapter":
            coordinator.after_backward()
            coordinator.before("step")
        if entry_point == "by hand":
            for parameter in model.parameters():
                parameter.data = parameter.data - lr * parameter.grad
        else:
            optimizer.step()

    return step


@contextlib.contextmanager
def drift_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in said if w.category is lazyreduce.DriftWarning]


def run(step, count):
    with drift_warnings() as messages:
        for number in range(count):
            step(number)
    return messages


@pytest.mark.parametrize("after", range(1, 7))
@ENTRY_POINTS
@on_ranks(3)
def test_drift_as_a_whole_is_named_once_within_ten_syncs(entry_point, after):
    model = mlp(4, 4, 4)
    model[0].requires_grad_(entry_point != "sharded")
    step = trainer(model, entry_point)
    assert not run(step, after)
    for parameter in model.parameters():
        parameter.data += dist.get_rank() // 2 * 1e-3
    if entry_point == "sharded":  # It sends back, and so mends, all that it steps.
        (message,) = run(step, 20)
    else:
        (message,) = run(step, 10)
    assert "0.weight  differs between ranks 0-1 | rank 2" in message
    assert len(set(from_all_ranks(message))) == 1
    assert not run(step, 8)


@on_ranks(2)
def test_it_says_about_when_it_began_is_logged_and_starts_anew_after_a_broadcast():
    model = mlp(4, 4)
    step = trainer(model, "sync")
    for began in (20, 70):
        assert not run(step, 20)
        model[0].bias.data += dist.get_rank()
        with mock.patch.object(logging.getLogger("lazyreduce"), "warning") as logged:
            (message,) = run(step, 30)
        logged.assert_called_once_with(message)
        first, last = map(int, re.findall(r"sync (\d+)", message))
        assert began - 15 <= first <= began < last <= began + 15, message
        lazyreduce.broadcast(model)


@pytest.mark.parametrize("position", [0, 333, 999])
@on_ranks(2)
def test_one_value_among_a_thousand_tensors_is_found_within_a_hundred_syncs(position):
    model = nn.ParameterList(torch.ones(64) for _ in range(1000))
    for _ in range(6):
        lazyreduce.sync(model)
    if dist.get_rank():
        model[position].data[7] = torch.nextafter(torch.tensor(1.0), torch.tensor(2.0))
    (message,) = run(lambda _: lazyreduce.sync(model), 100)
    assert "in 1 of 1000" in message and f"\n  {position}  differs" in message


@on_ranks(2)
def test_a_small_trained_part_of_a_frozen_model_is_found_within_ten_syncs():
    model = mlp(*[4] * 200).requires_grad_(False)
    model[-2].requires_grad_(True)
    assert len(run(trainer(model, "optimizer", lr=0.1 + dist.get_rank()), 10)) == 1


@on_ranks(2)
def test_every_row_of_a_large_tensor_is_sampled_in_time():
    table = nn.Parameter(torch.zeros(3000, 64))
    lazyreduce.sync(table)
    table.data[1502, 9] = dist.get_rank()
    assert len(run(lambda _: lazyreduce.sync(table), 24)) == 1


@on_ranks(2)
def test_a_filter_makes_it_fatal_and_leaves_the_group_usable():
    step = trainer(mlp(4, 4), "class", lr=0.1 + dist.get_rank())
    with pytest.raises(lazyreduce.DriftWarning):
        for number in range(10):
            step(number)
    assert not run(step, 2)


@ENTRY_POINTS
@on_ranks(2)
def test_verify_false_ends_it(entry_point):
    assert not run(trainer(mlp(4, 4), entry_point, lr=0.1 + dist.get_rank(), verify=False), 20)


@pytest.mark.parametrize("bypass", [".module", "always no_sync", "forgotten sync", "half synced"])
@on_ranks(2)
def test_training_on_gradients_that_no_sync_has_seen_is_noticed(bypass):
    model = mlp(4, 4, 4)
    net, optimizer = lazyreduce.DistributedDataParallel(model), adamw(model.parameters())

    def step(number):
        optimizer.zero_grad()
        with net.no_sync():
            (net if bypass == "always no_sync" else model)(data(number)).sum().backward()
        if bypass == "half synced" or (bypass == "forgotten sync" and number < 5):
            lazyreduce.sync(model[0] if bypass == "half synced" else model)
        optimizer.step()

    (message,) = run(step, 15)
    assert not run(lambda number: step(15 + number), 20)
    assert "no sync has seen" in message and "2.weight" in message
    assert ("0.weight" in message) == (bypass != "half synced")


@ENTRY_POINTS
@on_ranks(2)
def test_no_alarm_for_excluded_parameters_swapped_averages_or_work_on_a_copy(entry_point):
    model = mlp(4, 4, 4)
    step, average = trainer(model, entry_point, exclude="2.*"), copy.deepcopy(model.state_dict())

    def step_and_validate(number):
        step(number)
        if dist.get_rank() == 0:
            live, private = copy.deepcopy((model.state_dict(), model))
            model.load_state_dict(average)
            model.load_state_dict(live)
            optimizer = adamw(private.parameters())
            for _ in range(9):
                private(data(number)).sum().backward()
                optimizer.step()

    assert not run(step_and_validate, 20)


@pytest.mark.parametrize("kind", ["ZeRO", "sent after the step", "subgroup", "torch's DDP"])
@on_ranks(2)
def test_no_alarm_for_other_ways_of_stepping(kind):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, rank = mlp(4, 4), dist.get_rank()
    lazyreduce.broadcast(model)
    net = nn.parallel.DistributedDataParallel(model) if kind == "torch's DDP" else model
    group = dist.new_group([0, 1]) if kind == "subgroup" else None
    optimizer = adamw(model.parameters())
    if kind == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    elif kind == "sent after the step":
        optimizer = adamw([list(model.parameters())[rank]])

    def step(number):
        model.zero_grad()
        net(data(rank, number)).sum().backward()
        if net is model:
            lazyreduce.sync(model, group=group)
        optimizer.step()
        for owner, parameter in enumerate(model.parameters() if "sent" in kind else ()):
            dist.broadcast(parameter.data, owner)

    assert not run(step, 24)


@on_ranks(2)
def test_what_was_just_broadcast_is_not_read_in_full_again():
    model = nn.Linear(512, 512)
    lazyreduce.broadcast(model)
    with mock.patch.object(verify, "checksum", wraps=verify.checksum) as spy:
        lazyreduce.sync(model)
    assert [call.args[1] for call in spy.call_args_list] == [1024, 1024]


@pytest.mark.parametrize("how", ["load_state_dict", ".data", "last row", "one value"])
@pytest.mark.parametrize("entry_point", ["sync", "class", "optimizer", "adapter"])
@on_ranks(2)
def test_a_checkpoint_loaded_on_one_rank_before_the_first_step_raises(entry_point, how):
    model = mlp(4, 1024)
    step = trainer(model, entry_point)
    if dist.get_rank() and how == "load_state_dict":
        model.load_state_dict(mlp(4, 1024).state_dict())
    elif dist.get_rank() and how == ".data":
        model[0].weight.data.normal_()
    elif dist.get_rank() and how == "last row":
        model[0].weight.data[-1] = 9
    elif dist.get_rank():
        model[0].weight.detach()[1, 1] = 9
    with pytest.raises(lazyreduce.MismatchError, match=r"0\.weight  differs"):
        step(0)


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
