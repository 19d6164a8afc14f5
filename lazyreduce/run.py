"""Runs a script that uses torch's DistributedDataParallel with lazyreduce in its place:

    torchrun --nproc-per-node 8 -m lazyreduce.run [options] train.py [arguments]
    torchrun --nproc-per-node 8 -m lazyreduce.run [options] -m module [arguments]

The options are those of lazyreduce.patch.
"""

import argparse
import os
import sys
from typing import NoReturn

import torch

from ._ddp.switch import patch

__all__: list[str] = []

_VERIFY = {"true": True, "warn": "warn", "false": False}


def main() -> NoReturn:
    """Replaces this process by a new Python, so the script runs exactly as it does without us."""
    parser = _parser()
    options = vars(parser.parse_args())
    command = options.pop("command", [])
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("name a script, or a module after -m.")
    if "local_rank" in options:  # torch.distributed.launch puts it first, and means the script.
        command.insert(1, options.pop("local_rank"))
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S keep the switch out. Call lazyreduce.patch() instead.")
    kind = "-m" if options.pop("is_module", False) else "--"
    if options.get("buffers") == "none":
        options["buffers"] = None
    if options.get("verify"):
        options["verify"] = _VERIFY[options["verify"]]
    if "comm_dtype" in options:
        options["comm_dtype"] = getattr(torch, options["comm_dtype"])
    try:
        patch(**options)  # The new Python inherits it, as a child would.
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    os.execv(sys.executable, [sys.executable, *_interpreter_flags(), kind, *command])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lazyreduce.run",
        usage="python -m lazyreduce.run [options] (script | -m module) [arguments]",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--overlap", action="store_true", help="send gradients while backward runs")
    add("--comm-dtype", choices=["bfloat16", "float16", "float32"], help="of the traffic")
    add("--buffers", help="forward (the default), statistics, broadcast, mean or none")
    add("--unused", help="skip (the default), zeros or error")
    add("--exclude", action="append", metavar="GLOB", help="names to keep local; may be repeated")
    add("--loss-reduction", help="mean (the default) or sum")
    add("--weight", type=float, help="this rank's share of the mean")
    add("--divisor", type=float, help="divides the sum")
    add("--tag", help="must be equal on all ranks")
    add("--verify", type=str.lower, choices=_VERIFY, help="warn: drift is a warning, not an error")
    add("--no-verify", action="store_false", dest="verify", help="do not compare the replicas")
    add("--bucket-mb", type=float, help="the size of a transfer")
    add("--transport", help="auto (the default), collective or shm")
    add("--timeout", type=float, help="seconds to wait for other ranks")
    for flag in ("--local-rank", "--local_rank"):  # The script may know only one spelling.
        add(flag, type=f"{flag}={{}}".format, help=argparse.SUPPRESS)
    add("-m", action="store_true", dest="is_module", help="run a module, not a script")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _interpreter_flags() -> list[str]:
    """Returns the flags that Python was started with, such as the -u of torchrun.

    The last may be joined to our own name, as in `-um lazyreduce.run`.
    """
    *flags, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = (last.removesuffix("lazyreduce.run") or flags.pop()).removesuffix("m")
    return flags if joined == "-" else [*flags, joined]


if __name__ == "__main__":
    main()
