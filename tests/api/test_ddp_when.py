"""When the class syncs: wherever torch's does, and never on one rank alone."""

import copy
import gc
import threading
import types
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
    net = DDP(model, overlap=overlap, transport="collective", bucket_mb=1e-5)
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
    with counting_reductions() as counter:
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


@pytest.mark.parametrize("hooked", ["before wrapping", "after wrapping", "after some steps"])
@on_ranks(2)
def test_so_is_a_hook_that_uses_up_a_gradient(hooked):
    model = Model()
    net = DDP(model) if hooked != "before wrapping" else None
    for _ in range(3 * (hooked == "after some steps")):
        net(data(0)).backward()
    model.body[0].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    net = net or DDP(model)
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


@pytest.mark.parametrize("options", [{}, {"divisor": 1}], ids=["mean", "divisor"])
@pytest.mark.parametrize("last", ["step", "forward", "forward that keeps its loss", "join"])
@on_ranks(2)
def test_a_dropped_wrapper_and_its_model_are_freed_without_a_collection(last, options):
    def use():
        net = DDP(Model(), **options)
        with net.join(enable=last == "join"):
            net(data(0)).backward()
        if last.startswith("forward"):
            net(data(0), "stored" if "keeps" in last else "returned")
        return [weakref.ref(part) for part in (net, net.module, *net.parameters())]

    use()  # What torch imports at first use may keep the frames of that call.
    gc.disable()
    try:
        assert [watcher() for watcher in use()] == [None] * 6
    finally:
        gc.enable()


class WithAuxiliaryLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.body = nn.Parameter(torch.zeros(4)), mlp(4, 8, 4)

    def forward(self, inputs):
        hidden = self.body(inputs)
        self.auxiliary = hidden.square().mean()
        return hidden.softmax(-1)


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def frozen_forward(net):
    net.requires_grad_(False)(data(0))
    net.requires_grad_(True)


def forward_in_no_sync(net):
    with net.no_sync():
        net(data(0))


