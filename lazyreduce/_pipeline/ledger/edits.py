"""Finds gradients that the program has changed, as by clipping, since backward wrote them.

A wrapped optimizer and an adapter sync at the step. An edit before that would work on this rank's
own gradient, where the program meant the averaged one.
"""

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import _torch
from ..collect.gradients import has_values, values_of
from ..collect.inventory import Inventory
from ..hooks import ParameterHook
from ..identity import keys_of
from ..masks import mask_at


class BackwardWrites:
    """Held by a wrapper or an adapter. Its hooks end with it."""

    everyone: ClassVar["weakref.WeakSet[BackwardWrites]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self._keys: list[int] = []
        self._hooks: dict[int, ParameterHook] = {}
        # By the parameter's id: the gradient, known as in identity.py, and its version. A sync
        # removes the entry.
        self._written: dict[int, tuple[Any, int]] = {}
        BackwardWrites.everyone.add(self)

    def follow(self, parameters: list[Tensor]) -> None:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if (keys := keys_of(parameters)) != self._keys:
            known = self._hooks
            self._hooks = {
                key: known.get(key)
                or ParameterHook(parameter, self._note, after=True, breaks_graph=False)
                for key, parameter in zip(keys, parameters)
                if not torch.nn.parameter.is_lazy(parameter) and parameter.is_leaf
            }
            self._keys = list(self._hooks)

    def forget(self, parameters: list[Tensor]) -> None:
        for parameter in parameters if self._written else ():
            self._written.pop(id(parameter), None)

    def edited(self, inventory: Inventory) -> int:
        """The mask of those that were written to since, other than by zeroing."""
        if not self._written:
            return 0
        noted = enumerate(map(self._written.get, map(id, inventory.parameters)))
        suspects = {
            i: grad
            for i, entry in noted
            if entry is not None
            and (grad := inventory.parameters[i].grad) is not None
            and _torch.version(grad) != entry[1]
            and vars(grad) is entry[0]
        }
        if not suspects:
            return 0
        # Views of one flat buffer share a version, which the last write of backward's has left.
        left = {
            (_memory_of(p.grad), entry[1])
            for p in inventory.parameters + inventory.excluded
            if p.grad is not None and (entry := self._written.get(id(p)))
        }
        suspects = {
            i: g for i, g in suspects.items() if (_memory_of(g), _torch.version(g)) not in left
        }
        # An inf or a NaN reaches all ranks, and spoils or skips the step as in one process.
        are_finite = all(values_of(grad).isfinite().all() for grad in suspects.values())
        return mask_at(suspects) if are_finite and any(map(has_values, suspects.values())) else 0

    def _note(self, parameter: Tensor) -> None:
        if (grad := parameter.grad) is not None:
            self._written[id(parameter)] = vars(grad), _torch.version(grad)


def _memory_of(grad: Tensor) -> int:
    return _torch.storage_address(grad) if grad.layout is torch.strided else id(grad)


def edited_since_backward(inventory: Inventory) -> int:
    mask = 0
    for writes in BackwardWrites.everyone:
        mask |= writes.edited(inventory)
    return mask


def forget_writes(parameters: list[Tensor]) -> None:
    for writes in BackwardWrites.everyone or ():
        writes.forget(parameters)
