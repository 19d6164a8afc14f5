"""Turns the calls of a framework's training loop into step events, and carries these out.

Scripts written for DDP read and clip gradients as soon as backward returns, so that is when to
sync. But a rank may skip forward or backward. So the ranks also meet before they clip or step, and
one that gets there early takes part in the others' earlier events; see `_reducer/events.py`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from .._ddp.module import with_comm_hook
from .._errors import MismatchError, name_ranks
from .._optim.scaler import find_overflow
from .._options import Options
from .._reducer import books
from .._reducer.agreement import Agreement, Proposal, check_globs
from .._reducer.books import SyncCause
from .._reducer.clipping import clip_by_norm
from .._reducer.events import Event, Meeting, different_events, meet
from .._reducer.gradients import values_of
from .._reducer.inventory import Scope, collect, parameters_of, scope_of
from .._reducer.overlap import Overlap, begin_overlap
from .._reducer.overlap_end import ending_overlap
from .._reducer.plan import Weights, scaling_of
from .._reducer.records import intersection, union
from .._reducer.state import GroupState, call, state_of
from .._reducer.steps import (
    SyncMessage,
    agree_on_sync,
    check_sync,
    propose_sync,
    synchronize,
)
from .._reducer.values import average_loss, device_of, is_number
from .._replicas import copy_replica
from .._torch import is_dtensor, never_compiled, without_transforms
from ._buffers import Buffers, ForwardWatcher
from ._models import Models

_FORWARD_ALONE = (
    "A training forward of a model with buffers waits until each other rank runs it too, or ends "
    "backward, clips or steps. Run a forward of some ranks alone under torch.no_grad(). Or pass "
    "buffers='broadcast', which broadcasts after backward, so that no forward waits."
)
_NO_DTENSORS = (
    "the adapters take no model with DTensors. Use lazyreduce.sync, wrap_optimizer or "
    "DistributedDataParallel, with group=mesh."
)
_DIFFERENT_EVENTS = (
    "the ranks are at different points of the training step.",
    "A rank may skip backward, but it must clip and step whenever the others do.",
)


class StepDetails(NamedTuple):
    """What each rank tells the others at an event. The ints are masks of models, or of globs.

    A rank that is about to run a forward sends the defaults, since no gradient is synced then.
    """

    weights: Weights
    alive: Annotated[int, intersection]  # The models that the program has not dropped.
    to_sync: Annotated[int, union] = 0
    buffers_due: Annotated[int, union] = 0  # As `Buffers.due`.
    forward_unseen: Annotated[int, intersection] = 0  # As `Buffers.unseen`.
    matched_globs: Annotated[int, union] = 0
    has_missed_backward: Annotated[bool, any] = False  # The rank synced without its own backward.
    has_edited: Annotated[bool, any] = False  # The script has changed gradients since backward.
    # Of the models that have been synced before, those whose result the rank has since zeroed or
    # edited, and those whose result it still holds.
    changed_results: Annotated[int, union] = 0
    kept_results: Annotated[int, union] = 0
    has_loss: Annotated[bool, any] = False  # A closure has returned a number.
    has_local_parameters: Annotated[bool, any] = False  # A trainable parameter is excluded.


class Coordinator:
    """Syncs the models of one strategy or accelerator. It keeps none of them alive."""

    def __init__(
        self, options: Options, *, overlaps: bool = False, watches_forward: bool = False
    ) -> None:
        """`watches_forward` is for an adapter that cannot call `before_forward` itself."""
        self.models = Models(options)
        self._buffers = Buffers(self.models)
        self._overlaps, self._watches_forward = overlaps, watches_forward
        self._has_checked_globs = False
        self._unhashed = 0  # The models that have had no backward since they were set up.
        self._kept = self._changed = 0  # As `kept_results` and `changed_results` in `StepDetails`.
        self.has_local_parameters = False  # Some rank has an excluded, trainable parameter.

    @never_compiled
    def adopt(self, model: nn.Module) -> None:
        """Broadcasts the model, and syncs it from now on."""
        with call("broadcast", {}, self._options) as state:
            if any(map(is_dtensor, model.parameters())) and self._options.is_on_mesh:
                raise state.group.on_all_ranks(TypeError(_NO_DTENSORS))
            copy_replica(state, scope_of(model), self.models.options_for([model]))
            self.models.add(model)
            has_local = state.group.merge(self.models.has_local_parameters(), any)
        if state.group.size > 1:
            self.has_local_parameters = has_local
            self._unhashed |= self.models.mask_of(model)
            if self._buffers.add(model) and self._watches_forward:
                ForwardWatcher(
                    model, self.before_forward, self._buffers, self.models.mask_of(model)
                )

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Has one of DDP's communication hooks reduce the gradients of all models."""
        self.models.options = with_comm_hook(self._options, state, hook)

    @property
    def _options(self) -> Options:
        return self.models.options

    def deferring(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside, the gradients of `model` accumulate without a sync."""
        return self.models.deferring(model)

    @never_compiled
    def before_forward(self, model: nn.Module, may_sync: bool = True) -> None:
        """Broadcasts the buffers, if DDP would.

        `may_sync=False` says that DDP would not count this as a forward whose backward syncs.
        """
        mask = self.models.mask_of(model)
        if self._buffers.due & mask:
            with without_transforms(), call("buffers", {}, self._options, _FORWARD_ALONE) as state:
                self._arrive(state, Event("buffers", mask.bit_length() - 1))
        will_sync = may_sync and torch.is_grad_enabled() and not self.models.deferred() & mask
        self._buffers.note_forward(mask, will_sync)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Put this around the framework's backward, to sync as that ends."""
        self._note_changes()
        overlap = self._begin_overlap() if self._overlaps else None
        try:
            yield
        except BaseException:
            if overlap is not None:
                overlap.abandon()
            raise
        self.after_backward(overlap)

    @never_compiled
    def _note_changes(self) -> None:
        if self._kept:
            self._changed |= self.models.changed_since_marks(self._kept)
            self._kept &= ~self._changed

    def _note_equal(self, mask: int) -> None:
        """Notes that all ranks hold the same gradients in these models."""
        self._kept |= mask
        self._changed &= ~mask

    def _refuse_partly_changed(self, state: GroupState, details: StepDetails) -> None:
        """Raises if a sync would mix an earlier result that some ranks kept, and others did not."""
        if mixed := details.changed_results & details.kept_results & details.to_sync:
            has_changed = bool(self._changed & mixed)
            self._kept &= ~mixed
            self._changed &= ~mixed
            raise _changed_on_some_ranks(state, has_changed)

    @never_compiled
    def _begin_overlap(self) -> Overlap | None:
        if not (models := self.models.among(~self.models.deferred())):
            return None
        return begin_overlap(_scope_of(models), self.models.options_for(models))

    @never_compiled
    def after_backward(self, overlap: Overlap | None = None) -> None:
        """Syncs the models that have gradients, unless they only accumulate."""
        # An overlap takes the gradients in its buckets, whether backward has written them or not.
        early: list[Tensor] = []
        if overlap is not None:
            early = [overlap.inventory.parameters[i] for i in overlap.forecast.members]
        written = self.models.with_gradients(early)
        if self._unhashed & written:
            self._save_checksums(self._unhashed & written)
        due = written & ~self.models.deferred()
        if due or not self.models.is_deferring:
            with call("sync", {}, self._options) as state, ending_overlap(overlap):
                self._arrive(state, Event("backward"), lambda: due, overlap)
        elif overlap is not None:  # Its models have got no gradient, so it has sent nothing.
            overlap.abandon()
        self.models.mark_gradients(by_backward=True)

    def _save_checksums(self, mask: int) -> None:
        """Hashes new models now. By their first sync they may differ on purpose, as under SAM."""
        self._unhashed &= ~mask
        if self._options.verify:
            state, models = state_of(self._options.group), self.models.among(mask)
            options = self.models.options_for(models)
            state.replicas.save_checksums(collect(state.manifests, _scope_of(models), options))

    @never_compiled
    def before(
        self, action: str, scaler: Any = None, loss: Any = None, optimizer: Any = None
    ) -> Any:
        """Returns once all ranks are about to "clip" or to "step", and hold the same gradients.

        `loss` comes back averaged as the gradients were.
        """
        stepping = [] if optimizer is None else parameters_of(optimizer)
        with call("sync", {}, self._options) as state:
            self._note_changes()
            books.forget_used_means(state, stepping)
            loss = self._settle_gradients(state, action, loss, stepping)
            books.note_adapter_step(state, stepping)
        self.models.mark_gradients()
        if action == "step":
            self.models.follow_writes()
        if scaler is not None:
            # A scaler makes its scale when it sees a loss, and an idle rank may not have had one.
            if (grad := next(self.models.gradients(), None)) is not None:
                scaler.scale(torch.empty(0, device=grad.device))
            if optimizer is not None and self.has_local_parameters and scaler.is_enabled():
                self._share_overflow(scaler, optimizer)
        return loss

    def _share_overflow(self, scaler: Any, optimizer: Any) -> None:
        """Has all scalers skip this step if one rank's excluded parameter has overflowed."""
        parameters = parameters_of(optimizer)
        scaler.scale(torch.empty(0, device=device_of(parameters)))
        with call("sync", {}, self._options) as state:
            found = find_overflow(state, scaler, optimizer, False, self._options.transport)
            # A scaler that has yet to unscale checks the gradients again, so put a NaN in one.
            for grad in islice((p.grad for p in parameters if p.grad is not None), 1):
                values_of(grad).masked_fill_(found.bool().to(grad.device), math.nan)

    @never_compiled
    def clip_norm(
        self, parameters: list[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor | None:
        """Clips shared and excluded parameters by one norm, taken over all ranks, and returns it.

        Call it after `before("clip")`. Returns None, and clips nothing, if the framework's own
        clipping is safe: if it cannot make the replicas differ.
        """
        if not self.has_local_parameters:
            return None
        shared = set(map(id, self.models.shared_parameters()))
        if shared.isdisjoint(map(id, parameters)):
            return None
        local = set(map(id, self.models.parameters())) - shared
        own = [parameter for parameter in parameters if id(parameter) in local]
        replicas = [parameter for parameter in parameters if id(parameter) not in local]
        with call("clip", {}, self._options) as state:
            transport, order = self._options.transport, float(norm_type)
            return clip_by_norm(state, replicas, own, max_norm, transport, norm_type=order)

    @never_compiled
    def after_step(self, optimizer: Any) -> None:
        """Notes the gradients as the step has left them, so that a later write counts as new."""
        books.note_adapter_step(state_of(self._options.group), parameters_of(optimizer))
        self.models.mark_gradients()
        if self._watches_forward:
            self._buffers.expect_forward(optimizer)

    def averaging_closure(
        self, closure: Callable[[], Any], optimizer: Any, scaler: Any = None
    ) -> Callable[[], Any]:
        """Returns a closure that also syncs, and whose loss is the same on all ranks."""
        return lambda: self.before("step", scaler, closure(), optimizer)

    # The events.

    def _arrive(
        self,
        state: GroupState,
        event: Event,
        due: Callable[[], int] = lambda: 0,
        overlap: Overlap | None = None,
        has_loss: bool = False,
    ) -> tuple[Meeting | None, bool]:
        """Takes part in the others' earlier events, and then carries out this rank's `event`.

        A clip or a step is left to the caller. `due` gives the mask of the models to sync. Returns
        the last meeting, and whether this rank has taken part in the sync of a backward that it did
        not run.
        """
        has_missed_backward = False
        while meeting := self._meet(state, event, due, overlap, has_missed_backward, has_loss):
            if meeting.event.kind == "backward":
                self._finish_backward(state, meeting, event, overlap)
            elif meeting.event.kind == "buffers":
                if meeting.details.alive >> meeting.event.target & 1:
                    self._buffers.broadcast(state, meeting, event)
            elif meeting.later:
                raise different_events(state.group, event, *_DIFFERENT_EVENTS)
            if meeting.event == event:
                break
            if meeting.event.kind == "backward":
                has_missed_backward = True
                self.models.allow_edits()
        return meeting, has_missed_backward

    def _meet(
        self,
        state: GroupState,
        event: Event,
        due: Callable[[], int],
        overlap: Overlap | None,
        has_missed_backward: bool,
        has_loss: bool,
    ) -> Meeting | None:
        """Tells the others of this rank's event, and proposes the broadcast or sync it needs."""
        models, is_at_forward = self.models, event.kind == "buffers"

        def prepare() -> tuple[StepDetails, Proposal[Any] | None]:
            weights = Weights.of(state.group.rank, self._options.weight)
            if is_at_forward:
                proposal = self._buffers.propose(state, event.target)
                return StepDetails(weights, models.alive()), proposal
            to_sync = due()
            details = StepDetails(
                weights,
                models.alive(),
                to_sync,
                buffers_due=self._buffers.due,
                forward_unseen=self._buffers.unseen(),
                matched_globs=0 if self._has_checked_globs else models.matched_globs(),
                has_missed_backward=has_missed_backward,
                has_edited=self._has_edited(event),
                changed_results=self._changed,
                kept_results=self._kept if self._options.weight else 0,
                has_loss=has_loss,
                has_local_parameters=models.has_local_parameters(),
            )
            if not (chosen := models.among(to_sync)):
                return details, None
            options = models.options_for(chosen)
            inventory = collect(state.manifests, _scope_of(chosen), options)
            sync = propose_sync(state, inventory, options, _cause_of(event), overlap)
            sync.terms["models"] = to_sync
            return details, sync

        # A forward goes ahead without a broadcast if a rank is elsewhere, as in `lockstep`.
        terms = {"models set up": len(models), "exclude": models.globs}
        return meet(state.group, "training step", terms, event, prepare, is_optional=is_at_forward)

    def _has_edited(self, event: Event) -> bool:
        return event.kind != "backward" and self.models.were_edited()

    def _finish_backward(
        self, state: GroupState, meeting: Meeting, mine: Event, overlap: Overlap | None
    ) -> None:
        """Syncs at the end of some ranks' backward. The ranks at a later event call this too."""
        details: StepDetails = meeting.details
        if details.has_edited:
            raise _edited_too_early(state, self._has_edited(mine), meeting.event == mine)
        self._refuse_partly_changed(state, details)
        self._note_equal(details.to_sync)
        if agreement := self._agree_on_sync(state, meeting, mine, overlap):
            check_sync(state, agreement).finish()
            self._after_sync(state, details)
        elif models := self.models.among(details.alive):
            # Hooks may have used up all gradients, and stepped. The drift watch must still run.
            options = replace(self.models.options_for(models), unused="skip", buffers=None)
            synchronize(state, _scope_of(models), options, SyncCause.BACKWARD)

    def _settle_gradients(
        self, state: GroupState, action: str, loss: Any, stepping: list[Tensor]
    ) -> Any:
        """Waits for all ranks, and syncs what is left to sync. Returns the averaged `loss`."""
        event, due = Event(action), partial(self.models.with_gradients, stepping)
        meeting, has_missed_backward = self._arrive(state, event, due, has_loss=is_number(loss))
        assert meeting is not None
        details: StepDetails = meeting.details
        agreement = self._agree_on_sync(state, meeting, event)
        # Unlike `held`, `real` has the gradients of a rank with `weight=0`, which a sync must drop.
        if agreement and agreement.merged.real & ~agreement.merged.past.synced:
            self._refuse_partly_changed(state, details)
            check_sync(state, agreement).finish()
            self._buffers.note_forward(details.to_sync & ~details.forward_unseen, will_sync=True)
            self._after_sync(state, details)
        elif agreement and details.has_missed_backward:
            self._copy_edits(state, details, has_missed_backward)
        self._note_equal(details.to_sync)
        if action == "step" and self._watches_forward:
            self._buffers.prefetch_statistics(state, details.weights)
        if not details.has_loss:
            return loss
        scaling = scaling_of(details.weights, self._options, [torch.float64])
        factor = scaling.before(self._options.weight) * scaling.after
        device = device_of(self.models.parameters())
        return average_loss(state, loss, factor, device, self._options.transport)

    def _agree_on_sync(
        self, state: GroupState, meeting: Meeting, mine: Event, overlap: Overlap | None = None
    ) -> Agreement[SyncMessage] | None:
        """Adopts the meeting's details, and agrees on a sync; None if no model is to be synced."""
        details: StepDetails = meeting.details
        self.has_local_parameters = details.has_local_parameters and state.group.size > 1
        self._buffers.due = details.buffers_due  # This rank may have skipped the last forward.
        # Ranks free a dropped model at different times, so it counts only while all have it.
        if not (models := self.models.among(details.to_sync & details.alive)):
            return None
        if not self._has_checked_globs:  # Only by the first sync are all the models set up.
            check_globs(state.group, self.models.globs, details.matched_globs)
            self._has_checked_globs = True
        return meeting.agreement or agree_on_sync(
            state, _scope_of(models), self.models.options_for(models), _cause_of(mine), overlap
        )

    def _after_sync(self, state: GroupState, details: StepDetails) -> None:
        synced = details.to_sync & details.alive
        for model in self.models.among(synced):
            ForwardWatcher.note_sync(model)
        self._buffers.broadcast_late(state, synced & details.forward_unseen)

    def _copy_edits(
        self, state: GroupState, details: StepDetails, has_missed_backward: bool
    ) -> None:
        """Gives a rank that has skipped backward the others' gradients as they are now.

        The script may have clipped them since the sync, in code that this rank has skipped too.
        """
        models = self.models.among(details.to_sync & details.alive)
        options = replace(
            self.models.options_for(models),
            weight=float(not has_missed_backward),
            loss_reduction="mean",
            divisor=None,
            unused="skip",
            buffers=None,
            comm_hook=None,
        )
        synchronize(state, _scope_of(models), options, SyncCause.SYNC)


def _scope_of(models: list[nn.Module]) -> Scope:
    return scope_of(models[0] if len(models) == 1 else models)


def _cause_of(event: Event) -> SyncCause:
    return SyncCause.BACKWARD if event.kind == "backward" else SyncCause.STEP


def _changed_on_some_ranks(state: GroupState, has_changed: bool) -> MismatchError:
    """Returns an error that says which ranks have dropped a result. Every rank must call this."""
    everyone = zip(state.group.ranks, state.group.exchange(has_changed))
    return MismatchError(
        f"only {name_ranks([rank for rank, has in everyone if has])} zeroed or changed gradients "
        "since their last sync, so this one would count the others' old ones. Zero them on a rank "
        "that skips backward too. Take a gradient that you discard with torch.autograd.grad, "
        "and a norm for the log with torch.nn.utils.get_total_norm."
    )


def _edited_too_early(state: GroupState, has_edited: bool, is_in_backward: bool) -> MismatchError:
    """Returns an error that says which ranks edited gradients. Every rank must call this."""
    everyone = dict(zip(state.group.ranks, state.group.exchange((has_edited, is_in_backward))))
    early, late = ([rank for rank in everyone if everyone[rank][i]] for i in (0, 1))
    return MismatchError(
        f"{name_ranks(early)} changed gradients, as by clipping, before the last backward on "
        f"{name_ranks(late)}. Run backward equally often on all ranks, or clip through Fabric "
        "or Accelerate, which wait for it."
    )
