"""These names have moved to `_comm.group`."""

from .._comm.group import Group as Group
