"""The agreement: one message from each rank, before any data moves or anything changes."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from .._comm.group import Group
from .._errors import MismatchError, ranks_by_value, shorten
from .._options import Options
from .._torch import profiled
from . import explain
from .inventory import Inventory, Scope, collect
from .manifest import digest_of
from .records import DIFFERENT, from_the_wire, mask_of, merge_fields, on_the_wire, same, union
from .state import GroupState

Message = TypeVar("Message")


class Envelope(NamedTuple):
    """What travels in an agreement: a proposal's message, and digests of all that must be equal."""

    digest: Annotated[bytes | None, same]  # None from a rank that has failed.
    strides_digest: Annotated[bytes, same] = b""
    matched_globs: Annotated[int, union] = 0  # A bit for each glob in `exclude`.
    message: Any = None
    early_buckets: Annotated[int, max] = 0  # How many buckets overlap has started in this step.
    is_tentative: Annotated[bool, any] = False  # From a rank in `try_to_agree`.

    def merged(self, rows: Sequence[Any]) -> tuple[Any, ...]:
        # If the digests differ, the messages may be of different classes, and cannot be merged.
        if same([self.digest, *[row[0] for row in rows]]) is DIFFERENT:
            rows = [Envelope._make(row)._replace(digest=DIFFERENT, message=None) for row in rows]
            return merge_fields(rows[0], rows)
        return merge_fields(self, rows)


@dataclass(slots=True)
class Proposal(Generic[Message]):
    """What one rank is about to do. The ranks may differ only in `message` and `local`."""

    operation: str
    terms: dict[str, Any]  # The call's options. An error shows these keys if they differ.
    inventory: Inventory | None
    message: Message  # A record, as in records.py, or None.
    local: Any = None  # Stays on this rank, for the caller.

    def all_terms(self) -> dict[str, Any]:
        globs = {} if self.inventory is None else {"exclude": list(self.inventory.globs)}
        return {"operation": self.operation, **self.terms, **globs}

    def envelope(self) -> Envelope:
        if self.inventory is None:
            return Envelope(digest_of(self.all_terms()), message=self.message)
        manifest, globs = self.inventory.manifest, self.inventory.globs
        dtensors = self.inventory.dtensors and sorted(self.inventory.descriptions().items())
        digest = digest_of((self.all_terms(), manifest.digest, dtensors))
        matched = mask_of(globs.values()) if globs else 0
        return Envelope(digest, manifest.strides_digest, matched, self.message)

    def accepted(self, group: Group, merged: Envelope) -> "Agreement[Message] | None":
        """Returns the agreement, or None unless all ranks have proposed the same."""
        if merged.digest is DIFFERENT:
            return None
        if self.inventory is not None and self.inventory.globs:
            check_globs(group, list(self.inventory.globs), merged.matched_globs)
        return Agreement(self, merged.message, merged.strides_digest is not DIFFERENT)


@dataclass(slots=True)
class Agreement(Generic[Message]):
    """What a rank knows once all have proposed the same."""

    proposal: Proposal[Message]  # This rank's own.
    merged: Message  # All ranks' messages as one.
    same_strides: bool  # Whether each tensor lies in memory alike on all ranks.

    @property
    def inventory(self) -> Inventory:
        assert self.proposal.inventory is not None
        return self.proposal.inventory


def agree(group: Group, proposal: Proposal[Message]) -> Agreement[Message]:
    """Returns on every rank, or raises on every rank."""
    if isinstance(outcome := _compare(group, proposal), Agreement):
        return outcome
    raise MismatchError(explain.disagreement(outcome))


def agree_on(group: Group, operation: str, terms: dict[str, Any], message: Message) -> Message:
    """Agrees on a call that has no tensors, and returns all ranks' messages as one."""
    return agree(group, Proposal(operation, terms, None, message)).merged


def agree_on_target(
    state: GroupState,
    operation: str,
    scope: Scope,
    options: Options,
    propose: Callable[[Inventory], Proposal[Message]],
) -> Agreement[Message]:
    """Finds a target's tensors, and agrees on what `propose` makes of them.

    Under weight drop, a name may hold a computed tensor on some ranks and a parameter on others.
    All ranks then leave that name out, and try again.
    """
    ignored: set[str] = set()
    while True:
        with sharing_errors(state.group, operation), profiled("collect"):
            proposal = propose(collect(state.manifests, scope, options, ignored))
        if isinstance(outcome := _compare(state.group, proposal), Agreement):
            return outcome
        computed = {name for view in outcome for name in view.computed}
        if computed <= ignored:
            raise MismatchError(explain.disagreement(outcome))
        ignored |= computed


