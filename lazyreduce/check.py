"""Checks lazyreduce on your own cluster, in about a minute. Launch it as you launch training:

    torchrun --nproc-per-node 8 -m lazyreduce.check

It describes the ranks, trains awkward models through each entry point against one process,
measures how much overlap sends early, and times a step beside torch's DDP. It exits with status 1
if anything is wrong.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence

import torch

import lazyreduce

from ._check import parity, speed
from ._check.ranks import describe, gather, own_rank, say

__all__: list[str] = []


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    settings, stage = _parse(arguments), "joining the other ranks"
    try:
        chosen = lazyreduce.init(settings.backend, settings.timeout)
        device, stage = settings.device or chosen, "describing the ranks"
        describe(device)
        stage = "training against one process"
        problems = parity.compare_all(device)
        stage = "measuring overlap"
        problems += speed.measure_overlap(device)
        if settings.seconds:
            stage = "timing a step"
            problems += speed.compare_with_ddp(device, settings.width, settings.seconds)
        say("", *problems, "FAILED" if problems else "PASSED")
        gather(None)  # A launcher ends all ranks when one fails, so none leaves before the report.
    except Exception:
        # The other ranks may be out of reach, so each speaks for itself.
        print(f"\nFAILED on rank {own_rank()} while {stage}:\n{traceback.format_exc()}", flush=True)
        return 1
    return 1 if problems else 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "lazyreduce.check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--backend", help="as for lazyreduce.init, which chooses by default")
    add("--device", help="a kind of device, such as cpu; by default that of lazyreduce.init")
    add("--timeout", type=float, default=120, help="seconds to wait for other ranks (120)")
    add("--seconds", type=float, default=30, help="how long to time steps (30); 0 skips that")
    add("--width", type=int, help="of the timed model (2048, or 512 on CPUs)")
    settings = parser.parse_args(arguments)
    if not 0 <= settings.seconds < float("inf"):
        parser.error("--seconds must be a finite number, 0 or more.")
    if not settings.timeout > 0 or (settings.width is not None and settings.width < 1):
        parser.error("--timeout and --width must be positive.")
    try:
        settings.device = settings.device and torch.device(settings.device)
    except RuntimeError:
        parser.error(f"--device must be a kind of device, such as cuda, not {settings.device!r}.")
    if settings.device == torch.device("cpu"):
        settings.backend = settings.backend or "gloo"
    return settings


if __name__ == "__main__":
    sys.exit(main())
