"""Drawn training loops, run with torch's class and with ours."""

import contextlib
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import given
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
    def __init__(self):
        super().__init__()
        self.body = mlp(4, 4, 4)

    def forward(self, inputs):
        features = self.body(inputs)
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


def train(ours, loop, repeats):
    """The gradients of each step, and whether a DriftWarning came."""
    torch.manual_seed(0)
    net = (lazyreduce.DistributedDataParallel if ours else TorchDDP)(Model())
    optimizer, history = torch.optim.SGD(net.parameters(), 0.1), []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for number, actions in enumerate(loop * repeats):
            optimizer.zero_grad()
            losses = []
            for action in actions:
                with net.no_sync() if action.no_sync else contextlib.nullcontext():
                    if isinstance(action, Backward):
                        sum(losses[i] for i in action.forwards).backward()
                    else:
                        inputs = data(dist.get_rank(), number, len(losses))
                        losses.append(loss_of(net, inputs, action.loss_from))
            grads = [p.grad for p in net.parameters()]
            history.append([None if grad is None else grad.tolist() for grad in grads])
            optimizer.step()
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
