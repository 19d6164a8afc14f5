"""Broadcasts the buffers of an adapter's models when torch's DDP would: before a forward.

Lightning and Transformers say when a forward begins, and do so on all ranks. Fabric and Accelerate
leave the loop to the program, so there a `ForwardWatcher` notices the calls of a model.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from .. import _torch
from .._reducer.agreement import Agreement, Proposal, agree, sharing_errors
from .._reducer.events import Event, Meeting
from .._reducer.inventory import ids_in, parameters_of
from .._reducer.manifest import Spec
from .._reducer.plan import Weights
from .._reducer.state import GroupState
from .._reducer.values import copy_values, sync_buffers
from .._replicas import BufferSources, propose_buffers, share_buffers
from ._models import Models

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

# By the model's id. Only the model holds its watcher, so an entry goes with the model.
_watchers: "weakref.WeakValueDictionary[int, ForwardWatcher]" = weakref.WeakValueDictionary()


class Buffers:
    """Broadcasts the models' buffers when they are due. The ints are masks of models."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._shared = 0  # These had buffers when they were set up. DDP leaves the others alone.
        self.due = 0  # The models whose next forward begins with a broadcast.
        # The models for which we have seen no forward with gradients: ever, and since their step.
        self._never_seen = self._unseen_since_step = 0
        # The running statistics in the broadcasts since the last step, by the model's number.
        self._statistics: dict[int, list[tuple[Spec, Tensor]]] = {}
        # For each statistic: the buffer, its value at the last step, and the first rank's then.
        self._prefetched: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def add(self, model: nn.Module) -> bool:
        """Takes on a model. Returns whether it has buffers that are broadcast before a forward."""
        options = self._models.options_for([model])
        local = ids_in(options.exclude)
        if options.buffers != "forward" or local.issuperset(map(id, model.buffers())):
            return False
        self._shared |= (mask := self._models.mask_of(model))
        self.due |= mask
        self._never_seen |= mask
        return True

    def note_forward(self, mask: int, will_sync: bool) -> None:
        """As in torch, a forward whose backward will sync makes the next one broadcast."""
        self.due = self.due | (mask & self._shared) if will_sync else self.due & ~mask
        self.note_seen(mask)

    def note_seen(self, mask: int) -> None:
        self._never_seen &= ~mask
        self._unseen_since_step &= ~mask

    def unseen(self) -> int:
        """Returns the models whose forward may have run without our noticing it.

        Having gradients does not show that, since they may be left from before the last step.
        """
        return self._never_seen | self._models.written_by_backward(self._unseen_since_step)

    def broadcast_late(self, state: GroupState, mask: int) -> None:
        """Broadcasts after a sync, for models whose forward no rank has seen. All must call this.

        Compiled code may have inlined such a model, or the program may call only its parts.
        """
        for model in self._models.among(mask):
            share_buffers(state, model, self._models.options_for([model]))

    def expect_forward(self, optimizer: torch.optim.Optimizer) -> None:
        """Counts the models that `optimizer` has just stepped as unseen, until they run again."""
        stepped = set(map(id, parameters_of(optimizer))) if self._shared else set()
        for model in self._models.among(self._shared & ~self._unseen_since_step):
            if not stepped.isdisjoint(map(id, model.parameters())):
                self._unseen_since_step |= self._models.mask_of(model)

    def propose(
        self, state: GroupState, number: int, is_at_forward: bool = True
    ) -> Proposal[BufferSources]:
        """Proposes to broadcast a model's buffers. Only a rank at its forward can be the source."""
        (model,) = self._models.among(1 << number)
        options = self._models.options_for([model])
        options = options if is_at_forward else replace(options, weight=0.0)
        proposal = propose_buffers(state, model, options)
        proposal.terms["model"] = number
        return proposal

    def broadcast(self, state: GroupState, meeting: Meeting, mine: Event) -> None:
        """Gives the ranks at the forward the buffers of the first of them. All must call this.

        A rank at a later event keeps its own, which may hold the counts of a forward that it has
        run already.
        """
        number, is_at_forward = meeting.event.target, meeting.event == mine
        agreement: Agreement[BufferSources] | None = meeting.agreement
        if agreement is None:
            with sharing_errors(state.group, "buffers"):
                proposal = self.propose(state, number, is_at_forward)
            agreement = agree(state.group, proposal)
        inventory, manifest = agreement.inventory, agreement.inventory.manifest
        self._statistics[number] = [
            (spec, buffer)
            for spec, buffer in zip(manifest.specs, inventory.buffers)
            if spec.key.rpartition(".")[2] in _STATISTICS
        ]
        if not is_at_forward:
            inventory = inventory._replace(buffers=[b.clone() for b in inventory.buffers])
        runner = state.runner(manifest.device_types, self._models.options)
        sync_buffers(runner, inventory, "broadcast", agreement.merged.weights, 1.0)

    def prefetch_statistics(self, state: GroupState, weights: Weights) -> None:
        """Fetches the first rank's running statistics for later. Every rank calls this at a step.

        DDP broadcasts before a validation too. We cannot wait there, since one rank may validate
        alone, so the values must be at hand by then.
        """
        pending, self._statistics = self._statistics, {}
        alive = self._models.alive()
        self._prefetched = {n: kept for n, kept in self._prefetched.items() if alive >> n & 1}
        for number, statistics in pending.items():
            if statistics and weights.ranks:
                specs, buffers = zip(*statistics)
                own, sent = [b.clone() for b in buffers], [b.clone() for b in buffers]
                runner = state.runner(sorted({s.device.type for s in specs}), self._models.options)
                copy_values(runner, [(s, t, int(weights.first_rank)) for s, t in zip(specs, sent)])
                self._prefetched[number] = list(zip(buffers, own, sent))

    def apply_prefetched_statistics(self, mask: int) -> None:
        """Gives one model the prefetched statistics, unless its own have changed since the step."""
        for buffer, own, sent in self._prefetched.pop(mask.bit_length() - 1, ()):
            if self.due & mask and buffer.shape == own.shape:
                # Through .data, so that a graph which has saved the buffer stays valid.
                buffer.data.copy_(torch.where((buffer == own).all(), sent, buffer))


