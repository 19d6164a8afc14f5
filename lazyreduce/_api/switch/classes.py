"""The class that a wrapper gets under the switch. `torch.save` stores the names in this file."""

import functools
from abc import ABCMeta
from typing import Any

from ..._torch import TorchDDP
from ..ddp import module


class _EqualToTorchs(ABCMeta):
    """Many scripts find a wrapper by `type(model) in (DataParallel, DistributedDataParallel)`.

    A subclass cannot have this: the compiler finds `super()` by equality, and would never end.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is TorchDDP and cls is DistributedDataParallel)

    # With an equal hash, the caches of `isinstance` would take one class for the other.
    __hash__ = ABCMeta.__hash__


class DistributedDataParallel(module.DistributedDataParallel, metaclass=_EqualToTorchs):
    """What torch's own class builds."""


@functools.cache
def switched_class(asked_for: Any) -> type:
    """A subclass keeps its own methods, and its `super()` leads to ours before torch's."""
    if asked_for is TorchDDP:
        return DistributedDataParallel

    def reduce(wrapper: Any, protocol: int) -> tuple[Any, ...]:
        return blank_wrapper, (asked_for,), wrapper.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce}
    return type(asked_for.__name__, (asked_for, module.DistributedDataParallel), members)


def blank_wrapper(asked_for: Any) -> Any:
    """For loading, since the class of a switched subclass cannot be imported."""
    return object.__new__(switched_class(asked_for))
