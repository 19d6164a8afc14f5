"""Runs the sync of the DDP class at the end of a backward pass, with or without overlap."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from .. import _torch
from .._errors import abridge
from .._options import Options
from .._reducer.books import SyncCause
from .._reducer.events import DONE, Event, meet
from .._reducer.forecast import Forecast, is_too_small_to_overlap
from .._reducer.hooks import Tracker
from .._reducer.inventory import Inventory, collect, excluding_shards, scope_of, tensors_in
from .._reducer.overlap import Overlap, PassMonitor, begin_overlap
from .._reducer.overlap_end import ending_overlap
from .._reducer.state import call, state_of
from .._reducer.steps import agree_on_sync, check_sync
from .join import ModelJoinHook

_IN_DOUBT = Event("backward", is_in_doubt=True)
_STEP_LATER = "Step after backward; to save memory, use wrap_optimizer(shard=True). It concerns"


@dataclass(eq=False)
class PendingSync:
    """What one backward pass has done to one model so far.

    Only the pass holds it, so it ends with a pass that raises, and its overlap ends with it.
    """

    pass_monitor: PassMonitor
    is_due: bool = False  # False while the pass has only recomputed a checkpointed forward.
    is_in_doubt: bool = True  # The pass may be this rank's alone; see trigger.py.
    overlap: Overlap | None = None
    written: list[Tensor] = field(default_factory=list)  # The parameters that got a gradient.


class Syncer:
    """Syncs a wrapper's module when its trigger says so, with the options of the last forward.

    A graph may outlive the wrapper and still sync, so this is an object of its own. It refers to
    the module only weakly: graphs hold it, and a module may hold its last graph.
    """

    def __init__(self, overlaps: bool) -> None:
        self.overlaps = overlaps  # What the program has asked for.
        self.may_overlap = overlaps  # False too if `note_inventory` finds the model too small.
        self.join: ModelJoinHook | None = None  # Set while the wrapper is inside a `Join`.
        self.tracker: Tracker | None = None  # Lets the table detect a sum that is synced twice.
        self._module: Callable[[], nn.Module | None] = lambda: None
        self._options = Options()
        self._overlap: Callable[[], Overlap | None] = lambda: None
        self._forecast: Forecast | None = None
        self._buffer_futures: list[Any] = []

    @property
    def is_on_mesh(self) -> bool:
        return self._options.is_on_mesh

    def note_forward(self, module: nn.Module, options: Options) -> None:
        if options.exclude and options.is_on_mesh:  # fully_shard will reshard before the sync.
            shards = _torch.shards_behind_whole_tensors()
            options = replace(options, exclude=excluding_shards(options.exclude, shards))
        self._module, self._options = weakref.ref(module), _without_modules(options)
        if self.tracker is None and not options.takes_mean:
            self.tracker = Tracker.of_module(module, may_sum=True)

    def note_inventory(self, inventory: Inventory, options: Options) -> None:
        """Decides whether overlap pays, from an inventory that is the same on all ranks."""
        if self.overlaps:
            self.may_overlap = not is_too_small_to_overlap(inventory.manifest, options.bucket_mb)

    def begin(self, pending: PendingSync) -> None:
        """Starts to send gradients during the running pass, if the wrapper overlaps."""
        if self.join:
            self.join.announcer.before_backward()
        pending.overlap = self._overlap()  # A checkpoint's inner pass may have begun one.
        if self.may_overlap and pending.overlap is None and not pending.is_in_doubt:
            module, is_in_join = self._module(), self.join is not None
            if module is not None:
                # In a join, gradients that hold the last mean must stay in `.grad` for the sync.
                pending.overlap = begin_overlap(scope_of(module), self._options, is_in_join)
            if pending.overlap is not None:
                pending.overlap.pass_monitor = pending.pass_monitor
                self._overlap = weakref.ref(pending.overlap)

    def may_be_sending(self) -> bool:
        """Returns whether the group's early buckets are this module's. All ranks answer alike."""
        if self._forecast is None or (early := state_of(self._options.group).group.early) is None:
            return False
        return early.forecast is self._forecast and bool(early.buckets)

    def finish(self, pending: PendingSync) -> None:
        """Syncs, unless the pass was in doubt and turns out to be this rank's alone."""
        overlap, is_in_doubt = self._overlap(), pending.is_in_doubt
        pending.overlap, self._overlap = None, lambda: None
        if (module := self._module()) is None:
            return
        lost = {id(parameter) for parameter in pending.written if parameter.grad is None}

        with call("sync", {}, self._options) as state, ending_overlap(overlap):

            def check(inventory: Inventory) -> None:
                if lost and state.group.size > 1:
                    _refuse_lost_gradients(lost, inventory)

            some_have_joined = False
            if self.join:
                if (meeting := self.join.announce("backward", is_in_doubt)) is None:
                    return
                some_have_joined = DONE in meeting.later
            elif is_in_doubt and not meet(state.group, "backward in doubt", {}, _IN_DOUBT):
                return
            if self.join and some_have_joined:
                self.join.sync(state, self._options, check, overlap)
            else:
                scope, options = scope_of(module), self._options
                agreement = agree_on_sync(state, scope, options, SyncCause.BACKWARD, overlap, check)
                inventory = agreement.inventory
                if self.tracker is None and inventory.dtensors:
                    self.tracker = Tracker.of_module(module, may_sum=False)
                check_sync(state, agreement).finish()
                self.note_inventory(inventory, options)
        if overlap is not None and overlap.forecast.number:
            self._forecast = overlap.forecast
        self.await_buffer_futures()

    @_torch.never_compiled
    def clear_away_failed_pass(self) -> None:
        """Ends the overlap of a pass that has raised, and frees its buckets for this forward."""
        if (overlap := self._overlap()) is not None and overlap.abandon_if_pass_has_raised():
            self._overlap = lambda: None
        if self._forecast is not None and (early := state_of(self._options.group).group.early):
            early.free_if_abandoned()

    def add_buffer_futures(self, futures: Iterable[Any] | None) -> None:
        """Keeps the futures of a buffer hook, for the next sync to wait for.

        A frozen module never syncs, so earlier futures that are done are dropped here.
        """
        earlier, self._buffer_futures = self._buffer_futures, list(futures or ())
        for future in earlier:
            if future.done():
                future.wait()  # Raises the hook's error, if it had one.
            else:
                self._buffer_futures.append(future)

    def await_buffer_futures(self) -> None:
        while self._buffer_futures:
            self._buffer_futures.pop().wait()