# None of these may put the next pass in doubt.
BETWEEN_FORWARD_AND_BACKWARD = {
    "nothing": lambda net: None,
    "inference": torch.no_grad()(lambda net: (net(data(0)), net.module(data(0)))),
    "frozen forward": frozen_forward,
    ".module in a thread": lambda net: in_a_thread(lambda: net.module(data(0))),
    "no_sync in a thread": lambda net: in_a_thread(lambda: forward_in_no_sync(net)),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("between", BETWEEN_FORWARD_AND_BACKWARD)
@pytest.mark.parametrize("way", ["plain", "overlap", "join"])
@on_ranks(2)
def test_a_rank_with_only_a_stored_loss_syncs_with_ranks_that_use_the_outputs(
    way, between, training
):
    def loss(net, inputs, step):
        output, auxiliary = net(inputs), getattr(net, "module", net).auxiliary
        if isinstance(net, DDP):
            BETWEEN_FORWARD_AND_BACKWARD[between](net)
        return auxiliary + output[:, 0].mean() if inputs[0, 0] > 0 else auxiliary

    model = WithAuxiliaryLoss().train(training)
    twin = copy.deepcopy(model)
    net = DDP(model, overlap=way == "overlap", transport="collective", bucket_mb=1e-5)
    with net.join(enable=way == "join"):
        train(net, loss, [dist.get_rank()])
    train(twin, loss, [0, 1])
    assert_matches(model, twin)


@pytest.mark.parametrize("way", ["plain", "join", "compiled in place", "compiled"])
@on_ranks(2)
def test_a_lone_pass_through_the_module_is_not_paired_with_the_others_stored_loss(way):
    def alone(step):
        if dist.get_rank() == 0:
            kept.append(net(data(step)))  # Whether this graph is alive has no say.
            net.module(data(step)).backward()

    def loss(net, inputs, _):
        net(inputs, "stored")
        return (twin if net is twin else model).stored

    model, kept = Model(), []
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    if way == "compiled in place":
        model.compile(backend="eager")
    net = DDP(torch.compile(model, backend="eager") if way == "compiled" else model)
    with net.join(enable=way == "join"):
        train(net, loss, [dist.get_rank()], alone)
    train(twin, loss, [0, 1])
    assert_matches(model, twin)


@on_ranks(2)
def test_the_other_ranks_are_asked_only_in_doubt():
    net = DDP(Model())
    with mock.patch("lazyreduce._ddp.syncer.meet", return_value=True) as asking:
        LOSSES["stored"](net, data(0)).backward()
        assert not asking.called
        net(data(0))
        net.module(data(0)).backward()
        assert asking.call_count == 1


@pytest.mark.parametrize("frozen", ["before the forward", "after the forward"])
@on_ranks(2)
def test_a_pass_through_a_frozen_model_does_not_sync_its_old_gradients(frozen):
    net = DDP(Model())
    net(data(0)).backward()
    old = net.module.body[0].weight.grad.clone()
    with counting_reductions() as counter:
        for _ in range(1 + dist.get_rank()):  # As in an attack that stops early.
            loss = net.requires_grad_(frozen == "after the forward")(data(0).requires_grad_())
            net.requires_grad_(False)
            loss.backward()
    assert counter.call_count == 0 and torch.equal(net.module.body[0].weight.grad, old)
    net.requires_grad_(True)(data(dist.get_rank())).backward()
    assert_equal_on_all_ranks(net.module.body[0].weight.grad)


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_a_forward_in_another_thread_leaves_the_running_pass_its_one_sync(overlap, with_gradients):
    def act():
        with torch.set_grad_enabled(with_gradients):
            net(data(0))

    model = Model()
    twin, net = (
        copy.deepcopy(model),
        DDP(model, overlap=overlap, transport="collective", bucket_mb=1e-5),
    )
    if dist.get_rank() == 0:
        model.body[0].weight.register_hook(lambda _: in_a_thread(act))
    train(net, lambda net, inputs, _: net(inputs), [dist.get_rank()])
    train(twin, lambda net, inputs, _: net(inputs), [0, 1])
    assert_matches(model, twin)


@on_ranks(2)
def test_a_pass_syncs_after_one_whose_traceback_holds_our_frames():
    net = DDP(Model())
    with (
        mock.patch.object(net._syncer, "begin", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError) as kept,
    ):
        net(data(0)).backward()
    net(data(dist.get_rank())).backward()
    assert kept.traceback
    assert_equal_on_all_ranks(net.module.body[0].weight.grad)


@on_ranks(2)
def test_a_stored_loss_syncs_after_a_pass_through_the_outputs_has_raised():
    net = DDP(WithAuxiliaryLoss())
    net(data(0)).sum().backward()
    output = net(data(dist.get_rank()))
    output.grad_fn.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward(retain_graph=True)
    net.module.auxiliary.backward()
    assert_equal_on_all_ranks(net.module.body[0].weight.grad)


@on_ranks(2)
def test_a_custom_function_may_give_a_parameter_no_gradient():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda _, x, scale: x * scale)
        backward = staticmethod(lambda _, gradient: (gradient, None))

    class Scaled(nn.Linear):
        def forward(self, inputs):
            return StraightThrough.apply(inputs @ self.weight, self.bias).sum()

    net = DDP(Scaled(4, 4))
    net(data(dist.get_rank())).backward()
    assert net.module.bias.grad is None
    assert_equal_on_all_ranks(net.module.weight.grad)


class WithExtra(nn.Linear):
    def forward(self, inputs, extra):
        return super().forward(inputs), extra


def test_a_returned_input_is_not_kept_and_gets_one_hook():
    net, inputs = DDP(WithExtra(4, 4)), data(0).requires_grad_()
    for _ in range(3):
        net(inputs, inputs)
    assert len(inputs._post_accumulate_grad_hooks) == 1
    watcher = weakref.ref(inputs.untyped_storage())
    del inputs
    assert watcher() is None


def test_a_data_set_that_the_outputs_refer_to_is_not_searched():
    class Samples(list):
        def __iter__(self):
            raise AssertionError("the data set was searched")

    batch = types.SimpleNamespace(dataset=Samples([1]))
    DDP(WithExtra(4, 4))(data(0), {"batch": batch})[0].sum().backward()


@on_ranks(2)
def test_a_second_pass_through_a_nested_distribution_syncs():
    class Policy(nn.Linear):
        def forward(self, inputs):
            kinds = torch.distributions
            normal = kinds.Independent(kinds.Normal(super().forward(inputs), 1), 1)
            return kinds.TransformedDistribution(normal, [])

    net = DDP(Policy(4, 4))
    policy = net(data(dist.get_rank()))
    for seed in range(2):
        policy.log_prob(data(seed)).sum().backward(retain_graph=True)
    assert_equal_on_all_ranks(net.module.weight.grad)
