"""Ranks that disagree all raise the same error, lose nothing, and can go on."""

import re

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from torch import nn
from training import with_grad

import lazyreduce
from lazyreduce._reducer import explain


def model_with(**others):
    parameters = {"body": with_grad(float(dist.get_rank())), "head": with_grad(1.0), **others}
    return nn.ParameterDict({name: p for name, p in parameters.items() if p is not None})


def assert_all_raise(model, attempt, pattern, kind=lazyreduce.MismatchError):
    before = [(p.grad, p.grad.clone(), p.detach().clone()) for p in model.values()]
    with pytest.raises(kind, match=pattern) as error:
        attempt()
    assert len(set(from_all_ranks(str(error.value)))) == 1
    for parameter, (grad, values, weights) in zip(model.values(), before):
        assert parameter.grad is grad and torch.equal(grad, values)
        assert torch.equal(parameter, weights)
    good = model_with()
    lazyreduce.sync(good)
    assert good["body"].grad[0] == (dist.get_world_size() - 1) / 2
    return str(error.value)


@on_ranks(4)
def test_the_message_says_what_differs_where_and_what_to_do():
    odd = dist.get_rank() == 3
    model = model_with(
        head=with_grad(1.0, (12 if odd else 10, 64)), adapter=with_grad(1.0) if odd else None
    )
    assert assert_all_raise(model, lambda: lazyreduce.sync(model), "differ") == (
        "the ranks hold different parameters; no gradient was changed.\n"
        "  adapter  only on rank 3\n"
        "  head     (10, 64) on ranks 0-2, (12, 64) on rank 3\n"
        "Make the same change on every rank, or keep these local with exclude=."
    )


@pytest.mark.parametrize(
    "operation", ["sync", "broadcast", "check_replicas", "DistributedDataParallel"]
)
@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ("extra", "extra  only on rank 1"),
        ("missing", "head  only on ranks 0, 2"),
        ("reshaped", r"head  \(3,\) on ranks 0, 2, \(3, 1\) on rank 1"),
        ("retyped", "head  torch.float32 on ranks 0, 2, torch.float64 on rank 1"),
    ],
)
@on_ranks(3)
def test_other_parameters_on_one_rank_are_named(operation, change, pattern):
    changes = {
        "extra": {"extra": with_grad(1.0)},
        "missing": {"head": None},
        "reshaped": {"head": with_grad(1.0, (3, 1))},
        "retyped": {"head": with_grad(1.0, dtype=torch.float64)},
    }
    model = model_with(**(changes[change] if dist.get_rank() == 1 else {}))
    assert_all_raise(model, lambda: getattr(lazyreduce, operation)(model), pattern)


@pytest.mark.parametrize(
    "option",
    [
        {"loss_reduction": "sum"},
        {"divisor": 1},
        {"unused": "zeros"},
        {"exclude": "head"},
        {"buffers": "mean"},
        {"tag": 7},
        {"verify": False},
        {"bucket_mb": 1},
        {"comm_dtype": torch.bfloat16},
        {"transport": "collective"},
    ],
    ids=lambda option: next(iter(option)),
)
@on_ranks(2)
def test_another_option_on_one_rank_is_named(option):
    model, given = model_with(), option if dist.get_rank() else {}
    pattern = rf"different options.*\n  {next(iter(option))}  .* on rank 0, .* on rank 1"
    assert_all_raise(model, lambda: lazyreduce.sync(model, **given), pattern)


@pytest.mark.parametrize("other", ["broadcast", "check_replicas", "lockstep", "wrap_optimizer"])
@on_ranks(2, LAZYREDUCE_CHANNEL="group")
def test_another_operation_on_one_rank_is_named(other):
    model = model_with()
    argument = torch.optim.SGD(model.parameters()) if other == "wrap_optimizer" else model
    operation = getattr(lazyreduce, other if dist.get_rank() else "sync")
    assert_all_raise(model, lambda: operation(argument), f"sync on rank 0, {other} on rank 1")


@on_ranks(2)
def test_a_generator_is_not_paired_with_a_discriminator():
    generator, discriminator = model_with(), nn.ParameterDict({"critic": with_grad(1.0)})
    mine = discriminator if dist.get_rank() else generator
    assert_all_raise(mine, lambda: lazyreduce.sync(mine), "If these are different models")


@on_ranks(2)
def test_two_models_of_one_architecture_are_not_paired():
    critics = [model_with(), model_with()]
    critics[1]["head"].data += 1
    for critic in critics:
        lazyreduce.sync(critic)
    mine = critics[dist.get_rank()]
    assert_all_raise(mine, lambda: lazyreduce.sync(mine), "different models of one shape")


