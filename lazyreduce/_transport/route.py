"""The interface between packing and the ways of moving bytes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor


class Route(NamedTuple):
    """Group ranks. No source: the sum over all ranks. No destination: to all ranks."""

    source: int | None = None
    destination: int | None = None

    def starts_at(self, rank: int) -> bool:
        return self.source is None or self.source == rank

    def ends_at(self, rank: int) -> bool:
        return self.destination is None or self.destination == rank


class Transport(Protocol):
    def start(self, flat: Tensor, route: Route, scale: float) -> Callable[[], None] | None:
        """Sends `scale * flat` along `route`, in place; all destinations get the same bits.

        Returns what to call to wait for the result, or None if it is there already. On a rank
        that is no destination, `flat` is undefined afterwards.
        """
