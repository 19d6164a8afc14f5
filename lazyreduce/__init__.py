"""Data-parallel training for PyTorch that reduces gradients after backward is over."""

from . import _old_names
from ._api.ddp.module import DistributedDataParallel
from ._api.init import init
from ._api.last_report import last_report
from ._api.lockstep import lockstep
from ._api.optim.wrap import wrap_optimizer
from ._api.overlap import overlap
from ._api.replicas import broadcast, check_replicas
from ._api.switch.patch import patch
from ._api.sync import sync
from ._errors import DriftWarning, MismatchError, PeerError
from ._pipeline.report import Report

__version__ = "0.2.0"

__all__ = [
    "DistributedDataParallel",
    "DriftWarning",
    "MismatchError",
    "PeerError",
    "Report",
    "broadcast",
    "check_replicas",
    "init",
    "last_report",
    "lockstep",
    "overlap",
    "patch",
    "sync",
    "wrap_optimizer",
]

_old_names.register()
