"""Writes the error messages: what differs, on which ranks, and what to do. Pure functions."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from .._errors import abridge, compose, name_ranks, ranks_by_value, shorten

_MOST_LINES = 8
_MOST_VARIANTS = 3
_UNCHANGED = "no gradient was changed"

FORWARD = "a forward that broadcasts buffers"
FORWARD_ALONE = (
    "As under torch's DDP, every rank must run a forward that broadcasts buffers. To run the model "
    "on some ranks alone, as for validation, call the wrapper's .module."
)


class ProposalView(NamedTuple):
    """One distinct proposal as text, for an error message, and the global ranks that made it."""

    ranks: list[int]
    terms: dict[str, str]
    tensors: dict[str, list[str]]
    computed: list[str]


def disagreement(views: list[ProposalView]) -> str:
    operations = _group(views, lambda view: view.terms["operation"].strip("'"))
    if len(operations) > 1 and FORWARD in operations:
        headline = f"the ranks disagree about a forward; {_UNCHANGED}."
        return compose(headline, [_variants(operations)], FORWARD_ALONE)
    if len(operations) > 1:
        return compose(
            f"the ranks are in different lazyreduce calls; {_UNCHANGED}.",
            [_variants(operations)],
            "Make the same calls in the same order on every rank. If the ranks have unequal "
            "numbers of batches, use lazyreduce.lockstep.",
        )
    options = [n for n in views[0].terms if len({view.terms.get(n) for view in views}) > 1]
    if options:
        cure = "Pass the same options on every rank; only weight and timeout may differ."
        if options == ["tag"]:
            cure = "A rank has skipped or repeated a call. Make the same calls on every rank."
        return compose(
            f"the ranks passed different options; {_UNCHANGED}.",
            _table(options, lambda n: _variants(_group(views, lambda view: view.terms.get(n)))),
            cure,
        )
    return _different_tensors(views)


def _different_tensors(views: list[ProposalView]) -> str:
    first = views[0].tensors
    names = sorted(
        {
            name
            for view in views[1:]
            for name in first.keys() | view.tensors.keys()
            if first.get(name) != view.tensors.get(name)
        }
    )
    cure = "Make the same change on every rank, or keep these local with exclude=."
    if not names:  # The options differ only in a part that was cut off for display.
        return compose(f"the ranks passed different options; {_UNCHANGED}.", [], "Compare them.")
    if first.keys() <= set(names):
        cure += " If these are different models, sync them in the same order on every rank."

    def difference(name: str) -> str:
        holders = [view for view in views if name in view.tensors]
        if len(holders) < len(views):
            return f"only on {name_ranks(rank for view in holders for rank in view.ranks)}"
        fields = zip(*(view.tensors[name] for view in views))
        differing = [i for i, values in enumerate(fields) if len(set(values)) > 1]
        return _variants(
            _group(views, lambda view: " ".join(view.tensors[name][i] for i in differing))
        )

    return compose(
        f"the ranks hold different parameters; {_UNCHANGED}.", _table(names, difference), cure
    )


def refusals(reasons: dict[int, str]) -> str:
    grouped = ranks_by_value(reasons, reasons.values())
    lines = [f"{name_ranks(ranks)} in {reason}" for reason, ranks in grouped.items()]
    return compose(
        f"the call failed on {name_ranks(reasons)}; {_UNCHANGED}.",
        abridge(lines, _MOST_VARIANTS),
        "Mend it there, and call again on every rank.",
    )


def counted_twice(names: Sequence[str]) -> str:
    return compose(
        f"gradients are left from the last step or sync, and would be counted again; {_UNCHANGED}.",
        _listed(names),
        "With shard=True, loss_reduction='sum', a divisor or experts on a mesh, a gradient can be "
        "reduced only once. "
        "Call optimizer.zero_grad() after each step, sync only after the last backward pass "
        "(accumulate inside no_sync), and give each parameter to one optimizer only. Under "
        "fully_shard, zero with set_to_none=True.",
    )


def edited_before_sync(names: Sequence[str]) -> str:
    return compose(
        "gradients were changed, as by clipping, before they were synced, so each rank changed "
        "its own; no weight was changed.",
        _listed(names),
        "With wrap_optimizer, clip by max_grad_norm=, or call optimizer.sync(): before the edit "
        "to work on the averaged gradients, or after it if you mean each rank's own. With an "
        "adapter, use the framework's backward, or call lazyreduce.sync(model) in the same way.",
    )


def unmatched_globs(patterns: list[str]) -> str:
    return (
        f"exclude matches no name on any rank: {', '.join(abridge(list(map(repr, patterns))))}. "
        "A glob must match a whole name, as 'experts.*' does, without the prefix of a wrapper."
    )


def different_values(
    names: Sequence[str], ranks: list[int], checksums: Callable[[str], Iterable[Hashable]]
) -> list[str]:
    def groups(name: str) -> str:
        sets = [name_ranks(same) for same in ranks_by_value(ranks, checksums(name)).values()]
        return "differs between " + " | ".join(abridge(sets, _MOST_VARIANTS))

    return _table(names, groups)


def unused_parameters(names: Sequence[str]) -> str:
    return compose(
        f"trainable parameters have no gradient on any rank; {_UNCHANGED}.",
        _listed(names),
        "Connect them to the loss, freeze them, or allow it with unused='skip'.",
    )


def _listed(names: Sequence[str]) -> list[str]:
    return abridge([shorten(name, 120) for name in names[:_MOST_LINES]], _MOST_LINES, len(names))


def _group(
    views: list[ProposalView], value: Callable[[ProposalView], str | None]
) -> dict[str | None, list[int]]:
    grouped: dict[str | None, list[int]] = {}
    for view in views:
        grouped.setdefault(value(view), []).extend(view.ranks)
    return grouped


def _variants(grouped: dict[str | None, list[int]]) -> str:
    parts = [f"{value} on {name_ranks(ranks)}" for value, ranks in grouped.items()]
    return ", ".join(abridge(parts, _MOST_VARIANTS))


def _table(names: Sequence[str], detail: Callable[[str], str]) -> list[str]:
    shown = names[:_MOST_LINES]
    labels = [shorten(name, 120) for name in shown]
    width = max(map(len, labels), default=0)
    lines = [f"{label:<{width}}  {detail(name)}" for label, name in zip(labels, shown)]
    return abridge(lines, _MOST_LINES, len(names))
