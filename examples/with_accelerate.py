"""torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py"""

import torch
from layer_drop import LayerDrop, dataset, final_loss

import lazyreduce
from lazyreduce.integrations.accelerate import LazyReduceAccelerator

# In place of Accelerator. Without a GPU, Accelerate joins the other ranks only if cpu is set.
accelerator = LazyReduceAccelerator(
    gradient_accumulation_steps=2, cpu=not torch.cuda.is_available()
)

model = LayerDrop()
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    torch.utils.data.DataLoader(dataset(), batch_size=16),
)

for _ in range(4):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

lazyreduce.check_replicas(model)
accelerator.print(f"final loss {final_loss(model):.4f}")
accelerator.end_training()
