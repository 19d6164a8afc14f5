"""These names have moved to `_comm.channel`."""

from .._comm.channel import to_bytes as to_bytes
