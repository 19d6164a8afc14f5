"""A step on gradients that no sync has seen raises at once, and right programs do not."""

import copy

import pytest
import torch
import torch.distributed as dist
from loops import Loop, drift_warnings, ways
from ranks import Ranks, on_ranks
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from training import adamw, assert_matches, data, mean_over_ranks, mlp

import lazyreduce


class ThroughData(torch.optim.Optimizer):
    """As older optimizers do, it moves no version. It also clears the gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None


class Accumulating(torch.optim.SGD):
    """Moves the weights only in every third step."""

    calls = 0

    def step(self, closure=None):
        loss = closure() if closure else None
        self.calls += 1
        if self.calls % 3 == 0:
            super().step()
        return loss


OPTIMIZERS = {
    "AdamW": adamw,
    "fused": lambda parameters: adamw(parameters, fused=True),
    "through .data": ThroughData,
}


def refused():
    return pytest.raises(lazyreduce.MismatchError, match=r"no sync has seen.*: 0\.weight")


def backward(net, *key):
    net(data(dist.get_rank(), *key)).square().mean().backward()


@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@ways("sync", "overlap", "class", "switch", "adapter")
@on_ranks(2)
def test_the_very_step_raises(way, kind, earlier_steps):
    model = mlp(4, 4)
    loop = Loop(model, way, OPTIMIZERS[kind](model.parameters()))
    loop.run(earlier_steps)
    model.zero_grad(set_to_none=earlier_steps == 0)
    backward(model)
    with refused():
        loop.optimizer.step()


@pytest.mark.parametrize("init_sync", [True, False])
@on_ranks(2)
def test_a_step_after_no_sync_raises(init_sync):
    net = lazyreduce.DistributedDataParallel(mlp(4, 4), init_sync=init_sync)
    with net.no_sync():
        backward(net)
    with refused():
        adamw(net.parameters()).step()


@on_ranks(2)
def test_a_closure_that_does_not_sync_raises():
    lazyreduce.broadcast(model := mlp(4, 4))
    with refused():
        adamw(model.parameters()).step(lambda: backward(model))


@on_ranks(2)
def test_so_does_the_only_step_of_a_later_optimizer():
    Loop(model := mlp(4, 4), "sync").run(2)

    def closure():
        model.zero_grad()
        (loss := model(data(dist.get_rank())).sum()).backward()
        return loss

    with refused():
        torch.optim.LBFGS(model.parameters(), max_iter=2).step(closure)


@on_ranks(2)
def test_it_names_the_part_that_the_sync_was_not_given():
    lazyreduce.broadcast(model := mlp(4, 4, 4))
    backward(model)
    lazyreduce.sync(model[2])
    with refused() as caught:
        adamw(model.parameters()).step()
    assert "2.weight" not in str(caught.value)


@pytest.mark.parametrize(("verify", "warnings"), [("warn", 1), (False, 0)])
@on_ranks(2)
def test_broadcast_takes_verify(verify, warnings):
    lazyreduce.broadcast(model := mlp(4, 4), verify=verify)
    optimizer = adamw(model.parameters())
    with drift_warnings() as messages:
        for step in range(3):
            backward(model, step)
            optimizer.step()
    assert len(messages) == warnings


def two_steps(model, net, optimizer, evaluate):
    model.zero_grad()
    evaluate()
    optimizer.step()
    optimizer.step()


def with_a_closure(model, net, optimizer, evaluate):
    optimizer.step(lambda: (model.zero_grad(), evaluate())[1])


def with_a_hook_that_syncs(model, net, optimizer, evaluate):
    model.zero_grad()
    with optimizer.register_step_pre_hook(lambda *_: evaluate()):
        optimizer.step()


def with_a_blank_step(model, net, optimizer, evaluate):
    model.zero_grad()
    if not optimizer.state:
        assert get_optimizer_state_dict(net, optimizer)["state"]
    evaluate()
    optimizer.step()


def with_a_step_on_zeros(model, net, optimizer, evaluate):
    evaluate()
    optimizer.step()
    model.zero_grad(set_to_none=False)
    optimizer.step()


def with_a_broadcast_before_the_step(model, net, optimizer, evaluate):
    model.zero_grad()
    evaluate()
    if lazyreduce.last_report(model):  # Not the twin.
        lazyreduce.broadcast(model)
    optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        two_steps,
        with_a_closure,
        with_a_hook_that_syncs,
        with_a_blank_step,
        with_a_step_on_zeros,
        with_a_broadcast_before_the_step,
    ],
)
@ways("sync", "class")
@on_ranks(2)
def test_right_programs_train_as_one_process(way, program):
    twin = copy.deepcopy(model := mlp(4, 4))
    loop, plain = Loop(model, way, adamw(model.parameters())), adamw(twin.parameters())

    def alone():
        mean_over_ranks(lambda rank: twin(data(rank, 0)).square().mean()).backward()

    for _ in range(8):
        program(model, loop.net, loop.optimizer, lambda: loop.backward(loop.loss()))
        program(twin, twin, plain, alone)
    assert_matches(model, twin)


@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("syncs", [True, False])
@on_ranks(2)
def test_an_optimizer_that_accumulates_needs_a_sync_only_before_it_moves(syncs, has_closure):
    lazyreduce.broadcast(model := mlp(4, 4))
    optimizer = Accumulating(model.parameters(), 0.1)

    def step():
        def evaluate():
            if optimizer.calls % 3 == 0:
                optimizer.zero_grad()
            backward(model, optimizer.calls)
            if syncs and optimizer.calls % 3 == 2:
                lazyreduce.sync(model)

        optimizer.step(evaluate) if has_closure else (evaluate(), optimizer.step())

    for _ in range(20 if syncs else 2):
        step()
    if syncs:
        lazyreduce.check_replicas(model)
    else:
        with refused():
            step()


def train_alone_after_the_job():
    loop = Loop(mlp(4, 4), "class")
    loop.run(2)
    kept = dist.group.WORLD
    dist.barrier()
    dist.destroy_process_group()
    before = loop.model[0].bias.clone()
    loop.model(data(0)).sum().backward()
    loop.optimizer.step()
    return kept is not None and not torch.equal(loop.model[0].bias, before)


def test_a_rank_may_train_alone_once_the_group_is_destroyed():
    with Ranks(2) as ranks:
        assert all(ranks.run(train_alone_after_the_job))
