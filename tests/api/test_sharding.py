"""What only shard=True has. The parity suite and test_optimizer.py cover the rest of it."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from faulty import new_ranks, on, strike
from ranks import from_all_ranks, on_ranks
from torch import nn
from training import adamw, assert_equal_on_all_ranks, data, mlp, with_grad

import lazyreduce


def fill_gradients(model, step):
    """Equal on all ranks, so that a mean over two or four is exact."""
    for i, parameter in enumerate(model.parameters()):
        parameter.grad = data(i, step, shape=parameter.shape) if parameter.requires_grad else None


def state_size(optimizer):
    return sum(state["exp_avg"].numel() for state in optimizer.state.values() if state)


NAMES = ["Muon", "Adafactor", "Adagrad", "RMSprop", "NAdam"]


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(torch.optim, name)])
@on_ranks(2)
def test_optimizers_that_treat_parameters_independently_work_unchanged(name):
    model = nn.Sequential(*(nn.Linear(4, 4 + i, bias=False) for i in range(5)))
    twin = copy.deepcopy(model)
    plain = getattr(torch.optim, name)(twin.parameters())
    sharded = lazyreduce.wrap_optimizer(getattr(torch.optim, name)(model.parameters()), shard=True)
    for step in range(3):
        for net, optimizer in ((model, sharded), (twin, plain)):
            fill_gradients(net, step)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    full, wanted = sharded.full_state_dict(), plain.state_dict()
    if dist.get_rank() == 0:
        assert full["param_groups"] == wanted["param_groups"]
        torch.testing.assert_close(full["state"], wanted["state"], rtol=0, atol=0)


def test_lbfgs_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"LBFGS cannot be sharded.*gradients of all"):
        lazyreduce.wrap_optimizer(torch.optim.LBFGS([with_grad(None)]), shard=True)


@on_ranks(4)
def test_state_stays_balanced_while_layers_are_unfrozen():
    model = mlp(*[3, 40, 9, 70, 5, 30, 30, 2, 50]).requires_grad_(False)
    optimizer = lazyreduce.wrap_optimizer(adamw(model.parameters()), shard=True)
    for step, layer in enumerate(model[::2]):
        layer.requires_grad_(True)
        fill_gradients(model, step)
        optimizer.step()
        sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
        held = from_all_ranks(state_size(optimizer))
        assert sum(held) == sum(sizes)
        assert max(held) <= sum(sizes) / 4 + max(sizes)


@on_ranks(2)
def test_wrapping_keeps_the_state_that_an_optimizer_has():
    model = mlp(4, 4, 4)
    inner = adamw(model.parameters())
    fill_gradients(model, 0)
    inner.step()
    before = copy.deepcopy(inner.state_dict())
    optimizer = lazyreduce.wrap_optimizer(inner, shard=True)
    assert state_size(optimizer) == 20
    full = from_all_ranks(optimizer.full_state_dict())[0]
    torch.testing.assert_close(full["state"], before["state"], rtol=0, atol=0)


@on_ranks(2)
def test_a_shard_is_never_passed_off_as_the_whole_state():
    inner = adamw([with_grad(1.0), with_grad(1.0)])
    optimizer = lazyreduce.wrap_optimizer(inner, shard=True)
    optimizer.step()
    if dist.get_rank() == 0:
        for save in (optimizer.state_dict, inner.state_dict, lambda: pickle.dumps(optimizer)):
            with pytest.raises(RuntimeError, match="full_state_dict"):
                save()


@on_ranks(2)
def test_loading_on_one_rank_alone_is_caught_before_state_is_lost():
    optimizer = lazyreduce.wrap_optimizer(adamw([with_grad(1.0), with_grad(1.0)]), shard=True)
    optimizer.step()
    if full := optimizer.full_state_dict():
        optimizer.load_state_dict(full)
    with pytest.raises(lazyreduce.MismatchError, match="load_state_dict  1 on rank 0, 0 on rank 1"):
        optimizer.step()


@on_ranks(2)
def test_only_stepped_weights_are_sent_back_and_only_owners_keep_gradients():
    stepped, unused = [with_grad(2.0 * dist.get_rank()) for _ in range(2)], with_grad(None)
    optimizer = torch.optim.SGD([*stepped, unused], lr=1)
    optimizer = lazyreduce.wrap_optimizer(optimizer, shard=True, verify=False)
    unused.data.fill_(dist.get_rank())
    optimizer.step()
    assert [parameter[0] for parameter in (*stepped, unused)] == [-1, -1, dist.get_rank()]
    assert stepped[dist.get_rank()].grad[0] == 1 and stepped[1 - dist.get_rank()].grad is None


@on_ranks(2)
def test_a_step_that_fails_on_its_owner_raises_everywhere_and_leaves_equal_replicas():
    embedding, dense = nn.Embedding(9, 4, sparse=True), with_grad(1.0)
    optimizer = lazyreduce.wrap_optimizer(adamw([embedding.weight, dense]), shard=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(lazyreduce.MismatchError, match=r"failed on rank 0 .*sparse"):
        optimizer.step()
    assert_equal_on_all_ranks([embedding.weight.detach(), dense.detach()])


@on_ranks(2)
def test_post_hooks_see_all_the_new_weights():
    parameters, seen = [with_grad(1.0), with_grad(1.0)], []
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(parameters, lr=1), shard=True)
    optimizer.register_step_post_hook(lambda *_: seen.append([p[0].item() for p in parameters]))
    optimizer.step()
    assert seen == [[-1, -1]]


@on_ranks(2)
def test_parameters_on_the_same_memory_are_refused_unless_they_lie_side_by_side():
    memory = torch.zeros(4, 4)
    lazyreduce.wrap_optimizer(adamw(map(nn.Parameter, memory)), shard=True)
    with pytest.raises(ValueError, match="shares memory with another parameter"):
        lazyreduce.wrap_optimizer(adamw(map(nn.Parameter, (memory, memory.T))), shard=True)


def train_sharded():
    global parameters, optimizer
    parameters = [with_grad(1.0), with_grad(1.0)]
    optimizer = lazyreduce.wrap_optimizer(adamw(parameters), shard=True)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer.full_state_dict()


def go_on_alone(saved):
    for attempt in (optimizer.step, optimizer.full_state_dict):
        with pytest.raises(lazyreduce.PeerError, match="its share of the optimizer's state along"):
            attempt()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sum(parameters).sum().backward()
    for attempt in (optimizer.step, optimizer.full_state_dict):
        with pytest.raises(RuntimeError, match="state for 1 was on a rank that is gone"):
            attempt()
    optimizer.load_state_dict(saved)
    optimizer.step()
    return [optimizer.state[parameter]["step"].item() for parameter in parameters]


def test_a_survivor_goes_on_only_with_the_state_that_was_saved():
    with new_ranks(2) as ranks:
        saved, _ = ranks.run(train_sharded)
        strike(ranks, 1, "killed")
        assert on(ranks, [0], go_on_alone, saved) == [[2, 2]]


@pytest.mark.parametrize("per_parameter", [False, True])
@on_ranks(2)
def test_a_step_pre_hook_must_be_vouched_for(per_parameter):
    """One that clips would go by the norm of this rank's share."""
    model, calls = mlp(4, 4), []
    plain = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = lazyreduce.wrap_optimizer(plain, shard=True, per_parameter=per_parameter)
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    model(data(dist.get_rank())).sum().backward()
    if per_parameter:
        optimizer.step()
    else:
        with pytest.raises(ValueError, match=r"pre-hook.*max_grad_norm=.*per_parameter=True"):
            optimizer.step()
    assert len(calls) == per_parameter
