"""Runs a scenario through an entry point on real ranks, and compares it with one process."""

import contextlib
import dataclasses
import math

import torch
import torch.distributed as dist
from training import counting_early_gradients

import lazyreduce
from parity.reference import train_alone
from parity.scenarios import MOST_RANKS, Model, Step, make_optimizer, snapshot

ENTRY_POINTS = ["sync", "ddp", "optimizer", "optimizer.sync", "shard", "shard.sync"]


def train_with_overlap(scenario, device):
    """Also returns how many gradients this rank sent early."""
    with counting_early_gradients() as counter:
        numbers = range(len(scenario.steps))
        return train_on_rank(scenario, numbers, device, overlap=True), counter.call_count


def train_on_rank(scenario, numbers, device="cpu", checkpoint=None, overlap=False):
    rank, entry_point = dist.get_rank(), scenario.entry_point
    model = Model(scenario, rank, device)
    forward, optimizer = model, make_optimizer(scenario, model.weights)
    options = dict(scenario.options)
    if not entry_point.endswith("sync"):
        options["weight"] = scenario.steps[0].weights[rank]
    if entry_point == "sync":
        lazyreduce.broadcast(model)
    elif entry_point == "ddp":
        forward = lazyreduce.DistributedDataParallel(model, overlap=overlap, **options)
    else:
        optimizer = lazyreduce.wrap_optimizer(
            optimizer,
            model,
            max_grad_norm=scenario.max_grad_norm,
            shard="shard" in entry_point,
            **options,
        )
    if checkpoint:
        with torch.no_grad():
            for weight, saved in zip(model.weights, checkpoint["weights"]):
                weight.copy_(saved)
        optimizer.load_state_dict(checkpoint["optimizer"])

    history = []
    for number in numbers:
        step = scenario.steps[number]
        model.freeze(step.frozen)
        optimizer.zero_grad(set_to_none=scenario.set_to_none)
        # The module wrapper needs a backward pass on every rank.
        batches = step.uses[rank] or ([()] if entry_point == "ddp" else [])
        own_options = {**options, "weight": step.weights[rank]}
        is_block = overlap and entry_point != "ddp"
        with lazyreduce.overlap(model, **own_options) if is_block else contextlib.nullcontext():
            for batch, uses in enumerate(batches):
                accumulates = entry_point == "ddp" and batch < len(batches) - 1
                with forward.no_sync() if accumulates else contextlib.nullcontext():
                    loss = forward(uses, (number, rank, batch))
                    (loss if step.weights[rank] else loss * torch.nan).backward()
        if entry_point == "sync" and not is_block:
            lazyreduce.sync(model, **own_options)
        elif entry_point.endswith("sync") and not is_block:
            optimizer.sync(weight=step.weights[rank])
        _check_layouts(
            model if entry_point in ("sync", "ddp") or entry_point.endswith("sync") else None
        )
        optimizer.step()
        history.append((snapshot(w.grad for w in model.weights), snapshot(model.weights)))
    return history, optimizer.full_state_dict() if "shard" in entry_point else None


def _check_layouts(model):
    for param, weight in zip(model.scenario.params, model.weights) if model is not None else ():
        if weight.grad is not None and not weight.grad.is_sparse and weight.numel():
            wanted = torch.empty(weight.shape) if param.strides == "gapped" else weight
            sizes = zip(weight.shape, weight.grad.stride(), wanted.stride())
            assert all(size == 1 or got == stride for size, got, stride in sizes)


def check_parity(scenario, ranks, device="cpu"):
    count = len(scenario.steps)
    results = ranks.run(train_on_rank, scenario, range(count), device)
    expected, state = train_alone(scenario, [ranks.size] * count)
    _compare(scenario, results, expected, state)


