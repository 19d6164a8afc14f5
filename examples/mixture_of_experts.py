"""A mixture of experts with expert parallelism, which saves checkpoints and resumes from them.

    torchrun --nproc-per-node 4 examples/mixture_of_experts.py --checkpoint /path/to/folder

Each pair of ranks holds all experts between them, and sends each token to its expert's rank. Every
rank has its own batch, so the whole mesh is the `group`. The result is that of one process.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import lazyreduce

WIDTH, EXPERTS, TOKENS = 8, 4, 48
GROWS_AT = 6  # The step from which the model uses its second layer.


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r. Their gradients come back the same way."""

    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(1).max(1)
        if isinstance(self.experts, DTensor):
            outputs = self.ask_other_ranks(x, chosen)
        else:
            outputs = run_experts(self.experts, x, chosen)
        return x + gates[:, None] * outputs

    def ask_other_ranks(self, x, chosen):
        own, group = self.experts.to_local(), self.experts.device_mesh.get_group()
        order = chosen.argsort()
        sent = (chosen // len(own)).bincount(minlength=group.size())
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        sent, received = sent.tolist(), received.tolist()
        tokens = AllToAll.apply(x[order], sent, received, group)
        experts = AllToAll.apply(chosen[order] % len(own), sent, received, group)
        outputs = AllToAll.apply(run_experts(own, tokens, experts), received, sent, group)
        return outputs[order.argsort()]


def run_experts(weights, tokens, chosen):
    return torch.tanh(torch.einsum("ti,tio->to", tokens, weights[chosen]))


def save(folder, model, optimizer, step):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state, "step": step}, checkpoint_id=folder)


def load(folder, model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    # torch has just made up optimizer state for every parameter. One that had not been trained yet
    # has none in the checkpoint, and must have none afterwards, or Adam would miscount its steps.
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    for name in state["state"]:
        if f"optimizer.state.{name}.step" not in saved:
            state["state"][name] = {}
    checkpoint = {"model": weights, "optimizer": state, "step": 0}
    dcp.load(checkpoint, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return checkpoint["step"]


def train(steps, device, mesh=None, folder=None):
    """Returns the model, and each step's gradient norm."""
    torch.manual_seed(0)
    model = nn.Sequential(Layer(), Layer()).to(device)
    for layer in model if mesh else ():
        shards = distribute_tensor(layer.experts.detach(), mesh["experts"], [Shard(0)])
        layer.experts = nn.Parameter(shards)
    lazyreduce.broadcast(model, group=mesh)
    # torch's foreach kernels refuse a mix of DTensors and plain tensors.
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    first = load(folder, model, optimizer) if folder and Path(folder, ".metadata").exists() else 0

    norms, (rank, ranks) = [], (dist.get_rank(), mesh.size()) if mesh else (0, 1)
    for step in range(first, steps):
        everyones = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(step))
        x = everyones[rank::ranks].to(device)
        optimizer.zero_grad()
        output = model(x) if step >= GROWS_AT else model[0](x)
        (output - x.roll(1, 1)).square().mean(1).sum().backward()
        lazyreduce.sync(model, group=mesh, weight=len(x), loss_reduction="sum")
        norms.append(lazyreduce.clip_grad_norm_(model, 0.2, group=mesh))
        optimizer.step()
    if folder:
        save(folder, model, optimizer, max(first, steps))
    return model, norms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", help="a folder to resume from, and to save to")
    arguments = parser.parse_args()

    device, mesh = lazyreduce.init(), None
    if dist.is_initialized():
        sharers = 1 if dist.get_world_size() % 2 else 2
        shape = dist.get_world_size() // sharers, sharers
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "experts"))
    _, norms = train(arguments.steps, device, mesh, arguments.checkpoint)
    if not mesh or dist.get_rank() == 0:
        print("gradient norms:", *(f"{norm:.4f}" for norm in norms))


if __name__ == "__main__":
    main()
