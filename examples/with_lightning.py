"""torchrun --standalone --nproc-per-node 2 examples/with_lightning.py"""

import os

import lightning
import torch
from layer_drop import LayerDrop, dataset, final_loss

import lazyreduce
from lazyreduce.integrations.lightning import LazyReduceStrategy


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = LayerDrop()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


task = Task()
trainer = lightning.Trainer(
    strategy=LazyReduceStrategy(),  # In place of "ddp".
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_epochs=4,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(task, torch.utils.data.DataLoader(dataset(), batch_size=16))

lazyreduce.check_replicas(task)
trainer.print(f"final loss {final_loss(task.model):.4f}")
