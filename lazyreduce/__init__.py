"""Data-parallel training for PyTorch that reduces gradients after backward is over."""

from ._api.ddp.module import DistributedDataParallel
from ._api.init import init
from ._api.lockstep import lockstep
from ._api.optim.wrapper import wrap_optimizer
from ._api.replicas import broadcast, check_replicas
from ._api.sync import sync
from ._errors import MismatchError, PeerError
from ._pipeline.report import Report

__all__ = [
    "DistributedDataParallel",
    "MismatchError",
    "PeerError",
    "Report",
    "broadcast",
    "check_replicas",
    "init",
    "lockstep",
    "sync",
    "wrap_optimizer",
]
