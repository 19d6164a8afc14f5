"""`lazyreduce.summary`, and its findings: each is logged once, and never for a sound program."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpu.device import DEVICE, on_device
from gpu.watching import counting_syncs
from loops import Loop, ways
from overlapping import Run
from ranks import logged_findings, on_ranks
from torch import nn
from training import data, mlp

import lazyreduce
from lazyreduce._comm.channel import _Hop
from lazyreduce._reducer import summary as module


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


@contextlib.contextmanager
def finding(model, *patterns):
    """Expects one finding with all these words in it, or none if there are no words."""
    with logged_findings() as logged:
        yield
    found = lazyreduce.summary(model).findings
    assert logged == ([] if rank() else list(found))
    assert len(found) == bool(patterns) and all(words in found[0] for words in patterns), found


def train(model, steps, loss=None, after=lambda step: None, **options):
    """`loss(step)` defaults to one on this rank's own batches."""
    for step in range(steps):
        model.zero_grad()
        (loss(step) if loss else model(data(rank(), step)).square().mean()).backward()
        lazyreduce.sync(model, **options)
        after(step)


# Parameters without gradients


class Branches(nn.ModuleDict):
    def __init__(self, *names):
        super().__init__({name: nn.Linear(4, 1, bias=False) for name in names})

    def forward(self, inputs, *names):
        return sum(self[name](inputs) for name in names or ["body"])

    def loss(self, step, *names):
        return self(data(rank(), step), "body", *names).square().mean()


@ways()
@on_ranks(2)
def test_every_way_in_counts_each_step_once_and_names_a_forgotten_layer(way):
    loop = Loop(model := Branches("body", "seldom", "forgotten", "frozen"), way)
    model.frozen.requires_grad_(False)

    def loss():
        names = ["seldom"] if (rank(), loop.steps % 10) == (1, 9) else []
        return loop.net(data(rank(), loop.steps), "body", *names).square().mean()

    sooner = mock.patch.object(module, "_SYNCS_WITHOUT_GRADIENT", 50)
    with sooner, finding(model, "syncs: forgotten.weight. If"):
        loop.run(60, loss)
    summary = lazyreduce.summary(loop.net)
    assert (summary.syncs, summary.never_trained) == (60, ("forgotten.weight",))
    assert summary.usage == {"body.weight": 1, "seldom.weight": 0.1, "forgotten.weight": 0}


def test_one_process_is_told_once_after_300_syncs_and_can_print_its_summary():
    model = Branches("body", "seldom", "forgotten")
    assert (lazyreduce.summary(model).syncs, lazyreduce.summary(model).usage) == (0, {})
    with finding(model):
        train(model, 299, lambda step: model.loss(step, *["seldom"] * (step < 100)))
    with finding(model, "forgotten.weight"):
        train(model, 101)
    summary = pickle.loads(pickle.dumps(lazyreduce.summary(model)))
    lines = str(summary).splitlines()
    assert lines[:4] == [
        "syncs              400",
        "always trained     1 of 3 tensors",
        "sometimes trained  seldom.weight 25%",
        "never trained      forgotten.weight",
    ]
    assert lines[5:] == ["slowest rank       none stands out", *summary.findings]
    assert 0 < summary.sync_share < 1 and summary.wait_share == 0


def test_a_layer_is_judged_only_by_the_syncs_in_which_it_could_train():
    model = Branches("body", "thawed", "dropped")
    model.thawed.requires_grad_(False)
    with finding(model):
        train(model, 1, lambda step: model.loss(step, "dropped"))
        train(model, 199)
        model["added"] = nn.Linear(4, 1, bias=False)
        model.thawed.requires_grad_(True)
        train(model, 150)
        model.zero_grad()
        for _ in range(200):  # Nothing has a gradient, as when all ranks skip their batches.
            lazyreduce.sync(model)
    with finding(model, "syncs: thawed.weight, added.weight. If"):
        train(model, 200)


