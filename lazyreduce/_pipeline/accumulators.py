"""Hooks that run just before backward adds to a parameter's `.grad`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling as is_compiling

from .. import _torch


class AccumulatorHook:
    """It is on the parameter's node in the graph, and goes with this object.

    `method` is held weakly: the collector cannot see a cycle that leads through a node.
    """

    def __init__(self, parameter: Tensor, method: Callable[[Tensor, Tensor | None], None]) -> None:
        weak_owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

        def hook(gradients: tuple[Any, ...]) -> None:
            if is_compiling():  # Compiled autograd traces hooks.
                _call_eagerly(function, weak_owner, parameter, gradients[0])
            elif (owner := weak_owner()) is not None:
                function(owner, parameter, gradients[0])

        self.parameter, self._memory = parameter, weakref.ref(_memory_of(parameter))
        self._attributes = vars(parameter)
        self.node = _torch.accumulator_of(parameter)  # It lives only while something holds it.
        self._handle = self.node.register_prehook(hook)

    @property
    def is_current(self) -> bool:
        """A parameter of another device or dtype gets a new node, as does a swapped one."""
        if vars(self.parameter) is not self._attributes:
            return False
        if self._memory() is not (memory := _memory_of(self.parameter)):
            if _torch.accumulator_of(self.parameter) is not self.node:
                return False
            self._memory = weakref.ref(memory)
        return True

    def __del__(self) -> None:
        if handle := vars(self).get("_handle"):
            handle.remove()


def _memory_of(parameter: Tensor) -> Any:
    return parameter.untyped_storage() if parameter.layout is torch.strided else parameter


@_torch.never_compiled
def _call_eagerly(function: Callable[..., None], weak_owner: Any, *arguments: Any) -> None:
    if (owner := weak_owner()) is not None:
        function(owner, *arguments)
