"""DDP's communication hooks, on the class."""

import copy

import pytest
import torch
import torch.distributed as dist
from faulty import new_ranks
from ranks import from_all_ranks, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as default
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from training import assert_equal_on_all_ranks, data, leaves, mean_over_ranks, mlp

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP

TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def power_sgd():
    return power.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=0.5)


def hooked(model, state=None, hook=default.allreduce_hook, wrap=DDP, **options):
    net = wrap(model, **options)
    # torch's class refuses bf16 on Gloo by the hook's name.
    net.register_comm_hook(state, lambda state, bucket: hook(state, bucket))
    return net


def train(net, steps=5):
    optimizer = torch.optim.SGD(net.parameters(), 0.3)
    for step in range(steps):
        optimizer.zero_grad()
        net(data(step, dist.get_rank())).square().mean().backward()
        optimizer.step()
    return leaves(net)


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def done(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


HOOKS = {
    "all-reduce": lambda: (None, default.allreduce_hook),
    "fp16": lambda: (None, default.fp16_compress_hook),
    "bf16": lambda: (None, default.bf16_compress_hook),
    "PowerSGD": lambda: (power_sgd(), power.powerSGD_hook),
    "PowerSGD in fp16": lambda: (power_sgd(), default.fp16_compress_wrapper(power.powerSGD_hook)),
    "post-local SGD": lambda: (
        local.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False),
        local.post_localSGD_hook,
    ),
}


