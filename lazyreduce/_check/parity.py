"""Trains small, awkward models through each entry point, and compares the weights with a reference.

The reference is the same training in one process, which sees the rows of all ranks. What a model
uses depends on the step and on the rank's role. There are four roles however many ranks there are,
so that one process can do the work of all of them in four passes.

Matrix products are in float64, which a GPU never rounds to TF32. That allows a tolerance so tight
that one wrong rank in thousands shows.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lazyreduce

from .._comm.channel import to_bytes
from .._errors import name_ranks
from . import count_ranks, gather, own_rank, say, summarize

FEATURES = 16
FIRST, LAST = 0, 3  # The roles of the first and the last rank. The others have role 1 or 2.
STEPS = 5  # An overlap sends early from its third step on.
_MAX_NORM = 0.2


# The models.


def role_of(rank: int, size: int) -> int:
    return FIRST if rank == 0 else LAST if rank == size - 1 else 1 + rank % 2


def _linear() -> nn.Linear:
    return nn.Linear(FEATURES, FEATURES, dtype=torch.float64)


class Model(nn.Module):
    """A model whose `forward` returns its mean loss on some rows, given a role and a step."""

    title: str
    tolerance = 1e-8  # As a share of the largest change that training makes to a parameter.

    def begin_step(self, step: int) -> None:
        """Changes the model before a step. It runs on every rank, with or without data."""


class SkippedExperts(Model):
    title = "skipped experts"

    def __init__(self) -> None:
        super().__init__()
        self.stem = _linear()
        self.experts = nn.ModuleList(_linear() for _ in range(5))  # The last is never used.

    def forward(self, rows: Tensor, role: int, step: int) -> Tensor:
        return self.experts[(role + step) % 4](self.stem(rows).tanh()).square().mean()


class UnfrozenLater(Model):
    title = "layer unfrozen later"

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = _linear().requires_grad_(False), _linear()

    def begin_step(self, step: int) -> None:
        self.body.requires_grad_(step > 0)

    def forward(self, rows: Tensor, role: int, step: int) -> Tensor:
        return self.head(self.body(rows).tanh()).square().mean()


class ReusedBlock(Model):
    title = "checkpointed, reused"

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.block = _linear(), _linear()

    def forward(self, rows: Tensor, role: int, step: int) -> Tensor:
        hidden = self.stem(rows)
        for _ in range(2 + role % 2):
            hidden = checkpoint(self.block, hidden.tanh(), use_reentrant=True)
        return hidden.square().mean()


class TiedAndTransposed(Model):
    title = "tied, transposed"

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = _linear(), _linear()
        self.encoder.weight = self.decoder.weight = nn.Parameter(self.encoder.weight.detach().T)

    def forward(self, rows: Tensor, role: int, step: int) -> Tensor:
        return (self.decoder(self.encoder(rows).tanh()) - rows).square().mean()


class LargeTensor(Model):
    """A model with a gradient that is too large to travel in a message or a bucket."""

    title = "large float32 tensor"
    tolerance = 1e-3

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(80_000, FEATURES) * 1e-7)  # As small as an update.
        self.ramp: Tensor
        self.register_buffer("ramp", torch.linspace(1, 2, len(self.table))[:, None], False)

    def forward(self, rows: Tensor, role: int, step: int) -> Tensor:
        return ((self.table * self.ramp).mean(0) * rows.float()).sum(1).mean()


class MixedDtypes(Model):
    """A model with a bfloat16 part. Only two ranks use it: a sum of hundreds is mostly rounding."""

    title = "mixed with bfloat16"
    tolerance = 0.1

    def __init__(self) -> None:
        super().__init__()
        self.layer = _linear()
        self.gain = nn.Parameter(torch.zeros(FEATURES, dtype=torch.bfloat16))

    def forward(self, rows: Tensor, role: int, step: int) -> Tensor:
        loss = self.layer(rows).square().mean()
        return loss + (self.gain.double() * rows.abs()).mean() if role in (FIRST, LAST) else loss


MODELS = (SkippedExperts, UnfrozenLater, ReusedBlock, TiedAndTransposed, LargeTensor, MixedDtypes)


# The training.


class Share(NamedTuple):
    """The data of one rank, or of all ranks with one role."""

    role: int
    rows: Tensor  # By step, row and feature.

    @property
    def weight(self) -> int:
        return self.rows.shape[1]

    def backward(self, forward: nn.Module, step: int, factor: float = 1) -> None:
        (forward(self.rows[step], self.role, step) * factor).backward()


def shares_of_ranks(size: int) -> list[Share]:
    """Each rank has rows of its own, and their number depends on its role."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(size, STEPS, 2 + LAST, FEATURES, dtype=torch.float64, generator=generator)
    roles = [role_of(rank, size) for rank in range(size)]
    return [Share(role, theirs[:, : 2 + role]) for role, theirs in zip(roles, rows)]


def _optimizer(model: Model) -> torch.optim.Optimizer:
    """Returns SGD, since Adam would hide a wrong scale.

    Weight decay makes a gradient of zeros differ from no gradient.
    """
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def _steps(model: Model, optimizer: torch.optim.Optimizer) -> Iterable[int]:
    for step in range(STEPS):
        model.begin_step(step)
        optimizer.zero_grad()
        yield step
        optimizer.step()


def _with_sync(model: Model, share: Share) -> None:
    lazyreduce.broadcast(model)
    for step in _steps(model, _optimizer(model)):
        share.backward(model, step)
        lazyreduce.sync(model, weight=share.weight)


