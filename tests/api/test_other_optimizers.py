"""Optimizers with methods and habits of their own, the real Opacus and schedule-free among them."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from training import Sharpness, assert_matches, data, leaves, mean_over_ranks, mlp

import lazyreduce


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def loss(model, rank, step=0):
    return model(data(rank, step)).square().mean()


@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@on_ranks(2)
def test_a_method_that_would_step_apart_is_stopped_before_it_writes(shard):
    model = mlp(4, 4)
    twin = copy.deepcopy(model)
    optimizer = lazyreduce.wrap_optimizer(
        Sharpness(model.parameters()), shard=shard, per_parameter=True
    )
    loss(model, dist.get_rank()).backward()
    assert optimizer.gradient_norm() > 0  # Reading is no harm.
    cure = "shard=False" if shard else r"optimizer\.sync\(\)"
    with pytest.raises(RuntimeError, match=rf"Sharpness\.first_step\(\).*{cure}"):
        optimizer.first_step()
    assert_matches(model, twin)


@on_ranks(2)
def test_methods_that_step_on_synced_gradients_train_as_one_process():
    model = mlp(4, 4)
    twin = copy.deepcopy(model)
    optimizer = lazyreduce.wrap_optimizer(Sharpness(model.parameters()))
    plain = Sharpness(twin.parameters())
    for step in range(12):
        for half in ("first_step", "second_step"):
            loss(model, dist.get_rank(), step).backward()
            optimizer.sync()
            getattr(optimizer, half)()
            mean_over_ranks(lambda rank, step=step: loss(twin, rank, step)).backward()
            getattr(plain, half)()
    assert_matches(model, twin)


@needs("schedulefree")
@pytest.mark.parametrize("entry_point", ["class", "optimizer", "sharded"])
@on_ranks(2)
def test_schedule_free_evaluates_as_one_process_or_is_refused(entry_point):
    from schedulefree import AdamWScheduleFree

    model = mlp(4, 4, 4)
    twin, net = copy.deepcopy(model), model
    optimizer, plain = (AdamWScheduleFree(m.parameters(), 0.01, eps=1e-3) for m in (model, twin))
    if entry_point == "class":
        net = lazyreduce.DistributedDataParallel(model)
    else:
        optimizer = lazyreduce.wrap_optimizer(
            optimizer, shard=entry_point == "sharded", per_parameter=True
        )
    for epoch in range(2):
        optimizer.train(), plain.train()
        for step in range(10):
            optimizer.zero_grad(), plain.zero_grad()
            loss(net, dist.get_rank(), step).backward()
            mean_over_ranks(lambda rank, step=step: loss(twin, rank, step)).backward()
            optimizer.step(), plain.step()
        if entry_point == "sharded":
            with pytest.raises(RuntimeError, match=r"eval\(\).*shard=False"):
                optimizer.eval()
        else:
            loss(model, dist.get_rank(), epoch).backward()  # It does not read gradients.
            optimizer.eval(), plain.eval()
        assert_matches(model, twin)


def train_privately(wrap_model, wrap_optimizer=lambda optimizer: optimizer):
    from opacus import PrivacyEngine

    torch.manual_seed(0)
    model = mlp(4, 4, 2)
    rows = torch.utils.data.TensorDataset(torch.zeros(10))
    net, optimizer, _ = PrivacyEngine().make_private(
        module=wrap_model(model),
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=torch.utils.data.DataLoader(rows, 5),
        noise_multiplier=0.5,
        max_grad_norm=0.1,
        poisson_sampling=False,
    )
    optimizer = wrap_optimizer(optimizer)
    for step in range(20):
        optimizer.zero_grad()
        loss(net, dist.get_rank(), step).backward()
        optimizer.step()
    return model


@needs("opacus")
@on_ranks(2)
def test_opacus_trains_with_the_class_as_with_torchs():
    ours, theirs = map(train_privately, (lazyreduce.DistributedDataParallel, TorchDDP))
    assert_matches(ours, theirs)
    assert not torch.equal(leaves(ours)["0.bias"], leaves(mlp(4, 4, 2))["0.bias"])


@needs("opacus")
@on_ranks(2)
def test_opacus_in_the_optimizer_wrapper_ignores_the_sync_which_is_named():
    with pytest.raises(lazyreduce.MismatchError, match="drifted apart"):
        train_privately(lambda model: model, lazyreduce.wrap_optimizer)
