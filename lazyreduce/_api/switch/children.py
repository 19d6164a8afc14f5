"""Hands the switch on through the environment, where `startup/sitecustomize.py` finds it."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .startup.sitecustomize import FOLDER, VARIABLE

# In place of an option that holds objects of another process.
LOST = {"lost": True}


def hand_on(options: Mapping[str, Any], marks: Mapping[str, int]) -> None:
    portable = {name: _encode(value) for name, value in options.items()}
    os.environ[VARIABLE] = json.dumps({"options": portable, "marks": marks})
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *_other_paths()])


def stop_handing_on() -> None:
    os.environ.pop(VARIABLE, None)
    if paths := _other_paths():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def is_cut_off() -> bool:
    """Whether the program has overwritten PYTHONPATH. To remove our variable is deliberate."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return bool(os.environ.get(VARIABLE)) and FOLDER not in paths


def received_options(record: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(record["options"])
    if options.get("comm_dtype"):
        options["comm_dtype"] = getattr(torch, options["comm_dtype"])
    return options


def has_fork_server() -> bool:
    """Its children have the environment of the time when it was started."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_forkserver_pid", None) is not None


def _encode(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    try:
        json.dumps(value)
    except TypeError:
        return LOST
    return value


def _other_paths() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != FOLDER] if paths else []
