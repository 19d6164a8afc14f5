"""Data-parallel training for PyTorch that reduces gradients after backward is over."""

from . import _stored
from ._api.init import init
from ._api.last_report import last_report
from ._api.lockstep import lockstep
from ._api.optim.wrap import wrap_optimizer
from ._api.optim.wrapper import WrappedOptimizer
from ._api.overlap import overlap
from ._api.replicas import broadcast, check_replicas
from ._api.sync import sync
from ._ddp.module import DistributedDataParallel
from ._ddp.switch import patch, switched_class
from ._errors import DriftWarning, MismatchError, PeerError
from ._pipeline.report import Report

__version__ = "0.2.0"

__all__ = [
    "DistributedDataParallel",
    "DriftWarning",
    "MismatchError",
    "PeerError",
    "Report",
    "WrappedOptimizer",
    "broadcast",
    "check_replicas",
    "init",
    "last_report",
    "lockstep",
    "overlap",
    "patch",
    "switched_class",
    "sync",
    "wrap_optimizer",
]

_stored.alias_moved_modules()
