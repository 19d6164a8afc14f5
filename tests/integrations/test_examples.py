"""Each example ends by checking that the ranks hold one model, so here it must only have learnt."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


def run(example, *arguments, folder):
    command = [*TORCHRUN, "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    # Two ranks cannot share a GPU.
    env = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [*command, ROOT / "examples" / example, *arguments],
        cwd=folder,
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=600)
        finally:
            launcher.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert launcher.returncode == 0 and "DriftWarning" not in output, output
    return output


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


@pytest.mark.parametrize(
    "name, packages",
    [
        ("lightning", ["lightning"]),
        ("fabric", ["lightning"]),
        ("accelerate", ["accelerate"]),
        ("transformers", ["accelerate", "transformers"]),
    ],
)
@pytest.mark.soak
def test_a_framework_example_learns(name, packages, tmp_path):
    for package in packages:
        pytest.importorskip(package)
    # It starts near 8. One line also shows that the ranks formed one group.
    (loss,) = numbers(r"final loss ([\d.]+)", run(f"with_{name}.py", folder=tmp_path))
    assert loss < 0.5


def test_the_gan_finds_the_data(tmp_path):
    errors = numbers(r"error ([\d.]+)", run("gan.py", folder=tmp_path))
    assert errors[-1] < errors[0] / 4


@pytest.mark.soak
def test_fine_tuning_thaws_blocks_and_resumes(tmp_path):
    pytest.importorskip("transformers")
    settings = "finetune_distilgpt2.py", "--thaw-every", "2", "--checkpoint", "state.pt"
    output = run(*settings, "--steps", "3", folder=tmp_path)
    output += run(*settings, "--steps", "5", folder=tmp_path)
    (tmp_path / "state.pt").unlink()  # Half a gigabyte, and pytest keeps the folder.
    assert numbers(r"step (\d+):", output) == [0, 1, 2, 3, 4]
    assert numbers(r"(\d+) MB synced", output) == [28, 28, 57, 57, 85]
    losses = numbers(r"loss ([\d.]+),", output)
    # A run that had not resumed would be back at the first loss in step 3.
    assert losses[3] + losses[4] < losses[0] + losses[1] - 0.8
