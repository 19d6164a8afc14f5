"""The switches that are on, and what they do for each wrapper that is built under them."""

import os
import tempfile
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ..._errors import logger, shorten
from . import children
from .startup.sitecustomize import remove_mark


@dataclass(eq=False)
class Layer:
    options: dict[str, Any]
    marks: dict[str, int]  # Each with the pid of the process that reports on it.
    is_inherited: bool = False
    has_logged: bool = False


active: list[Layer] = []  # The oldest first.


def options() -> dict[str, Any]:
    return {name: value for layer in active for name, value in layer.options.items()}


def marks() -> dict[str, int]:
    return {mark: owner for layer in active for mark, owner in layer.marks.items()}


def new_mark() -> dict[str, int]:
    folder = tempfile.tempdir
    try:
        descriptor, path = tempfile.mkstemp(prefix="lazyreduce-unused-")
    except OSError as error:
        logger.warning(f"lazyreduce's switch is on, but cannot tell if it goes unused: {error}")
        return {}
    finally:
        tempfile.tempdir = folder  # It is a cache, and the script may yet set TMPDIR.
    os.close(descriptor)
    return {path: os.getpid()}


def before_building() -> None:
    if lost := [name for name, value in options().items() if value == children.LOST]:
        raise RuntimeError(
            f"the switch cannot carry {lost[0]}= into this process, since it holds objects of the "
            f"parent. Call lazyreduce.patch({lost[0]}=...) in this process, or exclude by name."
        )
    for mark in marks():
        remove_mark(mark)
    # Said now, since a child that is a rank with torch's class would make the constructor fail.
    if active and children.is_cut_off():
        logger.warning(
            "PYTHONPATH was overwritten under lazyreduce's switch, so processes started since then "
            "keep torch's DDP. If they are ranks, add to PYTHONPATH and keep what it holds."
        )
        children.hand_on(options(), marks())


def log_once(wrapper: Any) -> None:
    if all(layer.has_logged for layer in active):
        return
    if dist.is_initialized() and dist.get_rank(wrapper.process_group):
        return
    for layer in active:
        layer.has_logged = True
    given = "".join(f", {name}={shorten(repr(value), 60)}" for name, value in options().items())
    # A lower level would not be shown by default.
    logger.warning(
        f"lazyreduce takes the place of torch's DDP: {type(wrapper).__name__}"
        f"({type(wrapper.module).__name__}{given})"
    )
