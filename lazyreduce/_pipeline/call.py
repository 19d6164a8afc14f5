"""What every entry point does around its work."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from .._options import DEFAULTS, Options, parse
from .._torch import profiled, set_grad_enabled, without_autocast
from .state import GroupState, state_of


class call:
    """The context of an entry point: gives the session, and turns off grad mode and autocast.

    If this rank drops out midway, the others raise PeerError rather than wait. It is a class
    because on a small model, generator-based contexts cost a tenth of a sync.
    """

    def __init__(self, name: str, given: Mapping[str, Any], base: Options = DEFAULTS) -> None:
        timeout = base.timeout
        if "timeout" in given:
            # A bad value is raised in the agreement, where the other ranks hear of it.
            with contextlib.suppress(TypeError, ValueError):
                timeout = parse({"timeout": given["timeout"]}).timeout
        self._session = state_of(given.get("group", base.group))
        self._session.group.begin(timeout)
        self._name = name

    def __enter__(self) -> GroupState:
        self._contexts = [profiled(self._name), without_autocast()]
        if torch.is_inference_mode_enabled():  # Its tensors could not be updated outside it.
            self._contexts.append(torch.inference_mode(False))
        for context in self._contexts:
            context.__enter__()
        self._had_grad = torch.is_grad_enabled()
        set_grad_enabled(False)
        return self._session

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        set_grad_enabled(self._had_grad)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)
        if error is not None:
            self._session.end_with(error)