class ForwardWatcher:
    """Tells the calls of a model that train it from those that a rank may make alone.

    A call trains if gradients are enabled and the model is in training mode; or in evaluation mode,
    once it has been synced in that mode. The model holds its watcher, but does not copy or save it.
    """

    def __init__(
        self,
        model: nn.Module,
        on_training: Callable[[nn.Module], None],
        buffers: Buffers,
        mask: int,
    ) -> None:
        if earlier := _watchers.get(id(model)):  # Another adapter has had this model.
            earlier._stop()
        _watchers[id(model)] = self
        self._model, self._thread = weakref.ref(model), threading.get_ident()
        self._on_training, self._buffers, self._mask = on_training, buffers, mask
        # The values of `model.training` that count. Frameworks leave a frozen model out of DDP.
        self._modes = {True} if any(p.requires_grad for p in model.parameters()) else set()
        self._stop: Callable[[], None] = _torch.watch_calls(model, self._called)

    @staticmethod
    def note_sync(model: nn.Module) -> None:
        """Makes calls in the model's present mode count as training from now on."""
        if watcher := _watchers.get(id(model)):
            watcher._modes.add(model.training)

    def _called(self) -> None:
        if (model := self._model()) is None or not self._is_ordinary_call(model):
            return
        if not torch.is_grad_enabled():
            self._buffers.apply_prefetched_statistics(self._mask)
        elif model.training in self._modes:
            self._on_training(model)
        else:
            self._buffers.apply_prefetched_statistics(self._mask)
            self._buffers.note_seen(self._mask)

    def _is_ordinary_call(self, model: nn.Module) -> bool:
        """False for a recomputed, traced, compiled or captured call, or one in another thread."""
        is_recomputed = _torch.current_graph_task() != -1
        is_recorded = _torch.is_tracing() or torch.compiler.is_compiling()
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_recomputed or is_recorded or is_captured or threading.get_ident() != self._thread:
            return False
        # The program may have gone on to wrap the model in DDP, which then broadcasts itself.
        return getattr(_torch.calling_wrapper(), "module", None) is not model
