"""Draws training runs, and builds their models and losses. Nothing here imports lazyreduce."""

import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

MOST_RANKS = 4
FULL = [torch.float32, torch.float64]
HALF = [torch.bfloat16, torch.float16]
COMPLEX = [torch.complex64, torch.complex128]


@dataclass(frozen=True)
class Param:
    kind: str  # dense, embedding or sparse
    shape: tuple
    dtype: torch.dtype
    strides: str = "contiguous"
    tied: bool = False


@dataclass(frozen=True)
class Step:
    frozen: frozenset
    # By rank, then by micro-batch: pairs of a parameter's index and the way it is used.
    uses: tuple
    weights: tuple


@dataclass(frozen=True)
class Scenario:
    seed: int
    params: tuple
    steps: tuple
    optimizer: str
    entry_point: str
    options: dict
    set_to_none: bool
    max_grad_norm: float | None
    reversed_on_odd_ranks: bool


_SHAPES = st.one_of(
    st.lists(st.integers(1, 5), max_size=4).map(tuple),
    st.sampled_from([(0,), (3, 0), (4, 3, 1, 1), (37, 11), (700,)]),
)
_STRIDES = ["contiguous", "reversed", "channels_last", "differs_by_rank", "gapped"]


@st.composite
def _params(draw, optimizer, sparse):
    kinds = {"sgd": ["dense", "dense", "embedding", "sparse"], "sparse_adam": ["embedding"]}
    kind = draw(st.sampled_from(kinds.get(optimizer, ["dense"]) if sparse else ["dense"]))
    if kind != "dense":
        shape = (draw(st.integers(1, 9)), draw(st.integers(1, 4)))
        return Param(kind, shape, draw(st.sampled_from(FULL)))
    dtypes = {"fused_adamw": FULL, "adafactor": FULL}.get(optimizer, 2 * FULL + HALF + COMPLEX)
    # torch's fused kernels assume dense parameters with the strides of their state, even in a
    # checkpoint from another rank. Its Adafactor rounds by strides, and divides by the size.
    strides = _STRIDES[:-2] if optimizer in ("fused_adamw", "adafactor") else _STRIDES
    shape = draw(_SHAPES.filter(lambda shape: optimizer != "adafactor" or 0 not in shape))
    dtype, tied = draw(st.sampled_from(dtypes)), draw(st.booleans())
    if dtype not in FULL:  # In these, even SGD rounds by strides.
        strides = [choice for choice in strides if choice != "differs_by_rank"]
    return Param(kind, shape, dtype, draw(st.sampled_from(strides)), tied)


def _micro_batches(params, optimizer):
    ways = {
        "dense": ["plain", "twice", "checkpointed"],
        "embedding": ["few_rows", "all_rows"] + ["plain"] * (optimizer == "sgd"),
        "sparse": ["product"],
    }
    choices = [st.sampled_from([*ways[param.kind], None]) for param in params]
    batch = st.tuples(*choices).map(lambda c: tuple((i, way) for i, way in enumerate(c) if way))
    return st.lists(batch, max_size=2).map(tuple)


_WEIGHTS = st.one_of(
    st.just((1,) * MOST_RANKS), st.tuples(*[st.sampled_from([1, 0, 0.5, 3, 10])] * MOST_RANKS)
)


@st.composite
def scenarios(draw, entry_points, transports, sparse=True):
    entry_point = draw(st.sampled_from(entry_points))
    optimizers = ["sgd", "adamw", "fused_adamw", "adafactor"] + ["sparse_adam"] * sparse
    optimizer = draw(st.sampled_from(["sgd", *optimizers]))
    params = tuple(draw(st.lists(_params(optimizer, sparse), min_size=1, max_size=6)))
    batches = _micro_batches(params, optimizer)
    uses = st.one_of(st.tuples(*[batches] * MOST_RANKS), batches.map(lambda b: (b,) * MOST_RANKS))
    weights = _WEIGHTS if entry_point.endswith("sync") else st.just(draw(_WEIGHTS))
    frozen = st.frozensets(st.integers(0, len(params) - 1), max_size=2)
    steps = draw(st.lists(st.builds(Step, frozen, uses, weights), min_size=2, max_size=4))
    options = {
        "transport": draw(st.sampled_from(transports)),
        "loss_reduction": draw(st.sampled_from(["mean", "sum"])),
        "divisor": draw(st.sampled_from([None, None, None, 1, 7.5])),
        "unused": draw(st.sampled_from(["skip", "skip", "zeros"])),
        "bucket_mb": draw(st.sampled_from([None, None, 24 / 2**20, 2**-11, 2**-7])),
        "comm_dtype": draw(st.sampled_from([None] * 6 + [*HALF, torch.float32])),
    }
    if options["bucket_mb"] == 24 / 2**20 and any(torch.Size(p.shape).numel() > 99 for p in params):
        options["bucket_mb"] = 2**-12  # Hundreds of round trips would show nothing more.
    clips = entry_point not in ("sync", "ddp") and draw(st.booleans())
    return Scenario(
        seed=draw(st.integers(0, 999)),
        params=params,
        steps=tuple(steps),
        optimizer=optimizer,
        entry_point=entry_point,
        options=options,
        set_to_none=draw(st.sampled_from([True, True, False])),
        max_grad_norm=0.7 if clips else None,
        reversed_on_odd_ranks=draw(st.booleans()),
    )


