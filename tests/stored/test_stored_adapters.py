"""Files of an optimizer that the Accelerate adapter has prepared."""

import copy
from pathlib import Path

import pytest
import torch

from stored.write_files import build, loss

accelerate = pytest.importorskip("accelerate")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*/accelerate.pt")), ids=lambda path: path.parent.name
)
def test_it_loads_with_its_state_and_steps_on(path):
    accelerate.Accelerator(cpu=True)
    saved = torch.load(path, weights_only=False)
    model, optimizer = saved["model"], saved["optimizer"]
    bias = model[2].bias
    before, momentum = bias.clone(), optimizer.state[bias]["momentum_buffer"].clone()
    loss(model, 1).backward()
    optimizer.step()
    torch.testing.assert_close(bias, before - 0.1 * (0.9 * momentum + bias.grad))


def test_a_new_file_does_not_name_lazyreduce():
    from lazyreduce.integrations.accelerate import LazyReduceAccelerator

    optimizer = LazyReduceAccelerator(cpu=True).prepare(torch.optim.SGD(build().parameters()))
    assert "lazyreduce" in type(optimizer).__module__
    saved = copy.copy(optimizer)  # This goes the way of pickle.
    assert type(saved) is accelerate.optimizer.AcceleratedOptimizer
    assert "_coordinator" not in vars(saved) and saved.optimizer is optimizer.optimizer
