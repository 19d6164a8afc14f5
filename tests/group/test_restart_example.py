"""The manual's way to outlive a lost rank: checkpoints, and `torchrun --max-restarts`."""

import re
import runpy
import tempfile
from pathlib import Path

import killed_example
import pytest
import torch
from faulty import LOOPBACK
from test_process_exit import run_python
from together import together

STEPS = 12
# The ranks are forked from a torchrun that has done their imports, which take most of the time.
LAUNCH = "import torch._dynamo, torch.distributed.run as torchrun; torchrun.main()"
TORCHRUN = ["-c", LAUNCH, "--run-path", "--start-method", "fork"]


def weights_of_one_process():
    example = runpy.run_path(killed_example.EXAMPLE)
    model, optimizer = example["build"]()
    for step in range(1, STEPS + 1):
        inputs, targets = example["batch_of"](step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.state_dict()


@pytest.fixture(scope="module", autouse=True)
def reference():
    """It seeds the process's generator, so it must not run in the tests' threads."""
    global expected
    expected = weights_of_one_process()


@pytest.mark.parametrize(
    ("victim", "fault", "flags"),
    [(0, "save", []), (1, "step", ["--shard"])],
    ids=["whole", "sharded"],
)
@together
@pytest.mark.soak
def test_a_job_whose_rank_is_killed_ends_with_the_weights_of_one_process(victim, fault, flags):
    torchrun = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        command = [*TORCHRUN, *torchrun.split(), killed_example.__file__]
        settings = ["--checkpoint", path, "--steps", STEPS, "--save-every", 4, *flags]
        output, _ = run_python([*command, victim, fault, *settings], LOOPBACK)
        assert re.findall(r"starting after (\d+) steps", output) == ["0", "4"]
        torch.testing.assert_close(torch.load(path)["model"], expected)
