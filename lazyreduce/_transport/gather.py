"""These names have moved to `_comm.group`."""

from .._comm.group import gather_bytes as gather_bytes
