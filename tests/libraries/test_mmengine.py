"""mmengine's Runner, with its two subclasses of DDP."""

import torch
import training_cases as cases
from switched import assert_trains_as_under_ddp, on_two_ranks, switched


def train(model, folder):
    from mmengine.model import BaseModel, MMDistributedDataParallel
    from mmengine.runner import Runner

    class Task(BaseModel):
        def forward(self, batch, mode):
            return {"loss": self.model(batch)}

    task = Task()
    task.model = model
    shard = [{"batch": row} for row in cases.rows()[cases.rank() :: 2]]
    runner = Runner(
        MMDistributedDataParallel(task),  # Runner would wrap it with device_ids, for a GPU.
        str(folder),
        train_dataloader=torch.utils.data.DataLoader(shard, cases.BATCH),
        train_cfg={"by_epoch": True, "max_epochs": cases.EPOCHS},
        optim_wrapper={
            "optimizer": cases.sgd(model),
            "accumulative_counts": cases.ACCUMULATE,
            "clip_grad": {"max_norm": cases.CLIP},
        },
        launcher="pytorch",
        env_cfg={"dist_cfg": {"backend": "gloo"}},
        log_level="ERROR",
    )
    runner.train()
    return model


@on_two_ranks
def test_a_static_model_trains_as_under_ddp(tmp_path):
    assert_trains_as_under_ddp(lambda: train(cases.Static(), tmp_path))


@on_two_ranks
def test_a_dynamic_model_trains_as_in_one_process(tmp_path):
    expected = cases.like_rank_0(cases.Dynamic)
    optimizer, batches = cases.sgd(expected), list(cases.loader(2 * cases.BATCH)) * cases.EPOCHS
    for group in zip(batches[::2], batches[1::2]):  # mmengine accumulates across epochs.
        optimizer.zero_grad()
        for batch in group:
            (expected(batch) / 2).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), cases.CLIP)
        optimizer.step()
    with switched():
        cases.assert_same(train(cases.Dynamic(), tmp_path), expected)


@on_two_ranks
def test_the_wrapper_that_wraps_each_submodule_trains_a_gan_as_in_one_process():
    from mmengine.model import MMSeparateDistributedDataParallel

    with switched():
        game = MMSeparateDistributedDataParallel(cases.Game()).module
        optimizers = cases.sgd(game.generator), cases.sgd(game.critic)
        for batch in cases.rows()[cases.rank() :: 2].split(cases.BATCH):
            cases.play(batch, game.generator, game.critic, optimizers, torch.Tensor.backward)
    expected = cases.game_in_one_process()
    cases.assert_same(game.generator.module, expected.generator)
    cases.assert_same(game.critic.module, expected.critic)
