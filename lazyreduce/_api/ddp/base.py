"""What the parts of the class share."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable

from ... import _torch
from ..._options import Options
from ..._pipeline.collect.names import ignored_by_ddp
from .syncer import Syncer


class Base(_torch.TorchDDP):
    _options: Options
    _syncer: Syncer
    _has_buffer_hook = False

    def __init__(self) -> None:
        """Not DDP's, which would build its reducer. A subclass that skips ours lands here too."""
        super(_torch.TorchDDP, self).__init__()  # A subclass may have a base behind torch's.
        Joinable.__init__(self)

    @property
    def process_group(self) -> Any:
        return self._options.group or dist.group.WORLD

    @process_group.setter
    def process_group(self, group: Any) -> None:
        self._options = replace(self._options, group=group)

    def _current_options(self) -> Options:
        """With `buffers="forward"`, a sync leaves the buffers alone."""
        options = self._options
        buffers = "forward" if self._has_buffer_hook else options.buffers or "forward"
        changes = {"buffers": buffers if self.forward_sync_buffers else None}
        if not self.parameters_to_ignore and changes["buffers"] == options.buffers:
            return options
        exclude = options.exclude + ignored_by_ddp(self.module, self.parameters_to_ignore)
        return Options(**{**vars(options), **changes, "exclude": exclude})
