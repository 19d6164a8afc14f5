"""Lasting hooks on parameters.

They are on the tensor, not on its node in the graph: a node that is kept alive also keeps the
parameter's old shape and stream, and hides cycles from the garbage collector.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch


class ParameterHook:
    """It goes with this object, which holds neither the parameter nor the method's owner."""

    def __init__(self, parameter: Tensor, method: Callable[[Tensor], None], *, after: bool) -> None:
        """`method` gets the parameter `after` backward has written its `.grad`.

        Or else it gets the gradient once that is computed, by `autograd.grad` too.
        """
        weak_owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

        @torch.utils.hooks.unserializable_hook
        def hook(tensor: Tensor) -> None:
            if is_dynamo_compiling():  # Compiled autograd traces hooks.
                _call_eagerly(function, weak_owner, tensor)
            elif (owner := weak_owner()) is not None:
                function(owner, tensor)

        self._attributes = vars(parameter)  # See identity.py.
        self._handle = _torch.hook_leaf(parameter, hook, after)

    def is_on(self, parameter: Tensor) -> bool:
        """Not after `swap_tensors`."""
        return vars(parameter) is self._attributes

    def __del__(self) -> None:
        if handle := vars(self).get("_handle"):
            handle.remove()


@_torch.never_compiled
def _call_eagerly(function: Callable[..., None], weak_owner: Any, tensor: Tensor) -> None:
    if (owner := weak_owner()) is not None:
        function(owner, tensor)


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Does nothing once the method's owner is gone."""
    weak_method = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if (alive := weak_method()) is not None:
            alive(*arguments)

    return call
