"""Data-parallel training for PyTorch that reduces gradients after backward is over."""

from . import _stored
from ._ddp.module import DistributedDataParallel
from ._ddp.switch import patch, switched_class
from ._errors import DriftWarning, MismatchError, PeerError
from ._init import init
from ._lockstep import lockstep
from ._mean import mean
from ._optim.wrapper import WrappedOptimizer, wrap_optimizer
from ._reducer.clipping import clip_grad_norm_
from ._reducer.report import Report
from ._reducer.summary import Summary, summary
from ._replicas import broadcast, check_replicas
from ._sync import last_report, overlap, sync

__version__ = "0.3.0"

__all__ = [
    "DistributedDataParallel",
    "DriftWarning",
    "MismatchError",
    "PeerError",
    "Report",
    "Summary",
    "WrappedOptimizer",
    "broadcast",
    "check_replicas",
    "clip_grad_norm_",
    "init",
    "last_report",
    "lockstep",
    "mean",
    "overlap",
    "patch",
    "summary",
    "switched_class",
    "sync",
    "wrap_optimizer",
]

_stored.alias_moved_modules()
