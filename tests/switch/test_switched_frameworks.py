"""Frameworks that build DDP themselves. Those that CI does not install are in tests/libraries."""

import pytest
import torch
import training_cases as cases
from switched import assert_trains_as_under_ddp, on_two_ranks, switched

import lazyreduce


def make_trainer(**settings):
    import pytorch_lightning as pl

    return pl.Trainer(
        accelerator="cpu",
        devices=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **{"strategy": "ddp", **settings},
    )


def shard():
    return torch.utils.data.DataLoader(cases.rows()[cases.rank() :: 2], batch_size=cases.BATCH)


def with_pytorch_lightning(model):
    import pytorch_lightning as pl

    class Task(pl.LightningModule):
        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return cases.sgd(self)

    task = Task()
    task.model = model
    settings = {"accumulate_grad_batches": cases.ACCUMULATE, "gradient_clip_val": cases.CLIP}
    make_trainer(max_epochs=cases.EPOCHS, **settings).fit(task, shard())
    return model


def with_accelerate(model):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=cases.ACCUMULATE)
    wrapper, optimizer, batches = accelerator.prepare(model, cases.sgd(model), cases.loader())
    for _ in range(cases.EPOCHS):
        for batch in batches:
            with accelerator.accumulate(wrapper):
                accelerator.backward(wrapper(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapper.parameters(), cases.CLIP)
                optimizer.step()
                optimizer.zero_grad()
    return accelerator.unwrap_model(wrapper)


@pytest.fixture(params=["pytorch_lightning", "accelerate"])
def train(request):
    pytest.importorskip(request.param)
    return globals()[f"with_{request.param}"]


@on_two_ranks
def test_a_static_model_trains_as_under_ddp(train):
    assert_trains_as_under_ddp(lambda: train(cases.Static()))


@pytest.mark.parametrize("overlap", [False, True])
@on_two_ranks
def test_a_dynamic_model_trains_as_in_one_process(train, overlap):
    with lazyreduce.patch(overlap=overlap):
        cases.check_matches_one_process(train)


@pytest.mark.parametrize("train", ["pytorch_lightning"], indirect=True)
@pytest.mark.parametrize("static_graph", [False, True])
@on_two_ranks
def test_lightnings_manual_optimization_matches_one_process(train, static_graph):
    """Lightning runs these backward passes inside the wrapper's forward, and calls the reducer."""
    import pytorch_lightning as pl

    class Manual(pl.LightningModule):
        def training_step(self, batch):
            game = self.game
            cases.play(batch, game.generator, game.critic, self.optimizers(), self.manual_backward)

        def configure_optimizers(self):
            return cases.sgd(self.game.generator), cases.sgd(self.game.critic)

    task = Manual()
    task.game, task.automatic_optimization = cases.Game(), False
    with switched():
        strategy = pl.strategies.DDPStrategy(static_graph=static_graph)
        make_trainer(max_epochs=1, strategy=strategy).fit(task, shard())
    cases.assert_same(task.game, cases.game_in_one_process())
