"""A model's part in a join, on the active ranks and on the joined ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from torch.distributed.algorithms.join import JoinHook

from ...._options import Options
from ...._pipeline.agree.agreement import Proposal, agree, agree_on
from ...._pipeline.call import call
from ...._pipeline.collect.inventory import Inventory, collect, scope_of
from ...._pipeline.drift.unsynced import optimizers_by_last_step
from ...._pipeline.ledger.ledger import Occasion
from ...._pipeline.ledger.reader import Reader
from ...._pipeline.state import GroupState
from ...._pipeline.steps import Carried, Local, Notice, finish_sync, propose_sync
from ...._torch import all_optimizers, never_compiled
from ...optim.state import copy_optimizer, layout_of
from ...replicas import copy_replica, share_buffers
from .announcer import Announcer, News, RoundAnnouncer


class _LastJoiner(NamedTuple):
    # Its progress, its rank, and whether its next forward broadcasts buffers.
    greatest: Annotated[tuple[Any, int, bool], max]
    some_have_missed_steps: Annotated[bool, any]


class ModelHook(JoinHook):
    announcer: Announcer
    position: int

    def __init__(self, wrapper: Any, counts_joined_ranks: bool) -> None:
        self.wrapper, self._counts_joined_ranks = wrapper, counts_joined_ranks

    @contextmanager
    def attached(self, announcer: Announcer) -> Iterator[None]:
        self.announcer, self.position = announcer, len(announcer.followers)
        announcer.followers.append(self._follow)
        # The ledger then knows which gradients still hold the result of an earlier sync.
        reader, syncer = Reader.of_module(self.wrapper.module, may_sum=True), self.wrapper._syncer
        outer, syncer.join = syncer.join, self
        try:
            yield
        finally:
            syncer.join = outer
            del reader, announcer.followers[:]

    @never_compiled
    def before_forward(self) -> None:
        self.announcer.before_forward(self.position)

    def after_forward(self, awaits_backward: bool) -> None:
        self.announcer.after_forward(self.position, awaits_backward)

    def announce(self, kind: str, **facts: bool) -> News | None:
        return self.announcer.announce(kind, self.position, **facts)

    def main_hook(self) -> None:
        assert isinstance(self.announcer, RoundAnnouncer)
        self.announcer.follow_round()

    def post_hook(self, is_last_joiner: bool) -> None:
        """All ranks take the model and the optimizers' state of the last rank to join.

        Of several such ranks, the highest counts.
        """
        wrapper, options = self.wrapper, self.wrapper._current_options()
        with call("join", {}, options) as state:
            flag = bool(wrapper.require_forward_param_sync)
            progress = self.announcer.progress
            mine = _LastJoiner((progress, state.group.rank, flag), not progress[0])
            (_, source, flag), is_uneven = agree_on(state.group, "the end of join", {}, mine)
            scope = scope_of(wrapper.module)
            inventory = copy_replica(state, scope, options, source, wrapper.broadcast_buffers)
            if is_uneven:
                _copy_optimizers(state, inventory, options, source)
        wrapper.require_forward_param_sync, wrapper._authoritative_rank = flag, source
        wrapper._syncer.await_futures()

    def sync(
        self, state: GroupState, given: Options, check: Callable[[Inventory], None] | None = None
    ) -> None:
        """On all ranks, once some have joined. Their weights and buffers are out of date."""
        module, has_joined = self.wrapper.module, self.announcer.has_joined
        scope, with_buffers = scope_of(module), given.syncs_buffers
        options = replace(given, verify=False, buffers="forward" if with_buffers else given.buffers)
        if has_joined and not self._counts_joined_ranks:
            options = replace(options, weight=0.0)
        self._keep_what_the_others_have_kept(state, options)

        def propose(ignored: frozenset[str]) -> Proposal[Notice, Local]:
            inventory = collect(state.manifests, scope, options, ignored)
            if check:
                check(inventory)
            proposal = propose_sync(state, inventory, options, Occasion.BACKWARD)
            if has_joined:  # It does not know what the others have frozen since.
                proposal.notice = proposal.notice._replace(idle=0)
            return proposal

        finish_sync(state, agree(state.group, "sync", propose))
        if with_buffers:
            share_buffers(state, module, replace(given, weight=0.0) if has_joined else given)

    def _keep_what_the_others_have_kept(self, state: GroupState, options: Options) -> None:
        """An earlier result that is synced again stays as it is only if all ranks bring it."""
        scope, has_joined = scope_of(self.wrapper.module), self.announcer.has_joined

        def propose(ignored: frozenset[str]) -> Proposal[Carried, Inventory]:
            inventory = collect(state.manifests, scope, options, ignored)
            among = 0 if has_joined else inventory.manifest.all_parameters
            kept = Carried(state.ledger.carried(inventory.parameters, among))
            return Proposal("sync inside join", {}, inventory, kept, inventory)

        agreement = agree(state.group, "sync inside join", propose)
        for i, parameter in enumerate(agreement.local.parameters if has_joined else ()):
            if not agreement.notice.mask >> i & 1:
                parameter.grad = None
            elif parameter.grad is not None and options.takes_mean:
                parameter.grad = parameter.grad.clone()  # It gets its own back after the join.

    def _follow(self, kind: str, _: News) -> None:
        wrapper = self.wrapper
        if kind == "buffers":
            wrapper._sync_buffers()
        elif kind == "sync":
            options = wrapper._current_options()
            with call("sync", {}, options) as state:
                self.sync(state, options)
            wrapper._syncer.await_futures()


def _copy_optimizers(
    state: GroupState, inventory: Inventory, options: Options, source: int
) -> None:
    """Copies each optimizer that has stepped the model on `source`, if every rank has one like it.

    The ranks' parts of a ZeroRedundancyOptimizer are not alike, and have missed no step.
    """
    group, stepped = state.group, optimizers_by_last_step()
    mine = [(layout, o) for o in stepped if (layout := layout_of(o, inventory))]
    wanted = group.exchange([layout for layout, _ in mine] if group.rank == source else None)[
        source
    ]
    if Counter(wanted) - Counter(layout for layout, _ in mine):  # It may have had no batch yet.
        mine += [(layout_of(o, inventory), o) for o in all_optimizers() if o not in stepped]
    for layout in wanted if group.size > 1 else ():
        found = next((entry for entry in mine if entry[0] == layout), None)
        if group.merge(found is not None, all) and found is not None:
            mine.remove(found)
            copy_optimizer(state, found[1], inventory, options, source)
