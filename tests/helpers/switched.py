"""For tests of the switch."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import training_cases as cases
from training import counting_reductions

import lazyreduce

ROOT = Path(__file__).parents[2]
TOOK_EFFECT, NO_EFFECT = "takes the place of torch's DDP", "has had no effect"


@contextlib.contextmanager
def switched(**options):
    """Fails if lazyreduce synced nothing inside, or a test could compare DDP with itself."""
    with lazyreduce.patch(**options), counting_reductions() as reductions:
        yield
    assert reductions.called


def assert_trains_as_under_ddp(train, **tolerance):
    """`train()` returns a model, whose buffers are compared too, on every rank."""
    theirs = train().state_dict()
    with switched():
        ours = train().state_dict()
    torch.testing.assert_close(ours, theirs, **tolerance)


def on_two_ranks(test):
    """As if under torchrun. What the libraries and torch deprecate in each other is no error."""

    @functools.wraps(test)
    def lenient(**kwargs):
        for kind in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", kind)
        test(**kwargs)

    return cases.on_two_ranks(lenient)


def python(*arguments, cwd, status=0, **env):
    """Returns stdout and stderr."""
    defaults = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **defaults, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
    assert process.returncode == status, output + errors
    return output, errors
