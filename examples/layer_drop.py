"""The model and the data of the framework examples."""

import random

import torch
from torch import nn


class LayerDrop(nn.Module):
    """Skips blocks at random, so which parameters get a gradient differs by step and by rank."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.head = nn.Linear(8, 1)
        self._dice = random.Random()  # Not the global one, which frameworks seed alike everywhere.

    def forward(self, inputs, targets):
        for block in self.blocks:
            if not self.training or self._dice.random() < 0.7:
                inputs = inputs + 0.1 * block(inputs)
        return {"loss": nn.functional.mse_loss(self.head(inputs)[:, 0], targets)}


def dataset():
    inputs = torch.randn(1024, 8, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "targets": row.sum()} for row in inputs]


@torch.no_grad()
def final_loss(model):
    batch = torch.utils.data.default_collate(dataset())
    device = next(model.parameters()).device
    return model.eval()(**{name: value.to(device) for name, value in batch.items()})["loss"].item()