def check_overlap(scenario, ranks, device="cpu"):
    """Steady for three steps, so that the next has an early plan; then as drawn.

    Returns whether anything was sent early.
    """
    first = scenario.steps[0]
    ways = {"dense": "plain", "embedding": "few_rows", "sparse": "product"}
    everything = tuple((i, ways[param.kind]) for i, param in enumerate(scenario.params))
    steady = Step(frozenset(), ((everything,),) * MOST_RANKS, first.weights)
    # Overlap leaves the last bucket's worth to the sync, so a bucket must be less than the model.
    nbytes = sum(math.prod(param.shape) * param.dtype.itemsize for param in scenario.params)
    options = {**scenario.options, "bucket_mb": max(nbytes / 5, 1) / 2**20}
    steps = (steady,) * 3 + scenario.steps[:2]
    scenario = dataclasses.replace(scenario, steps=steps, options=options)
    results, early = zip(*ranks.run(train_with_overlap, scenario, device))
    _compare(scenario, results, *train_alone(scenario, [ranks.size] * len(scenario.steps)))
    return any(early)


def check_resuming(scenario, first, second):
    """Saves after one step on the first ranks, and goes on with the second."""
    count = len(scenario.steps)
    expected, state = train_alone(scenario, [first.size] + [second.size] * (count - 1))
    (history, saved), *_ = first.run(train_on_rank, scenario, range(1))
    checkpoint = {"weights": history[-1][1], "optimizer": saved}
    results = second.run(train_on_rank, scenario, range(1, count), "cpu", checkpoint)
    _compare(scenario, results, expected[1:], state)


def _compare(scenario, results, expected, expected_state):
    for number, (wanted_grads, wanted_weights) in enumerate(expected):
        for i, param in enumerate(scenario.params):
            where, tolerance = f"step {number}, parameter {i}", _tolerance(scenario, param)
            grads = [history[number][0][i] for history, _ in results]
            weights = [history[number][1][i] for history, _ in results]
            if "shard" in scenario.entry_point:
                grads = [grad for grad in grads if grad is not None] or [None]
                assert len(grads) == 1, f"{where}: more than one owner"
            for replicas, wanted in ((grads, wanted_grads[i]), (weights, wanted_weights[i])):
                _assert_close(replicas[0], wanted, tolerance, where)
                for replica in replicas[1:]:
                    _assert_close(replica, replicas[0], 0, f"{where}, between ranks")
    if "shard" in scenario.entry_point:
        state, *others = [state for _, state in results]
        assert others == [None] * len(others)
        assert state["param_groups"] == expected_state["param_groups"]
        tolerance = max(_tolerance(scenario, param) for param in scenario.params)
        assert state["state"].keys() == expected_state["state"].keys()
        for key, wanted in expected_state["state"].items():
            assert state["state"][key].keys() == wanted.keys()
            for name, value in wanted.items():
                got = torch.as_tensor(state["state"][key][name])
                _assert_close(got, torch.as_tensor(value), 2 * tolerance, f"state {key} {name}")


def _tolerance(scenario, param):
    """Through the norm, clipping spreads the coarsest parameter's rounding to all."""
    dtypes = [p.dtype for p in scenario.params] if scenario.max_grad_norm else [param.dtype]
    dtypes.append(scenario.options["comm_dtype"] or torch.float64)
    return max(min(64 * torch.finfo(dtype).eps, 0.08) for dtype in dtypes)


def _assert_close(got, wanted, tolerance, where):
    assert (got is None) == (wanted is None), f"{where}: got {got}, wanted {wanted}"
    if got is None:
        return
    assert (got.layout, got.dtype, got.shape) == (wanted.layout, wanted.dtype, wanted.shape), where
    if got.is_sparse:
        assert torch.equal(got.coalesce().indices(), wanted.coalesce().indices()), where
        got, wanted = got.to_dense(), wanted.to_dense()
    scale = max(1.0, float(wanted.abs().max())) if wanted.numel() else 0
    torch.testing.assert_close(
        got, wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{where}: {text}"
    )
