"""What an overlap hands to the sync that ends it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from .._errors import MismatchError, PeerError
from .early_forecast import Forecast
from .early_hold import Hold
from .early_sender import Sender
from .records import mask_at

# How a rank comes to a sync. The ranks' union of these travels in the agreement.
WITHOUT_OVERLAP, WITH_NOTHING_SENT, WITH_A_SENDER = 1, 2, 4

_OUT_OF_STEP = (
    "a backward pass raised on some ranks only, after an overlap had sent part of its gradients. "
    "Those cannot be taken back. Skip the step on all ranks; to let one rank retry or skip a "
    "backward alone, turn overlap off."
)
_ALREADY_REDUCED = (
    "The overlap had already reduced some gradients, so zero them before the next backward."
)


class Early(NamedTuple):
    sender: Sender | None
    hold: Hold
    forecast: Forecast

    @property
    def taken_ids(self) -> set[int]:
        """Of the parameters whose gradients have left `.grad`."""
        return {id(self.hold.inventory.parameters[i]) for i in self.hold.taken}


def way_of(early: Early | None) -> int:
    return WITHOUT_OVERLAP if not early else WITH_A_SENDER if early.sender else WITH_NOTHING_SENT


def require_same_sender(ways: int) -> None:
    if ways & WITH_A_SENDER and ways != WITH_A_SENDER:
        raise MismatchError(_OUT_OF_STEP)


@contextlib.contextmanager
def restoring_on_error(early: Early | None) -> Iterator[None]:
    """Around the sync. What was taken comes back, though reduced."""
    try:
        yield
    except Exception as error:
        sender = early and early.sender
        if sender and sender.has_results and not isinstance(error, PeerError):
            sender.add_results(mask_at(sender.planned))
            error.args = (f"{error}\n{_ALREADY_REDUCED}",)
        raise