def test_an_expert_that_waits_for_its_turn_is_no_finding():
    model = Branches("body", "expert0", "expert1", "expert2")
    with finding(model):
        train(model, 300, lambda step: model.loss(step, f"expert{step % 2}"))
    assert lazyreduce.summary(model).never_trained == ("expert2.weight",)


def test_the_counts_hold_however_the_targets_overlap():
    model = Branches("body", *"abcdefghijkl")
    for step in range(24):
        model.zero_grad()
        model.loss(step, "a").backward()
        lazyreduce.sync([model.body, model["abcdefghijkl"[step % 12]]])
    summary = lazyreduce.summary(model)
    assert summary.syncs == 24 and lazyreduce.summary(model.b).syncs == 2
    assert [summary.usage[f"{name}.weight"] for name in ("body", "a", "b")] == [1, 1, 0]


def test_a_replaced_parameter_carries_on_and_an_excluded_one_is_left_out():
    model = Branches("body", "own")
    for _ in range(3):
        model["body"] = nn.Linear(4, 1, bias=False)
        train(model, 2, exclude="own.*")
    summary = lazyreduce.summary(model)
    assert (summary.syncs, summary.usage) == (6, {"body.weight": 1})


@on_ranks(2)
def test_parts_in_different_groups_make_one_summary():
    model, alone = Branches("body", "own"), [dist.new_group([r]) for r in range(2)][rank()]
    for step in range(4):
        model.zero_grad()
        model.loss(step, *["own"] * (step % 2)).backward()
        lazyreduce.sync(model.body)
        lazyreduce.sync(model.own, group=alone)
    summary = lazyreduce.summary(model)
    assert (summary.syncs, summary.usage) == (4, {"body.weight": 1, "own.weight": 0.5})


@on_ranks(2)
def test_no_model_is_kept_alive_in_the_middle_of_a_probe():
    train(model := Codebook(), 3, lambda step: model(data(rank(), step)).sum())
    summary, watched = lazyreduce.summary(model), [model, model.codes, model.layer.weight]
    watched, model = list(map(weakref.ref, watched)), None
    gc.collect()
    assert summary.syncs == 3 and all(known() is None for known in watched)


# Equal gradients


@ways()
@on_ranks(2)
def test_ranks_that_read_the_same_batches_are_told(way):
    loop = Loop(model := mlp(4, 4), way)
    with finding(model, "the same gradients", "DistributedSampler"):
        loop.run(22, lambda: loop.net(data(loop.steps)).square().mean())


@on_ranks(2)
def test_the_same_batches_are_found_later_in_a_run_and_only_once():
    model = mlp(4, 4)
    with finding(model, "the same gradients"):
        train(model, 200, lambda step: model(data(step, rank() * (step < 50))).square().mean())


@pytest.mark.parametrize("long_steps", [0, 30, 95, 200])
@on_ranks(2)
def test_the_sync_at_which_a_finding_comes_does_not_depend_on_the_clock(long_steps):
    def loss(step):
        pause(step < long_steps)
        return model(data(step, rank() * (step < 50))).square().mean()

    def note_finding(step):
        found.append(bool(lazyreduce.summary(model).findings))

    model, found = mlp(4, 4), []
    with pausing() as pause:
        train(model, 130, loss, note_finding)
    assert found.index(True) == 123


@pytest.mark.parametrize("case", ["zeros", "constant", "one tensor", "few rows", "warm-up"])
@on_ranks(2)
def test_gradients_that_are_equal_by_nature_are_no_finding(case):
    model = nn.ParameterList([torch.ones(4), torch.ones(1 << 14, 4)])
    small, table = model

    def loss(step):
        own, common = data(rank(), step)[0], (step + 1) * (small.sum() + table.sum())
        return {
            "zeros": lambda: 0 * common,
            "constant": lambda: small.sum(),
            "one tensor": lambda: common + small @ own,
            "few rows": lambda: common + table[1] @ own,
            "warm-up": lambda: common + (step > 12) * small @ own,
        }[case]()

    with finding(model):
        train(model, 22, loss)


