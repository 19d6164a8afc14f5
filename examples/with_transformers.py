"""torchrun --standalone --nproc-per-node 2 examples/with_transformers.py"""

import tempfile

import torch
from layer_drop import LayerDrop, dataset, final_loss
from transformers import TrainingArguments

import lazyreduce
from lazyreduce.integrations.transformers import LazyReduceTrainer

model = LayerDrop()
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=4,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = LazyReduceTrainer(model, arguments, train_dataset=dataset())  # In place of Trainer.
    trainer.train()

lazyreduce.check_replicas(model)
trainer.accelerator.print(f"final loss {final_loss(model):.4f}")
trainer.accelerator.end_training()
