"""Drawn runs on a 2 × 2 mesh, against one process."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from on_meshes import (
    BLOCKS,
    LAYOUTS,
    Model,
    batch,
    data_mesh,
    data_rank,
    parallelize,
    the_mesh,
    whole,
)

import lazyreduce

ENTRY_POINTS = ["sync", "overlap", "optimizer.sync", "optimizer", "class", "switch"]


@dataclass(frozen=True)
class Step:
    items: tuple  # How many of its batch's items each of four ranks counts.
    skipped: tuple  # The blocks that each of two replicas skips.


@dataclass(frozen=True)
class Run:
    layout: str
    entry_point: str
    steps: tuple
    options: dict
    max_norm: float | None
    set_to_none: bool
    shards_root: bool


@st.composite
def runs(draw, layouts=LAYOUTS, entry_points=ENTRY_POINTS):
    layout, entry_point = draw(st.sampled_from(layouts)), draw(st.sampled_from(entry_points))
    options = {
        "loss_reduction": draw(st.sampled_from(["sum", "mean"])),
        "divisor": draw(st.sampled_from([None, None, 5])),
        "transport": draw(st.sampled_from(["auto", "collective"])),
        "bucket_mb": draw(st.sampled_from([None, 2**-15])),
    }
    items = st.tuples(*[st.integers(0, 3)] * 4)
    if options["loss_reduction"] == "mean" and layout in ("experts", "fully_shard"):
        items = items.map(lambda n: (n[0], n[0], n[2], n[2]))  # Sharers must count alike.
    if entry_point in ("optimizer", "class", "switch"):  # These have one weight for all steps.
        items = st.just(draw(items))
    skipped = st.tuples(*[st.frozensets(st.integers(0, BLOCKS - 1))] * 2)
    count = 4 if entry_point == "overlap" else 2
    steps = draw(st.tuples(*[st.builds(Step, items, skipped)] * count))
    flags = draw(st.booleans()), draw(st.booleans())
    return Run(layout, entry_point, steps, options, draw(st.sampled_from([None, 0.3])), *flags)


def loss_of(net, run, number, rank, device="cpu"):
    """`rank` counts the ranks that see different data."""
    step, replica = run.steps[number], rank if run.layout in ("tensor", "sequence") else rank // 2
    losses = net(batch(number, rank, device), step.skipped[replica])[: step.items[rank]]
    return losses.sum() / (max(len(losses), 1) if run.options["loss_reduction"] == "mean" else 1)


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1, foreach=False)


def train_on_mesh(run, device="cpu"):
    mesh, rank = the_mesh(device=device), data_rank(run.layout, dist.get_rank())
    # The second replica begins with other weights, so that the broadcast matters.
    model = Model(seed=dist.get_rank() // 2).to(device)
    net = parallelize(model, run.layout, mesh, run.shards_root)
    optimizer, group = optimizer_for(model), data_mesh(run.layout, mesh)
    options = {**run.options, "group": group, "weight": run.steps[0].items[rank]}
    if run.entry_point == "class":
        net = lazyreduce.DistributedDataParallel(model, **options)
    elif run.entry_point == "switch":
        with lazyreduce.patch(**{**options, "group": None}):
            net = torch.nn.parallel.DistributedDataParallel(model, device_mesh=group)
    elif "optimizer" in run.entry_point:
        norm = run.max_norm
        optimizer = lazyreduce.wrap_optimizer(optimizer, model, max_grad_norm=norm, **options)
    else:
        lazyreduce.broadcast(model, group=group)

    history = []
    for number, step in enumerate(run.steps):
        optimizer.zero_grad(run.set_to_none)
        options["weight"], norm = step.items[rank], None
        if run.entry_point == "overlap":
            with lazyreduce.overlap(model, **options):
                loss_of(net, run, number, rank, device).backward()
        else:
            loss_of(net, run, number, rank, device).backward()
        if run.entry_point == "sync":
            lazyreduce.sync(model, **options)
        elif run.entry_point == "optimizer.sync":
            optimizer.sync(weight=step.items[rank])
        if run.max_norm and "optimizer" not in run.entry_point:
            norm = lazyreduce.clip_grad_norm_(model, run.max_norm, group=group)
        optimizer.step()
        norm = optimizer.grad_norm if "optimizer" in run.entry_point else norm
        grads = {name: whole(p.grad) for name, p in model.named_parameters()}
        history.append((grads, {n: whole(p) for n, p in model.named_parameters()}, whole(norm)))
    lazyreduce.check_replicas([model, optimizer], group=group)
    return history


def train_alone(run):
    model, history = Model(), []
    optimizer, is_mean = optimizer_for(model), run.options["loss_reduction"] == "mean"
    for number, step in enumerate(run.steps):
        weights = step.items[: 2 if run.layout in ("tensor", "sequence") else 4]
        optimizer.zero_grad(run.set_to_none or not sum(weights))
        for rank, weight in enumerate(weights):
            if weight:
                factor = (weight if is_mean else 1) / (run.options["divisor"] or sum(weights))
                (factor * loss_of(model, run, number, rank)).backward()
        norm = None
        if run.max_norm:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), run.max_norm)
        optimizer.step()
        grads = {name: whole(p.grad) for name, p in model.named_parameters()}
        history.append((grads, {n: whole(p) for n, p in model.named_parameters()}, norm))
    return history


def check(run, ranks, device="cpu"):
    first, *others = ranks.run(train_on_mesh, run, device)
    torch.testing.assert_close(first, train_alone(run), rtol=1e-4, atol=1e-5)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
