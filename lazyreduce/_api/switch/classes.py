"""The class that a wrapper gets under the switch. `torch.save` stores the names in this file."""

import copyreg
import functools
from abc import ABCMeta
from typing import Any

from ..._torch import TorchDDP
from ..ddp import module
from . import layers


def build(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """The constructor of torch's class under the switch."""
    layers.before_building()
    asked_for: Any = type(wrapper)
    if not issubclass(asked_for, module.DistributedDataParallel):
        # A subclass may have its own __setattr__ or __class__, to pass for the model in it.
        vars(object)["__class__"].__set__(wrapper, switched_class(asked_for))
    kwargs = {**layers.options(), **kwargs}
    module.DistributedDataParallel.__init__(wrapper, *args, **kwargs)
    layers.log_once(wrapper)


class _Switched(module.DistributedDataParallel):
    # A script that wraps anew by `type(wrapper)(model)` does not pass torch's constructor.
    __init__ = build


class _EqualToTorchs(ABCMeta):
    """Many scripts find a wrapper by `type(model) in (DataParallel, DistributedDataParallel)`.

    A subclass cannot have this: the compiler finds `super()` by equality, and would never end.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is TorchDDP and cls is DistributedDataParallel)

    # With an equal hash, the caches of `isinstance` would take one class for the other.
    __hash__ = ABCMeta.__hash__


class DistributedDataParallel(_Switched, metaclass=_EqualToTorchs):
    """What torch's own class builds."""


class _Unregistered:
    def __init_subclass__(cls) -> None:
        """Hides that of the subclass, which may want arguments, or refuse a name that it knows."""


@functools.cache
def switched_class(asked_for: Any) -> type:
    """A subclass keeps its own methods, and its `super()` leads to ours before torch's."""
    if asked_for is TorchDDP:
        return DistributedDataParallel
    # The new class cannot be imported, so a metaclass of its own tells pickle how to make it.
    metaclass: Any = type("Switched", (type(asked_for),), {})
    copyreg.pickle(metaclass, lambda _: (switched_class, (asked_for,)))
    bases = _Unregistered, asked_for, _Switched
    switched: type = metaclass(asked_for.__name__, bases, {"__module__": __name__})
    return switched
