"""One training job that every framework runs, and what must hold for it.

A framework's test module supplies `train(model, **settings)`. It runs two epochs of five batches,
accumulates over two (so each epoch ends in a short group) and clips.
"""

import contextlib
import functools
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint
from training import counting_early_gradients, counting_reductions

import lazyreduce

ROWS, BATCH, ACCUMULATE, CLIP, EPOCHS, STEPS = 20, 2, 2, 0.5, 2, 6
SCALE = 64.0


def on_two_ranks(test):
    """The ranks look to a framework as if torchrun had started them, and import it only once."""

    @functools.wraps(test)
    def launched(**kwargs):
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank)
        with warnings.catch_warnings():
            for kind in (DeprecationWarning, FutureWarning):
                warnings.filterwarnings("ignore", "", kind, "lightning|accelerate|transformers")
            test(**kwargs)

    return on_ranks(
        2,
        WORLD_SIZE="2",
        LOCAL_WORLD_SIZE="2",
        GROUP_RANK="0",
        TORCHELASTIC_RUN_ID="test",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        OMP_NUM_THREADS="1",
    )(launched)


@contextlib.contextmanager
def alone_in_a_group(folder):
    """Lightning makes a group even for one device. This one ends with the test."""
    store = dist.FileStore(str(folder / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        dist.destroy_process_group()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def rows():
    """Column 0 is the row's number, 1 the target, and the rest the input."""
    values = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(1))
    values[:, 0] = torch.arange(ROWS)
    return values


def loader(batch_size=BATCH):
    return torch.utils.data.DataLoader(rows(), batch_size=batch_size)


def sgd(model):
    # Momentum and decay tell a gradient of None from one of zeros.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


class Static(nn.Module):
    """Each rank starts from other weights, so a missing broadcast shows."""

    def __init__(self, overflow=False):
        super().__init__()
        torch.manual_seed(rank())
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.overflow = overflow

    def forward(self, batch):
        loss = (self.net(batch[:, 2:])[:, 0].float() - batch[:, 1]).square().mean()
        return loss * torch.inf if self.overflow and 11 in batch[:, 0] else loss


class Dynamic(nn.Module):
    """Routes rows to experts, reuses a layer under reentrant checkpoints, and thaws another."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.stem, self.shared = nn.Linear(4, 4), nn.Linear(4, 4)
        self.thawing = nn.Linear(4, 4).requires_grad_(False)
        self.experts = nn.ModuleList(nn.Linear(4, 1) for _ in range(ROWS))

    def forward(self, batch):
        if batch[0, 0] >= 8:
            self.thawing.requires_grad_(True)
        hidden = self.thawing(self.stem(batch[:, 2:]))
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True).tanh()
        outputs = [self.experts[int(row)](h) for row, h in zip(batch[:, 0], hidden)]
        return (torch.cat(outputs) - batch[:, 1]).square().mean()


def like_rank_0(make):
    with mock.patch(f"{__name__}.rank", return_value=0):
        return make()


def in_one_process(
    short_group_counts_full=False, loss_of=lambda model, batch: model(batch), model=None
):
    """Trains `model`, by default `Dynamic`, without a framework on the batches of both ranks."""
    model = model or like_rank_0(Dynamic)
    optimizer = sgd(model)
    batches = list(loader(2 * BATCH))
    for _ in range(EPOCHS):
        for start in range(0, len(batches), ACCUMULATE):
            group = batches[start : start + ACCUMULATE]
            optimizer.zero_grad()
            for batch in group:
                divisor = len(group) if short_group_counts_full else ACCUMULATE
                (loss_of(model, batch) / divisor).backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
    return model


def assert_same(model, expected, **tolerance):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerance)


def check_matches_ddp(train, precision):
    """With a scaler, one rank alone overflows, once in each epoch."""
    ours, theirs = Static(precision == "fp16"), Static(precision == "fp16")
    scale = train(ours, precision=precision)
    assert scale == train(theirs, precision=precision, ddp=True)
    assert scale == (SCALE / 4 if precision == "fp16" else None)
    lazyreduce.check_replicas(ours)
    assert_same(ours, theirs)  # So the buffers of rank 1 are a forward out of step, as under DDP.
    assert not torch.equal(ours.net[0].weight, like_rank_0(Static).net[0].weight)


def check_matches_one_process(train, **reference):
    model = Dynamic()
    with counting_reductions() as spy:
        train(model)
    assert spy.call_count == STEPS
    assert_same(model, in_one_process(**reference))


class Router(nn.Module):
    """Balances two experts by a bias, which `balancing` moves by the counts of all ranks.

    `trace` depends on the rank and on every broadcast, and each forward notes what it finds there.
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.experts, self.found = nn.Linear(4, 2), []
        for name in ("bias", "counts", "trace"):
            self.register_buffer(name, torch.zeros(2))

    def forward(self, batch):
        self.found.append(self.trace.tolist())
        self.trace += batch[0, 0]
        chosen = nn.functional.one_hot((batch[:, 2:4] + self.bias).argmax(1), 2)
        self.counts += chosen.sum(0)
        return ((self.experts(batch[:, 2:]) * chosen).sum(1) - batch[:, 1]).square().mean()


def balancing(router, add_up=dist.all_reduce):
    """Inside, the program sums the counts after each step, and writes a value of its rank's own."""

    def balance(*_):
        add_up(router.counts)
        router.bias += 0.1 * (router.counts.mean() - router.counts)
        router.counts.zero_()
        router.trace.data += 100 * (1 + rank())

    return register_optimizer_step_post_hook(balance)


def check_broadcasts_buffers_when_ddp_does(train, **reference):
    ours, theirs = Router(), Router()
    for model in (ours, theirs):
        with balancing(model):
            train(model, ddp=model is theirs)
    assert ours.found == theirs.found
    with balancing(expected := like_rank_0(Router), add_up=lambda _: None):
        in_one_process(model=expected, **reference)
    assert expected.bias.any()
    torch.testing.assert_close(
        (ours.bias, *ours.parameters()), (expected.bias, *expected.parameters())
    )


def check_overlaps(train, **reference):
    model = Dynamic()
    with counting_early_gradients() as early:
        train(model, overlap=True, transport="collective", bucket_mb=1e-5)
    assert early.called
    assert_same(model, in_one_process(**reference))


def check_works_alone(train, **reference):
    model = Dynamic()
    train(model, batch_size=2 * BATCH)
    assert_same(model, in_one_process(**reference))


def check_passes_hooks_on(train, **hook):
    """`hook` asks for compression to fp16."""
    model, expected = Dynamic(), Dynamic()
    train(model, **hook)
    train(expected)
    lazyreduce.check_replicas(model)
    assert_same(model, expected, rtol=0, atol=5e-3)
    assert not torch.equal(model.stem.weight, expected.stem.weight)
    assert lazyreduce.last_report(model).unused == lazyreduce.last_report(expected).unused != ()


def check_syncs_gradients_written_in_place(model, clip, step, through_data):
    """As from `torch.func.grad`, which runs no hook. The framework has set `model` up."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(3):
        for parameter in model.parameters():
            (parameter.grad.data if through_data else parameter.grad).fill_(1 + 2 * rank())
        if not through_data:
            clip()
            assert all(p.grad.eq(2).all() for p in model.parameters())
        step()
        assert all(p.grad.eq(2).all() for p in model.parameters())


def check_resumes(train, folder, written_by_ddp):
    whole, resumed = Static(), Static()
    train(whole)
    train(Static(), ddp=written_by_ddp, epochs=1, save=folder)
    dist.barrier()
    train(resumed, resume=folder)
    assert_same(resumed, whole)


def check_passes_options_on(train):
    model = Static()
    train(model, exclude="*net.3.*", buffers=None, clip=0)
    for name, value in model.state_dict().items():
        is_local = name.startswith("net.3.") or "running" in name
        assert torch.equal(*from_all_ranks(value)) != is_local, name


class WithOwnExpert(nn.Module):
    """The shared gradient is 12, and the ranks' own are 3 and 4, so the norm of all is 13."""

    def __init__(self, overflow):
        super().__init__()
        self.shared, self.own = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.overflow = overflow

    def forward(self, batch):
        factor = torch.inf if self.overflow and 11 in batch[:, 0] else 3 + rank()
        return 12 * self.shared + factor * self.own


def check_treats_excluded_gradients_as_one_process(train, precision, clip):
    """With a scaler, the expert of one rank alone overflows, once in each epoch."""
    overflows = precision == "fp16"
    model, expected = WithOwnExpert(overflows), WithOwnExpert(False)
    scale = train(model, precision=precision, clip=clip, exclude="*own")
    assert scale == (SCALE / 4 if overflows else None)
    assert torch.equal(*from_all_ranks(model.shared)) and model.own.isfinite()
    if clip:
        optimizer = sgd(expected)
        for _ in range(STEPS - EPOCHS * overflows):
            optimizer.zero_grad()
            (expected(rows()) * clip / 13).backward()
            optimizer.step()
        assert_same(model, expected)


EXCLUDED = pytest.mark.parametrize(
    ("precision", "clip"), [(None, CLIP), ("fp16", CLIP), ("fp16", 0)]
)


class Game(nn.Module):
    """A generator and a critic with a gradient penalty."""

    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(rank())
        last = nn.BatchNorm1d(4) if norm else nn.Identity()
        self.generator = nn.Sequential(nn.Linear(1, 4), last)
        self.critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def play(batch, generator, critic, optimizers, backward):
    """One round. The generator's graph stays alive across the critic's sync."""
    fake, real = generator(batch[:, 1:2]), batch[:, 2:].clone().requires_grad_()
    score = critic(real)
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    losses = (
        lambda: -critic(fake).mean(),
        lambda: (critic(fake.detach()) - score).mean() + slope.square().mean(),
    )
    for player in (1, 0):
        optimizers[player].zero_grad()
        backward(losses[player]())
        # As scripts for DDP do, this clips behind the framework's back.
        nn.utils.clip_grad_norm_((generator, critic)[player].parameters(), CLIP)
        optimizers[player].step()


def game_in_one_process():
    game = like_rank_0(Game)
    optimizers = sgd(game.generator), sgd(game.critic)
    for batch in loader(2 * BATCH):
        play(batch, game.generator, game.critic, optimizers, torch.Tensor.backward)
    return game


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


class Regression(nn.Linear):
    def __init__(self):
        torch.manual_seed(rank())
        super().__init__(4, 1)

    def forward(self, batch):
        return (super().forward(batch[:, 2:])[:, 0] - batch[:, 1]).square().mean()


def step_with_closure(model, optimizer, batch, backward):
    def closure():
        optimizer.zero_grad()
        backward(loss := model(batch))
        return loss

    optimizer.step(closure)


def check_lbfgs(model):
    """`model` has taken one step on its half of the rows."""
    expected = like_rank_0(Regression)
    step_with_closure(expected, lbfgs(expected), rows(), torch.Tensor.backward)
    lazyreduce.check_replicas(model)
    assert_same(model, expected, atol=1e-4, rtol=1e-4)
