"""These names have moved to `_comm.communicator`."""

from .._comm.communicator import Route as Route
