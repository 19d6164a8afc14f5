"""Finds gradients that the program has changed, as by clipping, since backward wrote them.

A wrapped optimizer and an adapter sync at the step. An edit before that would work on this rank's
own gradient, where the program meant the averaged one.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .gradients import has_values, values_of
from .identity import keys_of
from .inventory import Inventory
from .records import mask_at

_ALWAYS_HOOKED, _STEADY_STEPS = 32, 8

# What backward has written since the last sync, by the parameter's id: the gradient, known as in
# identity.py, and its version.
_written: dict[int, tuple[Any, int]] = {}


@torch.utils.hooks.unserializable_hook
def _note(parameter: Tensor) -> None:
    # Compiled autograd traces hooks, and a version cannot be read in its graph.
    if not is_dynamo_compiling() and (grad := parameter.grad) is not None:
        _written[id(parameter)] = vars(grad), _torch.version(grad)


class _Hook:
    def __init__(self, parameter: Tensor) -> None:
        self._id = id(parameter)
        self._handle = _torch.hook_leaf(parameter, _note, after=True)

    def __del__(self) -> None:
        if handle := vars(self).get("_handle"):
            handle.remove()
        _written.pop(self._id, None)


class BackwardWrites:
    """Has backward note what it writes, for as long as a wrapper or an adapter holds this.

    A hook costs 5 µs, which is a sixth of the step of a model with many small tensors. In a steady
    loop, though, each gradient comes to every step with the same version, and a new edit changes
    that. So while the versions stay as they are, only a few parameters keep their hooks.
    """

    def __init__(self) -> None:
        self._hooks: dict[int, _Hook] = {}
        self._keys: list[int] = []
        self._usual_versions: list[int | None] = []
        self._steady_steps = 0

    def follow(self, parameters: list[Tensor]) -> None:
        """Call it once in each step, and when there are new parameters."""
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        was_steady = self._steady_steps >= _STEADY_STEPS
        if is_new := (keys := keys_of(trainable)) != self._keys:
            self._keys, self._usual_versions, self._steady_steps = keys, [None] * len(keys), 0
        if len(keys) > _ALWAYS_HOOKED:
            is_usual = self._has_usual_versions(trainable)
            self._steady_steps = self._steady_steps + 1 if is_usual else 0
        is_steady = self._steady_steps >= _STEADY_STEPS
        if is_new or is_steady != was_steady:
            stride = -(-len(keys) // _ALWAYS_HOOKED) if is_steady else 1
            self._hooks = {
                key: self._hooks.get(key) or _Hook(parameter)
                for key, parameter in zip(keys[::stride], trainable[::stride])
                if not torch.nn.parameter.is_lazy(parameter) and parameter.is_leaf
            }

    def _has_usual_versions(self, parameters: list[Tensor]) -> bool:
        usual, now = self._usual_versions, _torch.gradient_versions(parameters)
        if now == usual:
            return True
        self._usual_versions = [old if new is None else new for old, new in zip(usual, now)]
        return self._usual_versions == usual


def forget_writes(parameters: list[Tensor]) -> None:
    """Call it when their gradients are synced or zeroed."""
    for noted in _written.keys() & map(id, parameters) if _written else ():
        del _written[noted]


def edited_since_backward(inventory: Inventory) -> int:
    """The mask of the gradients that were written to since, other than by zeroing."""
    entries = list(map(_written.get, map(id, inventory.parameters))) if _written else []
    suspects = {
        i: grad
        for i, entry in compress(enumerate(entries), entries)
        if entry
        and (grad := inventory.parameters[i].grad) is not None
        and _torch.version(grad) != entry[1]
        and vars(grad) is entry[0]
    }
    if not suspects:
        return 0
    # Views of one flat buffer share a version, which the last write of backward's has left.
    left = {
        (_memory_of(parameter.grad), entry[1])
        for parameter in inventory.parameters + inventory.excluded
        if parameter.grad is not None and (entry := _written.get(id(parameter)))
    }
    suspects = {i: g for i, g in suspects.items() if (_memory_of(g), _torch.version(g)) not in left}
    # An inf or a NaN reaches all ranks, and spoils or skips the step as in one process.
    are_finite = all(values_of(grad).isfinite().all() for grad in suspects.values())
    return mask_at(suspects) if are_finite and any(map(has_values, suspects.values())) else 0


def _memory_of(grad: Tensor) -> int:
    return _torch.storage_address(grad) if grad.layout is torch.strided else id(grad)