@pytest.mark.parametrize("name", HOOKS)
@on_ranks(2)
def test_torchs_hooks_train_as_under_torchs_class(name):
    model = mlp(4, 16, 4)
    results = [
        train(hooked(copy.deepcopy(model), *HOOKS[name](), wrap=wrap), 20)
        for wrap in (DDP, TorchDDP)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    without = train(DDP(model), 20)["module.0.weight"]
    assert torch.equal(results[0]["module.0.weight"], without) == (name == "all-reduce")


@on_ranks(2)
def test_a_builtin_hook_compresses():
    net = DDP(mlp(4, 4))
    net._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    net(data(dist.get_rank())).sum().backward()
    assert all(torch.equal(grad, grad.half().float()) and grad.any() for grad in grads(net))


class Changing(nn.Module):
    """Skips experts, thaws and freezes layers, and has sparse, complex and permuted gradients."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4, sparse=True)
        self.thawing, self.freezing = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.permuted = nn.Parameter(torch.randn(4, 4).t())

    def forward(self, step, rank):
        self.thawing.requires_grad_(step >= 2)
        self.freezing.requires_grad_(step != 3)
        hidden = data(step, rank) + (self.table(torch.tensor(rank)) if step else 0)
        hidden = self.freezing(self.thawing(hidden)) @ self.permuted
        return (self.experts[(step + rank) % 5](hidden) * self.phase).abs().mean()


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(3)
def test_a_changing_model_is_as_in_one_process_and_keeps_its_buckets(overlap):
    layouts = {}

    def hook(state, bucket):
        layout = [gradient.shape for gradient in bucket.gradients()]
        assert layouts.setdefault(bucket.index(), layout) == layout
        lasts.append(bucket.is_last())
        return default.allreduce_hook(state, bucket)

    model, weight = Changing(), dist.get_rank()
    twin, net = (
        copy.deepcopy(model),
        hooked(model, None, hook, **TINY_BUCKETS, overlap=overlap, weight=weight),
    )
    for step in range(6):
        lasts = []
        model.zero_grad()
        twin.zero_grad()
        net(step, dist.get_rank()).backward()
        ((twin(step, 1) + 2 * twin(step, 2)) / 3).backward()
        torch.testing.assert_close(
            *(
                [grad if grad is None else grad.to_dense() for grad in grads(m)]
                for m in (model, twin)
            )
        )
        assert_equal_on_all_ranks(grads(model.experts))
        assert lasts == [False] * (len(lasts) - 1) + [True]
    assert model.table.weight.grad.is_sparse
    assert not any((8, 4) in layout for layout in layouts.values())


@on_ranks(2)
def test_power_sgd_keeps_its_state_through_a_changing_model():
    model, state = Changing(), power_sgd()
    state.orthogonalization_epsilon = 1e-8  # Some gradients have rank 1.
    del model.phase
    model.phase = 1
    net = hooked(model, state, power.powerSGD_hook, **TINY_BUCKETS)
    for step in range(6):
        model.zero_grad()
        net(step, dist.get_rank()).backward()
        assert_equal_on_all_ranks(grads(model.experts))
        assert sum(expert.weight.grad is None for expert in model.experts) == 3
        assert all(grad is None or grad.isfinite().all() for grad in grads(model.experts))
    assert state.iter == 6
    assert len(state.error_dict) > 2


@pytest.mark.parametrize("epsilon", [0, 1e-8])
@on_ranks(2)
def test_power_sgd_trains_a_parameter_that_it_has_seen_unused(epsilon):
    class Experts(nn.ModuleList):
        def forward(self, choice):
            return self[choice](data(choice, shape=(1, 8))).sum()

    model = Experts(nn.Linear(8, 8, bias=False) for _ in range(3))
    state = power.PowerSGDState(None, 1, 2, orthogonalization_epsilon=epsilon)
    twin, net = copy.deepcopy(model), hooked(model, state, power.powerSGD_hook, **TINY_BUCKETS)
    for choice in (0, 0, 0, 1, 2, 0, 1):
        for each in (net, twin):
            each.zero_grad()
            each(choice).backward()
        # The gradients have rank 1, so compression loses nothing.
        torch.testing.assert_close(grads(model), grads(twin), rtol=1e-3, atol=1e-4)


@on_ranks(2)
def test_a_hook_may_start_collectives_from_its_callbacks():
    def in_two_rounds(_, bucket):
        def again(first):
            dist.all_reduce(first.value())
            return first.value() / 2

        return default.allreduce_hook(None, bucket).then(again)

    model = mlp(4, 8, 7, 6, 5, 4)
    twin = copy.deepcopy(model)
    hooked(model, None, in_two_rounds, **TINY_BUCKETS)(data(dist.get_rank())).sum().backward()
    mean_over_ranks(lambda rank: twin(data(rank)).sum()).backward()
    torch.testing.assert_close(grads(model), grads(twin))


@on_ranks(2)
def test_as_in_torch_a_parameter_may_be_empty_and_a_result_padded():
    class Model(nn.Module):
        def forward(self):
            return (self.empty.sum() + self.full.sum()) * dist.get_rank()

    def padded(_, bucket):
        dist.all_reduce(rows := nn.functional.pad(bucket.buffer(), (0, 2)).view(2, -1))
        return done(rows / 2)

    for wrap in (TorchDDP, DDP):
        model = Model()
        model.empty, model.full = nn.Parameter(torch.ones(0, 3)), nn.Parameter(torch.ones(2, 2))
        net = hooked(model, None, padded, wrap)
        net().backward()
        torch.testing.assert_close(grads(model), [model.empty, model.full / 2])


@on_ranks(2)
def test_a_hook_may_hold_its_futures_back_until_the_last_bucket():
    waiting = []

    def hook(_, bucket):
        waiting.append((bucket.buffer(), future := torch.futures.Future()))
        while bucket.is_last() and waiting:
            buffer, held_back = waiting.pop()
            dist.all_reduce(buffer)
            held_back.set_result(buffer / 2)
        return future.then(lambda held_back: held_back.value())

    model = mlp(4, 8, 8, 4)
    twin = copy.deepcopy(model)
    hooked(model, None, hook, **TINY_BUCKETS, divisor=4)(data(dist.get_rank())).sum().backward()
    mean_over_ranks(lambda rank: twin(data(rank)).sum() / 2).backward()
    torch.testing.assert_close(grads(model), grads(twin))


@on_ranks(2)
def test_ranks_that_register_parameters_in_different_orders_share_a_layout():
    class Model(nn.Module):
        def forward(self):
            return self.a.sum() + 2 * self.b.sum()

    model = Model()
    for name in "ab" if dist.get_rank() else "ba":
        model.register_parameter(name, nn.Parameter(torch.ones(3)))
    hooked(model)().backward()
    assert (model.a.grad.tolist(), model.b.grad.tolist()) == ([1] * 3, [2] * 3)


@on_ranks(2, "simulated")
def test_a_hook_gets_buckets_on_the_accelerator():
    def hook(_, bucket):
        dist.all_reduce(bucket.buffer())
        return done(bucket.buffer() / 2)

    model = mlp(4, 8, 4)
    twin, net = copy.deepcopy(model), hooked(model.to("sim"), None, hook)
    net(data(dist.get_rank()).to("sim")).sum().backward()
    mean_over_ranks(lambda rank: twin(data(rank)).sum()).backward()
    torch.testing.assert_close([grad.cpu() for grad in grads(model)], grads(twin))


@on_ranks(2)
def test_a_hook_on_one_rank_alone_is_a_mismatch():
    net = DDP(mlp(4, 4))
    if dist.get_rank():
        net.register_comm_hook(None, default.fp16_compress_hook)
    with pytest.raises(lazyreduce.MismatchError, match="fp16_compress_hook"):
        net(data(0)).sum().backward()


@on_ranks(2)
def test_bad_registrations_name_the_cause():
    net = hooked(mlp(4, 4))
    with pytest.raises(RuntimeError, match="only one"):
        net.register_comm_hook(None, default.allreduce_hook)
    with pytest.raises(TypeError, match="in that order"):
        net.register_comm_hook(default.allreduce_hook, None)
    with pytest.raises(ValueError, match="Leave out one"):
        hooked(mlp(4, 4), comm_dtype=torch.float16)
    with pytest.raises(TypeError, match="unknown option"):
        DDP(mlp(4, 4), comm_hook=print)


@on_ranks(2)
def test_as_in_torch_a_copy_has_no_hook():
    twin = copy.deepcopy(hooked(mlp(4, 4), dist.group.WORLD, lambda *_: 1 / 0))
    twin(data(dist.get_rank())).sum().backward()
    assert len({grad.sum().item() for grad in from_all_ranks(grads(twin)[0])}) == 1


def _fail_on_rank_1(fault):
    faults = {
        "raises": lambda *_: 1 / 0,
        "no future": lambda _, bucket: bucket.buffer(),
        "wrong shape": lambda _, bucket: done(bucket.buffer()[1:]),
    }
    net = hooked(mlp(4, 4), None, faults[fault] if dist.get_rank() else default.allreduce_hook)
    with pytest.raises((ZeroDivisionError, TypeError, lazyreduce.PeerError)) as caught:
        net(data(0)).sum().backward()
    return caught.type, str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("raises", "by zero"), ("no future", "must return"), ("wrong shape", "must hold")],
)
def test_a_hook_that_fails_on_one_rank_leaves_no_other_waiting(fault, words):
    with new_ranks(2) as ranks:
        (kind, heard), (_, raised) = ranks.run(_fail_on_rank_1, fault)
    assert kind is lazyreduce.PeerError
    assert "rank 1" in heard
    assert words in heard
    assert words in raised