def try_to_agree(group: Group, proposal: Proposal[Message]) -> Agreement[Message] | None:
    """Like `agree`, but returns None if the proposals differ.

    A rank that is in `agree` then does not raise, but goes on waiting for this rank's next one.
    """
    with profiled("agree"):
        envelope = proposal.envelope()._replace(is_tentative=True)
        return proposal.accepted(group, _merge(group, envelope))


def _compare(
    group: Group, proposal: Proposal[Message]
) -> Agreement[Message] | list[explain.ProposalView]:
    """Returns the agreement, or else the different proposals. Raises if some rank has failed."""
    if proposal.inventory is not None and (device := proposal.inventory.manifest.accelerator):
        group.prefer_device(device)
    with profiled("agree"):
        envelope = proposal.envelope()
        merged = _merge(group, envelope)
    if agreement := proposal.accepted(group, merged):
        return agreement
    raise_if_any_failed(group, proposal.operation, None)
    return _exchange_views(group, envelope, proposal)


class sharing_errors:
    """Wraps local work just before an agreement. If it raises on one rank, all ranks raise."""

    def __init__(self, group: Group, operation: str) -> None:
        self._group, self._operation = group, operation

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            _merge(self._group, Envelope(None))
            raise_if_any_failed(self._group, self._operation, error)


def raise_if_any_failed(
    group: Group,
    operation: str,
    error: Exception | None,
    make_message: Callable[[dict[int, str]], str] = explain.refusals,
) -> None:
    """Every rank must call this, with its own error or None. If any has one, all ranks raise.

    They raise `error` itself if all have the same, and otherwise a MismatchError.
    """
    failures = group.failures(None if error is None else _reason(operation, error))
    if error is not None and list(failures.values()) == [failures[min(failures)]] * group.size:
        raise group.on_all_ranks(error)
    if failures:
        raise MismatchError(make_message(failures)) from error


def tell_of_failure(group: Group, operation: str, error: Exception) -> None:
    """Makes the other ranks raise in their next agreement, while this rank goes on."""
    _merge(group, Envelope(None))
    group.failures(_reason(operation, error))
    group.note_heard(error)


def _reason(operation: str, error: Exception) -> str:
    return f"{operation}: {type(error).__name__}: {shorten(str(error))}"


def check_globs(group: Group, globs: list[str], matched_anywhere: int) -> None:
    if unmatched := [glob for i, glob in enumerate(globs) if not matched_anywhere >> i & 1]:
        raise group.on_all_ranks(ValueError(explain.unmatched_globs(unmatched)))


def _merge(group: Group, envelope: Envelope) -> Envelope:
    """Merges the ranks' envelopes, and repeats that while a rank in `try_to_agree` withdraws."""
    if group.size == 1:
        return envelope
    while True:
        if (early := group.early) and early.started:
            envelope = envelope._replace(early_buckets=early.started)
        merge = group.merge_beside_early_transfers if early else group.merge
        merged = from_the_wire(envelope, merge(on_the_wire(envelope), envelope.merged))
        # Whatever comes of the agreement, the ranks must start all transfers in one order.
        if merged.early_buckets:
            early.catch_up(merged.early_buckets)
        some_withdraw = merged.is_tentative and merged.digest is DIFFERENT
        if envelope.is_tentative or not some_withdraw:
            return merged


def _exchange_views(
    group: Group, envelope: Envelope, proposal: Proposal[Any]
) -> list[explain.ProposalView]:
    """Returns each different proposal in full, as sent by the first rank that has made it."""
    digests, inventory, packed = group.exchange(envelope.digest), proposal.inventory, b""
    if digests.index(envelope.digest) == group.rank:
        shown = {name: shorten(repr(value), 80) for name, value in proposal.all_terms().items()}
        tensors = inventory.descriptions() if inventory else {}
        computed = inventory.computed if inventory else []
        packed = zlib.compress(json.dumps([shown, tensors, computed]).encode())
    ranks = ranks_by_value(group.ranks, digests)
    return [
        explain.ProposalView(ranks[digest], *json.loads(zlib.decompress(sent)))
        for digest, sent in zip(digests, group.exchange(packed))
        if sent
    ]
