"""The adapters on an accelerator: right weights, and steady steps that never wait for it."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from device_training import (
    CLIP,
    STEADY,
    WARM_UP,
    assert_trained_as,
    batches,
    check_steady_training,
    replica_and_twin,
    train_twin,
)
from ranks import on_ranks
from simulated import NAME, counting
from training import adamw

lightning = pytest.importorskip("lightning")
accelerate = pytest.importorskip("accelerate")

from lazyreduce.integrations import fabric as for_fabric  # noqa: E402
from lazyreduce.integrations import lightning as for_lightning  # noqa: E402
from lazyreduce.integrations.accelerate import LazyReduceAccelerator  # noqa: E402

on_two_ranks = on_ranks(2, "simulated")


@contextlib.contextmanager
def as_under_torchrun():
    rank = str(dist.get_rank())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test"}
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings():
        for kind in (DeprecationWarning, FutureWarning):
            warnings.filterwarnings("ignore", "", kind, "lightning|accelerate")
        yield


class Simulated:
    """Makes one of Lightning's CPU accelerators the simulated one."""

    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)] * devices


@on_two_ranks
@as_under_torchrun()
def test_fabric():
    class Accelerator(Simulated, lightning.fabric.accelerators.CPUAccelerator):
        pass

    def set_up(model):
        strategy = for_fabric.LazyReduceStrategy()
        fabric = lightning.Fabric(accelerator=Accelerator(), strategy=strategy, devices=2)
        fabric.launch()
        model, optimizer = fabric.setup(model, adamw(model.parameters()))

        def step(*batch):
            optimizer.zero_grad()
            fabric.backward(model(*batch))
            fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
            optimizer.step()

        return step

    check_steady_training(set_up, CLIP)


@on_two_ranks
@as_under_torchrun()
def test_lightning():
    class Accelerator(Simulated, lightning.pytorch.accelerators.CPUAccelerator):
        pass

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.meter = model, contextlib.ExitStack()

        def training_step(self, number):
            if number == WARM_UP:
                self.costs = self.meter.enter_context(counting())
            return self.model(*mine[number])

        def on_train_epoch_end(self):
            self.meter.close()

        def configure_optimizers(self):
            return adamw(self.parameters())

    (model, twin), mine = replica_and_twin(), batches(WARM_UP + STEADY)
    task = Task()
    lightning.Trainer(
        accelerator=Accelerator(),
        devices=2,
        strategy=for_lightning.LazyReduceStrategy(),
        max_epochs=1,
        gradient_clip_val=CLIP,
        barebones=True,
    ).fit(task, range(len(mine)))
    train_twin(twin, len(mine), CLIP)
    assert_trained_as(model, twin)
    assert task.costs.collectives.total() >= STEADY
    # Lightning's own loop waits in each step, to learn whether the first rank has had a SIGTERM.
    assert [line for line in task.costs.syncs if "training_epoch_loop.py" not in line] == []


@on_two_ranks
@as_under_torchrun()
def test_accelerate():
    def set_up(model):
        # Accelerate knows only its own list of devices, so it must leave the model where it is.
        accelerator = LazyReduceAccelerator(cpu=True, device_placement=False)
        assert accelerator.num_processes == 2
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))

        def step(*batch):
            optimizer.zero_grad()
            accelerator.backward(model(*batch))
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()

        return step

    check_steady_training(set_up, CLIP)
