"""What every entry point does around its work."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import DriftWarning, PeerError, warn_and_log
from .._options import DEFAULTS, Options, check_timeout
from .._torch import profiled, set_grad_enabled, without_autocast
from .state import GroupState, state_of


class call:
    """Gives the group's state, and turns off grad mode and autocast.

    If this rank drops out midway, the others raise PeerError rather than wait. It is a class
    because on a small model, generator-based contexts cost a tenth of a sync.
    """

    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        base: Options = DEFAULTS,
        if_lost: str | None = None,
    ) -> None:
        """`if_lost` is added to the message of a PeerError."""
        timeout = base.timeout
        if "timeout" in given:
            # A bad value is raised in the agreement, where the other ranks hear of it.
            with contextlib.suppress(TypeError, ValueError):
                timeout = check_timeout("timeout", given["timeout"])
        self._state = state_of(given.get("group", base.group))
        self._name, self._if_lost = name, if_lost
        try:
            self._state.group.begin(timeout)
        except PeerError as error:
            self._amend(error)
            raise

    def __enter__(self) -> GroupState:
        self._contexts = [profiled(self._name), without_autocast()]
        if torch.is_inference_mode_enabled():  # Its tensors could not be updated outside it.
            self._contexts.append(torch.inference_mode(False))
        for context in self._contexts:
            context.__enter__()
        self._had_grad = torch.is_grad_enabled()
        set_grad_enabled(False)
        return self._state

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        set_grad_enabled(self._had_grad)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)
        if error is not None:
            self._state.end_with(error)
            self._amend(error)
        elif self._state.drift.warnings:
            warn_and_log(self._state.drift.warnings.pop(), DriftWarning)

    def _amend(self, error: BaseException) -> None:
        if self._if_lost and isinstance(error, PeerError):
            error.args = (f"{error.args[0]}\n{self._if_lost}", *error.args[1:])
