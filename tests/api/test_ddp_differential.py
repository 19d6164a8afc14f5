"""Drawn training loops, run with torch's class and with ours."""

import contextlib
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import shared_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from training import data, mlp

import lazyreduce

REPEATS = 12  # Enough for the drift watch.


class Forward(NamedTuple):
    no_sync: bool
    loss_from: str


class Backward(NamedTuple):
    no_sync: bool
    forwards: list[int]


@st.composite
def steps(draw):
    """Forwards, and backward passes that each take some of the losses still open."""
    actions, waiting = [], []
    sources = st.sampled_from(["output", "output", "feature", "stored", "penalty", "nothing"])
    for number in range(draw(st.integers(1, 3))):
        actions.append(Forward(draw(st.booleans()), draw(sources)))
        waiting += [number] * (actions[-1].loss_from != "nothing")
        while waiting and draw(st.booleans()):
            taken = draw(st.lists(st.sampled_from(waiting), min_size=1, unique=True))
            actions.append(Backward(draw(st.booleans()), taken))
            waiting = [number for number in waiting if number not in taken]
    return actions + [Backward(False, [number]) for number in draw(st.permutations(waiting))]


class Model(nn.Module):
    def __init__(self, shifts=True):
        super().__init__()
        self.body, self.shifts = mlp(4, 4, 4), shifts
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, inputs):
        features = self.body(inputs + self.shift)
        if self.shifts:
            self.shift = inputs.detach().mean(0)
        self.stored = features.cos().mean()
        return features.square().mean()


def loss_of(net, inputs, source):
    features = []
    with net.module.body.register_forward_hook(lambda *args: features.append(args[2])):
        output = net(inputs.requires_grad_())
    if source == "penalty":
        return torch.autograd.grad(output, inputs, create_graph=True)[0].square().sum()
    return {"output": output, "feature": features[0].mean(), "stored": net.module.stored}.get(
        source
    )


def take_step(net, optimizer, number, actions, factor=1):
    optimizer.zero_grad()
    losses = []
    for action in actions:
        with net.no_sync() if action.no_sync else contextlib.nullcontext():
            if isinstance(action, Backward):
                (factor * sum(losses[i] for i in action.forwards)).backward()
            else:
                inputs = data(dist.get_rank(), number, len(losses))
                losses.append(loss_of(net, inputs, action.loss_from))
    grads = [None if p.grad is None else p.grad.tolist() for p in net.parameters()]
    optimizer.step()
    return grads


def train(ours, loop, repeats):
    """The gradients of each step, and whether a DriftWarning came."""
    torch.manual_seed(0)
    net = lazyreduce.DistributedDataParallel(Model(), verify="warn") if ours else TorchDDP(Model())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        history = [take_step(net, optimizer, *step) for step in enumerate(loop * repeats)]
    return history, any(warning.category is lazyreduce.DriftWarning for warning in said)


def accumulates_while_armed(loop):
    """Here torch syncs inside `no_sync`. We do not, since that forward may be one rank's alone."""
    is_armed = has_deferred = False
    for action in [action for actions in loop * 2 for action in actions]:
        if isinstance(action, Forward):
            is_armed, has_deferred = is_armed or not action.no_sync, action.no_sync
        elif is_armed and has_deferred and action.no_sync:
            return True
        else:
            is_armed = False
    return False


def test_ours_gives_torchs_gradients_or_equal_ones_or_says_so():
    ranks, outcomes = shared_ranks(2), []

    @given(loop=st.lists(steps(), min_size=1, max_size=2))
    def check(loop):
        (theirs, _), (other, _) = ranks.run(train, False, loop, 2)
        if theirs == other and not accumulates_while_armed(loop):
            (ours, warned), (other, _) = ranks.run(train, True, loop, 2)
            assert ours == other and not warned
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
            outcomes.append("as torch")
            return
        (ours, warned), (other, other_warned) = ranks.run(train, True, loop, REPEATS)
        assert warned == other_warned == (ours != other)
        outcomes.append("warned" if warned else "equal")

    check()
    assert {"as torch", "equal", "warned"} == set(outcomes)


def train_unevenly(loop, joins, overlap):
    """Rank 0 has data for one step. After that it joins, or else its losses count for nothing."""
    torch.manual_seed(0)
    net = lazyreduce.DistributedDataParallel(Model(shifts=False), verify="warn", overlap=overlap)
    optimizer, history = torch.optim.SGD(net.parameters(), 0.1), []
    with net.join(enable=joins), warnings.catch_warnings():
        warnings.simplefilter("ignore", lazyreduce.DriftWarning)  # Some loops never sync.
        for number, actions in enumerate(loop * 3):
            has_data = dist.get_rank() == 1 or number == 0
            if has_data or not joins:
                history.append(take_step(net, optimizer, number, actions, has_data))
    return history


def test_a_rank_that_has_joined_counts_as_one_whose_losses_are_zero():
    """torch's class hangs in most of these loops."""
    ranks = shared_ranks(2)

    @settings(max_examples=settings().max_examples // 5)
    @given(loop=st.lists(steps(), min_size=1, max_size=2), overlap=st.booleans())
    def check(loop, overlap):
        (_, joined), (_, padded) = (
            ranks.run(train_unevenly, loop, j, overlap) for j in (True, False)
        )
        torch.testing.assert_close(joined, padded, rtol=1e-4, atol=1e-6)

    check()
