"""Lasting hooks on parameters.

They are on the tensor, not on its node in the graph: a node that is kept alive also keeps the
parameter's old shape and stream, and hides cycles from the garbage collector.
"""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .identity import keys_of


class ParameterHook:
    """A hook that is removed with this object. It holds neither the parameter nor the method."""

    def __init__(self, parameter: Tensor, method: Callable[[Tensor], None], *, after: bool) -> None:
        """`method` gets the parameter `after` backward has written its `.grad`.

        Without `after`, it gets the gradient once that is computed, by `autograd.grad` too.
        """
        self._keys = keys_of([parameter])
        self._handle = _torch.hook_leaf(parameter, _hook_for(method), after)

    def is_on(self, parameter: Tensor) -> bool:
        """False for another parameter, and for this one after `swap_tensors`."""
        return keys_of([parameter]) == self._keys

    def __del__(self) -> None:
        if handle := vars(self).get("_handle"):
            handle.remove()


class ModelHooks:
    """Hooks on all trainable parameters of a model, which are removed with this object.

    `method` gets each parameter as soon as backward has written its `.grad`, before any hook of
    the program's. This object holds neither the parameters nor the method's owner.
    """

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        # One function for all parameters stays in the processor's cache during backward.
        self._hook = _hook_for(method)
        self._handles: dict[int, Any] = {}  # By `keys_of`.
        self._paused: list[Any] = []
        self._all_hooked: list[int] | None = None  # The last keys, if none of them lacked a hook.

    def __contains__(self, tensor: Tensor) -> bool:
        return keys_of([tensor])[0] in self._handles

    def follow(self, parameters: list[Tensor]) -> None:
        """Hooks those that are new or newly trainable, and unhooks those that are gone."""
        keys, handles = keys_of(parameters), self._handles
        if keys == self._all_hooked:
            return
        self.resume()
        for key, parameter in zip(keys, parameters):
            if key not in handles and is_trainable(parameter):
                handles[key] = _torch.hook_leaf(parameter, self._hook, after=True)
                _torch.run_hook_first(handles[key])
        # `functional_call` swaps other tensors in for a time, which the hooks must outlast.
        if (gone := handles.keys() - keys) and all(isinstance(p, nn.Parameter) for p in parameters):
            for key in gone:
                handles.pop(key).remove()
        self._all_hooked = keys if handles.keys() == set(keys) else None

    def pause(self) -> None:
        """Saves the time of the hooks until `resume`, except beside a hook of the program's."""
        if not self._paused:
            self._paused = _torch.take_out_lone_hooks(list(self._handles.values()))

    def resume(self, *_: Any) -> None:
        paused, self._paused = self._paused, []
        _torch.put_back_hooks(paused, self._hook)

    def __del__(self) -> None:
        for handle in self._handles.values():
            handle.remove()


def is_trainable(tensor: Tensor) -> bool:
    """Whether backward can write this tensor's `.grad`."""
    return tensor.requires_grad and tensor.is_leaf and not nn.parameter.is_lazy(tensor)


def _hook_for(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Returns a hook that calls `method` for as long as its owner lives, and is never compiled."""
    weak_owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    @torch.utils.hooks.unserializable_hook
    @_torch.never_compiled_hook
    def hook(tensor: Tensor) -> None:
        if is_dynamo_compiling():  # Compiled autograd traces hooks all the same.
            _call_eagerly(function, weak_owner, tensor)
        elif (owner := weak_owner()) is not None:
            function(owner, tensor)

    return cast(Callable[[Tensor], None], hook)


@_torch.never_compiled
def _call_eagerly(function: Callable[..., None], weak_owner: Any, tensor: Tensor) -> None:
    if (owner := weak_owner()) is not None:
        function(owner, tensor)


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Returns a function that calls `method`, and does nothing once its owner is gone."""
    weak_method = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if (alive := weak_method()) is not None:
            alive(*arguments)

    return call
