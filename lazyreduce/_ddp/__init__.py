"""The class that takes the place of torch's DDP, and the switch that makes torch's build ours."""

# Files of format 1 look for the class in this package.
from .module import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
