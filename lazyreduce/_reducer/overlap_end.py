"""A sync's part in overlap: it adds the early results to the gradients, and plans the next step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from .._errors import MismatchError, PeerError, logger
from .._options import Options
from .early import EarlyTransfers
from .forecast import Forecast, cues_for, plan_buckets
from .gradients import is_writable, writable_copy
from .inventory import Inventory
from .overlap import Overlap, leave_to_sync
from .plan import Scaling
from .records import DIFFERENT, empty, indices_in, intersection, mask_at, same_unless_empty, union
from .state import GroupState

_RAISED_ON_SOME_RANKS = (
    "a backward pass raised on some ranks only, after an overlap had sent part of its gradients. "
    "Those cannot be taken back. Skip the step on all ranks; to let one rank retry or skip a "
    "backward alone, turn overlap off."
)
_ALREADY_REDUCED = (
    "The overlap had already reduced some gradients, so zero them before the next backward."
)
_BESIDE_COLLECTIVE = (
    "lazyreduce cannot overlap this model's gradients with backward, and syncs them after it. "
    "Another collective runs meanwhile, such as SyncBatchNorm's or the sync of a second model, and "
    "NCCL can deadlock if the ranks start those and ours in different orders."
)


def _first_given(values: Sequence[Any]) -> Any:
    return next(filter(None, values), ())


class OverlapMessage(NamedTuple):
    """What a rank says of overlap in a sync's agreement. The masks are of the overlap's target."""

    # The early transfers of this step.
    sent: Annotated[int, union] = 0  # The gradients that went early.
    # The two factors of their `Scaling`: `before(1.0)` and `after`.
    factors: Annotated[Any, _first_given] = ()
    # Where the overlap's parameters are among the sync's. It is empty if they are the same.
    places: Annotated[Any, _first_given] = ()
    was_abandoned: Annotated[bool, any] = False  # See `EarlyTransfers`.
    # The transfers belong to another overlap, whose own sync is yet to come.
    awaits_other_sync: Annotated[bool, any] = False
    # What the forecast learns from.
    lacks_overlap: Annotated[bool, any] = True  # A rank came to this sync without an overlap.
    target: Annotated[Any, same_unless_empty] = ()  # Identifies the overlap's forecast.
    order: Annotated[Any, _first_given] = ()  # The gradients, in the order of their last writes.
    written: Annotated[int, intersection] = 0  # This and `present` are as in `Forecast`.
    present: Annotated[int, intersection] = 0
    has_deviated: Annotated[bool, any] = False
    has_met_collective: Annotated[bool, any] = False


_NOTHING = empty(OverlapMessage)


def overlap_message(
    state: GroupState, inventory: Inventory, options: Options, overlap: Overlap | None
) -> OverlapMessage:
    """Returns this rank's message. `overlap` is the one that this sync ends, if any.

    Raises if the program has changed gradients that were being sent, or if another overlap is
    sending some of this sync's.
    """
    leave_to_sync(inventory.parameters)
    transfers, was_abandoned, awaits_other_sync = state.group.early, False, False
    if transfers is not None and transfers.sender is not None:
        was_abandoned = transfers.was_abandoned
        awaits_other_sync = transfers.sender() not in (None, overlap)
    if overlap is None:
        if not was_abandoned and not awaits_other_sync:
            return _NOTHING
        return OverlapMessage(was_abandoned=was_abandoned, awaits_other_sync=awaits_other_sync)
    overlap.refuse_edits()
    forecast, sent, scaling = overlap.forecast, overlap.sent, overlap.scaling
    is_ordered = overlap.is_observing and options.weight
    written, present = overlap.observed()
    return OverlapMessage(
        sent=sent,
        factors=(scaling.before(1.0), scaling.after) if sent and scaling else (),
        places=_places(overlap, inventory) if sent else (),
        was_abandoned=was_abandoned,
        awaits_other_sync=awaits_other_sync,
        lacks_overlap=False,
        target=(forecast.number, forecast.manifest.parameters_digest, overlap.is_observing),
        order=list(dict.fromkeys(reversed(overlap.writes)))[::-1] if is_ordered else (),
        written=written,
        present=present,
        has_deviated=overlap.has_deviated and bool(options.weight),
        has_met_collective=overlap.has_met_collective,
    )


def _places(overlap: Overlap, inventory: Inventory) -> list[int]:
    """Returns where each of the overlap's parameters is among the sync's, or -1 if it is not.

    The two can differ: the target may change in an overlap block, and an adapter syncs only some
    of its models. The list is empty if they are the same.
    """
    own = overlap.inventory
    if inventory.keys == own.keys and inventory.manifest.shapes == own.manifest.shapes:
        return []
    place_of = {entry: i for i, entry in enumerate(zip(inventory.keys, inventory.manifest.shapes))}
    return [place_of.get(entry, -1) for entry in zip(own.keys, own.manifest.shapes)]


def sent_early(state: GroupState, merged: OverlapMessage) -> int:
    """Returns the mask of the sync's parameters that some rank has sent early.

    Raises on all ranks if the early sums also contain the gradients of a backward that has raised.
    """
    if merged.sent and merged.was_abandoned:
        forecast = state.group.early.forecast
        forecast.restart()
        state.group.early = EarlyTransfers(forecast)
        raise MismatchError(_RAISED_ON_SOME_RANKS)
    if not merged.places:
        return merged.sent
    return mask_at(place for i in indices_in(merged.sent) if (place := merged.places[i]) >= 0)


def add_early_results(
    state: GroupState,
    inventory: Inventory,
    merged: OverlapMessage,
    scaling: Scaling,
    overlap: Overlap | None,
) -> int:
    """Adds the early sums to the late ones in `.grad`, and returns their bytes on the wire.

    A bucket's member for which no rank had a gradient is dropped, and so stays None.
    """
    if not merged.sent:
        return 0
    transfers, (before, after) = state.group.early, merged.factors
    # The ranks' `weight`s may not be the expected ones, as when a rank has run out of data in join.
    correction = scaling.before(1.0) * scaling.after / (before * after)
    _write_results(transfers, inventory, merged.sent, merged.places, after, correction, overlap)
    return sum(bucket.payload_bytes for bucket in transfers.buckets)


def _write_results(
    transfers: EarlyTransfers,
    inventory: Inventory,
    sent: int,
    places: Sequence[int],
    after: float,
    correction: float,
    overlap: Overlap | None,
) -> None:
    """Adds the early sums of the mask `sent` to `.grad`. For `places`, see `_places`."""
    parameters, manifest = inventory.parameters, inventory.manifest
    place_of = {i: places[i] if places else i for i in indices_in(sent)}
    originals = overlap.held_originals() if overlap else {}
    has_changed = manifest.parameters_digest != transfers.forecast.manifest.parameters_digest
    if overlap:
        overlap.finish()
    for index, bucket in enumerate(transfers.buckets):
        for i, result in zip(bucket.positions, transfers.take_results(index, after, correction)):
            if (place := place_of.get(i, -1)) < 0:
                continue
            parameter, late = parameters[place], parameters[place].grad
            if late is not None:
                result = result.add_(late) if late.dtype is result.dtype else result + late
            # Reuse the earlier `.grad` tensor, since the program may hold it and zero it later.
            if (held := originals.get(i, late)) is not None and _can_hold(held, parameter, result):
                result = held.copy_(result)
            elif has_changed and not is_writable(parameter, result, manifest.grad_dtypes[place]):
                result = writable_copy(parameter, result, manifest.grad_dtypes[place])
            parameter.grad = result


def _can_hold(grad: Tensor, parameter: Tensor, result: Tensor) -> bool:
    return grad.shape == result.shape and is_writable(parameter, grad, result.dtype)


def plan_next_step(
    state: GroupState,
    merged: OverlapMessage,
    options: Options,
    scaling: Scaling,
    overlap: Overlap | None,
) -> None:
    """Learns from this step, and chooses the group's next early transfers. All ranks call this."""
    transfers = state.group.early
    if transfers is None and overlap is None:
        return
    expected = transfers and transfers.forecast
    if overlap is not None:
        overlap.finish()
    if merged.target is DIFFERENT and overlap is not None:
        state.forecasts.forget(overlap.forecast)
    if merged.target is DIFFERENT or (merged.target and merged.lacks_overlap):
        expected = None  # Nothing is gained while some rank sends its zeros only at the end.
    elif overlap is not None:
        _learn(state, overlap, merged, options, scaling)
        expected = state.forecasts.synced(overlap.forecast)
    if not merged.awaits_other_sync:
        if merged.was_abandoned:
            transfers.forecast.restart()
        state.group.early = expected and EarlyTransfers(expected)


