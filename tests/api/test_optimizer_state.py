"""`broadcast` and `check_replicas` of an optimizer, and state that must not be lost."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from loops import Loop
from ranks import Ranks, from_all_ranks, on_ranks
from torch import nn
from training import adamw, assert_matches, data, mean_over_ranks, mlp

import lazyreduce

KINDS = {
    "AdamW": adamw,
    "fused": lambda parameters: adamw(parameters, fused=True),
    "a tensor as lr": lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.01)),
    "two groups": lambda parameters: adamw([{"params": [p]} for p in parameters]),
    "Adafactor": torch.optim.Adafactor,
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3),
}


def transposed():
    model = mlp(4, 3)
    model[0].weight = nn.Parameter(torch.randn(4, 3).T)
    return model


def step_alone(model, optimizer, step):
    def closure():
        optimizer.zero_grad()
        (loss := model(data(step)).square().mean()).backward()
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize("others_have_state", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(3)
def test_broadcast_copies_the_state_and_the_settings(kind, others_have_state):
    twin = copy.deepcopy(model := transposed())
    if kind == "LBFGS":  # It takes no other strides.
        twin = copy.deepcopy(model := mlp(4, 3))
    optimizer, plain = (KINDS[kind](list(m.parameters())) for m in (model, twin))
    for net, stepping in [(twin, plain), (model, optimizer)]:
        is_source = net is twin or dist.get_rank() == 1
        for step in range(3 if is_source else others_have_state):
            step_alone(net, stepping, step)
        stepping.param_groups[-1]["lr"] *= 0.5 if is_source else 1
    with pytest.raises(lazyreduce.MismatchError):
        lazyreduce.check_replicas(optimizer)
    lazyreduce.broadcast(optimizer, src=1, verify=False)
    lazyreduce.check_replicas(optimizer)
    step_alone(model, optimizer, 9), step_alone(twin, plain, 9)
    assert_matches(model, twin)


@on_ranks(2)
def test_sparse_momentum_is_copied_and_state_that_the_source_lacks_is_removed():
    tables = nn.ModuleList(nn.Embedding(5, 2, sparse=True) for _ in range(2))
    optimizer = torch.optim.SGD(tables.parameters(), 0.1, momentum=0.9)
    tables[dist.get_rank()](torch.tensor([1, 3, 3])).sum().backward()
    optimizer.step()
    lazyreduce.broadcast([tables, optimizer])
    ((parameter, state),) = optimizer.state.items()
    assert parameter is tables[0].weight
    assert state["momentum_buffer"].to_dense()[:, 0].tolist() == [0, 1, 0, 2, 0]


@on_ranks(2)
def test_the_state_of_excluded_parameters_and_of_shards_stays_where_it_is():
    for way, options in (("optimizer", {"exclude": "2.*"}), ("sharded", {})):
        model = mlp(4, 4, 4)
        loop = Loop(model, way, adamw(model.parameters()), **options)
        loop.run(2)
        before, exclude = copy.deepcopy(list(loop.optimizer.state.values())), model[2]
        lazyreduce.broadcast(loop.optimizer, exclude=exclude)
        lazyreduce.check_replicas(loop.optimizer, exclude=exclude)
        states = [loop.optimizer.state[p] for p in model.parameters() if p in loop.optimizer.state]
        torch.testing.assert_close(states, before)


@pytest.mark.parametrize("what", ["lr", "state for 1"])
@on_ranks(2)
def test_check_replicas_names_what_differs(what):
    model = mlp(4, 4)
    loop = Loop(model, "sync", adamw(model.parameters()))
    loop.run(2)
    lazyreduce.check_replicas(loop.optimizer)
    if what == "lr":
        loop.optimizer.param_groups[0]["lr"] += dist.get_rank()
    else:
        loop.optimizer.state[model[0].bias]["exp_avg"][2] += dist.get_rank()
    with pytest.raises(
        lazyreduce.MismatchError, match=f"values.\n  the optimizer's {what}  differs"
    ):
        lazyreduce.check_replicas(loop.optimizer)


@on_ranks(2)
def test_what_cannot_be_copied_is_refused_on_all_ranks():
    model = mlp(4, 4)
    with pytest.raises(lazyreduce.MismatchError, match=r"AdamW.*SGD"):
        lazyreduce.broadcast((adamw, torch.optim.SGD)[dist.get_rank()](model.parameters()))
    optimizer = adamw(model.parameters())
    optimizer.state[model[0].bias]["projector"] = object()
    with pytest.raises(lazyreduce.MismatchError, match=r"keeps a object.*state_dict on every rank"):
        lazyreduce.broadcast(optimizer)
    lazyreduce.check_replicas(model)


@pytest.mark.parametrize("batches", [(5, 2), (0, 4), (3, 3)])
@on_ranks(2)
def test_the_end_of_join_hands_on_the_optimizers_state(batches):
    twin = copy.deepcopy(model := mlp(4, 4))
    loop, plain = Loop(model, "class", adamw(model.parameters())), adamw(twin.parameters())
    for _ in range(3):
        with loop.net.join():
            loop.steps = 0
            loop.run(batches[dist.get_rank()])
        for step in range(max(batches)):
            plain.zero_grad()
            losses = [(step < batches[r]) * twin(data(r, step)).square().mean() for r in (0, 1)]
            mean_over_ranks(losses.__getitem__).backward()
            plain.step()
    assert_matches(model, twin)
    lazyreduce.check_replicas(loop.optimizer)


@pytest.mark.parametrize("way", ["optimizer", "sharded"])
@on_ranks(2)
def test_full_state_dict_raises_where_it_would_lose_another_ranks_state(way):
    model = mlp(4, 4, 4)
    loop = Loop(model, way, adamw(model.parameters()), exclude="2.*")
    assert (loop.optimizer.full_state_dict() is None) == bool(dist.get_rank())
    loop.run(1)
    with pytest.raises(RuntimeError, match=r"exclude=.*optimizer of their own"):
        loop.optimizer.full_state_dict()
    loop.run(1)


class Pooling(torch.optim.SGD):
    """It might divide by the norm of all its gradients."""


@on_ranks(2)
def test_only_torchs_own_optimizers_are_sharded_unasked():
    model = mlp(4, 4)
    with pytest.raises(ValueError, match=r"Pooling is not one of torch's.*per_parameter=True"):
        lazyreduce.wrap_optimizer(Pooling(model.parameters()), shard=True)
    Loop(model, "sharded", Pooling(model.parameters()), per_parameter=True).run(2)
    lazyreduce.check_replicas(model)


def go_on_alone(folder, how, cure):
    model = mlp(4, 4, 4)
    loop = Loop(model, "sharded", plain := adamw(model.parameters()))
    loop.run(3)
    saved = from_all_ranks(loop.optimizer.full_state_dict())[0]
    # torch 2.6 can deadlock if a group is destroyed right after a collective of its own.
    lazyreduce.check_replicas(model)
    store = dist.FileStore(f"{folder}/{dist.get_rank()}", 1)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    if how != "as it is":
        shard = how == "wrapped anew"
        wrap = how != "plain"
        loop.optimizer = lazyreduce.wrap_optimizer(plain, model, shard=shard) if wrap else plain
    before = copy.deepcopy(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"rank that is gone.*load_state_dict.*state\.clear"):
            loop.run(1)
    assert_matches(model, before)
    loop.optimizer.load_state_dict(saved) if cure == "load" else loop.optimizer.state.clear()
    loop.run(2)
    return [state["step"].item() for state in plain.state.values()]


@pytest.mark.parametrize(("cure", "steps"), [("load", 5), ("clear", 2)])
@pytest.mark.parametrize("how", ["as it is", "wrapped anew", "without sharding", "plain"])
def test_no_step_is_taken_on_state_that_was_lost(how, cure, steps, tmp_path):
    with Ranks(2) as ranks:
        assert ranks.run(go_on_alone, tmp_path, how, cure) == [[steps] * 4] * 2


@pytest.mark.parametrize("kind", ["wrapper", "inner", "ZeRO"])
@on_ranks(2)
def test_broadcast_refuses_sharded_state_that_one_rank_alone_has_loaded(kind):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = mlp(4, 4)
    step_alone(model, saved := adamw(model.parameters()), 0)
    if kind == "ZeRO":
        optimizer = loaded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = lazyreduce.wrap_optimizer(adamw(model.parameters()), shard=True)
        loaded = optimizer if kind == "wrapper" else optimizer.optimizer
    if dist.get_rank() == 0:
        loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    with pytest.raises(lazyreduce.MismatchError, match="sharded and loaded 0 times"):
        lazyreduce.broadcast([model, optimizer])
    if dist.get_rank() == 1:
        loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    lazyreduce.broadcast([model, optimizer])
    lazyreduce.check_replicas(optimizer)


@on_ranks(2)
def test_a_join_with_even_inputs_copies_no_state():
    loop = Loop(model := mlp(4, 4), "class")
    loop.optimizer.state[model[0].bias]["projector"] = own = object()
    with loop.net.join():
        loop.run(2)
    assert loop.optimizer.state[model[0].bias]["projector"] is own


class Projector:
    """As GaLore keeps in its state."""


@on_ranks(2)
def test_full_state_dict_unpickles_only_plain_values_from_other_ranks():
    loop = Loop(model := mlp(4, 4), "sharded", adamw(model.parameters()))
    loop.run(1)
    for state in loop.optimizer.state.values():
        state["projector"] = Projector()
    with pytest.raises(lazyreduce.MismatchError, match=r"Projector.*add_safe_globals"):
        loop.optimizer.full_state_dict()
    with torch.serialization.safe_globals([Projector]):
        saved = loop.optimizer.full_state_dict()
    assert (
        dist.get_rank()
        or [type(s["projector"]) for s in saved["state"].values()] == [Projector] * 2
    )


@pytest.mark.parametrize("ranks", [None, [0, 2]], ids=["world", "subgroup"])
@on_ranks(3)
def test_a_wrapped_optimizer_with_a_group_is_saved_whole_in_plain_values(ranks):
    group = dist.new_group(ranks) if ranks else dist.group.WORLD
    if ranks and dist.get_rank() not in ranks:
        return
    parameter = nn.Parameter(torch.zeros(()))
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], 1), group=group, divisor=1)
    torch.save((parameter, optimizer, optimizer.sync()), file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    ours = {name for name in names if "lazyreduce" in name}
    assert ours == {"lazyreduce.WrappedOptimizer", "lazyreduce.Report"}
    parameter, optimizer, report = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    parameter.backward()
    optimizer.step()
    assert (parameter, report.unused) == (-group.size(), ("0",))


@on_ranks(2)
def test_a_scalers_refusal_of_float16_leaves_the_group_usable():
    model, scaler = nn.Linear(2, 2).half(), torch.amp.GradScaler("cpu", 1.0)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    scaler.scale(model(torch.ones(2).half()).sum()).backward()
    with pytest.raises(ValueError, match="float16"):
        scaler.step(optimizer)
    assert lazyreduce.sync(model).reduced == ("weight", "bias")
