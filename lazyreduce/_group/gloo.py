"""These names have moved to `_comm.gloo`."""

from .._comm.gloo import keep_forever as keep_forever
