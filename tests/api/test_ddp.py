import copy
import dataclasses
import inspect
import pickle
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import from_all_ranks, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.utils.checkpoint import checkpoint
from training import (
    adamw,
    assert_equal_on_all_ranks,
    counting_reductions,
    data,
    mean_over_ranks,
    mlp,
)

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")


def assert_synced_once(module, loss, wrap=DDP, **backward):
    """`loss(model, inputs)` gives the gradients of one process, through a single sync."""
    twin, model = copy.deepcopy(module), wrap(module)
    inputs = {"inputs": list(module.parameters())} if backward.get("inputs") else {}
    with counting_reductions() as counter:
        loss(model, data(dist.get_rank()).requires_grad_()).backward(**inputs)
    assert counter.call_count == 1
    mean_over_ranks(lambda rank: loss(twin, data(rank).requires_grad_())).backward()
    grads = [parameter.grad for parameter in module.parameters()]
    torch.testing.assert_close(grads, [parameter.grad for parameter in twin.parameters()])
    assert_equal_on_all_ranks(grads)


def squared(model, inputs):
    return model(inputs).square().mean()


def reentrant(function, inputs):
    return checkpoint(function, inputs, use_reentrant=True)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = mlp(4, 4), mlp(4, 4)

    def forward(self, inputs):
        def outer(hidden):
            return self.shared(reentrant(self.shared, hidden))

        return reentrant(outer, reentrant(outer, self.first(inputs)))


@pytest.mark.parametrize(
    "where", ["inside", "around", "twice around", "inside and beside", "non-reentrant"]
)
@on_ranks(2)
def test_nested_checkpointing_syncs_once_at_the_end_of_the_outermost_pass(where):
    def loss(model, inputs):
        # A use before the checkpoint, whose gradient arrives after the inner pass has ended.
        inputs = inputs * next(model.parameters()).sum()
        forward = {
            "inside": model,
            "around": lambda x: reentrant(model, x),
            "twice around": lambda x: reentrant(lambda y: reentrant(model, y.tanh()), x),
            "inside and beside": lambda x: model(reentrant(model, reentrant(model, x))),
            "non-reentrant": lambda x: checkpoint(model, x, use_reentrant=False),
        }[where]
        return squared(forward, inputs)

    assert_synced_once(mlp(4, 4) if where == "non-reentrant" else Nested(), loss)


@on_ranks(2)
def test_the_next_backward_syncs_after_one_that_raised():
    def wrap(module):
        model, inputs = DDP(module), data(0).requires_grad_()
        inputs.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            squared(model, inputs).backward()
        model.zero_grad()
        return model

    assert_synced_once(Nested(), squared, wrap)


@on_ranks(2)
def test_autograd_grad_does_not_sync_but_backward_with_inputs_does():
    def penalty(model, inputs):
        output = model(inputs).sum()
        torch.autograd.grad(output, list(model.parameters()), retain_graph=True)
        return torch.autograd.grad(output, inputs, create_graph=True)[0].square().sum() + output

    assert_synced_once(mlp(4, 4), penalty)
    assert_synced_once(mlp(4, 4), squared, inputs=True)


@on_ranks(2)
def test_a_gradient_penalty_that_never_reaches_the_outputs_is_synced():
    def penalty(model, inputs):
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().sum()

    assert_synced_once(nn.Sequential(mlp(4, 4), nn.Linear(4, 1, bias=False)), penalty)


@dataclasses.dataclass(slots=True)
class Output:
    parts: dict


class Packaged(nn.Linear):
    def __init__(self, package):
        super().__init__(4, 4)
        self.package = package

    def forward(self, inputs):
        return self.package(self, super().forward(inputs[None]))


@pytest.mark.parametrize(
    "kind", ["dataclass", "distribution", "parameter", "view changed in place"]
)
@on_ranks(2)
def test_outputs_are_found_in_any_container(kind):
    package, unpack = {
        "dataclass": (lambda _, y: [Output({"y": (None, y)})], lambda out: out[0].parts["y"][1]),
        "distribution": (
            lambda _, y: torch.distributions.Normal(y, 1),
            lambda out: out.entropy() * out.mean,
        ),
        "parameter": (lambda module, _: module.bias, lambda out: out),
        "view changed in place": (lambda _, y: y[0], lambda out: out.mul_(2)),
    }[kind]
    module = Packaged(package)
    assert_synced_once(module, lambda model, x: (unpack(model(x)) * x).sum())
    assert not module.bias._backward_hooks


@pytest.mark.parametrize("where", ["inside", "outside"])
@on_ranks(2)
def test_it_works_with_torch_compile(where):
    def wrap(module):
        if where == "inside":
            return DDP(torch.compile(module, backend="aot_eager"))
        return torch.compile(DDP(module), backend="aot_eager")

    assert_synced_once(mlp(4, 4), squared, wrap)


