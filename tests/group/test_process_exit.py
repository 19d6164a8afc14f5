"""Whole scripts: whatever happens, the process ends, and never by an abort."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from faulty import LOOPBACK, TRANSPORTS, launch_environment
from together import together

HERE = Path(__file__).parent
# Importing torch in several processes at once takes long on a loaded machine.
DEADLINE = 180
ABORTS_ANY_BACKEND = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch aborts only NCCL")


def run_python(arguments, environment):
    path = os.pathsep.join(map(str, [HERE.parent / "helpers", HERE.parent.parent]))
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=DEADLINE)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, errors
    return output, errors


def exit_codes(*arguments, channel="private"):
    with launch_environment(3) as environment:
        environment["LAZYREDUCE_CHANNEL"] = channel
        output, errors = run_python([HERE / "ending_job.py", *arguments], environment)
    return json.loads(output), errors


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
@together
@pytest.mark.soak
def test_torchrun_restarts_a_job_whose_rank_died(rendezvous):
    with launch_environment(2) as environment:
        options = (
            f"--nproc-per-node 2 --max-restarts 1 --rdzv-backend {rendezvous} --local-addr "
            f"127.0.0.1 --rdzv-endpoint 127.0.0.1:{environment['MASTER_PORT']}"
        )
        command = ["-m", "torch.distributed.run", *options.split(), HERE / "restarted_job.py"]
        output, _ = run_python(command, LOOPBACK)
    assert output.count("attempt 1: 0.5") == 2


@pytest.mark.parametrize(
    ("how", "transport", "ending"),
    [
        ("lazyreduce", TRANSPORTS[-1], "return"),
        ("torch", "collective", "return"),
        ("torch", TRANSPORTS[-1], "destroy"),
        pytest.param("like_nccl", "collective", "return", marks=ABORTS_ANY_BACKEND),
    ],
)
@together
def test_a_healthy_job_exits_quietly(how, transport, ending):
    codes, errors = exit_codes(how, transport, ending)
    assert codes == [0, 0, 0], errors
    assert errors == ""


@pytest.mark.parametrize(
    ("how", "transport", "ending", "victim", "channel"),
    [
        ("lazyreduce", "collective", "killed", 0, "private"),
        ("lazyreduce", "collective", "stopped", 0, "private"),
        ("torch", TRANSPORTS[-1], "stopped", 1, "private"),
        ("lazyreduce", "collective", "stopped", 1, "group"),
        ("torch", "collective", "absent", 0, "private"),
    ],
)
@together
def test_the_survivors_exit_with_their_error(how, transport, ending, victim, channel):
    codes, errors = exit_codes(how, transport, ending, victim, channel=channel)
    assert codes == [1, 1], errors
    assert errors.count("lazyreduce.PeerError: ") == 2, errors


@together
def test_a_rank_that_exits_alone_waits_for_no_teardown():
    codes, errors = exit_codes("stuck", "collective", "exit")
    assert codes == [1, 3, 1], errors
    assert errors.count("lazyreduce.PeerError: ") == 2, errors
    assert "destructor" not in errors