def noise(shape, dtype, *key):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=generator).to(dtype)


def _lay_out(values, strides, rank):
    if strides == "reversed" or (strides == "differs_by_rank" and rank % 2):
        order = list(reversed(range(values.ndim)))
        return values.permute(order).contiguous().permute(order)
    if strides == "channels_last" and values.ndim == 4:
        return values.to(memory_format=torch.channels_last)
    if strides == "gapped":
        return torch.stack([values, values], -1)[..., 0]
    return values


class Model(nn.Module):
    """Each rank starts from values of its own; a broadcast must make them rank 0's."""

    def __init__(self, scenario, rank, device="cpu"):
        super().__init__()
        self.scenario, entries = scenario, []
        for i, param in enumerate(scenario.params):
            values = noise(param.shape, param.dtype, scenario.seed, i, rank).to(device)
            holder = nn.Module()
            if param.kind == "embedding":
                holder = nn.Embedding.from_pretrained(values, freeze=False, sparse=True)
            elif param.kind == "sparse":
                holder.weight = nn.Parameter((values * (values > -0.3)).to_sparse())
            else:
                holder.weight = nn.Parameter(_lay_out(values, param.strides, rank))
            entries.append((f"p{i}", holder))
            if param.tied:
                entries.append((f"tie{i}", nn.ParameterList([holder.weight])))
        for name, holder in entries[:: -1 if scenario.reversed_on_odd_ranks and rank % 2 else 1]:
            self.add_module(name, holder)

    @property
    def weights(self):
        return [getattr(self, f"p{i}").weight for i in range(len(self.scenario.params))]

    def freeze(self, frozen):
        for i, weight in enumerate(self.weights):
            weight.requires_grad_(i not in frozen)

    def forward(self, uses, key):
        device = self.weights[0].device
        loss = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True) * 1
        for i, way in uses:
            loss = loss + _term(self.weights[i], way, (self.scenario.seed, i, *key))
        return loss


def _term(weight, way, key):
    def pull(tensor, *more):
        target = noise(tensor.shape, tensor.dtype, *key, *more).to(tensor.device)
        error = tensor - target
        return (error * error.conj()).real.double().sum() / 4

    if way == "checkpointed" and weight.requires_grad:
        anchor = torch.zeros((), device=weight.device, requires_grad=True)
        return checkpoint(lambda zero: zero + pull(weight), anchor, use_reentrant=True)
    if way == "twice":
        return pull(weight) + pull(weight.flatten().flip(0), "again")
    if way in ("few_rows", "all_rows"):
        rows = (noise((3,), torch.float64, *key).abs() * 100).long() % len(weight)
        rows = rows if way == "few_rows" else torch.arange(len(weight))
        return pull(F.embedding(rows.to(weight.device), weight, sparse=True))
    if way == "product":
        inputs = noise((weight.shape[1], 2), weight.dtype, *key, "inputs").to(weight.device)
        return pull(torch.sparse.mm(weight, inputs / 2))
    return pull(weight)


def make_optimizer(scenario, weights):
    """A large eps keeps rounding errors in a gradient from growing in the step."""
    if scenario.optimizer == "sgd":
        dense = [w for w, p in zip(weights, scenario.params) if p.kind == "dense"]
        sparse = [w for w, p in zip(weights, scenario.params) if p.kind != "dense"]
        groups = [{"params": dense, "momentum": 0.9, "weight_decay": 0.3}, {"params": sparse}]
        return torch.optim.SGD(groups, lr=0.02)
    if scenario.optimizer == "sparse_adam":
        return torch.optim.SparseAdam(weights, lr=0.05, eps=0.1)
    if scenario.optimizer == "adafactor":
        return torch.optim.Adafactor(weights, lr=0.05, eps=(0.1, 1e-3), weight_decay=0.3)
    fused = scenario.optimizer == "fused_adamw"
    return torch.optim.AdamW(weights, lr=0.05, eps=0.1, weight_decay=0.3, fused=fused)


def snapshot(tensors):
    def copy(tensor):
        tensor = tensor.detach().cpu()
        return tensor.coalesce().clone() if tensor.is_sparse else tensor.clone()

    return [None if tensor is None else copy(tensor) for tensor in tensors]
