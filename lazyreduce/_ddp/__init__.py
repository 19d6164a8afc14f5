"""Our replacement for torch's DDP class, and the switch that makes torch's class build it."""

# Wrappers that were saved in format 1 (see `_stored.py`) look for the class in this package.
from .module import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
