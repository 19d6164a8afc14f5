"""Data-parallel training for PyTorch that reduces gradients after backward is over."""

from ._ddp import DistributedDataParallel
from ._errors import MismatchError, PeerError
from ._launch import init
from ._lockstep import lockstep
from ._optim.wrapper import wrap_optimizer
from ._replicas import broadcast, check_replicas
from ._report import Report
from ._sync import sync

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
