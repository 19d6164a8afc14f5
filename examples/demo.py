"""Trains a language model that DDP cannot, and compares it with a single process.

    torchrun --nproc-per-node 2 examples/demo.py [text file]

The model is a mixture of experts of which each rank uses a few. One block is used twice under
reentrant checkpointing, and the embedding of positions is unfrozen midway.
"""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lazyreduce

WIDTH, CONTEXT, BATCH, EXPERTS = 64, 48, 6, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.mix(attended.transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.positions.requires_grad_(False)
        self.shared = Block()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(EXPERTS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        inputs, targets = text[:, :-1], text[:, 1:]
        x = self.tokens(inputs) + self.positions.weight
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True)
        # Hash routing by a passage's first byte: unlike a learned gate, rounding cannot flip it.
        routes = (inputs[:, 0] % EXPERTS).tolist()
        x = x + torch.stack([self.experts[route](row) for route, row in zip(routes, x)])
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def batch_of(corpus: Tensor, step: int, ranks: Sequence[int]) -> Tensor:
    starts = []
    for rank in ranks:
        generator = torch.Generator().manual_seed(step * 4096 + rank)
        starts += torch.randint(len(corpus) - CONTEXT, (BATCH,), generator=generator).tolist()
    return torch.stack([corpus[start : start + CONTEXT + 1] for start in starts]).long()


def train(
    model: LanguageModel,
    corpus: Tensor,
    steps: int,
    ranks: Sequence[int],
    after_backward: Callable[[int, Tensor], None] = lambda step, loss: None,
    forward: nn.Module | None = None,
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-5)
    for step in range(steps):
        model.positions.requires_grad_(step >= steps // 2)
        optimizer.zero_grad()
        loss = (forward or model)(batch_of(corpus, step, ranks))
        loss.backward()
        after_backward(step, loss)
        optimizer.step()


def distance(first: nn.Module, second: nn.Module) -> float:
    return max((a - b).abs().max().item() for a, b in zip(first.parameters(), second.parameters()))


def try_torch_ddp(start: LanguageModel, corpus: Tensor, **flags: bool) -> str:
    """On a group of one, so that its failure cannot hang the others."""
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    group = dist.new_group([0])
    if dist.get_rank() != 0:
        return ""
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=group, **flags)
        train(model, corpus, 6, [0], forward=wrapped)
    except RuntimeError as error:
        return "fails: " + str(error).split(". ")[0]
    train(reference, corpus, 6, [0])
    return f"runs; after 6 steps its weights are {distance(model, reference):.1e} from one process"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=1400)
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read the text: {error}")
    if len(text) <= CONTEXT or arguments.steps < 1:
        parser.error(f"needs a text of more than {CONTEXT} bytes, and at least one step")

    device = lazyreduce.init()
    if not dist.is_initialized():
        parser.error("start this with torchrun, or run `make demo`")
    rank, size, steps = dist.get_rank(), dist.get_world_size(), arguments.steps
    corpus = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)

    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    torch.manual_seed(rank)
    model = LanguageModel().to(device)
    lazyreduce.broadcast(model)
    start, losses, began = copy.deepcopy(model), [], time.monotonic()
    say(f"Training on {len(text):,} bytes of text, on {size} ranks ({device.type})")

    def sync(step: int, loss: Tensor) -> None:
        report = lazyreduce.sync(model)  # The one line.
        losses.append(loss.item())
        if step == steps // 2:
            say("  the embedding of positions is unfrozen")
        if step % max(1, steps // 10) == 0 or step == steps - 1:
            idle = sum(name.endswith(".0.weight") for name in report.unused)
            say(
                f"  step {step + 1:4}/{steps}  loss {sum(losses) / len(losses):.3f}  "
                f"{idle:2} of {EXPERTS} experts unused  {time.monotonic() - began:3.0f} s"
            )
            losses.clear()

    train(model, corpus, steps, [rank], sync)
    lazyreduce.check_replicas(model)
    say("The replicas are equal bit for bit.\n\ntorch's DDP on the same model:")
    for flags in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        say(f"  {next(iter(flags), 'default'):24}{try_torch_ddp(start, corpus, **flags)}")

    if rank == 0:
        say("\nTraining again in one process, on all ranks' data")
        alone = copy.deepcopy(start)
        train(alone, corpus, steps, range(size))
        say(f"  largest difference from lazyreduce in any weight: {distance(model, alone):.1e}")
        say(f"  largest change of any weight in training:         {distance(start, alone):.1e}")


if __name__ == "__main__":
    main()
