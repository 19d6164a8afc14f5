"""One model in each of torch's parallel layouts on a 2 × 2 mesh, and its twin for one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel

LAYOUTS = ["tensor", "sequence", "experts", "fully_shard"]
WIDTH, EXPERTS, BLOCKS = 4, 2, 2

FULLY_SHARD_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # Not in torch 2.6.
runs_fully_shard = pytest.mark.skipif(
    not FULLY_SHARD_RUNS_ON_CPU, reason="this torch cannot run fully_shard on the CPU"
)
FULLY_SHARD = pytest.param("fully_shard", marks=runs_fully_shard)


@functools.cache
def the_mesh(shape=(2, 2), names=("dp", "inner"), device="cpu"):
    return init_device_mesh(device, shape, mesh_dim_names=names)


def data_mesh(layout, mesh):
    """Returns the ranks that see different data."""
    return mesh["dp"] if layout in ("tensor", "sequence") else mesh


def data_rank(layout, rank):
    return rank // 2 if layout in ("tensor", "sequence") else rank


def whole(tensor):
    """Every rank of a DTensor's mesh must call this."""
    if tensor is None:
        return None
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, group):
        ctx.group = group
        dist.all_reduce(tensor := tensor.clone(), group=group)
        return tensor

    @staticmethod
    def backward(ctx, grad):
        return _Sum.apply(grad.contiguous(), ctx.group), None


class Experts(nn.Module):
    """Every expert sees every token, and the result is their sum."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 2)

    def forward(self, x):
        if not isinstance(self.weight, DTensor):
            return torch.tanh(x @ self.weight.unsqueeze(1)).sum(0)
        group = self.weight.device_mesh.get_group()
        tokens = x.new_zeros(group.size(), *x.shape).index_copy(
            0, torch.tensor([group.rank()], device=x.device), x[None]
        )
        tokens = _Sum.apply(tokens, group)
        outputs = torch.tanh(tokens @ self.weight.to_local()[:, None, None]).sum(0)
        return _Sum.apply(outputs, group)[group.rank()]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.experts = nn.LayerNorm(WIDTH), Experts()
        self.up, self.down = nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))  # Under fully_shard, one shard of it is empty.

    def forward(self, x):
        return x + self.gain * self.experts(self.down(torch.tanh(self.up(self.norm(x)))))


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x, skipped=()):
        """Returns a loss for each item."""
        for number, block in enumerate(self.blocks):
            x = x if number in skipped else block(x)
        return self.head(x).square().mean((1, 2))


def parallelize(model, layout, mesh, shards_root=True):
    inner = mesh[mesh.mesh_dim_names[-1]]
    for block in model.blocks:
        if layout == "fully_shard":
            fully_shard(block, mesh=inner)
        elif layout == "experts":
            shards = distribute_tensor(block.experts.weight.detach(), inner, [Shard(0)])
            block.experts.weight = nn.Parameter(shards)
        elif layout == "tensor":
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, inner, plan)
        else:
            _split_sequence(block, inner)
    if layout == "fully_shard" and shards_root:
        fully_shard(model, mesh=inner)
    return model


def _split_sequence(block, mesh):
    """The norm sees a part of the sequence on each rank, so its gradient is `Partial`."""
    plan = {
        "norm": parallel.SequenceParallel(),
        "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "down": parallel.RowwiseParallel(),
    }
    parallel.parallelize_module(block, mesh, plan)

    def split(_, inputs):
        return DTensor.from_local(inputs[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)])

    block.norm.register_forward_pre_hook(split, prepend=True)


def batch(step, rank, device="cpu"):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(3, 2, WIDTH, generator=generator).to(device)
