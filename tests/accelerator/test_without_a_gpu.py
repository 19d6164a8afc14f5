"""A machine that cannot run the GPU tests must not seem to have passed them."""

import os
import subprocess
import sys
from pathlib import Path


def test_make_test_gpu_fails_where_it_sees_no_gpu():
    result = subprocess.run(
        ["make", "test-gpu", f"PYTHON={sys.executable}", "ARGS="],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode != 0 and "need a GPU and NCCL" in result.stderr, result
