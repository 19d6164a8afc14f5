"""torchrun --standalone --nproc-per-node 2 examples/with_fabric.py"""

import os

import torch
from layer_drop import LayerDrop, dataset, final_loss
from lightning.fabric import Fabric

import lazyreduce
from lazyreduce.integrations.fabric import LazyReduceStrategy

fabric = Fabric(
    strategy=LazyReduceStrategy(),  # In place of "ddp".
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
)
fabric.launch()

model = LayerDrop()
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(dataset(), batch_size=16))

for _ in range(4):
    for count, batch in enumerate(loader, 1):
        accumulating = count % 2 == 1 and count < len(loader)
        with fabric.no_backward_sync(model, enabled=accumulating):
            fabric.backward(model(**batch)["loss"] / 2)
        if not accumulating:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()

lazyreduce.check_replicas(model)
fabric.print(f"final loss {final_loss(model):.4f}")
