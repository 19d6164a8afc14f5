"""When the class syncs: wherever torch's does, and never on one rank alone."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from training import (
    Sharpness,
    assert_equal_on_all_ranks,
    assert_matches,
    counting_reductions,
    data,
    leaves,
    mean_over_ranks,
    mlp,
)

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP


class Opaque:
    __slots__ = ("get",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(4, 8, 4)

    def forward(self, inputs, how="returned"):
        if how == "empty batch":
            return torch.zeros((), requires_grad=True)
        loss = self.body(inputs).square().mean()
        if how == "stored":
            self.stored = loss
            return loss.item()
        if how == "opaque":
            (box := Opaque()).get = lambda: loss
            return box
        return loss


def functional(net, inputs):
    clones = {name: p.clone() for name, p in net.named_parameters()}
    return torch.func.functional_call(net, clones, (inputs, "opaque")).get()


def on_a_feature(net, inputs):
    features = []
    body = getattr(net, "module", net).body
    with body[1].register_forward_hook(lambda *args: features.append(args[2])):
        net(inputs)
    return features[0].square().mean()


LOSSES = {
    "hooked feature": on_a_feature,
    "stored": lambda net, x: (net(x, "stored"), getattr(net, "module", net).stored)[1],
    "opaque object": lambda net, x: net(x, "opaque").get(),
    "vmap": lambda net, x: torch.vmap(net)(x).mean(),
    "func.grad": lambda net, x: torch.func.grad(net)(x).square().sum(),
    "func.jacfwd": lambda net, x: torch.func.jacfwd(net)(x).square().sum(),
    "functional_call": functional,
    "empty batch": lambda net, x: net(x, "empty batch" if x[0, 0] > 0 else "returned"),
}


def train(net, loss, ranks, before_step=lambda step: None):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    for step in range(24):
        before_step(step)
        optimizer.zero_grad()
        for rank in ranks:
            (loss(net, data(rank, step), step) / len(ranks)).backward()
        optimizer.step()


@pytest.mark.parametrize("from_step", [0, 20])
@pytest.mark.parametrize("kind", LOSSES)
@on_ranks(2)
def test_a_loss_from_anywhere_is_synced_at_any_step(kind, from_step):
    def loss(net, inputs, step):
        return LOSSES[kind](net, inputs) if step >= from_step else net(inputs)

    model = Model()
    twin = copy.deepcopy(model)
    train(DDP(model), loss, [dist.get_rank()])
    train(twin, loss, [0, 1])
    assert_matches(model, twin)


@on_ranks(2)
def test_a_parameter_that_is_unfrozen_or_converted_later_can_start_a_sync():
    model = Model()
    model.body[0].requires_grad_(False)
    net = DDP(model)
    for change in (model.requires_grad_, model.double, model.float):
        change().zero_grad()
        on_a_feature(net, data(dist.get_rank()).to(model.body[0].weight)).backward()
        assert_equal_on_all_ranks(model.body[0].weight.grad)


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_a_stored_loss_is_synced_whichever_expert_a_rank_uses(overlap):
    class Experts(nn.ModuleList):
        def forward(self, inputs):
            self.stored = self[-1](self[dist.get_rank()](inputs)).sum()

    model = Experts(nn.Linear(4, 4) for _ in range(3))
    net = DDP(model, overlap=overlap, transport="collective")
    for step in range(4):
        model.zero_grad()
        net(data(dist.get_rank(), step))
        model.stored.backward()
        assert_equal_on_all_ranks([parameter.grad for parameter in model.parameters()])


@pytest.mark.parametrize("loss_from", ["inputs=", "stored"])
@on_ranks(2)
def test_a_new_parameter_can_start_a_sync_by_itself(loss_from):
    model = Model()
    net = DDP(model)
    net(data(0)).backward()
    model.body[2] = head = nn.Linear(8, 4)
    lazyreduce.broadcast(head)
    if loss_from == "inputs=":
        net(data(dist.get_rank())).backward(inputs=list(head.parameters()))
    else:
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0].detach()):
            LOSSES["stored"](net, data(dist.get_rank())).backward()
    assert_equal_on_all_ranks(head.weight.grad)


@pytest.mark.parametrize("order", ["penalty first", "penalty last"])
@on_ranks(2)
def test_a_penalty_is_synced_whenever_its_backward_comes(order):
    def losses(net, rank):
        inputs = data(rank).requires_grad_()
        (slope,) = torch.autograd.grad(net(inputs).sum(), inputs, create_graph=True)
        both = [slope.square().sum(), net(data(rank, 1)).square().sum()]
        return both if order == "penalty first" else both[::-1]

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    twin = copy.deepcopy(model)
    for loss in losses(DDP(model), dist.get_rank()):
        loss.backward()
    mean_over_ranks(lambda rank: sum(losses(twin, rank))).backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    "work", ["forward", "forward without gradients", "backward of .module", "both"]
)
@on_ranks(2)
def test_one_rank_may_work_alone_between_steps(work, accumulates):
    def alone(step):
        if dist.get_rank() == 0 and work != "backward of .module":
            with torch.set_grad_enabled(work != "forward without gradients"):
                net(data(step))
        if dist.get_rank() == 0 and work in ("backward of .module", "both"):
            model(data(step)).backward()
        if work != "both":  # Then rank 0 waits to learn whether the others sync too.
            dist.barrier()

    def loss(net, inputs, step):
        if accumulates and isinstance(net, DDP):
            with net.no_sync():
                net(-inputs).backward()
            if work != "both":
                dist.all_reduce(torch.ones(1))  # As for logging.
        return net(inputs) + (net(-inputs) if accumulates and net is twin else 0)

    model = Model()
    twin, net = copy.deepcopy(model), DDP(model)
    # While the heartbeat looks at this thread's frames, it keeps an earlier graph alive.
    heartbeat = mock.patch("lazyreduce._comm.heartbeat._blocking_call", return_value=None)
    with heartbeat, counting_reductions() as counter:
        train(net, loss, [dist.get_rank()], alone)
    assert counter.call_count == 24
    train(twin, loss, [0, 1])
    assert_matches(model, twin)


@pytest.mark.parametrize("start", ["broadcast", "checkpoint", "no init_sync"])
@on_ranks(2)
def test_weights_may_differ_on_purpose_within_a_step(start):
    def run(wrap):
        torch.manual_seed(0)
        skips = start == "no init_sync" and wrap is DDP  # torch 2.6 lacks the argument.
        net = wrap(Model(), **({"init_sync": False} if skips else {}))
        if start == "checkpoint":
            net.module.load_state_dict(Model().state_dict())
        optimizer = Sharpness(net.parameters())
        for step in range(12):
            with net.no_sync():
                net(data(dist.get_rank(), step)).backward()
            optimizer.first_step()
            for micro_batch in range(5):
                net(data(dist.get_rank(), step, micro_batch)).backward()
            optimizer.second_step()
        return leaves(net)

    torch.testing.assert_close(run(DDP), run(TorchDDP))


@pytest.mark.parametrize("zeroing", ["to None", "in place"])
@on_ranks(2)
def test_a_step_inside_backward_is_refused(zeroing):
    net = DDP(Model())
    for parameter in net.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)

        def step(_, optimizer=optimizer):
            optimizer.step()
            optimizer.zero_grad(set_to_none=zeroing == "to None")

        parameter.register_post_accumulate_grad_hook(step)
    with pytest.raises(RuntimeError, match=r"body\.2\.bias.\n.*inside backward.*wrap_optimizer"):
        net(data(dist.get_rank())).backward()


@on_ranks(2)
def test_so_is_a_hook_that_uses_up_a_gradient():
    net = DDP(Model())
    net.module.body[0].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with pytest.raises(RuntimeError, match=r"inside backward.*wrap_optimizer.*body\.0\.weight"):
        net(data(dist.get_rank())).backward()


@on_ranks(2)
def test_excluded_parameters_may_be_stepped_inside_backward():
    model = Model()
    model.body[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    DDP(model, exclude="body.2.bias")(data(dist.get_rank())).backward()
    assert_equal_on_all_ranks(model.body[0].weight.grad)


def compiled_pass(net):
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True, optimize_ddp="python_reducer"):
        passes = torch.compile(lambda x: net(x).backward(), backend="aot_eager")
        passes(data(dist.get_rank()))


@on_ranks(2)
def test_compiled_autograd_is_refused_and_works_with_sync():
    model = Model()
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"compiled autograd.*lazyreduce\.sync"):
        compiled_pass(DDP(Model()))
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters(), 1))
    compiled_pass(model)
    lazyreduce.sync(model)
    compiled_pass(model)
    optimizer.step()
    (2 * mean_over_ranks(lambda rank: twin(data(rank)))).backward()
    torch.testing.assert_close(model.body[0].weight.grad, twin.body[0].weight.grad)


@pytest.mark.parametrize("options", [{}, {"divisor": 1}], ids=["mean", "divisor"])
@pytest.mark.parametrize(
    "last", ["step", "own hook", "forward that keeps its loss", "backward that raised"]
)
@on_ranks(2)
def test_a_deleted_model_is_freed(last, options):
    model = Model()
    net, inputs = DDP(model, exclude=model.body[2], **options), data(0).requires_grad_()
    net(inputs).backward()
    net.zero_grad()
    if last == "forward that keeps its loss":
        net(inputs, "stored")
    elif last == "own hook":
        model.body[0].bias.register_hook(lambda _, cycle=net: None)
    elif last == "backward that raised":
        inputs.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            net(inputs).backward()
        inputs.detach().requires_grad_().sum().backward()  # Until then torch's queue holds nodes.
    watchers = [weakref.ref(part) for part in (model, *model.parameters())]
    del net, model
    gc.collect(), gc.collect()
    assert [watcher() for watcher in watchers] == [None] * 5
