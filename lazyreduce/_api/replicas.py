"""Making the ranks' models equal, and checking that they are."""

from typing import Any

import torch.distributed as dist

from .._errors import name_ranks
from .._options import Excluded, Options, check_choice, parse
from .._pipeline.agree.agreement import Agreement, Proposal, agree, checking
from .._pipeline.agree.verify import compare_values
from .._pipeline.call import call
from .._pipeline.collect.inventory import Inventory, Scope, Target, collect, scope_of
from .._pipeline.pack.buckets import BucketRunner
from .._pipeline.pack.values import Copier
from .._pipeline.state import GroupState
from .._torch import never_compiled


@never_compiled
def broadcast(
    target: Target,
    *,
    src: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    exclude: Excluded = (),
) -> None:
    """Copies the parameters and buffers of `target` from global rank `src` to all ranks.

    By default `src` is the group's first rank. After PeerError, the copy may be partial.
    """
    with call("broadcast", {"group": group}) as session:
        with checking(session.group, "broadcast"):
            scope, options = scope_of(target), parse({"exclude": exclude})
            if src is not None and (not isinstance(src, int) or src not in session.group.ranks):
                raise ValueError(
                    f"src must be a global rank in the group ({name_ranks(session.group.ranks)}), "
                    f"not {src!r}."
                )
        copy_replica(session, scope, options, 0 if src is None else session.group.ranks.index(src))


def copy_replica(
    session: GroupState, scope: Scope, options: Options, source: int = 0, with_buffers: bool = True
) -> None:
    terms = {**options.terms(), "src": session.group.ranks[source], "with_buffers": with_buffers}
    del terms["tag"]
    agreement = _agree_on_tensors(session, "broadcast", scope, options, with_buffers, terms)
    inventory = agreement.local
    runner = BucketRunner(
        session, inventory.manifest.device_types, options.transport, agreement.same_strides
    )
    copier = Copier(session, runner)
    tensors = inventory.parameters + inventory.buffers
    copier.broadcast(inventory.manifest.specs, tensors, [source] * len(tensors))


@never_compiled
def check_replicas(
    target: Target,
    *,
    group: "dist.ProcessGroup | None" = None,
    exclude: Excluded = (),
    include_buffers: bool = False,
) -> None:
    """Raises MismatchError on every rank, naming the tensors whose values differ between ranks.

    NaNs in the same places count as equal. It reads every value, so call it now and then.
    """
    with call("check_replicas", {"group": group}) as session:
        with checking(session.group, "check_replicas"):
            scope, options = scope_of(target), parse({"exclude": exclude})
            with_buffers = check_choice("include_buffers", include_buffers, (True, False))
        terms = {"include_buffers": with_buffers}
        inventory = _agree_on_tensors(
            session, "check_replicas", scope, options, with_buffers, terms
        ).local
        compare_values(
            session.group,
            [spec.name for spec in inventory.manifest.specs],
            inventory.parameters + inventory.buffers,
            "Look for a step without a sync, or an update that depends on the rank. "
            "lazyreduce.broadcast makes the ranks equal again.",
        )


def _agree_on_tensors(
    session: GroupState,
    operation: str,
    scope: Scope,
    options: Options,
    with_buffers: bool,
    terms: dict[str, Any],
) -> Agreement[Inventory]:
    def propose(hidden: frozenset[str]) -> Proposal[Inventory]:
        inventory = collect(scope, options.exclude, with_buffers, hidden)
        return Proposal(terms, inventory, None, inventory)

    return agree(session.group, operation, propose)
