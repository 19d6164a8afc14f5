"""Whatever a loop does between steps, the result is one process's, or every rank raises."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from ranks import shared_ranks
from torch import nn
from training import counting_early_gradients

import lazyreduce
from lazyreduce._options import parse
from lazyreduce.integrations._coordinator import Coordinator

SIZE, PARAMETERS, SCALE = 2, 3, 8.0
USES = st.lists(st.integers(-3, 3), min_size=PARAMETERS, max_size=PARAMETERS)  # 0 is unused.
# Each with how many times a rank's gradient counts.
REDUCTIONS = {
    "mean": (lambda rank: {}, (0.5, 0.5)),
    "weighted": (lambda rank: {"weight": (3, 1)[rank]}, (0.75, 0.25)),
    "one left out": (lambda rank: {"weight": rank}, (0, 1)),
    "sum": (lambda rank: {"loss_reduction": "sum", "weight": 2}, (0.25, 0.25)),
    "divisor": (lambda rank: {"divisor": 1}, (1, 1)),
}

PLAIN_OPTIMIZER = ("sync", "class", "class with overlap")


class Model(nn.ParameterList):
    __call__ = nn.Module.__call__

    def forward(self, uses):
        terms = (use * parameter.sum() for use, parameter in zip(uses, self) if use)
        return sum(terms, torch.zeros((), requires_grad=True))


class Loop:
    """One process, to which the test gives the data of all ranks."""

    def __init__(self, scaled):
        self.model = self.net = Model(torch.zeros(2) for _ in range(PARAMETERS))
        # Momentum and decay tell a gradient of None from one of zeros.
        self.optimizer = torch.optim.SGD(self.model, 0.5, momentum=0.5, weight_decay=0.125)
        self.scaler = torch.amp.GradScaler("cpu", SCALE, enabled=scaled)

    def backward(self, uses, factor=1):
        self.scaler.scale(factor * self.net(uses)).backward()

    def clip(self):
        if with_gradients := [p for p in self.model if p.grad is not None]:
            nn.utils.clip_grad_value_(with_gradients, 2.5)

    def zero(self, how):
        if how.startswith("optimizer"):
            self.optimizer.zero_grad(set_to_none=how == "optimizer")
        for parameter in () if how.startswith("optimizer") else self.model:
            if how == "None":
                parameter.grad = None
            elif parameter.grad is not None and how == "new zeros":
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad is not None:
                (parameter.grad.data if how == ".data" else parameter.grad).zero_()

    def freeze(self, index, frozen):
        self.model[index].requires_grad_(not frozen)

    def step(self):
        if any(parameter.grad is not None for parameter in self.model):
            self.take_step()

    def take_step(self):
        self.scaler.scale(torch.zeros(()))
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def weights(self):
        return torch.cat(list(self.model)).tolist()


class OnRank(Loop):
    def __init__(self, entry_point, reduction, scaled, bucket_mb):
        super().__init__(scaled)
        self.entry_point, self.accumulates = entry_point, False
        options = self.options = REDUCTIONS[reduction][0](dist.get_rank())
        overlaps = "overlap" in entry_point
        # Overlap leaves a bucket's worth to the end, so it needs a bucket smaller than the model.
        options["bucket_mb"] = bucket_mb or (1e-6 if overlaps else None)
        options["transport"] = "collective" if overlaps else "auto"
        if "class" in entry_point:
            self.net = lazyreduce.DistributedDataParallel(self.model, overlap=overlaps, **options)
        if "adapter" in entry_point:
            self.coordinator = Coordinator(parse(options), overlaps=overlaps)
            self.coordinator.adopt(self.model)
        if "optimizer" in entry_point:
            shard = "sharded" in entry_point
            self.optimizer = lazyreduce.wrap_optimizer(self.optimizer, shard=shard, **options)

    def backward(self, uses, accumulates):
        context = contextlib.nullcontext()
        if accumulates and self.net is not self.model:
            context = self.net.no_sync()
        elif accumulates and "adapter" in self.entry_point:
            context = self.coordinator.deferring(self.model)
        elif not accumulates and "block" in self.entry_point:
            context = lazyreduce.overlap(self.model, **self.options)
        is_adapter = "adapter" in self.entry_point
        with context, self.coordinator.backward() if is_adapter else contextlib.nullcontext():
            super().backward(uses[dist.get_rank()])

    def sync(self):
        if "adapter" in self.entry_point:
            self.coordinator.before("clip")
        elif self.entry_point in ("optimizer", "sharded optimizer"):
            self.optimizer.sync()
        else:
            lazyreduce.sync(self.model, **self.options)

    def step(self):
        if "adapter" in self.entry_point:
            self.coordinator.before("step", optimizer=self.optimizer)
        self.take_step() if "optimizer" in self.entry_point else super().step()

    def unrelated_backward(self):
        if dist.get_rank():
            torch.ones(1, requires_grad=True).sum().backward()


loops, early = [], []  # Each rank's own.


def sent_early():
    total, early[:] = sum(early), []
    return total


def start(*arguments):
    loops[:] = [OnRank(*arguments)]


def do(action, *arguments):
    try:
        with counting_early_gradients() as counter:
            getattr(loops[0], action)(*arguments)
        early.append(counter.call_count)
    except RuntimeError as error:
        if "would be counted again" not in str(error):
            raise
        return "refused"
    return loops[0].weights()


class BetweenSteps(RuleBasedStateMachine):
    steps = refusals = 0
    has_stepped = False

    def __init__(self, entry_point):
        super().__init__()
        self.entry_point, self.ranks = entry_point, shared_ranks(SIZE)
        self.is_sharded = "sharded" in entry_point
        # What the gradients may hold: something local, an earlier result, only the owner's share.
        self.local = self.reduced = self.shards = False

    @initialize(
        reduction=st.sampled_from(list(REDUCTIONS)),
        scaled=st.booleans(),
        bucket_mb=st.sampled_from([None, 1e-5]),
    )
    def start(self, reduction, scaled, bucket_mb):
        self.ranks.run(start, self.entry_point, reduction, scaled, bucket_mb)
        self.factors, self.is_mean = REDUCTIONS[reduction][1], reduction not in ("sum", "divisor")
        self.alone, self.is_scaled = Loop(scaled), scaled

    def run(self, action, *arguments):
        """A refusal must have a reason, and zeroing must mend it."""
        first, *others = self.ranks.run(do, action, *arguments)
        assert all(other == first for other in others)
        if first == "refused":
            assert self.shards or (self.reduced and not self.is_mean)
            BetweenSteps.refusals += 1
            self.zero("None")
            return False
        if action == "step":
            self.alone.step()
        assert first == pytest.approx(self.alone.weights(), abs=1e-4)
        return True

    @rule(uses=st.tuples(*[USES] * SIZE), accumulates=st.booleans())
    def backward(self, uses, accumulates):
        if "block" in self.entry_point and self.reduced and not self.is_mean:
            self.zero("None")  # Like `lazyreduce.sync`, it knows only of sums that it took.
        for own, factor in zip(uses, self.factors):
            if factor:
                self.alone.backward(own, factor)
        syncs = not accumulates and any(
            w in self.entry_point for w in ("class", "adapter", "block")
        )
        if self.run("backward", uses, accumulates):
            self.local, self.reduced = not syncs, self.reduced or syncs

    @rule()
    def sync(self):
        # `lazyreduce.sync` knows only of sums that it took itself, and that no step has used.
        is_told = not self.entry_point.startswith(("adapter", "optimizer", "sharded"))
        if is_told and self.reduced and not self.is_mean:
            self.zero("None")
        if self.run("sync"):
            self.local, self.reduced = False, True

    @precondition(lambda self: not self.local and not self.shards)
    @rule()
    def clip(self):
        self.alone.clip()
        self.run("clip")
        # After a step, a plain optimizer cannot tell this from a backward, and asks for a sync.
        self.local = self.has_stepped and self.entry_point in PLAIN_OPTIMIZER

    @rule(
        how=st.sampled_from(
            ["None", "in place", ".data", "new zeros", "optimizer", "optimizer, in place"]
        )
    )
    def zero(self, how):
        self.alone.zero(how)
        self.run("zero", how)
        self.reduced = self.shards = False
        # Zeros in place stay on those ranks alone that had a gradient.
        self.local = self.local and how not in ("None", "optimizer")

    @rule(index=st.integers(1, PARAMETERS - 1), frozen=st.booleans())
    def freeze(self, index, frozen):
        self.alone.freeze(index, frozen)
        self.run("freeze", index, frozen)

    @rule()
    def unrelated_backward(self):
        self.run("unrelated_backward")

    @rule()
    def step(self):
        if self.local and self.entry_point in PLAIN_OPTIMIZER:
            self.sync()
        if self.run("step"):
            BetweenSteps.steps += 1
            self.has_stepped = True
            self.local, self.reduced, self.shards = False, True, self.is_sharded

    @precondition(lambda self: "overlap" in self.entry_point)
    @rule()
    def steady_steps(self):
        for _ in range(2):
            self.zero("None")
            self.backward_and_step(([1, 2, 3], [3, 1, 1]))

    @rule(uses=st.tuples(*[USES] * SIZE))
    def backward_and_step(self, uses):
        self.backward(uses, False)
        self.step()


ENTRY_POINTS = [
    "sync",
    "class",
    "adapter",
    "optimizer",
    "sharded optimizer",
    "sync, optimizer",
    "sync, sharded optimizer",
    "class, optimizer",
    "class, sharded optimizer",
    "class with overlap",
    "adapter with overlap",
    "overlap block, sharded optimizer",
]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_each_sequence_is_right_or_raises_on_all_ranks(entry_point):
    BetweenSteps.steps = BetweenSteps.refusals = 0
    chosen = settings(max_examples=settings().max_examples // 4, stateful_step_count=25)
    run_state_machine_as_test(lambda: BetweenSteps(entry_point), settings=chosen)
    assert BetweenSteps.steps > max(20, BetweenSteps.refusals)
    assert any(shared_ranks(SIZE).run(sent_early)) == ("overlap" in entry_point)
