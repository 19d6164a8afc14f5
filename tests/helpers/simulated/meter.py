"""Counts what a GPU would pay for, by the line that asked for it."""

import contextlib
import os
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch

_HERE = os.path.dirname(__file__)
_NOT_CALLERS = (
    _HERE + os.sep,
    os.path.join(os.path.dirname(_HERE), "strict_backend.py"),
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)


@dataclass
class Costs:
    """The keys read "path:line what". The line is the innermost one outside torch."""

    kernels: Counter = field(default_factory=Counter)
    collectives: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)


_open = []


@contextlib.contextmanager
def counting():
    """Yields the `Costs` of the block, in all threads."""
    _open.append(Costs())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def calling_line():
    frame = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "autograd"


def charge(kind, what, times=1):
    for costs in _open:
        getattr(costs, kind)[f"{calling_line()} {what}"] += times
