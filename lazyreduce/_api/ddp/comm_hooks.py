"""Registers one of DDP's communication hooks, on the class or on an adapter."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ..._options import Options
from ..._pipeline.pack.hooked import CommHook


def with_comm_hook(options: Options, state: object, hook: Callable[..., Any]) -> Options:
    _check_callable(hook)
    if options.comm_hook is not None:
        raise RuntimeError("a communication hook is registered already, and there can be only one.")
    if options.comm_dtype is not None:
        raise ValueError(
            "a communication hook sends the gradients itself, so comm_dtype= would have no effect. "
            "Leave out one of the two."
        )
    comm_hook = CommHook(state, hook)
    verify = False if comm_hook.drifts_on_purpose else options.verify
    return replace(options, comm_hook=comm_hook, verify=verify)


class CommHooks:
    _options: Options

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in torch, `hook(state, bucket)` reduces the dense gradients; here after backward."""
        self._options = with_comm_hook(self._options, state, hook)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hooks = {
            dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
            dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
        }
        if comm_hook_type not in hooks:
            raise TypeError(f"expected a dist.BuiltinCommHookType, not {comm_hook_type!r}.")
        self.register_comm_hook(self._options.group, hooks[comm_hook_type])

    def _check_comm_hook(self, hook: Any) -> None:
        _check_callable(hook)


def _check_callable(hook: Any) -> None:
    if not callable(hook):
        raise TypeError(
            f"a communication hook must be callable, not {type(hook).__name__}. The arguments are "
            "(state, hook), in that order."
        )
