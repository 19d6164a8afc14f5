"""For torchrun: runs examples/restart.py, and in the first attempt kills a rank midway."""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "restart.py")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_halfway_through_the_second_save():
    save, saves = torch.save, itertools.count(1)

    def save_or_die(value, file):
        save(value, file)
        if "model" in value and next(saves) == 2:
            file.truncate(file.tell() // 2)
            die()

    torch.save = save_or_die


def die_in_the_seventh_step():
    backward, steps = torch.Tensor.backward, itertools.count(1)
    torch.Tensor.backward = lambda loss: die() if next(steps) == 7 else backward(loss)


if __name__ == "__main__":
    victim, fault = sys.argv.pop(1), sys.argv.pop(1)
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", victim):
        {"save": die_halfway_through_the_second_save, "step": die_in_the_seventh_step}[fault]()
    runpy.run_path(EXAMPLE, run_name="__main__")
