"""These names have moved to `_comm.link`."""

from .._comm.link import Link as Link
