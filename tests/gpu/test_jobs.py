"""Whole scripts that join by `lazyreduce.init`: every process ends, and says why if it failed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import simulated
from faulty import launch_environment
from ranks import gpu_environment

from gpu.device import GPUS, ON_GPU, SIZE

TESTS = Path(__file__).parents[1]
DEADLINE = 120
COMPLAINTS = r"Traceback|terminate called|destroy_process_group|Watchdog|is still busy"

pytestmark = pytest.mark.skipif(
    not (ON_GPU or simulated.AVAILABLE), reason="this torch cannot have a simulated device"
)


def run_job(ending, folder):
    """Returns each rank's exit status and output. torchrun would end a dead rank's peers itself."""
    logs = [folder / f"rank{rank}.log" for rank in range(SIZE)]
    path = os.pathsep.join(map(str, [TESTS.parent, TESTS, TESTS / "helpers"]))
    with launch_environment(SIZE) as launch, contextlib.ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            env = {name: launch[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")}
            env |= {"RANK": str(rank), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            env |= gpu_environment(rank, SIZE, GPUS)
            process = subprocess.Popen(
                [sys.executable, "-m", "gpu.job", ending],
                env=os.environ | env,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline = time.monotonic() + DEADLINE
        while None in (statuses := [process.poll() for process in processes]):
            assert time.monotonic() < deadline, (statuses, [log.read_text() for log in logs])
            time.sleep(0.05)
    outputs = [log.read_text() for log in logs]
    assert all("trained" in output for output in outputs), "\n".join(outputs)
    return statuses, outputs


def test_a_job_exits_cleanly_without_a_barrier_though_one_rank_is_slower(tmp_path):
    statuses, outputs = run_job("slow", tmp_path)
    assert statuses == [0] * SIZE, "\n".join(outputs)
    assert not re.search(COMPLAINTS, "\n".join(outputs)), "\n".join(outputs)


@pytest.mark.parametrize("when", ["between steps", "in backward"])
def test_the_survivors_of_a_killed_rank_name_it_and_exit(when, tmp_path):
    statuses, outputs = run_job(when, tmp_path)
    assert statuses == [1] * (SIZE - 1) + [-signal.SIGKILL], "\n".join(outputs)
    for output in outputs[:-1]:
        assert re.search(rf"PeerError: lost the connection to rank {SIZE - 1}\b", output), output