@pytest.mark.parametrize("case", ["twice", "a part again", "accumulation", "after overlap"])
@on_ranks(2)
def test_gradients_that_are_synced_already_are_no_finding(case):
    model = mlp(4, 8, 8, 4)
    run = Run(model=model) if case == "after overlap" else None
    with finding(model):
        for step in range(130 if case == "twice" else 24):
            if run:
                assert run.backward(lambda net, rank, step=step: net(data(rank, step)).sum())
            else:
                if case != "accumulation":
                    model.zero_grad()
                model(data(rank(), step)).square().mean().backward()
                lazyreduce.sync(model)
            lazyreduce.sync(model[0] if case == "a part again" else model)


@on_ranks(2)
def test_an_idle_rank_and_a_joined_one_cause_no_finding():
    model = Codebook()
    with finding(model), pausing() as pause:

        def loss(step, net=model):
            pause(1 - rank())
            return net(data(step, rank())).square().mean()

        train(model, 100, loss, weight=1 - rank())
        net = lazyreduce.DistributedDataParallel(model, broadcast_buffers=False)
        with net.join():
            for step in range(1 if rank() else 100):
                loss(step, net).backward()


# Buffers


class Codebook(nn.Module):
    def __init__(self, name="codes", persistent=True):
        super().__init__()
        self.layer, self.name = nn.Linear(4, 4), name
        self.register_buffer(name, torch.zeros(4), persistent)
        self.register_buffer("constant", torch.full((4,), 0.5))

    def forward(self, inputs):
        setattr(self, self.name, getattr(self, self.name).lerp(inputs.mean(0), 0.1))
        return self.layer(inputs)


@ways()
@on_ranks(2)
def test_a_buffer_that_each_rank_keeps_is_named(way):
    loop = Loop(model := Codebook(), way, **{"buffers": None} if way in ("class", "switch") else {})
    with finding(model, "covers them: codes. "):
        loop.run(22)


@pytest.mark.parametrize(
    "way, options",
    [
        ("class", {}),
        ("sync", {"buffers": "mean"}),
        ("sync", {"exclude": "1.codes"}),
        ("sync", {"verify": False}),
        ("optimizer", {"exclude": "1.*"}),
    ],
)
@on_ranks(2)
def test_a_buffer_that_is_synced_or_excluded_is_no_finding(way, options):
    loop = Loop(model := nn.Sequential(nn.Linear(4, 4), Codebook()), way, **options)
    with finding(model):
        loop.run(22)


@on_ranks(2)
def test_buffers_that_may_well_differ_are_no_finding():
    torch.manual_seed(rank())
    own, spectral = Codebook(), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    own.scale = nn.Parameter(torch.ones(()))
    parts = [Codebook(persistent=False), Codebook("running_mean"), nn.BatchNorm1d(4), spectral, own]
    model = nn.Sequential(*parts)
    lazyreduce.broadcast(model.parameters())
    model.register_buffer("calls", torch.tensor(rank()))
    model.register_buffer("tokens", torch.tensor([-1.0, 5.0]) * rank())
    with finding(model):
        train(model, 22, buffers=None, exclude=own.scale)


@pytest.mark.parametrize("way", ["mean", "broadcast", "the class"])
@on_ranks(2)
def test_a_buffer_that_the_program_syncs_between_steps_is_no_finding(way):
    net = model = Codebook()
    if way == "the class":
        net = lazyreduce.DistributedDataParallel(model)

    def after(step):
        if way == "mean":
            model.codes = lazyreduce.mean(model.codes)
        elif way == "broadcast":
            lazyreduce.broadcast(model)

    with finding(model):
        train(model, 22, lambda step: net(data(rank(), step)).sum(), after)


# A slow rank


@contextlib.contextmanager
def pausing():
    """Gives a function that works for some seconds, by a clock that nothing else moves."""
    now = [0.0]

    def pause(seconds):
        now[0] += seconds

    with (
        mock.patch.object(module, "perf_counter", lambda: now[0]),
        mock.patch.object(module.stopwatch, "worked", 0.0),  # Earlier tests' sum would round ours.
    ):
        module.stopwatch.start()
        yield pause
    module.stopwatch.start()