def _learn(
    state: GroupState, overlap: Overlap, merged: OverlapMessage, options: Options, scaling: Scaling
) -> None:
    """Updates the forecast. It plans buckets for what all ranks wrote in the last two steps."""
    forecast = overlap.forecast
    if merged.has_met_collective and not forecast.is_off:
        logger.warning(_BESIDE_COLLECTIVE)
        forecast.is_off = True
    if forecast.is_off or not scaling.weights.ranks:
        forecast.restart()
        return
    forecast.scaling = scaling
    if not overlap.is_observing:
        forecast.is_observing = merged.has_deviated or merged.present != forecast.present
        return
    steady = set(indices_in(merged.written & forecast.written))
    forecast.is_observing = merged.written != forecast.written
    forecast.written, forecast.present = merged.written, merged.present
    if (members := [i for i in merged.order if i in steady]) != forecast.members:
        forecast.members = members
        forecast.buckets = plan_buckets(
            forecast.manifest, members, options.comm_dtype, options.bucket_mb
        )
        _open_communicator(state, forecast, options)
    forecast.cues = cues_for(forecast.buckets, overlap.writes)


def _open_communicator(state: GroupState, forecast: Forecast, options: Options) -> None:
    """Readies the communicator while all ranks are here, so that backward need not wait for it."""
    if not forecast.buckets:
        return
    communicator = state.transports.second(forecast.buckets[0].device, options.transport)
    if communicator is None:
        forecast.is_off = True
        forecast.restart()
        return
    forecast.communicator = communicator
    for bucket in forecast.buckets:
        communicator.connect_for(bucket.slice_numels, bucket.wire_dtype.to_real(), bucket.device)


def ending_overlap(overlap: Overlap | None) -> contextlib.AbstractContextManager[None]:
    """Wraps the sync that ends an overlap. If it raises, the early sums are put into `.grad`."""
    return contextlib.nullcontext() if overlap is None else _ending_overlap(overlap)


@contextlib.contextmanager
def _ending_overlap(overlap: Overlap) -> Iterator[None]:
    try:
        overlap.close()
        yield
    except Exception as error:
        transfers, scaling = overlap.transfers, overlap.scaling
        can_return = transfers and transfers.is_complete and not isinstance(error, PeerError)
        if transfers and scaling and can_return and overlap.taken and not overlap.is_over:
            inventory = overlap.inventory
            _write_results(transfers, inventory, overlap.taken, (), scaling.after, 1.0, None)
            error.args = (f"{error}\n{_ALREADY_REDUCED}",)
        raise
    finally:
        overlap.abandon()
