"""Finds gradients that the program has changed, as by clipping, since backward wrote them.

A wrapped optimizer and an adapter sync at the step. An edit before that would work on this rank's
own gradient, where the program meant the averaged one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _torch
from ..collect.gradients import has_values, values_of
from ..collect.inventory import Inventory
from ..identity import keys_of
from ..masks import mask_at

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
        self._id, self._attributes = id(parameter), vars(parameter)  # So its key stays its own.
        self._handle = _torch.hook_leaf(parameter, _note, after=True)

    def __del__(self) -> None:
        if handle := vars(self).get("_handle"):
            handle.remove()
        _written.pop(self._id, None)


class BackwardWrites:
    """Has backward note what it writes, for as long as a wrapper or an adapter holds this."""

    def __init__(self) -> None:
        self._hooks: dict[int, _Hook] = {}

    def follow(self, parameters: list[Tensor]) -> None:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if (keys := keys_of(trainable)) != list(self._hooks):
            self._hooks = {
                key: self._hooks.get(key) or _Hook(parameter)
                for key, parameter in zip(keys, trainable)
                if not torch.nn.parameter.is_lazy(parameter) and parameter.is_leaf
            }


def forget_writes(parameters: list[Tensor]) -> None:
    """Call it when their gradients are synced or zeroed."""
    for parameter in parameters if _written else ():
        _written.pop(id(parameter), None)


def edited_since_backward(inventory: Inventory) -> int:
    """The mask of the gradients that were written to since, other than by zeroing."""
    suspects = {
        i: grad
        for i, parameter in enumerate(inventory.parameters if _written else ())
        if (entry := _written.get(id(parameter)))
        and (grad := parameter.grad) is not None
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
