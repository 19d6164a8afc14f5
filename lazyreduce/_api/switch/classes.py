"""The class that a wrapper gets under the switch: the one asked for, with ours before torch's."""

import functools
from abc import ABCMeta
from typing import Any

from torch.nn.parallel import DistributedDataParallel as TorchDDP

from ..ddp.module import DistributedDataParallel


class _StandsIn(ABCMeta):
    """Many scripts find a wrapper by `type(model) in (DataParallel, DistributedDataParallel)`."""

    _asked_for: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._asked_for

    # With an equal hash, the caches of `isinstance` would take one class for the other.
    __hash__ = ABCMeta.__hash__

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._asked_for(*args, **kwargs)


@functools.cache
def switched_class(asked_for: type) -> type:
    """`asked_for` is torch's class or a subclass, whose `super()` then leads to our methods."""
    bases = () if asked_for is TorchDDP else (asked_for,)
    members = {"__module__": __name__, "_asked_for": asked_for, "__reduce_ex__": _reduce}
    kind: Any = _StandsIn
    if not issubclass(kind, type(asked_for)):
        kind = type(kind.__name__, (kind, type(asked_for)), {})
    switched: type = kind(asked_for.__name__, (*bases, DistributedDataParallel), members)
    return switched


def _reduce(wrapper: Any, protocol: int) -> tuple[Any, ...]:
    return blank_wrapper, (wrapper._asked_for,), wrapper.__getstate__()


def blank_wrapper(asked_for: type) -> Any:
    """`torch.save` stores this name, since a switched class cannot be imported."""
    return object.__new__(switched_class(asked_for))
