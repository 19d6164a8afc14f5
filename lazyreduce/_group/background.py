"""These names have moved to `_comm.background`."""

from .._comm.background import in_background as in_background
