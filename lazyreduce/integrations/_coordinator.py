"""Decides when to sync in a loop that a framework and its user own between them.

Scripts written for DDP read and clip gradients as soon as backward returns, so that is when to
sync. But a rank may skip backward. So the ranks also agree before they clip or step, and one that
gets there early waits, and takes part in the syncs of those still in backward.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_

from .._comm.group import Group
from .._ddp.module import with_comm_hook
from .._errors import MismatchError, compose, name_ranks, ranks_by_value
from .._optim.scaler import find_overflow, total_norm
from .._options import Options
from .._reducer import books
from .._reducer.agreement import Agreement, Envelope, Proposal, agree, check_globs
from .._reducer.books import Occasion
from .._reducer.gradients import values_of
from .._reducer.inventory import Scope, collect, parameters_of, scope_of
from .._reducer.overlap import Overlap, begin_overlap
from .._reducer.overlap_end import ending
from .._reducer.plan import Weights, scaling_of
from .._reducer.records import DIFFERENT, intersection, same_unless_empty, union
from .._reducer.state import GroupState, call, state_of
from .._reducer.steps import (
    PreparedSync,
    SyncMessage,
    agree_on_sync,
    finish_sync,
    propose_sync,
    synchronize,
)
from .._reducer.values import average_loss, device_of, is_number
from .._replicas import copy_replica
from .._torch import never_compiled
from ._models import Models


class Position(NamedTuple):
    """Where a rank is in the step. The ints are masks of models, or of globs."""

    in_backward: Annotated[bool, any]
    waits_to: Annotated[str, same_unless_empty]  # "clip" or "step".
    synced_while_waiting: Annotated[bool, any]
    has_edited: Annotated[bool, any]  # The script has changed gradients since the last backward.
    has_loss: Annotated[bool, any]
    has_local_parameters: Annotated[bool, any]
    alive: Annotated[int, intersection]
    due: Annotated[int, union]
    matched_globs: Annotated[int, union]
    weights: Weights
    # The sync that this rank would propose. As a rule all agree on it, which saves a round trip.
    sync: Envelope


class Coordinator:
    """One for each strategy or accelerator. It keeps no model alive."""

    def __init__(
        self, options: Options, *, overlaps: bool = False, steps_after_clipping: bool = False
    ) -> None:
        """`steps_after_clipping` says that the loop runs no backward between the two."""
        self.models = Models(options)
        self._overlaps = overlaps
        self._steps_after_clipping = steps_after_clipping
        self._has_just_clipped = self._has_checked_globs = False
        self.has_local_parameters = False  # Trainable and excluded ones, on any rank.

    @never_compiled
    def adopt(self, model: nn.Module) -> None:
        """Broadcasts the model, and syncs it from now on."""
        with call("broadcast", {}, self._options) as state:
            copy_replica(state, scope_of(model), self.models.options_for([model]))
            self.models.add(model)
            has_local = state.group.merge(self.models.has_local_parameters(), any)
        self.has_local_parameters = has_local and state.group.size > 1

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """For all its models."""
        self.models.options = with_comm_hook(self._options, state, hook)

    @property
    def _options(self) -> Options:
        return self.models.options

    def deferring(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside, the gradients of `model` accumulate without a sync."""
        return self.models.deferring(model)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Around the framework's backward."""
        overlap = self._begin_overlap() if self._overlaps else None
        try:
            yield
        except BaseException:
            if overlap is not None:
                overlap.abandon()
            raise
        self.after_backward(overlap)

    @never_compiled
    def _begin_overlap(self) -> Overlap | None:
        if not (models := self.models.among(~self.models.deferred())):
            return None
        return begin_overlap(_scope_of(models), self.models.options_for(models))

    @never_compiled
    def after_backward(self, overlap: Overlap | None = None) -> None:
        self._has_just_clipped = False
        due = self.models.with_gradients() & ~self.models.deferred()
        if due or (overlap and overlap.transfers) or not self.models.is_deferring:
            with call("sync", {}, self._options) as state, ending(overlap):
                position, agreement = self._compare_positions(state, "", due, overlap=overlap)
                self._finish_backward(state, position, agreement)
        self.models.mark_gradients()

    @never_compiled
    def before(
        self, action: str, scaler: Any = None, loss: Any = None, optimizer: Any = None
    ) -> Any:
        """Returns once all ranks are about to do `action`, and hold the same gradients.

        `loss` comes back averaged as the gradients were.
        """
        with call("sync", {}, self._options) as state:
            if optimizer is not None:
                books.forget_used_means(state, parameters_of(optimizer))
            is_ready = self._has_just_clipped and action == "step" and loss is None
            if not is_ready or books.with_local_gradients(state, self.models.shared_parameters()):
                loss = self._wait_for_all(state, action, loss)
            if optimizer is not None:
                books.note_adapter_step(state, parameters_of(optimizer))
        self._has_just_clipped = self._steps_after_clipping and action == "clip"
        self.models.forget_marks()
        if action == "step":
            self.models.follow_backward()
        if scaler is not None:
            # A scaler makes its scale when it sees a loss, and an idle rank may not have had one.
            if (grad := next(self.models.gradients(), None)) is not None:
                scaler.scale(torch.empty(0, device=grad.device))
            if optimizer is not None and self.has_local_parameters and scaler.is_enabled():
                self._share_overflow(scaler, optimizer)
        return loss

    def _finish_backward(
        self,
        state: GroupState,
        position: Position,
        agreement: Agreement[SyncMessage, PreparedSync] | None,
    ) -> None:
        """Every rank calls this, also one that is waiting for the others' backward."""
        if agreement:
            finish_sync(state, agreement)
        elif models := self.models.among(position.alive):
            # Hooks may have used up all gradients, and stepped. The drift watch must still run.
            options = replace(self.models.options_for(models), unused="skip", buffers=None)
            synchronize(state, _scope_of(models), options, Occasion.BACKWARD)

    def _share_overflow(self, scaler: Any, optimizer: Any) -> None:
        """Has all scalers skip this step if one rank's excluded parameter has overflowed."""
        parameters = parameters_of(optimizer)
        scaler.scale(torch.empty(0, device=device_of(parameters)))
        with call("sync", {}, self._options) as state:
            found = find_overflow(state, scaler, optimizer, False, self._options.transport)
            # A scaler that has yet to unscale looks at the gradients again, and must find it there.
            for grad in islice((p.grad for p in parameters if p.grad is not None), 1):
                values_of(grad).masked_fill_(found.bool().to(grad.device), math.nan)

    @never_compiled
    def clip_norm(
        self, parameters: list[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor | None:
        """Clips shared and excluded parameters by one norm, taken over all ranks, and returns it.

        Call it after `before("clip")`. None if the framework's own clipping will do, since it
        cannot make the shared parameters differ.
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
            norm = total_norm(state, replicas, own, self._options.transport, float(norm_type))
        norm = norm.to(torch.promote_types(replicas[0].real.dtype, torch.float32))
        clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    @never_compiled
    def after_step(self, optimizer: Any) -> None:
        """The step itself may have changed the gradients. What is written from now on is new."""
        books.note_adapter_step(state_of(self._options.group), parameters_of(optimizer))

    def averaging(
        self, closure: Callable[[], Any], optimizer: Any, scaler: Any = None
    ) -> Callable[[], Any]:
        return lambda: self.before("step", scaler, closure(), optimizer)

    def _wait_for_all(self, state: GroupState, action: str, loss: Any) -> Any:
        synced_while_waiting = False
        while True:
            due = self.models.with_gradients()
            position, agreement = self._compare_positions(
                state, action, due, synced_while_waiting, is_number(loss)
            )
            if not position.in_backward:
                break
            self._finish_backward(state, position, agreement)
            synced_while_waiting = True
            self.models.forget_marks()
        if agreement and agreement.merged.held.anywhere & ~agreement.merged.ledger.synced:
            finish_sync(state, agreement)
        elif agreement and position.synced_while_waiting:
            self._copy_edits(state, position, synced_while_waiting)
        if not position.has_loss:
            return loss
        scaling = scaling_of(position.weights, self._options, [torch.float64])
        factor = scaling.before(self._options.weight) * scaling.after
        device = device_of(self.models.parameters())
        return average_loss(state, loss, factor, device, self._options.transport)

    def _compare_positions(
        self,
        state: GroupState,
        action: str,
        due: int,
        synced_while_waiting: bool = False,
        has_loss: bool = False,
        overlap: Overlap | None = None,
    ) -> tuple[Position, Agreement[SyncMessage, PreparedSync] | None]:
        """No `action` stands for a backward that has just ended."""
        group, occasion = state.group, Occasion.STEP if action else Occasion.BACKWARD

        def propose(_: object) -> Proposal[Position, tuple[Position, Any]]:
            sync = None
            if models := self.models.among(due):
                options = self.models.options_for(models)
                inventory = collect(state.manifests, _scope_of(models), options)
                sync = propose_sync(state, inventory, options, occasion, overlap)
                sync.terms["models"] = due
            mine = Position(
                in_backward=not action,
                waits_to=action,
                synced_while_waiting=synced_while_waiting,
                has_edited=bool(action) and self.models.were_edited(),
                has_loss=has_loss,
                has_local_parameters=self.models.has_local_parameters(),
                alive=self.models.alive(),
                due=due,
                matched_globs=0 if self._has_checked_globs else self.models.matched_globs(),
                weights=Weights.of(group.rank, self._options.weight),
                sync=sync.envelope() if sync else Envelope(b""),
            )
            terms = {"models set up": len(self.models), "exclude": self.models.globs}
            return Proposal("training step", terms, None, mine, (mine, sync))

        agreed = agree(group, "training step", propose)
        position, (mine, sync) = agreed.merged, agreed.local
        _check_order(group, position, mine)
        self.has_local_parameters = position.has_local_parameters and group.size > 1
        # Ranks collect a dropped model at different times, so it counts only while all have it.
        if not (models := self.models.among(position.due & position.alive)):
            return position, None
        if not self._has_checked_globs:  # Only by the first sync are all the models set up.
            check_globs(group, self.models.globs, position.matched_globs)
            self._has_checked_globs = True
        agreement = sync and sync.accepted(group, position.sync)
        options = agreement.local.options if agreement else self.models.options_for(models)
        return position, agreement or agree_on_sync(
            state, _scope_of(models), options, occasion, overlap
        )

    def _copy_edits(
        self, state: GroupState, position: Position, synced_while_waiting: bool
    ) -> None:
        """The script may have clipped since the sync. A rank that was waiting has missed that."""
        models = self.models.among(position.due & position.alive)
        options = replace(
            self.models.options_for(models),
            weight=float(not synced_while_waiting),
            loss_reduction="mean",
            divisor=None,
            unused="skip",
            buffers=None,
            comm_hook=None,
        )
        synchronize(state, _scope_of(models), options, Occasion.SYNC)


def _scope_of(models: list[nn.Module]) -> Scope:
    return scope_of(models[0] if len(models) == 1 else models)


def _check_order(group: Group, merged: Position, mine: Position) -> None:
    if merged.in_backward and merged.has_edited:
        everyone = dict(zip(group.ranks, group.exchange((mine.has_edited, mine.in_backward))))
        early, late = ([rank for rank in everyone if everyone[rank][i]] for i in (0, 1))
        raise MismatchError(
            f"{name_ranks(early)} changed gradients, as by clipping, before the last backward on "
            f"{name_ranks(late)}. Run backward equally often on all ranks, or clip through Fabric "
            "or Accelerate, which wait for it."
        )
    if not merged.in_backward and merged.waits_to is DIFFERENT:
        actions = ranks_by_value(group.ranks, group.exchange(mine.waits_to))
        raise MismatchError(
            compose(
                "the ranks are at different points of the training step.",
                [f"{name_ranks(ranks)} about to {action}" for action, ranks in actions.items()],
                "A rank may skip backward, but it must clip and step whenever the others do.",
            )
        )
