"""The former name of `_comm.heartbeat`."""

import sys

from .._comm import heartbeat

sys.modules[__name__] = heartbeat
