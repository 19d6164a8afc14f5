import pytest
import simulated
import torch
import torch.distributed as dist

from gpu.device import DEVICE, GPUS, ON_GPU, SIZE


def pytest_configure():
    if DEVICE not in ("cuda", simulated.NAME) or SIZE < 2:
        raise pytest.UsageError("TEST_DEVICE must be cuda or sim, and TEST_RANKS at least 2.")
    if ON_GPU and not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise pytest.UsageError(
            f"these tests need a GPU and NCCL, but torch {torch.__version__} sees {GPUS} GPUs and "
            f"{'has' if dist.is_nccl_available() else 'lacks'} NCCL. Pass another PYTHON= to make, "
            "or use `make test ARGS=tests/gpu` to run them on the simulated device."
        )


def pytest_terminal_summary(terminalreporter):
    """Prints what the tests have recorded as "report", which they do whether they pass or not."""
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    texts = [text for report in reports for key, text in report.user_properties if key == "report"]
    if texts:
        terminalreporter.section(f"{SIZE} ranks on {GPUS} x {DEVICE}")
        if SIZE > GPUS:
            texts.append("The ranks share a device, so the times say nothing about speed.")
        terminalreporter.line("\n\n".join(texts))
