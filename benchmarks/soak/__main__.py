"""Runs the soak: python -m benchmarks.soak [part ...]. It needs Linux, and root for `cut`."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable

from . import agreement, crowd, cut, endurance, growth, kills

PARTS: dict[str, Callable[[argparse.Namespace], str]] = {
    "endurance": lambda given: endurance.run(given.syncs),
    "kills": lambda given: kills.run(given.kills, given.seed),
    "crowd": lambda given: crowd.run(given.ranks),
    "cut": lambda given: cut.run(),
    "agreement": lambda given: agreement.run(given.tensors),
    "growth": lambda given: growth.run(),
}


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--syncs", type=_at_least(10), default=100_000, help="for endurance")
    parser.add_argument("--kills", type=_at_least(1), default=200, help="for kills")
    parser.add_argument("--seed", type=int, default=0, help="for kills")
    parser.add_argument("--ranks", type=_at_least(3), default=16, help="for crowd")
    parser.add_argument(
        "--tensors", type=_at_least(200), default=100_000, help="the most, for agreement"
    )
    given = parser.parse_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}; choose from {', '.join(PARTS)}")

    summary, failed = [], False
    for part in given.parts or PARTS:
        print(part, flush=True)
        started = time.monotonic()
        try:
            outcome = f"ok      {PARTS[part](given)}"
        except Exception as error:
            traceback.print_exc()
            failed, outcome = True, "FAILED  " + str(error).strip().rpartition("\n")[2]
        summary.append(f"{part:<10}{time.monotonic() - started:4.0f} s  {outcome}")
    print("", *summary, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
