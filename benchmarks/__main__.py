"""Times lazyreduce beside DDP and hand-written reducers.

python -m benchmarks                       all suites, on this machine
torchrun <your cluster> -m benchmarks      those that need no machine of their own
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import lazyreduce

from . import report, suites
from .hosts import HostsUnavailable, two_hosts
from .workloads import WORKLOADS

_CASES = {
    "reducers": [name for name in WORKLOADS if name not in ("even", "mixed")],
    "loop": ["rl"],
    "hosts": ["gpt", "even", "mixed", "experts"],
    "host": [],
    "mesh": ["wide", "gpt"],
    "optimizers": ["wide", "gpt", "experts"],
    "watch": ["tiny", "rl", "gpt"],
    "caches": [],
    "growth": [],
    "memory": [
        "512/DDP",
        "512/overlap",
        *(f"{mib}/{name}" for mib in (512, 5120) for name in ("lazyreduce", "collective", "bf16")),
    ],
}
_IN_ANY_GROUP = ["reducers", "loop", "host", "optimizers", "watch", "growth"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--suites", nargs="+", choices=list(_CASES))
    cases = [*WORKLOADS, *_CASES["memory"]]
    parser.add_argument("--only", nargs="+", choices=cases, metavar="CASE", help=" ".join(cases))
    parser.add_argument("--seconds", type=float, default=60, help="to time each case for")
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--json-only", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def cases_of(suite: str, only: list[str] | None) -> list[str]:
    valid = _CASES["memory"] if suite == "memory" else WORKLOADS
    return [case for case in only if case in valid] if only else _CASES[suite]


def measure_in_group(arguments: argparse.Namespace) -> dict[str, Any] | None:
    device = lazyreduce.init()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    machine = {"ranks": dist.get_world_size(), "device": name, "torch": torch.__version__}
    results: dict[str, Any] = {"machine": {**machine, "backend": dist.get_backend()}}
    for suite in arguments.suites or _IN_ANY_GROUP:
        if suite == "hosts" and not arguments.json_only:
            raise SystemExit("The hosts suite starts its own ranks. Run it without torchrun.")
        results[suite] = getattr(suites, suite)(
            cases_of(suite, arguments.only), device, arguments.seconds
        )
    return results if dist.get_rank() == 0 else None


def launch(suite: str, cases: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs this module again under torchrun."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "benchmarks",
            "--json-only",
            "--output",
            folder,
            "--seconds",
            str(arguments.seconds),
        ]
        command += ["--suites", suite]
        command += ["--only", *cases] if cases else []
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        if suite == "hosts":
            with two_hosts("1gbit") as hosts:
                launchers = hosts.torchrun(command, env={**environment, "CUDA_VISIBLE_DEVICES": ""})
                failed = any(launcher.wait() for launcher in launchers)
        else:
            ranks = max(4, arguments.ranks // 2 * 2) if suite == "mesh" else arguments.ranks
            local = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
            torchrun = [sys.executable, "-m", "torch.distributed.run", *local.split()]
            failed = subprocess.run(torchrun + command, env=environment).returncode != 0
        if failed:
            raise SystemExit(f"The {suite} suite failed; see above.")
        results = json.loads((Path(folder) / "results.json").read_text())
    return results


def measure_on_this_machine(arguments: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for suite in arguments.suites or _CASES:
        cases = cases_of(suite, arguments.only)
        if arguments.only and not cases:
            continue
        print(f"{suite}:", file=sys.stderr, flush=True)
        try:
            # One case's freed memory would hide what the next one needs.
            for batch in [[case] for case in cases] if suite == "memory" else [cases]:
                measured = launch(suite, batch, arguments)
                results.setdefault("machine", measured["machine"])
                for name, row in measured[suite].items():
                    results.setdefault(suite, {}).setdefault(name, {}).update(row)
        except HostsUnavailable as reason:
            print(f"  skipped: {reason}", file=sys.stderr)
    return results


def main() -> None:
    arguments = parse_arguments()
    results = (measure_in_group if "RANK" in os.environ else measure_on_this_machine)(arguments)
    if results is None:
        return
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(results, indent=1))
    if not arguments.json_only:
        print(report.tables(results))
        if results.get("reducers") and importlib.util.find_spec("matplotlib"):
            report.plot(results, arguments.output / "steps.png")
        print(f"\nThe results are in {arguments.output}/")


if __name__ == "__main__":
    main()
