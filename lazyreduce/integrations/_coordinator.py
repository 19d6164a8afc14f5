"""Decides when to sync in a loop that a framework and its user own between them.

Scripts written for DDP read and clip gradients as soon as backward returns, so that is when to
sync. But a rank may skip backward. So the ranks also meet before they clip or step, and one that
gets there early waits, and joins the syncs of those still in backward.
"""

import contextlib
import fnmatch
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._api.replicas import copy_replica
from .._errors import MismatchError, compose, name_ranks, ranks_by_value
from .._options import Options
from .._pipeline.agree import explain
from .._pipeline.agree.agreement import Proposal, agree
from .._pipeline.call import call
from .._pipeline.collect.inventory import scope_of
from .._pipeline.ledger import count_backward_passes
from .._pipeline.plan import scaling_of
from .._pipeline.state import GroupState
from .._pipeline.steps import synchronize
from .._torch import never_compiled

_BACKWARD = "backward"
# _JOINED: synced while this rank was already waiting to clip or step.
_LOCAL, _SYNCED, _JOINED = "local", "synced", "joined"


class Position(NamedTuple):
    """What a rank tells the others when they meet. Models go by their order of arrival."""

    before: str  # What it is about to do, or _BACKWARD if it has just done that.
    state: str  # Of its gradients.
    alive: list[int]
    with_gradients: list[int]
    edited: bool  # The script has changed them since this step's last backward.
    holds_sum: bool  # Some gradient is left from a sync that was not a mean.
    weight: float
    loss: float | None