BAD_CALLS = [
    ({"weight": -1}, ValueError, "weight must be finite and 0 or more"),
    ({"weight": float("nan")}, ValueError, "weight must be finite"),
    ({"weight": "3"}, TypeError, "weight must be a real number"),
    ({"weight": [1, 2]}, TypeError, "weight must be a real number"),
    ({"divisor": 0}, ValueError, "divisor must be finite and above 0"),
    ({"bucket_mb": -4}, ValueError, "bucket_mb"),
    ({"timeout": "soon"}, TypeError, "timeout"),
    ({"loss_reduction": "avg"}, ValueError, "one of 'mean', 'sum'"),
    ({"comm_dtype": torch.int8}, ValueError, "comm_dtype"),
    ({"tag": 1.5}, TypeError, "tag must be an int or a string"),
    ({"exclude": [3]}, TypeError, "exclude takes parameters, modules and name globs"),
    ({"wieght": 2}, TypeError, "unknown option 'wieght'. Did you mean 'weight'"),
    ({"target": "model"}, TypeError, "the target is of type str"),
    ({"target": [None]}, TypeError, "item 0 of the target is of type NoneType"),
    ({"target": set()}, TypeError, "order of a set"),
    ({"target": iter([])}, ValueError, "used-up iterator"),
]


@pytest.mark.parametrize(("arguments", "kind", "pattern"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
@on_ranks(2)
def test_a_bad_argument_raises_everywhere_whether_all_ranks_pass_it_or_one(
    arguments, kind, pattern
):
    model = model_with()
    assert_all_raise(
        model, lambda: lazyreduce.sync(**{"target": model, **arguments}), pattern, kind
    )
    mine = arguments if dist.get_rank() else {}
    pattern = f"failed on rank 1.*\n.*{kind.__name__}.*{re.escape(pattern)}"
    assert_all_raise(model, lambda: lazyreduce.sync(**{"target": model, **mine}), pattern)


@on_ranks(2)
def test_other_bad_input_names_the_cause():
    model = model_with()
    for attempt, kind, pattern in [
        (lambda: lazyreduce.sync(model, exclude="heads.*"), ValueError, "no name on any rank"),
        (lambda: lazyreduce.sync(model, group="world"), TypeError, "must be a ProcessGroup"),
        (lambda: lazyreduce.broadcast(model, src=2), ValueError, r"in the group \(ranks 0-1\)"),
        (lambda: lazyreduce.wrap_optimizer(model), TypeError, "expected a torch optimizer"),
        (lambda: lazyreduce.lockstep([], until="all"), ValueError, "'longest', 'shortest'"),
    ]:
        assert_all_raise(model, attempt, pattern, kind)
    if dist.get_rank():
        model["head"].data = torch.zeros(5)
    assert_all_raise(model, lambda: lazyreduce.sync(model), r"head has shape \(5,\), but its grad")


@on_ranks(2)
def test_dtensors_are_refused_unless_excluded():
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    model, shard = model_with(), nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    assert_all_raise(model, lambda: lazyreduce.sync([model, shard]), "1 is a DTensor", TypeError)
    assert lazyreduce.sync([model, shard], exclude=shard).reduced == ("0.body", "0.head")


@on_ranks(3)
def test_a_rank_outside_the_group_is_told_so_and_messages_use_global_ranks():
    group, rank = dist.new_group([1, 2]), dist.get_rank()
    kind, pattern = (
        (lazyreduce.MismatchError, "2 on rank 2") if rank else (ValueError, "not in group")
    )
    with pytest.raises(kind, match=pattern):
        lazyreduce.sync(with_grad(1.0), group=group, tag=rank)
    if rank:
        value = torch.tensor(float(rank))
        lazyreduce.broadcast(value, group=group, src=2)
        assert value == 2


def test_messages_stay_short_with_a_thousand_ranks_and_a_thousand_differences():
    views = [
        explain.ProposalView(
            list(range(first, 1000, 100)),
            {"operation": "'sync'"},
            {f"layer{i}.weight": [f"({first}, {i})", "torch.float32"] for i in range(1000)},
            [],
        )
        for first in range(100)
    ]
    message = explain.disagreement(views)
    assert "... and 992 more" in message and len(message) < 2500
    assert len(explain.refusals({rank: f"reason {rank}" for rank in range(1000)})) < 400
    names = [f"layer{i}" for i in range(1000)]
    assert (
        len("".join(explain.different_values(names, list(range(1000)), lambda _: range(1000))))
        < 800
    )
