"""These names have moved to `_comm.transports`."""

from .._comm.transports import Transports as Transports
