"""Long and rough runs that would be too slow for CI. Each part raises if it fails."""

import sys
from pathlib import Path

# The soak starts its ranks, and injects its faults, as the tests do.
ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests" / "helpers"))


def progress(line: str) -> None:
    print(f"  {line}", flush=True)


def require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)
