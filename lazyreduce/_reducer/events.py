"""The events of a training step, and how the ranks find out whether they are at the same one.

A step passes through `KINDS` in order. A rank that has skipped a forward or a backward, or has left
a `Join`, is waiting at a later event than the others. Each rank calls `meet` with its own event,
and all learn the earliest. That one happens, with the waiting ranks taking part, and these then
call `meet` again.

`sync` and the wrapped optimizer need no events, since every rank calls them in every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from .._comm.group import Group
from .._errors import MismatchError, compose, name_ranks, ranks_by_value
from .._torch import profiled
from .agreement import Agreement, Envelope, Proposal, agree, sharing_errors, try_to_agree

# The kinds of event in order, each with how an error describes a rank that is waiting there.
KINDS = {
    "forward": "about to run a forward",
    "buffers": "about to broadcast buffers",
    "backward": "at the end of backward",
    "clip": "about to clip",
    "step": "about to step",
    "exit": "about to leave join",
    "done": "done",  # The rank has run out of data, and only follows the others.
}
_ORDER = {kind: position for position, kind in enumerate(KINDS)}


class Event(NamedTuple):
    kind: str
    target: int = 0  # The number of the model or the optimizer, where there are several.
    # True for a backward pass that may be the work of this rank alone. Such an event happens only
    # if every rank that is not `DONE` is at it, and in doubt too. See `_ddp/trigger.py`.
    is_in_doubt: bool = False


DONE = Event("done")


@dataclass(slots=True)
class Meeting:
    """What every rank knows after `meet`."""

    event: Event  # The earliest that any rank is at, and so the one that happens now.
    first_rank: int  # The lowest group rank that is at that event.
    later: list[Event]  # Where the other ranks are waiting.
    details: Any  # The ranks' details, merged.
    agreement: Agreement[Any] | None  # Set if all ranks have brought the same proposal.


def meet(
    group: Group,
    operation: str,
    terms: dict[str, Any],
    event: Event,
    prepare: Callable[[], tuple[Any, Proposal[Any] | None]] = lambda: (None, None),
    *,
    is_optional: bool = False,
) -> Meeting | None:
    """Waits until every rank is at some event. `operation` and `terms` must be equal on all.

    `prepare` returns a record of details for the others, and the proposal that this rank would
    make for its event. Usually all ranks bring the same one, which saves a second agreement.

    If another rank is in a different call of lazyreduce, this raises MismatchError. But with
    `is_optional`, or an event in doubt, this rank withdraws: it returns None, and the others wait
    for its next call. An event in doubt is also withdrawn if an active rank is at another event.
    """

    agree_or_withdraw = try_to_agree if is_optional or event.is_in_doubt else agree
    while True:
        with sharing_errors(group, operation), profiled("collect"):
            details, proposal = prepare()
            envelope = proposal.envelope() if proposal else Envelope(b"")
        arrival = _Arrival({tuple(event): group.rank}, details, envelope)
        if not (agreed := agree_or_withdraw(group, Proposal(operation, terms, None, arrival))):
            return None
        first_ranks, details, envelope = agreed.merged
        events = sorted(map(Event._make, first_ranks), key=lambda e: (_ORDER[e.kind], e.target))
        active = [other for other in events if other != DONE]
        if len(active) < 2 or not any(other.is_in_doubt for other in active):
            agreement = proposal.accepted(group, envelope) if proposal else None
            return Meeting(events[0], first_ranks[events[0]], events[1:], details, agreement)
        if event.is_in_doubt:
            return None


def different_events(group: Group, mine: Event, headline: str, cure: str) -> MismatchError:
    """Returns an error that says where each rank is. Every rank must call this."""
    events = ranks_by_value(group.ranks, group.exchange(tuple(mine)))
    lines = [f"{name_ranks(ranks)} {KINDS[kind]}" for (kind, *_), ranks in events.items()]
    return MismatchError(compose(headline, lines, cure))


def _first_rank_of_each(messages: Sequence[dict[Any, int]]) -> dict[Any, int]:
    """Merges {event: rank} dicts, which come in rank order, and keeps each event's lowest rank."""
    return {event: rank for message in reversed(messages) for event, rank in message.items()}


class _Arrival(NamedTuple):
    first_ranks: Annotated[dict[Any, int], _first_rank_of_each]  # By event, as a plain tuple.
    details: Any
    proposal: Envelope
