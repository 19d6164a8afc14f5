"""`join`: a rank that has run out of data goes on taking part in what the others do.

Ranks that still have data are *active*, and the others have *joined*. torch's joined ranks expect
the same collectives after each forward. Ours depend on the step, so the active ranks announce each
of its events (see `_reducer/events.py`), and the joined ranks wait at "done" and follow them.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple

from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .._optim.wrapper import WrappedOptimizer
from .._options import Options
from .._reducer.agreement import Proposal, agree_on, agree_on_target
from .._reducer.books import EarlierResults, SyncCause, earlier_results, keeping_reports
from .._reducer.events import DONE, Event, Meeting, different_events, meet
from .._reducer.hooks import Tracker
from .._reducer.inventory import Inventory, parameters_in, parameters_of, scope_of
from .._reducer.optimizer_state import copy_optimizer, layout_of
from .._reducer.overlap import Overlap
from .._reducer.state import GroupState, call
from .._reducer.steps import SyncMessage, agree_on_sync, check_sync, propose_sync
from .._reducer.unsynced import optimizers_by_last_step
from .._replicas import copy_replica, share_buffers

_DIFFERENT_EVENTS = (
    "inside join, the ranks that still have data are at different points; no gradient was changed.",
    "Run the same passes and steps on each of them, through the same models.",
)
_EXHAUSTED = "a rank has exhausted its inputs, so throw_on_early_termination stops them all."
_ONE_BACKWARD = (
    "beside joinables other than lazyreduce's class and ZeroRedundancyOptimizer, each forward that "
    "syncs needs exactly one backward pass. Validate under torch.no_grad(), add the losses up, or "
    "leave the other joinables out."
)
_WRAPPED_OPTIMIZER = (
    "a rank that has joined takes no part in the step of a wrapped optimizer. Inside join, step a "
    "plain optimizer or ZeroRedundancyOptimizer; or iterate with lazyreduce.lockstep instead."
)
_ONLY_IN_JOIN = (
    "the result of join_hook must go straight to torch's Join. Use `with Join([model, ...]):` or "
    "`with model.join():`."
)

_entered_groups: list[Any] = []  # The process group of each Join that this rank is inside.


# Announcing events.


class Announcer:
    """Passes events from the active ranks to the joined ones, during one `with Join(...)`."""

    def __init__(self, options: Options, throws: bool, depth: int) -> None:
        # On a joined rank, each follower handles the events of one model or optimizer.
        self.followers: list[Callable[[Meeting], None]] = []
        self.has_joined = False
        self._options, self._throws = options, throws
        self._terms = {"throw_on_early_termination": throws, "nested joins (use one Join)": depth}
        self._has_followed, self._forwards_since_event = False, 0

    @property
    def progress(self) -> tuple[bool, int]:
        """Whether this rank has never followed an event, and its forwards since the last event."""
        return not self._has_followed, self._forwards_since_event

    def before_forward(self, follower: int) -> None:
        if self._throws:  # The forward may have collectives of its own, so stop before it.
            self.announce("forward", follower)
        self._forwards_since_event += 1

    def after_forward(self, follower: int, awaits_backward: bool) -> None:
        """Does nothing here. `TorchLoopAnnouncer` overrides it."""

    def before_backward(self) -> None:
        """Does nothing here. `TorchLoopAnnouncer` overrides it."""

    def announce(self, kind: str, follower: int, is_in_doubt: bool = False) -> Meeting | None:
        """Tells the joined ranks of this active rank's event, and waits for all ranks.

        `follower` is an index in `followers`. Returns None for a backward pass that is in doubt
        (see trigger.py) and that the other active ranks do not share.
        """
        self._forwards_since_event = 0
        return self._meet(Event(kind, follower, is_in_doubt))

    def follow_next(self) -> str | None:
        """Follows one event on a joined rank. Returns its kind, or None once all have joined."""
        self.has_joined = True
        meeting = self._meet(DONE)
        if meeting is None or meeting.event == DONE:
            return None
        self._has_followed = True
        self.followers[meeting.event.target](meeting)
        return meeting.event.kind

    def _meet(self, event: Event) -> Meeting | None:
        with call("join", {}, self._options) as state:
            meeting = meet(state.group, "join", self._terms, event)
            if meeting is None or not meeting.later:
                return meeting
            if meeting.later != [DONE]:
                raise different_events(state.group, event, *_DIFFERENT_EVENTS)
            if self._throws:
                raise state.group.on_all_ranks(RuntimeError(_EXHAUSTED))
            return meeting


class TorchLoopAnnouncer(Announcer):
    """Announces one model's events to joined ranks that wait in torch's own loop.

    That loop runs every joinable's hook once for each forward. So the model's events come in
    rounds: a round begins with a forward, and ends with the sync if the forward has one.
    """

    def __init__(self, options: Options, depth: int, notify_loop: Callable[[], None]) -> None:
        super().__init__(options, False, depth)  # torch's loop handles early termination itself.
        self._notify_loop, self._is_in_round = notify_loop, False

    def before_forward(self, follower: int) -> None:
        if not self._is_in_round:
            self._notify_loop()
            self._is_in_round = True

    def after_forward(self, follower: int, awaits_backward: bool) -> None:
        if self._is_in_round and not awaits_backward:
            self.announce("forward", follower)

    def before_backward(self) -> None:
        if not self._is_in_round:
            raise RuntimeError(_ONE_BACKWARD)

    def announce(self, kind: str, follower: int, is_in_doubt: bool = False) -> Meeting | None:
        self.before_forward(follower)
        meeting = super().announce(kind, follower, is_in_doubt)
        self._is_in_round = meeting is None or kind == "buffers"
        return meeting

    def follow_round(self) -> None:
        """Follows the events of one round on a joined rank."""
        while (kind := self.follow_next()) == "buffers":
            pass
        if kind == "exit":
            raise RuntimeError(_ONE_BACKWARD)

    def before_exit(self) -> None:
        """Raises on all ranks if joined ones still wait for a backward pass that will not come."""
        if self._is_in_round and (meeting := self.announce("exit", 0)) and DONE in meeting.later:
            raise RuntimeError(_ONE_BACKWARD)


# A model's part.


class _LastToJoin(NamedTuple):
    """The message by which the ranks find out whose model they all get at the end of a join."""

    # The greatest `Announcer.progress`, its rank, and whether its next forward broadcasts buffers.
    greatest: Annotated[tuple[Any, int, bool], max]
    some_have_missed_steps: Annotated[bool, any]


class ModelJoinHook(JoinHook):
    """Announces a wrapper's events while this rank is active, and follows them once it joins."""

    announcer: Announcer
    _follower: int

    def __init__(self, wrapper: Any, counts_joined_ranks: bool) -> None:
        self.wrapper, self._counts_joined_ranks = wrapper, counts_joined_ranks

    @contextmanager
    def attached(self, announcer: Announcer) -> Iterator[None]:
        self.announcer, self._follower = announcer, len(announcer.followers)
        announcer.followers.append(self._follow)
        # While a tracker exists, the table knows which gradients hold an earlier sync's result.
        tracker, syncer = Tracker.of_module(self.wrapper.module, may_sum=True), self.wrapper._syncer
        outer, syncer.join = syncer.join, self
        try:
            yield
        finally:
            syncer.join = outer
            del tracker, announcer.followers[:]

    @_torch.never_compiled
    def before_forward(self) -> None:
        self.announcer.before_forward(self._follower)

    def after_forward(self, awaits_backward: bool) -> None:
        self.announcer.after_forward(self._follower, awaits_backward)

    def announce(self, kind: str, is_in_doubt: bool = False) -> Meeting | None:
        return self.announcer.announce(kind, self._follower, is_in_doubt)

    def main_hook(self) -> None:
        assert isinstance(self.announcer, TorchLoopAnnouncer)
        self.announcer.follow_round()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Gives all ranks the model and the optimizers' state of the last rank to join.

        Of several such ranks, the highest counts.
        """
        wrapper, options = self.wrapper, self.wrapper._current_options()
        with call("join", {}, options) as state:
            will_broadcast = bool(wrapper.require_forward_param_sync)
            progress = self.announcer.progress
            mine = _LastToJoin((progress, state.group.rank, will_broadcast), not progress[0])
            merged = agree_on(state.group, "the end of join", {}, mine)
            _, source, will_broadcast = merged.greatest
            scope = scope_of(wrapper.module)
            inventory = copy_replica(state, scope, options, source, wrapper.broadcast_buffers)
            if merged.some_have_missed_steps:
                _copy_optimizers(state, inventory, options, source)
        wrapper.require_forward_param_sync = will_broadcast
        _torch.note_last_to_join(wrapper, source)
        wrapper._syncer.await_buffer_futures()

    def sync(
        self,
        state: GroupState,
        given: Options,
        check: Callable[[Inventory], None] | None = None,
        overlap: Overlap | None = None,
    ) -> None:
        """Syncs once some ranks have joined. Every rank must call this.

        A joined rank's parameters and buffers are out of date, so they are not compared or used.
        """
        module, has_joined = self.wrapper.module, self.announcer.has_joined
        scope, with_buffers = scope_of(module), given.syncs_buffers
        options = replace(given, verify=False, buffers="forward" if with_buffers else given.buffers)
        if has_joined and not self._counts_joined_ranks:
            options = replace(options, weight=0.0)
        self._match_accumulated_gradients(state, options)

        def propose(inventory: Inventory) -> Proposal[SyncMessage]:
            if check:
                check(inventory)
            proposal = propose_sync(state, inventory, options, SyncCause.BACKWARD, overlap)
            if has_joined:  # Report nothing as unused: the others may have frozen it since.
                proposal.message = proposal.message._replace(without_grad=0)
            return proposal

        check_sync(state, agree_on_target(state, "sync", scope, options, propose)).finish()
        if with_buffers:
            share_buffers(state, module, replace(given, weight=0.0) if has_joined else given)

    def _match_accumulated_gradients(self, state: GroupState, options: Options) -> None:
        """Makes a joined rank keep the last sync's result only where the active ranks have kept it.

        They may accumulate onto that result. The next mean preserves it only if all ranks bring it.
        """
        scope, has_joined = scope_of(self.wrapper.module), self.announcer.has_joined

        def propose(inventory: Inventory) -> Proposal[EarlierResults]:
            among = 0 if has_joined else inventory.manifest.all_parameters
            kept = earlier_results(state, inventory.parameters, among)
            return Proposal("sync inside join", {}, inventory, kept)

        agreement = agree_on_target(state, "sync inside join", scope, options, propose)
        for i, parameter in enumerate(agreement.inventory.parameters if has_joined else ()):
            if not agreement.merged.mask >> i & 1:
                parameter.grad = None
            elif parameter.grad is not None and options.takes_mean:
                # The sync writes in place, and this rank gets its own tensor back after the join.
                parameter.grad = parameter.grad.clone()

    def _follow(self, meeting: Meeting) -> None:
        wrapper, kind = self.wrapper, meeting.event.kind
        if kind == "buffers":
            wrapper._share_buffers()
        elif kind == "backward":
            options = wrapper._current_options()
            with call("sync", {}, options) as state:
                self.sync(state, options)
            wrapper._syncer.await_buffer_futures()


def _copy_optimizers(
    state: GroupState, inventory: Inventory, options: Options, source: int
) -> None:
    """Copies each optimizer that has stepped the model on `source`, if every rank has one like it.

    A ZeroRedundancyOptimizer's inner optimizer is skipped: it differs by rank, and missed no step.
    """
    gc.collect()  # An optimizer that the program has dropped must not be taken for its successor.
    group, stepped = state.group, optimizers_by_last_step()
    mine = [(layout, o) for o in stepped if (layout := layout_of(o, inventory))]
    layouts = [layout for layout, _ in mine]
    wanted = group.exchange(layouts if group.rank == source else None)[source]
    if Counter(wanted) - Counter(layouts):  # This rank may have had no batch to step on.
        mine += [(layout_of(o, inventory), o) for o in _torch.all_optimizers() if o not in stepped]
    for layout in wanted if group.size > 1 else ():
        found = next((entry for entry in mine if entry[0] == layout), None)
        if group.merge(found is not None, all) and found is not None:
            mine.remove(found)
            copy_optimizer(state, found[1], inventory, options, source)


# A ZeroRedundancyOptimizer's part.


def _follow_steps(zero: Any, announcer: Announcer, options: Options) -> RemovableHandle:
    """Makes a joined rank go on stepping its shard, on the active ranks' gradients and settings."""
    follower = len(announcer.followers)

    @_torch.never_compiled
    def after_local_step(*_: Any) -> None:
        """Announces the step: after a closure's backward, and before the shards' broadcast."""
        meeting = None if announcer.has_joined else announcer.announce("step", follower)
        if meeting and DONE in meeting.later:
            _share_gradients(zero, options, meeting.first_rank)

    def follow(meeting: Meeting) -> None:
        own_settings = [dict(group) for group in zero.param_groups]
        zero.zero_grad()
        _apply_settings(zero, _share_gradients(zero, options, meeting.first_rank))
        zero.step()
        _apply_settings(zero, own_settings)

    announcer.followers.append(follow)
    handle: RemovableHandle = zero.optim.register_step_post_hook(after_local_step)
    return handle