@pytest.mark.parametrize("has_buffers", [False, True])
@on_ranks(2)
def test_one_graph_around_the_wrapper_is_refused_with_the_cure(has_buffers):
    module = nn.BatchNorm1d(4) if has_buffers else nn.Linear(4, 4)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="compile the model before you wrap it"):
        torch.compile(DDP(module), backend="eager", fullgraph=True)(data(0))


@pytest.mark.parametrize("options", [{}, {"divisor": 1}], ids=["mean", "divisor"])
@on_ranks(2)
def test_the_compiler_is_given_none_of_our_frames_in_backward(options):
    from torch._dynamo.convert_frame import input_codes

    net = DDP(mlp(4, 5, 6), **options)
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    torch.compiler.reset()
    for _ in range(2):
        net.zero_grad(set_to_none=False)
        backward(squared(net, data(dist.get_rank())))
    files = [Path(code().co_filename) for code in input_codes.seen if code()]
    assert files and not [f for f in files if Path(lazyreduce.__file__).parent in f.parents]
    assert_equal_on_all_ranks(net.module[0].weight.grad)


class WithOwnState(nn.Linear):
    def __getstate__(self):
        return vars(self).copy()  # As torch's recurrent layers do.


@pytest.mark.parametrize("kind", [nn.Linear, WithOwnState])
def test_the_module_of_an_armed_wrapper_can_be_copied_saved_and_compiled(kind):
    module, inputs = kind(4, 4), data(0)
    net = DDP(module)
    expected = net(inputs)
    assert b"lazyreduce" not in pickle.dumps(module)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        others = [copy.deepcopy(module)]
        if HAS_TORCHSCRIPT:
            others += [torch.jit.trace(module, inputs)]
            others += [torch.jit.script(module)] if kind is nn.Linear else []
    others.append(torch.compile(module, backend="eager", fullgraph=True))
    others.append(torch.compile(lambda x: module(x), backend="eager", fullgraph=True))
    for other in others:
        torch.testing.assert_close(other(inputs), expected)

    clone = kind.__new__(kind)  # As libraries for meta-learning make one.
    vars(clone).update(vars(module), _parameters={"weight": torch.eye(4), "bias": None})
    torch.testing.assert_close(clone(inputs), inputs)
    expected.sum().backward()
    assert "_compiled_call_impl" not in vars(module)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, inputs):
        return self.layer(inputs).tanh()


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no torch.jit.script")
@on_ranks(2)
def test_a_module_can_be_scripted_after_a_forward_that_had_no_backward():
    net = DDP(Potential())
    expected = net(data(0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        torch.testing.assert_close(torch.jit.script(net.module)(data(0)), expected)


@on_ranks(2)
def test_a_clone_of_the_wrapper_for_meta_learning_syncs_the_originals_gradients():
    def clone(module):
        parameters = {name: p.clone() for name, p in module._parameters.items()}
        children = {name: clone(child) for name, child in module._modules.items()}
        result = type(module).__new__(type(module))
        vars(result).update(vars(module), _parameters=parameters, _modules=children)
        return result

    twin = mlp(4, 4, 2)
    net = DDP(copy.deepcopy(twin))
    for _ in range(2):
        squared(clone(net), data(dist.get_rank())).backward()
        mean_over_ranks(lambda rank: squared(twin, data(rank))).backward()
        grads = [[p.grad for p in each.parameters()] for each in (net, twin)]
        torch.testing.assert_close(*grads)


@on_ranks(2)
def test_a_bucket_cap_of_zero_is_accepted_as_in_torch():
    net = DDP(mlp(4, 4), bucket_cap_mb=0)
    squared(net, data(dist.get_rank())).backward()
    assert_equal_on_all_ranks([parameter.grad for parameter in net.parameters()])


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no torch.jit.trace")
@on_ranks(2)
def test_one_rank_may_trace_the_wrapper():
    def wrap(module):
        net = DDP(module)
        if dist.get_rank() == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # TorchScript is deprecated.
                traced = torch.jit.trace(net, data(0))
            torch.testing.assert_close(traced(data(1)), module(data(1)))
        return net

    assert_synced_once(mlp(4, 4), squared, wrap)


@on_ranks(2)
def test_two_models_reached_in_different_orders_are_not_confused():
    rank, models = dist.get_rank(), [DDP(nn.Linear(4, 1, bias=False), verify=False) for _ in "ab"]
    order = [0, 1] if rank else [1, 0]
    sum((i + 1) * models[i](torch.ones(4)).sum() for i in order).backward()
    assert [model.module.weight.grad[0, 0] for model in models] == [1, 2]


@on_ranks(2)
def test_a_frozen_wrapped_teacher_is_broadcast_and_never_syncs():
    torch.manual_seed(dist.get_rank())
    teacher = DDP(mlp(4, 4).requires_grad_(False))
    assert_equal_on_all_ranks(teacher.state_dict())
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_synced_once(mlp(4, 4), lambda m, x: (m(x) - teacher(x)).square().mean())


def train_static(wrapper, **arguments):
    torch.manual_seed(dist.get_rank())
    model = wrapper(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp(4, 2)), **arguments)
    optimizer = adamw(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        with model.no_sync():
            squared(model, data(dist.get_rank(), step, 0)).backward()
        squared(model, data(dist.get_rank(), step, 1)).backward()
        optimizer.step()
    return model, optimizer


@on_ranks(2)
def test_a_static_model_ends_as_with_torch_ddp_and_each_loads_the_others_checkpoint():
    flags = {"find_unused_parameters": False, "gradient_as_bucket_view": True, "bucket_cap_mb": 1}
    (ours, _), (theirs, _) = train_static(DDP, **flags), train_static(TorchDDP, **flags)
    assert isinstance(ours, TorchDDP)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("writer", ["torch", "lazyreduce"])
@on_ranks(2)
def test_distributed_checkpoints_pass_between_the_two_classes(writer):
    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    saving, loading = (TorchDDP, DDP) if writer == "torch" else (DDP, TorchDDP)
    trained, trained_optimizer = train_static(saving)
    model = loading(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp(4, 2)))
    optimizer = adamw(model.parameters())
    with tempfile.TemporaryDirectory() as own_folder:
        folder, loaded = from_all_ranks(own_folder)[0], state(model, optimizer)
        dcp.save(state(trained, trained_optimizer), checkpoint_id=folder)
        dcp.load(loaded, checkpoint_id=folder)
        dist.barrier()
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    torch.testing.assert_close(list(model.parameters()), list(trained.parameters()))
    torch.testing.assert_close(
        optimizer.state_dict()["state"], trained_optimizer.state_dict()["state"]
    )
    # torch 2.6 keeps the wrappers in a cache, for which a later `patch` would come too late.
    getattr(dcp.state_dict._get_fqns, "cache_clear", lambda: None)()


@on_ranks(2)
def test_arguments_that_keep_things_local_are_honoured():
    rank = dist.get_rank()

    def build():
        torch.manual_seed(rank)
        module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        module[1].running_mean.fill_(rank)
        return module

    def differs(tensor):
        return not torch.equal(*from_all_ranks(tensor.detach()))

    assert differs(DDP(build(), init_sync=False).module[0].weight)
    assert differs(DDP(build(), broadcast_buffers=False).module[1].running_mean)
    model = DDP(build(), forward_sync_buffers=False)
    assert not differs(model.module[1].running_mean)
    squared(model, data(rank)).backward()
    assert differs(model.module[1].running_mean)

    module = build()
    TorchDDP._set_params_and_buffers_to_ignore_for_model(module, ["0.weight"])
    model = DDP(module)
    squared(model, data(rank)).backward()
    assert differs(module[0].weight) and differs(module[0].weight.grad)
    assert not differs(module[1].weight.grad)
    model.require_backward_grad_sync = False
    squared(model, data(rank)).backward()
    assert differs(module[1].weight.grad)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "device mesh"])
