"""These names have moved to `_comm.nccl`."""

from .._comm.nccl import current_stream as current_stream
