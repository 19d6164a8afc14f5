"""The class's sync at the end of a backward pass."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ... import _torch
from ..._errors import abridge
from ..._options import Options
from ..._pipeline.agree.agreement import all_have_come
from ..._pipeline.call import call
from ..._pipeline.collect.inventory import Inventory, collect, scope_of
from ..._pipeline.collect.names import parameters_in, tensors_in, walk
from ..._pipeline.early.begin import try_overlap
from ..._pipeline.early.ending import restoring_on_error
from ..._pipeline.early.overlap import Overlap
from ..._pipeline.ledger.ledger import Occasion
from ..._pipeline.ledger.reader import Reader
from ..._pipeline.state import GroupState, state_of
from ..._pipeline.steps import agree_on_sync, finish_sync
from .end_of_backward import Request
from .join.announcer import NO_NEWS, News
from .join.model import ModelHook
from .trigger import Trigger

_STEP_LATER = "Step after backward; to save memory, use wrap_optimizer(shard=True). It concerns"


class Syncer:
    """It holds no module, since graphs hold it, and a model may keep its last output."""

    def __init__(self, wrapper: nn.Module, overlaps: bool) -> None:
        self._wrapper, self._overlaps = weakref.ref(wrapper), overlaps
        self.trigger = Trigger(self)
        self._module: Callable[[], nn.Module | None] = lambda: None
        self._options = Options()
        self._overlap: Callable[[], Overlap | None] = lambda: None
        self.reader: Reader | None = None
        self.is_detached = False
        self.join: ModelHook | None = None  # Inside one.
        self._futures: list[Any] = []

    def trainable(self) -> list[Tensor]:
        module = self._module()
        return [] if module is None else [p for p in parameters_in([module]) if p.requires_grad]

    def is_in_no_sync(self) -> bool:
        return not getattr(self._wrapper(), "require_backward_grad_sync", True)

    def detach(self) -> None:
        """No backward syncs from now on, as when another wrapper takes over the module."""
        self.is_detached, self._module = True, lambda: None
        self.trigger.disarm()
        self.trigger.follow([])

    def after_forward(
        self, module: nn.Module, options: Options, output: object, insist: bool = False
    ) -> None:
        """For a forward with gradients enabled. With `insist`, the next backward must sync."""
        if self.is_detached:
            return
        parameters = walk([("", module)], buffers=False)[1]
        if not any(p.requires_grad or (p.is_leaf and p.grad is not None) for p in parameters):
            return  # A frozen teacher, though gradients may pass through it.
        self._module, self._options = weakref.ref(module), _without_modules(options)
        if self.reader is None and not options.takes_mean:
            self.reader = Reader.of_module(module, may_sum=True)
        self.trigger.follow(parameters)
        if not self.trigger.has_seen_backward:
            _refuse_optimizers_in_backward(module, options, parameters)
        # As in torch, the forward decides whether its backward syncs.
        if self.is_in_no_sync() and not insist:
            self.trigger.defer()
        else:
            self.trigger.arm(output, parameters, module.training)
        if insist:
            self.trigger.insist()
        if options.verify and not self.trigger.has_seen_backward:
            state = state_of(options.group)
            if state.group.size > 1:
                state.replicas.pin(collect(state.manifests, scope_of(module), options))

    def after_any_forward(self) -> None:
        if _torch.current_graph_task() != -1:
            self.trigger.note_outer_pass()
            return
        # A backward that raised may have left these, if something still holds its graph.
        self.trigger.forget_pass()
        if (overlap := self._overlap()) is not None:
            overlap.abandon()
            self._overlap = lambda: None

    def await_after_backward(self, futures: Iterable[Any] | None) -> None:
        """A frozen module has no backward, so those that are done do not wait for one."""
        earlier, self._futures = self._futures, list(futures or ())
        for future in earlier:
            if future.done():
                future.wait()
            else:
                self._futures.append(future)

    def await_futures(self) -> None:
        while self._futures:
            self._futures.pop().wait()

    def begin(self, request: Request) -> None:
        if self.join:
            self.join.announcer.before_backward()
        request.overlap = self._overlap()  # An inner pass may have begun it.
        if self._overlaps and request.overlap is None and (module := self._module()) is not None:
            kind = "outputs" if request.reached_outputs else "hidden loss"
            request.overlap = try_overlap(scope_of(module), self._options, kind)
            if request.overlap is not None:
                self._overlap = weakref.ref(request.overlap)

    def sync(self, request: Request) -> None:
        early = overlap.finish() if (overlap := self._overlap()) else None
        request.overlap, self._overlap = None, lambda: None
        if early and (taken := early.taken_ids):
            request.written = [p for p in request.written if id(p) not in taken]
        module = self._module()
        if module is None:
            return
        with call("sync", {}, self._options) as state, restoring_on_error(early):

            def check(inventory: Inventory) -> None:
                if state.group.size > 1:
                    _refuse_steps_in_backward(request, inventory)

            news = self._agree_that_it_syncs(
                state, request, has_overlapped=bool(early and early.sender)
            )
            if news is None:
                return
            if self.join and news.some_have_joined:
                self.join.sync(state, self._options, check)
            else:
                scope, options = scope_of(module), self._options
                agreement = agree_on_sync(state, scope, options, Occasion.BACKWARD, early, check)
                finish_sync(state, agreement)
        self.await_futures()

    def _agree_that_it_syncs(
        self, state: GroupState, request: Request, has_overlapped: bool
    ) -> News | None:
        """None for a doubtful pass that was a rank's own work: the others come with another."""
        is_doubtful, reached = request.is_doubtful and not has_overlapped, request.reached_outputs
        if self.join:
            return self.join.announce("sync", is_doubtful=is_doubtful, reached_outputs=reached)
        are_alike = reached or all_have_come(state.group, "hidden loss")
        return NO_NEWS if are_alike or not is_doubtful else None


def _without_modules(options: Options) -> Options:
    if not any(isinstance(item, nn.Module) for item in options.exclude):
        return options
    globs = [item for item in options.exclude if isinstance(item, str)]
    return replace(options, exclude=(*globs, *tensors_in(options.exclude)))


def _refuse_optimizers_in_backward(
    module: nn.Module, options: Options, parameters: list[Tensor]
) -> None:
    """torch's class steps these itself, so they may have no hook that would show in a pass."""
    if not any(map(_torch.has_optimizer_in_backward, parameters)):
        return
    inventory = collect(state_of(options.group).manifests, scope_of(module), options)
    stepped = map(_torch.has_optimizer_in_backward, inventory.parameters)
    if found := [i for i, is_stepped in enumerate(stepped) if is_stepped]:
        raise NotImplementedError(
            "_apply_optimizer_in_backward is not supported, since gradients are synced after "
            f"backward. {_STEP_LATER} {', '.join(abridge(inventory.manifest.names(found), 2))}."
        )


def _refuse_steps_in_backward(request: Request, inventory: Inventory) -> None:
    used_up = {id(p) for p in request.written if p.grad is None}.union(map(id, request.stepped))
    if used_up and (found := [i for i, p in enumerate(inventory.parameters) if id(p) in used_up]):
        raise RuntimeError(
            "an optimizer or a hook used up gradients inside backward, before the sync. "
            f"{_STEP_LATER} {', '.join(abridge(inventory.manifest.names(found), 2))}."
        )
