"""The agreement: one message from each rank, before any data moves or anything changes."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..._errors import MismatchError, ranks_by_value, shorten
from ..._group.group import Group
from ..._torch import profiled
from ..collect.inventory import Inventory
from ..collect.manifest import digest_of
from ..masks import mask_of, union
from . import explain

Local = TypeVar("Local")


@dataclass(slots=True)
class Proposal(Generic[Local]):
    terms: dict[str, Any]  # Must be equal on all ranks, like the inventory's manifest.
    inventory: Inventory | None
    notice: Any  # May differ; every rank gets every rank's. Plain built-in values only.
    local: Local  # Stays here, for the caller.


@dataclass(slots=True)
class Agreement(Generic[Local]):
    notices: list[Any]
    same_strides: bool
    local: Local


class checking:
    """For local work just before an agreement. A failure in it takes this rank's place there.

    If it is the same on all ranks, they raise it as it is; otherwise all raise MismatchError.
    """

    def __init__(self, group: Group, operation: str) -> None:
        self._group, self._operation = group, operation

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, Exception):
            return
        reason = f"{self._operation}: {type(error).__name__}: {shorten(str(error))}"
        messages = self._group.exchange((None, None, None, reason), recurring=True)
        if any(message != messages[0] for message in messages):
            raise _refusal(self._group, messages) from error
        self._group.on_all_ranks(error)


def agree(
    group: Group, operation: str, propose: Callable[[frozenset[str]], Proposal[Local]]
) -> Agreement[Local]:
    """Returns on every rank, or raises on every rank.

    `propose` is called again, with names to hide, if the ranks differ in which are derived.
    """
    hidden: frozenset[str] = frozenset()
    while True:
        with checking(group, operation), profiled("collect"):
            proposal = propose(hidden)
        inventory = proposal.inventory
        terms = {"operation": operation, **proposal.terms}
        manifest_digest, strides_digest, matched = b"", b"", 0
        if inventory is not None:
            manifest_digest = inventory.manifest.digest
            strides_digest = inventory.manifest.strides_digest
            terms["exclude"], matched = list(inventory.globs), mask_of(inventory.globs.values())
        digest = digest_of((terms, manifest_digest))
        with profiled("agree"):
            messages = group.exchange(
                (digest, strides_digest, matched, proposal.notice), recurring=True
            )
        digests, strides, matches, notices = zip(*messages)
        if None in digests:
            raise _refusal(group, messages)
        if len(set(digests)) == 1:
            if inventory is not None and inventory.globs:
                _check_globs(group, list(inventory.globs), union(matches))
            return Agreement(list(notices), len(set(strides)) == 1, proposal.local)

        views = _exchange_views(group, digests, terms, inventory)
        derived = {name for view in views for name in view.derived}
        if derived <= hidden:
            raise MismatchError(explain.disagreement(views))
        hidden |= derived


def _refusal(group: Group, messages: list[Any]) -> MismatchError:
    reasons = {rank: m[3] for rank, m in zip(group.ranks, messages) if m[0] is None}
    return MismatchError(explain.refusals(reasons))


def _check_globs(group: Group, patterns: list[str], matched: int) -> None:
    unmatched = [pattern for i, pattern in enumerate(patterns) if not matched >> i & 1]
    if unmatched:
        raise group.on_all_ranks(ValueError(explain.unmatched_globs(unmatched)))


def _exchange_views(
    group: Group, digests: tuple[bytes, ...], terms: dict[str, Any], inventory: Inventory | None
) -> list[explain.View]:
    """The first rank with each digest sends its manifest, for all that share it."""
    packed = b""
    if digests.index(digests[group.rank]) == group.rank:
        shown = {name: shorten(repr(value), 80) for name, value in terms.items()}
        tensors = inventory.manifest.descriptions() if inventory else {}
        derived = inventory.derived if inventory else []
        packed = zlib.compress(json.dumps([shown, tensors, derived]).encode())
    ranks = ranks_by_value(group.ranks, digests)
    return [
        explain.View(ranks[digest], *json.loads(zlib.decompress(sent)))
        for digest, sent in zip(digests, group.exchange(packed))
        if sent
    ]