def _share_gradients(zero: Any, given: Options, source: int) -> list[dict[str, Any]]:
    """Gives all ranks the active rank `source`'s gradients, and returns its optimizer's settings.

    Only the active ranks have unscaled and clipped the gradients, and run a scheduler.
    """
    with call("join", {}, given) as state:
        weight = float(state.group.rank == source)
        options = Options(weight=weight, buffers=None, verify=False, transport=given.transport)
        agreement = agree_on_sync(state, scope_of(zero), options, SyncCause.SYNC)
        with keeping_reports(agreement.inventory.parameters):
            check_sync(state, agreement).finish(record=False)
        return list(state.group.exchange(_numeric_settings(zero) if weight else None)[source])


def _numeric_settings(zero: Any) -> list[dict[str, Any]]:
    plain = [
        {k: _as_numbers(v) for k, v in group.items() if k != "params"}
        for group in zero.param_groups
    ]
    return [{k: v for k, v in group.items() if v is not None} for group in plain]


def _as_numbers(value: Any) -> Any:
    """Turns a schedule's numpy numbers or tensors into Python's. Returns None for other values."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, (tuple, list)):
        return None if None in (numbers := tuple(map(_as_numbers, value))) else numbers
    return None


def _apply_settings(zero: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(zero.param_groups, settings):
        group.update(values)


# Entering and leaving torch's Join.


def adopt_calling_join() -> None:
    """Gives the `Join` that is being made our `__enter__` and `__exit__`.

    torch's own does not tell its joinables when it is entered or left.
    """
    if (join := _torch.calling_join()) is None:
        raise NotImplementedError(_ONLY_IN_JOIN)
    if any(isinstance(joinable, WrappedOptimizer) for joinable in _torch.joinables_of(join)):
        raise TypeError(_WRAPPED_OPTIMIZER)
    if not isinstance(join, _AdoptedJoin):
        kind: Any = type(join)
        join.__class__ = _adopted_class(kind)


@cache
def _adopted_class(kind: type) -> Any:
    return type(kind.__name__, (_AdoptedJoin, kind), {"_is_torchs_own": kind is Join})


class _AdoptedJoin(Join):
    """Mixed into a `Join`'s class by `adopt_calling_join`, to set up and end the announcing."""

    _is_torchs_own: bool  # False for a subclass, which may have its own way to wait for others.

    def __enter__(self) -> Any:
        # All joinables share one announcer if joined ranks wait in our loop, and not in torch's.
        self._shared_announcer: Announcer | None = None
        hooks, is_enabled, throws = _torch.join_settings(self)
        self._zeros = list(filter(None, map(_torch.optimizer_of_join_hook, hooks)))
        self._models = [hook for hook in hooks if isinstance(hook, ModelJoinHook) and is_enabled]
        with ExitStack() as stack:
            if is_enabled:
                self._attach(stack, hooks, throws)
            entered = super().__enter__()
            self._attachments = stack.pop_all()
        return entered

    def _attach(self, stack: ExitStack, hooks: list[Any], throws: bool) -> None:
        if not self._models:
            raise NotImplementedError(_ONLY_IN_JOIN)
        first = self._models[0].wrapper
        depth = stack.enter_context(_counting_depth(first.process_group))
        if self._is_torchs_own and len(self._models) + len(self._zeros) == len(hooks):
            # We can announce all that these joinables do, so any training loop works.
            options = first._current_options()
            self._shared_announcer = announcer = Announcer(options, throws, depth)
            for zero in self._zeros:
                _torch.keep_from_notifying(zero)
                stack.enter_context(_follow_steps(zero, announcer, options))
        else:
            _refuse_wrapped_optimizers([model.wrapper for model in self._models])
        for joinable, hook in zip(_torch.joinables_of(self), hooks):
            if hook not in self._models:
                continue
            _torch.keep_from_notifying(joinable)
            if self._shared_announcer is None:
                notify = partial(_torch.notify_join, joinable, hook is hooks[0])
                announcer = TorchLoopAnnouncer(hook.wrapper._current_options(), depth, notify)
            stack.enter_context(hook.attached(announcer))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        parameters = parameters_in([model.wrapper for model in self._models])
        parameters = [*parameters, *(p for zero in self._zeros for p in parameters_of(zero))]
        with self._attachments, _restoring_gradients(parameters):
            if self._shared_announcer is None or kind is not None:
                for model in self._models if kind is None else ():
                    assert isinstance(model.announcer, TorchLoopAnnouncer)
                    model.announcer.before_exit()
                return super().__exit__(kind, error, traceback)
            while self._shared_announcer.follow_next():
                pass
            for model in self._models:
                model.post_hook(self._shared_announcer.progress[0])
        return None


@contextmanager
def _restoring_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """Restores this rank's own gradients, so its next epoch does not add to those it followed."""
    own = [(parameter, parameter.grad) for parameter in parameters if parameter.is_leaf]
    try:
        yield
    finally:
        for parameter, grad in own:
            parameter.grad = grad


@contextmanager
def _counting_depth(group: Any) -> Iterator[int]:
    """Gives the number of joins on this group that this rank is inside, the new one included."""
    _entered_groups.append(group)
    try:
        yield _entered_groups.count(group)
    finally:
        _entered_groups.remove(group)


def _refuse_wrapped_optimizers(wrappers: list[Any]) -> None:
    """Raises if a wrapped optimizer steps these models: torch's loop would not hear of it."""
    parameters = set(map(id, parameters_in(wrappers)))
    for tracker in set(Tracker.instances) - {wrapper._syncer.tracker for wrapper in wrappers}:
        if not parameters.isdisjoint(map(id, tracker.parameters())):
            raise RuntimeError(_WRAPPED_OPTIMIZER)
