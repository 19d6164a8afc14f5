"""Buffers at torch's timing, which is that of the forward; and the hooks that take their place."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ... import _torch
from ..._pipeline.agree.explain import FORWARD_ALONE
from ..._pipeline.call import call
from ..._pipeline.collect.names import excluded_ids
from ..replicas import share_buffers
from .base import Base


class Buffers(Base):
    # As in torch, a module that was wrapped without buffers never waits for the others in forward.
    _has_buffers: bool

    @property
    def broadcast_buffers(self) -> bool:
        return bool(self.forward_sync_buffers)

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def will_sync_module_buffers(self) -> bool:
        if not self._has_torchs_timing():
            return self.broadcast_buffers and next(self.module.buffers(), None) is not None
        return self._has_buffers and self.broadcast_buffers and self.require_forward_param_sync

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        super()._register_buffer_comm_hook(*args, **kwargs)
        self._has_buffer_hook = True

    def _has_torchs_timing(self) -> bool:
        return self._has_buffer_hook or self._options.buffers in (None, "forward")

    def _check_sync_bufs_pre_fwd(self) -> bool:
        return self._has_torchs_timing() and super()._check_sync_bufs_pre_fwd()

    def _check_sync_bufs_post_fwd(self) -> bool:
        return self._has_buffer_hook and super()._check_sync_bufs_post_fwd()

    def _assign_modules_buffers(self) -> None:
        self._has_buffers = bool(self._shared_buffers())

    def _shared_buffers(self) -> dict[str, Tensor]:
        local = excluded_ids(self.module, self._current_options().exclude)
        return {name: t for name, t in self.module.named_buffers() if id(t) not in local}

    @_torch.never_compiled
    def _sync_buffers(self) -> None:
        options, join = self._current_options(), self._syncer.join
        with _torch.without_transforms():
            if join and join.announcer.has_joined:
                options = replace(options, weight=0.0)
            elif join:
                join.announce("buffers")
            if self._has_buffer_hook:
                buffers = self._shared_buffers()
                self._syncer.await_after_backward(_torch.run_buffer_hook(self.buffer_hook, buffers))
                return
            with call("buffers", {}, options, FORWARD_ALONE) as state:
                # Rank 0 may have joined. torch keeps to the last rank after the join, too.
                share_buffers(state, self.module, options, _torch.has_been_in_join(self))