class Coordinator:
    """One for each strategy or accelerator. It keeps no model alive."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._models: list[weakref.ref[nn.Module]] = []
        self._deferred: list[nn.Module] = []
        self._synced_at: int | None = None
        self._left_by_backward: set[Any] | None = None
        self._sums: list[weakref.ref[Tensor]] = []
        self._has_checked_globs = False
        self._has_warned = False

    def knows(self, model: nn.Module) -> bool:
        return any(known() is model for known in self._models)

    @never_compiled
    def adopt(self, model: nn.Module) -> None:
        """Broadcasts the model, and syncs it from now on."""
        with call("broadcast", {}, self._options) as session:
            copy_replica(session, scope_of(model), self._options_for([model]))
        if not self.knows(model):
            self._models.append(weakref.ref(model))

    @contextlib.contextmanager
    def deferring(self, model: nn.Module) -> Iterator[None]:
        """Inside, the gradients of `model` accumulate without a sync."""
        self._deferred.append(model)
        try:
            yield
        finally:
            self._deferred.remove(model)

    @never_compiled
    def after_backward(self) -> None:
        self._left_by_backward = None
        self._sync_unless_deferred()
        self._left_by_backward = self._grad_states()

    def _sync_unless_deferred(self) -> None:
        due = self._with_gradients()
        if self._deferred:
            deferred = {id(part) for model in self._deferred for part in model.modules()}
            due = [number for number in due if id(self._models[number]()) not in deferred]
            if not due:
                return
        with call("sync", {}, self._options) as session:
            self._sync(session, self._meet(session, _BACKWARD, due, _LOCAL, None))
        # A deferred model may still hold gradients of this rank alone.
        self._synced_at = None if self._deferred else count_backward_passes()

    @never_compiled
    def before(self, action: str, scaler: Any = None, loss: Any = None) -> Any:
        """Returns once all ranks are about to do `action`, and hold the same gradients.

        `loss` comes back averaged as the gradients were.
        """
        state = _SYNCED if self._synced_at == count_backward_passes() else _LOCAL
        with call("sync", {}, self._options) as session:
            while True:
                positions = self._meet(session, action, self._with_gradients(), state, loss)
                if all(position.before != _BACKWARD for position in positions):
                    break
                self._sync(session, positions)
                state, self._left_by_backward = _JOINED, None
            states = {position.state for position in positions}
            if _LOCAL in states:
                self._sync(session, positions)
            elif _JOINED in states:
                self._copy_edits(session, positions, state)
        self._synced_at, self._left_by_backward = count_backward_passes(), None
        if scaler is not None:
            self._start(scaler)
            self.warn_of_local_gradients("the scaler's check for overflow")
        return self._average(loss, positions)

    def settling(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A line search must see one loss on all ranks, or they take different steps."""

        def settled_closure() -> Any:
            return self.before("step", loss=closure())

        return settled_closure

    def warn_of_local_gradients(self, reader: str) -> None:
        """`reader` decides the step from all gradients, which must then be equal on all ranks."""
        if self._has_warned or not self._options.exclude:
            return
        local = self._options_for(list(self._living().values())).exclude
        modules = [item for item in local if isinstance(item, nn.Module)]
        tensors = [item for item in local if isinstance(item, Tensor)]
        tensors += [parameter for module in modules for parameter in module.parameters()]
        if any(tensor.requires_grad for tensor in tensors):
            self._has_warned = True
            warnings.warn(
                f"lazyreduce: if {reader} covers the parameters in exclude=, it differs between "
                "ranks, and the shared parameters drift apart. Leave them out of it, or turn it "
                "off.",
                stacklevel=3,
            )

    def _meet(
        self, session: GroupState, before: str, due: list[int], state: str, loss: Any
    ) -> list[Position]:
        def propose(_: object) -> Proposal[None]:
            alive, left = list(self._living()), self._left_by_backward
            edited = left is not None and not self._grad_states() <= left
            value = loss.detach() if isinstance(loss, Tensor) else loss
            value = None if value is None else float(value)
            weight, holds_sum = self._options.weight, self._holds_sum()
            position = Position(before, state, alive, due, edited, holds_sum, weight, value)
            return Proposal({"models set up": len(self._models)}, None, tuple(position), None)

        notices = agree(session.group, "training step", propose).notices
        positions = [Position(*notice) for notice in notices]
        _check_order(session, positions)
        return positions

    def _sync(self, session: GroupState, positions: list[Position]) -> None:
        models = self._models_of(positions)
        if not models:
            return
        if any(position.holds_sum for position in positions):
            raise session.group.on_all_ranks(
                RuntimeError(
                    "gradients that were synced with loss_reduction='sum' or a divisor would be "
                    "counted again. Accumulate inside the framework's no-sync context, and set "
                    "all gradients to None between steps."
                )
            )
        self._check_globs(session)
        _synchronize(session, models, self._options_for(models))
        if not self._options.takes_mean:
            self._sums = [weakref.ref(grad) for model in models for grad in _gradients(model)]

    def _copy_edits(self, session: GroupState, positions: list[Position], state: str) -> None:
        """The script may have clipped since the sync, which a rank that only joined has missed."""
        if models := self._models_of(positions):
            options = replace(
                self._options_for(models),
                weight=float(state == _SYNCED),
                loss_reduction="mean",
                divisor=None,
                unused="skip",
                buffers=None,
            )
            _synchronize(session, models, options)

    def _living(self) -> dict[int, nn.Module]:
        models = enumerate(known() for known in self._models)
        return {number: model for number, model in models if model is not None}

    def _with_gradients(self) -> list[int]:
        models = self._living().items()
        return [number for number, model in models if next(_gradients(model), None) is not None]

    def _models_of(self, positions: list[Position]) -> list[nn.Module]:
        """Ranks collect a dropped model at different times, so it counts only while all have it."""
        due = {number for position in positions for number in position.with_gradients}
        due = due.intersection(*(position.alive for position in positions))
        return [model for number, model in self._living().items() if number in due]

    def _grad_states(self) -> set[Any]:
        parameters = (p for model in self._living().values() for p in model.parameters())
        return set(map(_torch.grad_state, parameters)) - {None}

    def _holds_sum(self) -> bool:
        sums = {id(grad) for known in self._sums if (grad := known()) is not None}
        held = (grad for model in self._living().values() for grad in _gradients(model))
        return bool(sums) and any(id(grad) in sums for grad in held)

    def _globs(self) -> list[str]:
        return [item for item in self._options.exclude if isinstance(item, str)]

    def _options_for(self, models: list[nn.Module]) -> Options:
        """A glob applies to each model's own names, and need not match in every model."""
        globs = self._globs()
        exclude = [item for item in self._options.exclude if not isinstance(item, str)]
        for model in models:
            ignored = _torch.names_ignored_by_ddp(model)
            if globs or ignored:
                exclude += [
                    tensor
                    for name, tensor in _named_tensors(model)
                    if name in ignored or any(fnmatch.fnmatchcase(name, glob) for glob in globs)
                ]
        return replace(self._options, exclude=tuple(exclude))

    def _check_globs(self, session: GroupState) -> None:
        """At the first sync, since only by then are all the models set up."""
        if self._has_checked_globs:
            return
        names = [name for model in self._living().values() for name, _ in _named_tensors(model)]
        found = [g for g in self._globs() if any(fnmatch.fnmatchcase(name, g) for name in names)]
        proposal = Proposal({"exclude": self._globs()}, None, found, None)
        anywhere = set().union(*agree(session.group, "exclude", lambda _: proposal).notices)
        if unmatched := [glob for glob in self._globs() if glob not in anywhere]:
            raise session.group.on_all_ranks(ValueError(explain.unmatched_globs(unmatched)))
        self._has_checked_globs = True

    def _start(self, scaler: Any) -> None:
        """A scaler makes its scale when it sees a loss, and an idle rank may not have had one."""
        grads = (grad for model in self._living().values() for grad in _gradients(model))
        if (grad := next(grads, None)) is not None:
            scaler.scale(torch.empty(0, device=grad.device))

    def _average(self, loss: Any, positions: list[Position]) -> Any:
        if len(positions) == 1 and self._options.takes_mean:
            return loss
        if all(position.loss is None for position in positions):
            return None
        weights = [position.weight for position in positions]
        scaling = scaling_of(weights, self._options.loss_reduction, self._options.divisor)
        terms = zip(scaling.before, (position.loss or 0.0 for position in positions))
        total = scaling.after * sum(share * term for share, term in terms if share)
        return loss.new_full(loss.shape, total) if isinstance(loss, Tensor) else total


def _synchronize(session: GroupState, models: list[nn.Module], options: Options) -> None:
    synchronize(session, scope_of(models[0] if len(models) == 1 else models), options)


def _gradients(model: nn.Module) -> Iterator[Tensor]:
    return (p.grad for p in model.parameters() if p.is_leaf and p.grad is not None)


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    names: list[str] = []
    tensors: list[Tensor] = []
    for buffers in (False, True):
        _torch.walk_module(model, "", names, tensors, buffers)
    return list(zip(names, tensors))


def _check_order(session: GroupState, positions: list[Position]) -> None:
    actions = ranks_by_value(session.group.ranks, [position.before for position in positions])
    early = [rank for rank, position in zip(session.group.ranks, positions) if position.edited]
    if _BACKWARD in actions and early:
        raise MismatchError(
            f"{name_ranks(early)} changed gradients, as by clipping, before the last backward on "
            f"{name_ranks(actions[_BACKWARD])}. Run backward equally often on all ranks, or clip "
            "through Fabric or Accelerate, which wait for it."
        )
    if _BACKWARD not in actions and len(actions) > 1:
        raise MismatchError(
            compose(
                "the ranks are at different points of the training step.",
                [f"{name_ranks(ranks)} about to {action}" for action, ranks in actions.items()],
                "A rank may skip backward, but it must clip and step whenever the others do.",
            )
        )
