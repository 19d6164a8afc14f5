import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from ranks import close_shared_ranks

_COMMON = {
    "deadline": None,
    "database": None,
    "report_multiple_bugs": False,
    "suppress_health_check": list(HealthCheck),
}
# Each failure restarts the ranks, which makes shrinking take minutes.
settings.register_profile(
    "quick", max_examples=70, derandomize=True, phases=[Phase.generate], **_COMMON
)
settings.register_profile("long", max_examples=2000, derandomize=False, print_blob=True, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_sessionfinish():
    close_shared_ranks()
