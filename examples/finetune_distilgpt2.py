"""Fine-tunes distilgpt2, thawing one more block from the top every few steps.

    torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py [--checkpoint FILE]

Needs `transformers`. The blocks recompute their activations in backward. The lines differ in
length, so each rank's gradient is weighted by its tokens. An existing checkpoint is resumed.
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lazyreduce

NAME = "distilbert/distilgpt2"
LINES = [
    "The ferry leaves at dawn.",
    "When the fog is thick, the ferry waits at the pier until the bell has rung twice.",
    "Nobody on the island owns a clock.",
    "The islanders tell the time by the ferry, and the ferry tells it by the tide.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--thaw-every", type=int, default=4)
parser.add_argument("--checkpoint", type=Path)
args = parser.parse_args()

device = lazyreduce.init()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(rank)  # For dropout: other masks on each rank, and the same in each run.

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(NAME).to(device).train().requires_grad_(False)
model.activation_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)  # It skips what has no gradient.

start = 0
if args.checkpoint and args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
lazyreduce.broadcast(model)

lines = [LINES[i % len(LINES)] for i in range(rank, max(len(LINES), ranks), ranks)]
batch = tokenizer(lines, padding=True, return_tensors="pt").to(device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
tokens = int((labels[:, 1:] != -100).sum())

for step in range(start, args.steps):
    model.transformer.h[-1 - step // args.thaw_every :].requires_grad_(True)
    optimizer.zero_grad()
    loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    report = lazyreduce.sync(model, weight=tokens)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}, {report.payload_bytes / 1e6:.0f} MB synced")

lazyreduce.check_replicas(model.transformer.h)
if args.checkpoint and rank == 0:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**state, "step": max(start, args.steps)}, args.checkpoint)
