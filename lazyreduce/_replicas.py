"""Makes the ranks' models equal (`broadcast`), and checks that they are (`check_replicas`)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ._errors import MismatchError, compose, name_ranks
from ._options import Excluded, GroupArgument, Options, Verify, check_choice, parse
from ._reducer import mesh
from ._reducer.agreement import Agreement, Proposal, agree, agree_on_target, sharing_errors
from ._reducer.books import note_replicas
from ._reducer.checksums import checksum, differences_by_name, require_equal
from ._reducer.explain import FORWARD
from ._reducer.inventory import (
    Inventory,
    Scope,
    Target,
    collect,
    remember_local_shards,
    scope_of,
)
from ._reducer.optimizer_state import checksums_of, copy_optimizer, layout_of
from ._reducer.plan import Weights
from ._reducer.state import GroupState, call, refuse_to_train_alone
from ._reducer.values import copy_values, sync_buffers
from ._torch import never_compiled


@never_compiled
def broadcast(
    target: Target,
    *,
    src: int | None = None,
    group: GroupArgument = None,
    exclude: Excluded = (),
    verify: Verify = True,
) -> None:
    """Copies the parameters and buffers of `target` from global rank `src` to all ranks.

    An optimizer's settings, such as the learning rate, are copied too, and so is its state unless
    that is sharded. By default `src` is the group's first rank. After PeerError, the copy may be
    partial.

    From then on, a step on gradients that no sync has seen raises. With `verify="warn"` it gives
    a DriftWarning, and with `verify=False` nothing.
    """
    with call("broadcast", {"group": group}) as state:
        ranks = state.group.ranks
        with sharing_errors(state.group, "broadcast"):
            scope, options = (
                scope_of(target),
                parse({"group": group, "exclude": exclude, "verify": verify}),
            )
            if src is not None and (not isinstance(src, int) or src not in ranks):
                raise ValueError(
                    f"src must be a global rank in the group ({name_ranks(ranks)}), not {src!r}."
                )
        source, optimizers = 0 if src is None else ranks.index(src), _optimizers_in(scope)
        copy_replica(state, scope, options, source, optimizers=optimizers)


def _optimizers_in(scope: Scope) -> list[Optimizer]:
    return [part for _, part in scope.parts if isinstance(part, Optimizer)]


def copy_replica(
    state: GroupState,
    scope: Scope,
    options: Options,
    source: int = 0,
    with_buffers: bool = True,
    optimizers: Sequence[Optimizer] = (),
) -> Inventory:
    """Copies the model and the `optimizers` from group rank `source`. Every rank must call this."""
    refuse_to_train_alone()
    for _, module in scope.modules:
        remember_local_shards(module)
    terms = {**options.terms(), "src": state.group.ranks[source], "with_buffers": with_buffers}
    del terms["tag"]
    agreement = _agree_on_tensors(
        state, "broadcast", scope, options, with_buffers, terms, optimizers
    )

    def copy_part(part: mesh.Part) -> None:
        agreed = agree(part.state.group, _proposal("broadcast", {}, optimizers, part.inventory))
        _copy(part.state, agreed, part.options, part.source_for[source], optimizers)

    parts = mesh.parts_of_values(state, agreement.inventory, options)
    with mesh.calling_in_parts(parts):
        _copy(state, agreement, options, source, optimizers)
    mesh.in_each_part(state, parts, copy_part)
    return agreement.inventory


def _copy(
    state: GroupState,
    agreement: Agreement[None],
    options: Options,
    source: int,
    optimizers: Sequence[Optimizer],
) -> None:
    inventory, manifest = agreement.inventory, agreement.inventory.manifest
    options = replace(options, bucket_mb=None)
    runner = state.runner(manifest.device_types, options, agreement.same_strides)
    tensors = zip(manifest.specs, inventory.parameters + inventory.buffers)
    with state.group.overwriting_weights():
        copy_values(runner, [(spec, tensor, source) for spec, tensor in tensors])
    if options.verify and state.group.size > 1:
        state.replicas.note_broadcast(inventory)
    note_replicas(state, inventory, options, is_sync=False)
    for optimizer in optimizers if state.group.size > 1 else ():
        copy_optimizer(state, optimizer, inventory, options, source)


class BufferSources(NamedTuple):
    """The ranks whose buffers count, which are those with a `weight` above 0."""

    weights: Weights
    last_rank: Annotated[int, max]


def _sources(rank: int, weight: float) -> BufferSources:
    return BufferSources(Weights.of(rank, weight), rank if weight else -1)


def propose_buffers(
    state: GroupState, module: nn.Module, options: Options
) -> Proposal[BufferSources]:
    terms = {name: getattr(options, name) for name in ("buffers", "transport", "bucket_mb")}
    options = options if options.syncs_buffers else replace(options, buffers="broadcast")
    inventory = collect(state.manifests, Scope((), module), options)
    return Proposal(FORWARD, terms, inventory, _sources(state.group.rank, options.weight))


def share_buffers(
    state: GroupState, module: nn.Module, options: Options, from_last: bool = False
) -> None:
    """Syncs a module's buffers without its gradients. `buffers="forward"` broadcasts them.

    With `from_last`, the source is the last rank with a `weight` above 0, and not the first.
    """

    def share(state: GroupState, proposal: Proposal[BufferSources], own: float) -> Inventory:
        agreement = agree(state.group, proposal)
        inventory, (weights, last_rank) = agreement.inventory, agreement.merged
        runner = state.runner(inventory.manifest.device_types, options, agreement.same_strides)
        weights = weights._replace(first_rank=last_rank) if from_last else weights
        sync_buffers(runner, inventory, options.buffers, weights, own)
        return inventory

    def share_part(part: mesh.Part) -> None:
        sources = _sources(part.state.group.rank, part.options.weight)
        share(part.state, Proposal(FORWARD, {}, part.inventory, sources), part.options.weight)

    with sharing_errors(state.group, FORWARD):
        proposal = propose_buffers(state, module, options)
    proposal.terms["after a join"] = from_last
    inventory = share(state, proposal, options.weight)
    mesh.in_each_part(state, mesh.parts_of_values(state, inventory, options), share_part)


@never_compiled
def check_replicas(
    target: Target,
    *,
    group: GroupArgument = None,
    exclude: Excluded = (),
    include_buffers: bool = False,
) -> None:
    """Raises MismatchError on every rank, naming the tensors whose values differ between ranks.

    An optimizer's state and settings are compared too. NaNs in the same places count as equal.
    The check reads every value, so call it now and then.
    """
    with call("check_replicas", {"group": group}) as state:
        with sharing_errors(state.group, "check_replicas"):
            scope, options = scope_of(target), parse({"group": group, "exclude": exclude})
            with_buffers = check_choice("include_buffers", include_buffers, (True, False))
        optimizers = _optimizers_in(scope)
        terms = {"include_buffers": with_buffers, "optimizers": len(optimizers)}
        agreement = _agree_on_tensors(state, "check_replicas", scope, options, with_buffers, terms)

        def compare_part(part: mesh.Part) -> None:
            agree(part.state.group, Proposal("check_replicas", {}, part.inventory, None))
            _compare(part.state, part.inventory, optimizers)

        _compare(state, agreement.inventory, optimizers)
        parts = mesh.parts_of_values(state, agreement.inventory, options)
        mesh.in_each_part(state, parts, compare_part)


def _compare(state: GroupState, inventory: Inventory, optimizers: Sequence[Optimizer]) -> None:
    if state.group.size == 1:
        return
    require_equal(
        state.group,
        [spec.name for spec in inventory.manifest.specs],
        list(map(checksum, inventory.parameters + inventory.buffers)),
        "Look for a step without a sync, or an update that depends on the rank. "
        "lazyreduce.broadcast makes the ranks equal again.",
    )
    for optimizer in optimizers:
        if table := differences_by_name(state.group, checksums_of(optimizer, inventory)):
            cure = "lazyreduce.broadcast(optimizer) makes the ranks equal again."
            raise MismatchError(compose("the ranks hold different values.", table, cure))


def _agree_on_tensors(
    state: GroupState,
    operation: str,
    scope: Scope,
    options: Options,
    with_buffers: bool,
    terms: dict[str, Any],
    optimizers: Sequence[Optimizer] = (),
) -> Agreement[None]:
    options = replace(options, buffers="broadcast" if with_buffers else None)
    propose = partial(_proposal, operation, terms, optimizers)
    return agree_on_target(state, operation, scope, options, propose)


def _proposal(
    operation: str, terms: dict[str, Any], optimizers: Sequence[Optimizer], inventory: Inventory
) -> Proposal[None]:
    layouts = [layout_of(optimizer, inventory) for optimizer in optimizers]
    return Proposal(operation, {**terms, "optimizers and their groups": layouts}, inventory, None)