@ways("sync", "class")
@on_ranks(3)
def test_a_rank_that_the_others_wait_for_is_named_once(way):
    loop = Loop(model := nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), way)
    with pausing() as pause, finding(model, "waited for rank 1 "):
        for _ in range(101):
            pause(0.04 if rank() == 1 else 0.01)
            module.stopwatch.stop()  # The rest of the step passes inside a call.
            pause(0.01 if rank() == 1 else 0.04)
            loop.run(1)
    summary = lazyreduce.summary(model)
    assert summary.slowest_rank == 1
    assert (summary.sync_share, summary.wait_share) == pytest.approx((0.2, 0.6 * (rank() != 1)))


@on_ranks(2)
def test_time_in_any_call_is_no_work():
    model, copy = mlp(4, 4), lazyreduce._replicas.copy_values

    def slow_copy(*arguments):
        pause(rank())
        return copy(*arguments)

    with pausing() as pause, mock.patch("lazyreduce._replicas.copy_values", slow_copy):
        train(model, 20, after=lambda step: (pause(1), lazyreduce.broadcast(model)))
    summary = lazyreduce.summary(model)
    assert (summary.slowest_rank, summary.sync_share) == (None, rank() / 2)


@pytest.mark.parametrize(
    "case, slowest",
    [("checkpoints", None), ("in turns", None), ("a little", 0), ("briefly", 0), ("no verify", 0)],
)
@on_ranks(2)
def test_other_waits_are_no_finding(case, slowest):
    def seconds(step):
        return {
            "checkpoints": (0.001 + 5 * (step % 4 == 0), 0.001),
            "in turns": (0.1, 0.02) if step % 2 else (0.02, 0.1),
            "a little": (1, 0.7),
            "briefly": (0.008, 0.001),
            "no verify": (1, 0.1),
        }[case][rank()]

    model = mlp(4, 4)
    with pausing() as pause, finding(model):
        train(model, 101, after=lambda step: pause(seconds(step)), verify=case != "no verify")
    assert lazyreduce.summary(model).slowest_rank == slowest


# What it costs


@on_device
def test_on_a_device_findings_come_without_a_wait_and_queued_work_excuses_a_slow_host():
    model = Codebook().to(DEVICE)
    twin, batches = copy.deepcopy(model), [data(step).to(DEVICE) for step in range(90)]
    own = data(rank()).to(DEVICE)
    stream = type(torch.accelerator.current_stream())
    for net in (model, twin):
        train(net, 1, lambda step, net=net: net(batches[-1]).sum())
    with counting_syncs() as syncs:
        with finding(model, "the same gradients"):
            train(model, 70, lambda step: model(batches[step]).sum())
        with finding(twin, "codes"):
            train(twin, 190, lambda step: twin(own).sum())
    assert not syncs

    for is_idle in (False, True):
        net = mlp(4, 4).to(DEVICE)
        lazyreduce.broadcast(net)
        idleness = mock.patch.object(stream, "query", return_value=is_idle)
        with pausing() as pause, idleness, finding(net, *["rank 0"] * is_idle):
            train(net, 90, lambda _, net=net: net(own).sum(), lambda _: pause(rank() == 0))


@on_ranks(2, LAZYREDUCE_CHANNEL="group")
def test_a_probe_of_many_buffers_adds_no_round_trip():
    model = mlp(4, 4)
    for i in range(200):
        model.register_buffer(f"table{i}", data(i))
    train(model, 20)
    with mock.patch.object(_Hop, "_send", autospec=True, side_effect=_Hop._send) as sent:
        train(model, 140)
    assert sent.call_count == 140


def test_nothing_is_kept_of_a_parameter_that_has_left_the_model():
    model = nn.ParameterDict()
    for step in range(30):
        model.clear()
        model[f"added{step}"] = torch.zeros(1)
        lazyreduce.sync(model)
    assert list(lazyreduce._reducer.summary._predecessors[model]) == ["added29"]
