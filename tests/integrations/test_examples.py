"""Each example ends by checking that the ranks hold one model, so here it must only have learnt."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import FINDING, logged_findings, shared_ranks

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
    assert FINDING not in output, output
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


def trained(example, share):
    """Returns the model's state, and what was printed. `share` is of each step's data."""
    train = runpy.run_path(ROOT / "examples" / example)["train"]
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.set_default_dtype(torch.float64)  # Rounding must not move a threshold's verdict.
    try:
        with logged_findings() as findings, contextlib.redirect_stdout(io.StringIO()) as output:
            model = train("cpu", *place, share)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not findings
    return model.state_dict(), output.getvalue()


def output_after_comparing_with_one_process(example, share):
    ranks = shared_ranks(2)
    ranks.start(trained, example, share)
    try:
        expected, _ = trained(example, 2 * share)
    finally:
        (state, output), _ = ranks.results()
    torch.testing.assert_close(state, expected, rtol=1e-6, atol=1e-6)
    return output


def test_splats_are_split_and_dropped_as_in_one_process():
    output = output_after_comparing_with_one_process("splatting.py", 2)
    counts, losses = numbers(r"(\d+) splats", output), numbers(r"loss ([\d.]+)", output)
    assert counts[-1] > 2 * counts[0] and losses[-1] < losses[0] / 2


def test_ppo_stops_early_and_learns_as_in_one_process():
    output = output_after_comparing_with_one_process("ppo.py", 64)
    distances = numbers(r"distance ([\d.]+)", output)
    assert min(numbers(r"(\d+) steps", output)) < 8 and distances[-1] < distances[0] / 2


@pytest.mark.parametrize("example", ["splatting.py", "ppo.py"])
@pytest.mark.soak
def test_an_example_prints_its_summary_under_torchrun(example, tmp_path):
    assert run(example, folder=tmp_path).count("never trained      none") == 1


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