def _in_lockstep(model: Model, share: Share) -> None:
    lazyreduce.broadcast(model)
    turns = lazyreduce.lockstep(range(STEPS - (share.role == LAST)))
    for step, (_, active) in zip(_steps(model, _optimizer(model)), turns, strict=True):
        if active:
            share.backward(model, step)
        lazyreduce.sync(model, weight=share.weight * active)


def _with_overlap(model: Model, share: Share) -> None:
    lazyreduce.broadcast(model)
    for step in _steps(model, _optimizer(model)):
        with lazyreduce.overlap(model, weight=share.weight, transport="collective"):
            share.backward(model, step)


def _with_class(model: Model, share: Share) -> None:
    wrapper = lazyreduce.DistributedDataParallel(model, weight=share.weight)
    for step in _steps(model, _optimizer(model)):
        share.backward(wrapper, step)


def _with_optimizer(model: Model, share: Share, shard: bool = False) -> None:
    optimizer = lazyreduce.wrap_optimizer(
        _optimizer(model), model, max_grad_norm=_MAX_NORM, shard=shard, weight=share.weight
    )
    for step in _steps(model, optimizer):
        share.backward(model, step)


class EntryPoint(NamedTuple):
    title: str
    train: Callable[[Model, Share], None]
    clips: bool = False
    last_rank_runs_out: bool = False


ENTRY_POINTS = (
    EntryPoint("sync", _with_sync),
    EntryPoint("lockstep", _in_lockstep, last_rank_runs_out=True),
    EntryPoint("overlap", _with_overlap),
    EntryPoint("class", _with_class),
    EntryPoint("optimizer", _with_optimizer, clips=True),
    EntryPoint("sharded", partial(_with_optimizer, shard=True), clips=True),
)


def train_alone(model: Model, shares: list[Share], like: EntryPoint) -> None:
    """Trains the reference on all ranks' rows, with nothing of lazyreduce."""
    roles = sorted({share.role for share in shares})
    merged = [Share(r, torch.cat([s.rows for s in shares if s.role == r], 1)) for r in roles]
    for step in _steps(model, _optimizer(model)):
        has_run_out = like.last_rank_runs_out and step == STEPS - 1
        present = [share for share in merged if not (has_run_out and share.role == LAST)]
        for share in present:
            share.backward(model, step, share.weight / sum(other.weight for other in present))
        if like.clips:
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM)


# The comparison.


def compare_all(device: torch.device) -> list[str]:
    """Prints a table, and returns the problems, the same on every rank."""
    shares, problems = shares_of_ranks(count_ranks()), []
    say("", "Training against one process", "", _row("", (entry.title for entry in ENTRY_POINTS)))
    for kind in MODELS:
        found = [_compare(kind, entry, shares, device) for entry in ENTRY_POINTS]
        say(_row(kind.title, ("WRONG" if problem else "ok" for problem in found)))
        problems += [f"{kind.title}, {e.title}: {p}" for e, p in zip(ENTRY_POINTS, found) if p]
    return problems


def _row(title: str, cells: Iterable[str]) -> str:
    return f"  {title:<22}{''.join(f'{cell:<11}' for cell in cells)}".rstrip()


def _compare(
    kind: type[Model], entry: EntryPoint, shares: list[Share], device: torch.device
) -> str | None:
    # The ranks start from different weights, which the entry point must make the first rank's.
    model, start = _build(kind, own_rank()).to(device), _build(kind, 0)
    role, rows = shares[own_rank()]
    reference, refusal = copy.deepcopy(start), None
    train_alone(reference, shares, entry)
    try:
        entry.train(model, Share(role, rows.to(device)))
        lazyreduce.check_replicas(model)
    except lazyreduce.MismatchError as error:  # All ranks raise it, and can go on.
        refusal = f"MismatchError: {error}"

    got = [parameter.detach().cpu() for parameter in model.parameters()]
    triples = zip(got, reference.parameters(), start.parameters())
    errors = [error_of(mine, wanted.detach(), first.detach()) for mine, wanted, first in triples]
    worst = max(zip(errors, (name for name, _ in model.named_parameters())))
    worsts, digests = zip(*gather((worst, _digest(got))))
    if wrong := [rank for rank, (size, _) in enumerate(worsts) if size > kind.tolerance]:
        size, name = max(worsts)
        return refusal or (
            f"the weights on {name_ranks(wrong)} are not those of one process. {name} is off by "
            f"{size:.1e} of its change, where {kind.tolerance:.0e} is allowed."
        )
    if len(set(digests)) > 1:
        return f"the ranks' weights differ. Checksums: {', '.join(summarize(digests))}"
    return refusal


def _build(kind: type[Model], seed: int) -> Model:
    torch.manual_seed(seed)
    return kind()


def error_of(got: Tensor, wanted: Tensor, origin: Tensor | float = 0.0) -> float:
    """Returns the largest difference, as a share of `wanted`'s distance from `origin`.

    A NaN in either tensor gives inf.
    """
    difference = (got - wanted).abs().max().double()
    if difference == 0:
        return 0.0
    share = difference / (wanted - origin).abs().max()
    return float(share.nan_to_num(nan=torch.inf, posinf=torch.inf))


def _digest(tensors: list[Tensor]) -> str:
    return hashlib.sha256(b"".join(to_bytes(t.contiguous()) for t in tensors)).hexdigest()[:8]
