"""Uneven data under `join`: beside torch's class where that works, and else beside one process."""

import contextlib
import copy
import gc
import itertools
import warnings
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, from_all_ranks, inline_and_in_buckets, on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.nn.parallel.distributed import _BufferCommHookLocation as Location
from training import (
    adamw,
    assert_equal_on_all_ranks,
    assert_matches,
    counting_early_gradients,
    data,
    mlp,
)

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP


def squared(net, *key):
    return net(data(*key)).square().mean()


def with_statistics():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp(4, 2))


def own(values):
    return values[dist.get_rank()]


def beside_torch(program, **options):
    def run(wrap):
        torch.manual_seed(0)
        with warnings.catch_warnings():  # torch's Join changes the filters.
            return program(wrap)

    torch.testing.assert_close(run(partial(DDP, **options)), run(TorchDDP))


@pytest.mark.parametrize("counts", [(0, 9, 4), (7, 3, 3), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("divides", [True, False])
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(3)
def test_every_rank_sees_what_it_would_with_torch(overlap, divides, counts):
    def program(wrap):
        net, seen = wrap(with_statistics()), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        join = net.join(divide_by_initial_world_size=divides)
        for epoch in range(3):
            with join if epoch < 2 else contextlib.nullcontext():
                for step in range(own(counts) if epoch < 2 else 2):
                    with net.no_sync() if step % 3 == 1 else contextlib.nullcontext():
                        (loss := squared(net, dist.get_rank(), epoch, step)).backward()
                    if step % 3 != 1:
                        optimizer.step()
                        optimizer.zero_grad()
                    seen.append(loss.detach())
            seen.append(copy.deepcopy([net.state_dict(), [p.grad for p in net.parameters()]]))
            optimizer.zero_grad()
        return seen

    beside_torch(program, buffers="forward", overlap=overlap)


@pytest.mark.parametrize("divides", [True, False])
@on_ranks(2)
def test_a_joined_rank_runs_the_communication_hook(divides):
    def hook(calls, bucket):
        calls.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    calls, share = [], lambda _, active: 1 / (2 if divides else len(active))
    join = {"divide_by_initial_world_size": divides}
    beside_one_process(two_passes, (2, 5), share=share, join=join, hook=(calls, hook))
    assert calls == [0] * 10


class Experts(nn.ModuleList):
    def forward(self, inputs, choice):
        return self[choice](self[0](inputs)).square().mean()


def beside_one_process(
    passes, counts, *, share=None, before_step=None, join=None, hook=None, **options
):
    """`passes(net, rank, step)` yields losses. `share(rank, active)` is how much a rank counts."""
    model = Experts(nn.Linear(4, 4) for _ in range(4))
    twin, net, rank = copy.deepcopy(model), DDP(model, **options), dist.get_rank()
    if hook:
        net.register_comm_hook(*hook)
    share = share or (lambda rank, active: 1 / len(counts))
    for trained, steps in ((net, counts[rank]), (twin, max(counts))):
        optimizer = torch.optim.SGD(trained.parameters(), 0.1, weight_decay=0.1)
        with net.join(**join or {}) if trained is net else contextlib.nullcontext():
            for step in range(steps):
                if before_step:
                    before_step(model if trained is net else twin, step)
                optimizer.zero_grad(set_to_none=step % 4 != 3 or bool(before_step))
                active = [rank for rank, count in enumerate(counts) if step < count]
                for other in active if trained is twin else [rank]:
                    for loss in passes(trained, other, step):
                        factor = share(other, active) if trained is twin else 1
                        (factor * loss).backward(retain_graph=True)
                optimizer.step()
    assert_matches(model, twin)


def one_pass(net, rank, step):
    yield net(data(rank, step), 1 + (rank + step) % 2)


def two_passes(net, rank, step):
    yield (loss := net(data(rank, step), 1 + rank))
    yield loss.square()


def two_forwards(net, rank, step):
    yield net(data(rank, step), 1) + net(data(rank, step, 1), 2)
    yield net(data(rank, step, 2), 2)


def hidden_loss_in_eval_mode(net, rank, step):
    features = []
    with getattr(net, "module", net)[1].register_forward_hook(lambda *a: features.append(a[2])):
        net.eval()(data(rank, step), 1)
    yield features[0].square().mean()


def with_validation(net, rank, step):
    yield from one_pass(net, rank, step)
    if rank == 0:
        net(data(step), 3)


def with_work_of_one_rank(net, rank, step):
    if rank == 0 and step < 4 and isinstance(net, DDP):
        net.eval()(data(step), 3)
        with torch.no_grad():
            kept = [None if p.grad is None else p.grad.clone() for p in net.parameters()]
        net.module(data(step), 3).backward()
        for parameter, grad in zip(net.train().parameters(), kept):
            parameter.grad = grad
    yield from one_pass(net, rank, step)


LOOPS = [one_pass, two_passes, two_forwards, hidden_loss_in_eval_mode, with_validation]


@pytest.mark.parametrize("passes", LOOPS, ids=lambda passes: passes.__name__)
@pytest.mark.parametrize("overlap", [False, True])
@inline_and_in_buckets(2)
def test_any_loop_trains_as_one_process(overlap, passes):
    beside_one_process(passes, (9, 4), overlap=overlap)
    beside_one_process(
        passes,
        (0, 5),
        share=lambda _, active: 1 / len(active),
        join={"divide_by_initial_world_size": False},
        overlap=overlap,
    )


@on_ranks(3)
def test_a_backward_of_one_rank_alone_stays_its_own():
    beside_one_process(with_work_of_one_rank, (5, 4, 1))


@on_ranks(2)
def test_it_overlaps_until_a_rank_joins():
    with counting_early_gradients() as counter:
        beside_one_process(
            two_forwards, (7, 5), overlap=True, transport="collective", bucket_mb=1e-5
        )
    assert counter.call_count


@pytest.mark.parametrize("divides", [True, False])
@pytest.mark.parametrize("options", [{}, {"loss_reduction": "sum"}, {"divisor": 5}], ids=str)
@on_ranks(3)
def test_a_joined_rank_keeps_its_weight_or_loses_it(options, divides):
    def share(rank, active):
        total = options.get("divisor") or sum(r + 1 for r in (range(3) if divides else active))
        return (1 if "loss_reduction" in options else rank + 1) / total

    join, weight = {"divide_by_initial_world_size": divides}, dist.get_rank() + 1
    beside_one_process(one_pass, (2, 9, 5), share=share, join=join, weight=weight, **options)


@on_ranks(2)
def test_the_active_ranks_may_freeze_and_unfreeze():
    def before_step(model, step):
        model[0].requires_grad_(step < 4)
        model[1].requires_grad_(step >= 3)
        model[2].requires_grad_(step < 3)
        model[3].requires_grad_(False)

    def passes(net, rank, step):
        yield net(data(rank, step), 1 if step >= 3 else 2)

    beside_one_process(passes, (2, 6), before_step=before_step, unused="error")


@pytest.mark.parametrize("mode", ["broadcast", "mean"])
@on_ranks(3)
def test_buffers_after_backward_come_from_the_active_ranks(mode):
    rank, net = dist.get_rank(), DDP(with_statistics().eval(), buffers=mode)
    mean = net.module[1].running_mean
    with net.join():
        for step in range(own((1, 3, 3))):
            mean.fill_(rank)
            squared(net, rank, step).backward()
            assert mean[0] == {"broadcast": min(step, 1), "mean": 1.5 if step else 1}[mode]
    assert_equal_on_all_ranks(net.state_dict())


@pytest.mark.parametrize("location", list(Location))
@on_ranks(2)
def test_a_joined_rank_calls_the_buffer_hook(location):
    def count(calls, _):
        calls.append(torch.ones(1))
        return [dist.all_reduce(calls[-1], async_op=True).get_future()]

    net, calls = DDP(with_statistics()), []
    net._register_buffer_comm_hook(calls, count, location)
    with net.join():
        for step in range(own((1, 3))):
            squared(net, step).backward()
    assert calls == [2, 2, 2]


@on_ranks(2)
def test_the_drift_watch_is_silent_while_a_rank_has_joined_and_awake_afterwards():
    net = DDP(mlp(4, 4))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def train(steps):
        for step in range(steps):
            optimizer.zero_grad()
            squared(net, dist.get_rank(), step).backward()
            optimizer.step()

    for first in range(6):  # At each point of the watch's round.
        with net.join():
            train(own((first, 20)))
    train(20)
    net.module[0].bias.data += dist.get_rank()
    with pytest.raises(lazyreduce.MismatchError, match="drifted apart"):
        train(20)


@on_ranks(2)
def test_the_drift_from_a_scheduler_that_has_missed_steps_is_named():
    net = DDP(mlp(4, 4))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    with pytest.raises(lazyreduce.MismatchError, match="inside join"):
        for steps in (own((1, 3)), 20):
            with net.join():
                for step in range(steps):
                    optimizer.zero_grad()
                    squared(net, step).backward()
                    optimizer.step()
                    scheduler.step()


@pytest.mark.parametrize("order", ["model first", "optimizer first"])
@pytest.mark.parametrize("loop", ["accumulation", "closure"])
@on_ranks(3)
def test_a_joined_rank_steps_its_shard_of_a_zero_redundancy_optimizer(loop, order):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def train(net, optimizer, ranks_at):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in itertools.takewhile(ranks_at, itertools.count()):

            def closure(step=step):
                optimizer.zero_grad()
                for rank, micro in itertools.product(ranks_at(step), range(2)):
                    with contextlib.nullcontext() if micro or net is twin else net.no_sync():
                        (squared(net, rank, step, micro) / (3 if net is twin else 1)).backward()
                nn.utils.clip_grad_norm_(net.parameters(), 0.01)

            optimizer.step(closure) if loop == "closure" else (closure(), optimizer.step())
            schedule.step()

    counts, rank, model = (2, 6, 4), dist.get_rank(), mlp(4, 5, 6, 7)
    twin, net = copy.deepcopy(model), DDP(model)
    settings = adamw(twin.parameters()).defaults
    settings = {name: settings[name] for name in ("lr", "eps", "weight_decay")}
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
    with Join([net, zero] if order == "model first" else [zero, net]):
        train(net, zero, lambda step: [rank] * (step < counts[rank]))
    train(twin, adamw(twin.parameters()), lambda step: [r for r in range(3) if step < counts[r]])
    assert_matches(model, twin)
    assert zero.param_groups[0]["lr"] == pytest.approx(0.02 * 0.7 ** max(counts))


@pytest.mark.parametrize("number", [numpy.float32, torch.tensor], ids=["numpy", "tensor"])
@on_ranks(2)
def test_a_sharded_step_has_any_kind_of_learning_rate_and_leaves_nothing_behind(number):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def train(net, optimizer, ranks_at):
        for step in itertools.takewhile(ranks_at, itertools.count()):
            optimizer.param_groups[0]["lr"] = number(0.5 / (1 + step))
            for rank in ranks_at(step):
                (squared(net, rank, step) / (2 if net is twin else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    counts, rank, model = (1, 3), dist.get_rank(), mlp(4, 5, 6)
    twin, net = copy.deepcopy(model), DDP(model)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0)
    plain = torch.optim.SGD(twin.parameters())
    for _ in range(2):
        with Join([net, zero]):
            train(net, zero, lambda step: [rank] * (step < counts[rank]))
        train(twin, plain, lambda step: [r for r in range(2) if step < counts[r]])
        assert_matches(model, twin)
        assert all(parameter.grad is None for parameter in model.parameters())
        assert lazyreduce.last_report(net).total_weight == 2


@on_ranks(2)
def test_gradients_that_a_rank_has_zeroed_in_place_are_zero_after_the_join():
    net = DDP(mlp(4, 4))
    with net.join():
        for step in range(own((1, 2))):
            squared(net, step).backward()
        net.zero_grad(set_to_none=False)
    assert not any(parameter.grad.any() for parameter in net.parameters())


@on_ranks(2)
def test_two_models_of_one_shape_may_take_turns_in_any_order():
    def train(first, second, ranks_at):
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
        for step in itertools.takewhile(ranks_at, itertools.count()):
            optimizer.zero_grad()
            for rank in ranks_at(step):
                scale = 1 if isinstance(first, DDP) else 0.5
                (scale * squared(second if step % 2 else first, rank, step)).backward()
                (scale * second(first(data(rank))).square().mean()).backward()
            optimizer.step()

    models, rank = nn.ModuleList([mlp(4, 4), mlp(4, 4)]), dist.get_rank()
    twins, nets = copy.deepcopy(models), [DDP(model) for model in models]
    with Join([nets[0], torch.compile(nets[1], backend="eager")]):
        train(*nets, lambda step: [rank] * (step < 2 + 3 * rank))
    train(*twins, lambda step: [r for r in range(2) if step < 2 + 3 * r])
    assert_matches(models, twins)


class Counter(Joinable, JoinHook):
    """Counts all ranks' batches, by a collective that lazyreduce cannot see."""

    join_device = torch.device("cpu")
    join_process_group = property(lambda _: dist.group.WORLD)

    def __init__(self):
        super().__init__()
        self.total, self.was_last = 0, None

    def count(self):
        Join.notify_join_context(self)
        self.main_hook(1)

    def join_hook(self, **_):
        return self

    def main_hook(self, batches=0):
        dist.all_reduce(total := torch.full((3,), batches))
        self.total += total[0].item()

    def post_hook(self, is_last_joiner):
        self.was_last = is_last_joiner


@pytest.mark.parametrize("place", ["first", "last"])
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_other_joinables_are_served_once_for_each_forward(overlap, place):
    def program(wrap):
        net, other, counter = wrap(with_statistics()), TorchDDP(mlp(4, 4)), Counter()
        optimizer = torch.optim.SGD([*net.parameters(), *other.parameters()], 0.1)
        with Join([counter, net, other] if place == "first" else [net, other, counter]):
            for step in range(own((8, 3))):
                if place == "first":
                    counter.count()
                with net.no_sync() if step % 3 == 0 else contextlib.nullcontext():
                    squared(net, dist.get_rank(), step).backward()
                squared(other, dist.get_rank(), step).backward()
                if step % 3:
                    optimizer.step()
                    optimizer.zero_grad()
                if place == "last":
                    counter.count()
        assert (counter.total, counter.was_last) == (11, dist.get_rank() == 0)
        return net.state_dict(), other.state_dict()

    beside_torch(program, buffers="forward", overlap=overlap)


@on_ranks(2)
def test_beside_other_joinables_a_forward_needs_exactly_one_backward():
    net = DDP(mlp(4, 4))
    with pytest.raises(RuntimeError, match="exactly one backward"), Join([net, Counter()]):
        (loss := squared(net, 0)).backward(retain_graph=True)
        loss.backward()
    with (
        warnings.catch_warnings(),
        pytest.raises(RuntimeError, match="exactly one backward"),
        Join([net, Counter()]),
    ):
        if dist.get_rank() == 0:
            squared(net, 0)


@pytest.mark.parametrize("others", [[], [Counter]], ids=["alone", "beside another"])
@on_ranks(2)
def test_all_ranks_can_stop_before_the_first_forward_that_one_lacks(others):
    net, forwards = DDP(mlp(4, 4)), []
    net.module.register_forward_pre_hook(lambda *_: forwards.append(dist.barrier()))
    join = Join([net, *(kind() for kind in others)], throw_on_early_termination=True)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="exhausted"), join:
        for step in range(own((2, 4))):
            squared(net, step).backward()
    assert len(forwards) == 2
    squared(net, dist.get_rank()).backward()
    assert_equal_on_all_ranks(net.module[0].weight.grad)


@on_ranks(2)
def test_a_join_that_is_not_enabled_copies_nothing():
    net = DDP(mlp(4, 4))
    with net.join(enable=False):
        squared(net, dist.get_rank()).backward()
        net.module[0].bias.data += dist.get_rank()
    assert not torch.equal(*from_all_ranks(net.module[0].bias.detach()))


def test_one_process_needs_no_group_to_join():
    net = DDP(mlp(4, 4))
    with net.join():
        squared(net, 0).backward()
    assert net.module[0].weight.grad is not None
    with pytest.raises(NotImplementedError, match=r"model\.join"):
        net.join_hook()


@on_ranks(3)
def test_each_subgroup_joins_by_itself():
    rank, groups = dist.get_rank(), [dist.new_group([0]), dist.new_group([1, 2])]
    net = DDP(with_statistics(), process_group=groups[rank > 0], buffers="forward")
    with net.join():
        for step in range(own((1, 3, 2))):
            squared(net, rank, step).backward()
    assert net.module[1].num_batches_tracked == own((1, 3, 3))


@on_ranks(2)
def test_a_wrapped_optimizer_is_refused_once_it_matters():
    net = DDP(mlp(4, 4))
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(net.parameters(), 0.1))
    with pytest.raises(lazyreduce.MismatchError, match=r"(?s)step on rank 1.*lockstep"), net.join():
        for step in range(own((2, 3))):
            squared(net, dist.get_rank(), step).backward()
            optimizer.step()
    assert_equal_on_all_ranks(net.state_dict())
    with pytest.raises(TypeError, match=r"plain optimizer.*lockstep"):
        Join([net, optimizer])
    with pytest.raises(RuntimeError, match=r"plain optimizer.*lockstep"), Join([net, Counter()]):
        pass


@on_ranks(2)
def test_a_rank_without_batches_gets_the_state_of_its_optimizer_and_not_of_a_dropped_one():
    net = DDP(mlp(4, 4))
    gc.disable()
    try:
        dropped, optimizer = (adamw(net.parameters()) for _ in range(2))
        dropped.cycle = dropped
        del dropped
        with net.join():
            for step in range(own((0, 2))):
                optimizer.zero_grad()
                squared(net, 1, step).backward()
                optimizer.step()
    finally:
        gc.enable()
    assert len(optimizer.state) == 2
    assert_equal_on_all_ranks(optimizer.state_dict()["state"])


@on_ranks(2)
def test_active_ranks_that_disagree_and_nested_joins_raise_on_all_ranks():
    nets = [DDP(mlp(4, 4)), DDP(mlp(4, 4))]
    with pytest.raises(lazyreduce.MismatchError, match="different points"), Join(nets):
        squared(own(nets), 0).backward()
    with (
        pytest.raises(lazyreduce.MismatchError, match="use one Join"),
        nets[0].join(),
        nets[1].join(),
    ):
        if dist.get_rank() == 0:
            squared(nets[0], 0).backward()


wrappers = []


def wrap_a_model():
    wrappers.append(DDP(mlp(4, 4)))


def join_and_lose_rank_1():
    with pytest.raises(lazyreduce.PeerError, match="connection to rank 1"), wrappers[0].join():
        pass


def test_a_joined_rank_names_one_that_dies():
    with Ranks(2) as ranks:
        ranks.run(wrap_a_model)
        ranks.start(join_and_lose_rank_1, only=[0])
        ranks.processes[1].kill()
        ranks.results(only=[0])