def check_before_first_backward(
    module: nn.Module, options: Options, parameters: list[Tensor]
) -> None:
    """Refuses optimizers that step inside backward, and hashes parameters for the first sync."""
    state = state_of(options.group)
    verifies = options.verify and state.group.size > 1
    if not verifies and not any(map(_torch.has_optimizer_in_backward, parameters)):
        return
    inventory = collect(state.manifests, scope_of(module), options)
    stepped = map(_torch.has_optimizer_in_backward, inventory.parameters)
    if found := [i for i, is_stepped in enumerate(stepped) if is_stepped]:
        raise NotImplementedError(
            "_apply_optimizer_in_backward is not supported, since gradients are synced after "
            f"backward. {_STEP_LATER} {', '.join(abridge(inventory.manifest.names(found), 2))}."
        )
    if verifies:  # By the first sync the parameters may differ on purpose, as under SAM.
        state.replicas.save_checksums(inventory)


def _refuse_lost_gradients(lost: set[int], inventory: Inventory) -> None:
    """Raises if a gradient that this pass wrote is gone. `lost` has those parameters' ids."""
    if found := [i for i, parameter in enumerate(inventory.parameters) if id(parameter) in lost]:
        raise RuntimeError(
            "an optimizer or a hook used up gradients inside backward, before the sync. "
            f"{_STEP_LATER} {', '.join(abridge(inventory.manifest.names(found), 2))}."
        )


def _without_modules(options: Options) -> Options:
    """Replaces each module in `exclude` by its tensors, so that the options hold no module."""
    if not any(isinstance(item, nn.Module) for item in options.exclude):
        return options
    globs = [item for item in options.exclude if isinstance(item, str)]
    return replace(options, exclude=(*globs, *tensors_in(options.exclude)))