@on_ranks(2)
def test_a_copy_of_the_wrapper_and_one_on_a_mesh_sync_their_own_module(how):
    if how == "device mesh":
        model = DDP(mlp(4, 4), device_mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    else:
        model = DDP(mlp(4, 4), process_group=dist.group.WORLD)
        model = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    squared(model, data(dist.get_rank())).backward()
    assert_equal_on_all_ranks([parameter.grad for parameter in model.parameters()])


def test_what_cannot_be_honoured_raises_and_names_the_alternative():
    model = DDP(mlp(4, 4))
    with pytest.raises(NotImplementedError, match="autocast"):
        DDP(model.module, mixed_precision=object())
    with pytest.raises(ValueError, match="Pass None"):
        DDP(model.module, device_ids=[0])
    model.finalize_backward()
    loss = squared(model, data(0))
    loss.register_hook(lambda _: model.finalize_backward())
    with pytest.raises(NotImplementedError, match="finalize_backward after"):
        loss.backward()


def test_every_argument_of_torch_ddp_is_accounted_for():
    ours, theirs = (list(inspect.signature(c.__init__).parameters) for c in (DDP, TorchDDP))
    assert set(theirs) <= set(ours)
    if theirs[6] == "init_sync":
        assert ours[: len(theirs)] == theirs
    with pytest.raises(TypeError, match="Pass process_group by keyword"):
        DDP(mlp(4, 4), None, None, 0, True, object())  # Its place in torch 2.6.
