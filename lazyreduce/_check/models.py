"""Small models that are awkward for data parallelism. Each returns its mean loss on some rows.

What a model uses depends on the step and on the rank's role. There are four roles however many
ranks there are, so that one process can do the work of all of them in four passes.

Matrix products are in float64, which a GPU never rounds to TF32. That allows a tolerance so tight
that one wrong rank in thousands shows.
"""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

FEATURES = 16
FIRST, LAST = 0, 3


def role_of(rank: int, size: int) -> int:
    return FIRST if rank == 0 else LAST if rank == size - 1 else 1 + rank % 2


def _linear() -> nn.Linear:
    return nn.Linear(FEATURES, FEATURES, dtype=torch.float64)


class Model(nn.Module):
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
        self.table = nn.Parameter(torch.randn(80_000, FEATURES) * 1e-7)  # The size of a step.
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
