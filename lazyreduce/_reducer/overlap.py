"""Overlap with backward: gradients that are likely to come are reduced as soon as they do.

The sum is linear, so a wrong guess needs no undoing. A gradient that is sent early is *taken* out
of `.grad`, where a placeholder of NaNs stays behind, and a missing one counts as zeros. Whatever
backward adds later is synced as usual, and the two results are added.

forecast.py plans the buckets, early.py transfers them, and overlap_end.py is the sync's part.

All of this runs in autograd's own thread, and nothing in it waits for another rank.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from .._comm.background import comes_true
from .._comm.nccl import current_stream
from .._errors import abridge
from .._options import Options
from . import books
from .books import SyncCause
from .early import EarlyTransfers, is_early_result
from .forecast import EarlyBucket
from .gradients import is_writable
from .hooks import hook_for
from .identity import Snapshot, is_unchanged, snapshot_of
from .inventory import Inventory, Scope, collect, parameters_of
from .plan import Scaling
from .records import indices_in, mask_at, mask_of
from .state import GroupState, state_of
from .table import dead_ref

_DO_IT_AFTER_BACKWARD = "Do that after backward, and outside lazyreduce.overlap."

# When a backward pass raises, autograd's device thread holds on to it for a moment longer than the
# caller. So if the forward's thread finds its pass still there, it waits this long for it to go.
_SECONDS_FOR_A_FAILED_PASS_TO_END = 2.0

# The overlaps whose hooks are in place. All groups share this set, as they may share a parameter.
# Unlike a WeakSet, it can be copied while another thread changes it.
_running: "set[weakref.ref[Overlap]]" = set()


def _running_overlaps() -> "list[Overlap]":
    return [overlap for known in _running.copy() if (overlap := known()) is not None]


class PassMonitor(NamedTuple):
    """Tells an overlap whether its pass has raised, of which autograd gives no notice."""

    has_ended: Callable[[], bool]  # Whether autograd has dropped the pass.
    forward_thread: int | None


class Overlap:
    """One target's backward, from before its first gradient until the sync that ends it.

    The hooks refer to this object weakly, so a backward that raises drops it, which abandons it.
    Parameters are known by their positions in the manifest.
    """

    is_over = True  # `__del__` runs even if the constructor has failed.
    pass_monitor: PassMonitor | None = None  # Set if the overlap ends with one pass.

    def __init__(
        self,
        state: GroupState,
        inventory: Inventory,
        options: Options,
        scaling: Scaling | None = None,
        skips_means: bool = False,
    ) -> None:
        """Hooks the parameters, if the forecast has buckets for them or is still observing.

        Without a `scaling`, the ranks are expected to pass the same `weight` as in the last sync. A
        gradient that holds an earlier sum is not sent early; with `skips_means`, nor is one that
        holds an earlier mean.
        """
        self._skips_means = skips_means
        self._state, self.inventory, self._options = state, inventory, options
        self.forecast = forecast = state.forecasts.of(inventory, options)
        self.scaling = scaling or forecast.scaling
        self.transfers: EarlyTransfers | None = None  # Set if this overlap sends early.
        self.is_observing, self._is_closed = forecast.is_observing, False
        self.writes: list[int] = []  # The position of each hooked write of backward's, in order.
        self.taken = 0  # The mask of the gradients that have left `.grad` for a bucket.
        self.left_to_sync: set[int] = set()  # Not to be sent early, in this step or the next.
        self.has_deviated = False  # Backward has not gone as forecast.
        self.has_met_collective = False
        self._edited: set[int] = set()  # The program has changed these after they were taken.
        self._snapshots: dict[int, Snapshot | None] = {}  # Each gradient as backward left it.
        # A sharded optimizer's placeholder zeros, which are not sent. Set before the first bucket.
        self._shard_zeros: dict[int, Snapshot | None] | None = None
        self._originals: dict[int, weakref.ref[Tensor]] = {}  # Each `.grad` before backward.
        self._write_counts: Counter[int] = Counter()
        self._streams: set[Any] = set()  # Those on which backward has written gradients.
        self._collectives: int | None = None  # `_count_collectives()` at the first gradient.
        self._hooked: dict[int, int] = {}  # The position of each hooked parameter, by its id.
        self._hook_removers: list[Callable[[], None]] = []
        self.is_over, transfers = False, state.group.early
        if transfers is not None:
            transfers.free_if_abandoned()
        is_expected = transfers is not None and transfers.forecast is forecast
        if is_expected and transfers.buckets and transfers.sender is None:
            self.transfers, transfers.sender = transfers, weakref.ref(self)
            self._cues = forecast.cues
        if self.transfers or self.is_observing:
            self._watch_backward()

    def _watch_backward(self) -> None:
        inventory, forecast = self.inventory, self.forecast
        parameters, accelerator = inventory.parameters, forecast.manifest.accelerator
        # Only one device is watched. Autograd has one thread for it, so our hooks never race.
        self._device = accelerator or torch.device("cpu")
        self._has_streams = current_stream(accelerator) is not None
        self._is_on_nccl = self._state.group.uses_nccl_for(self._device)
        self._write_hook = hook_for(self._after_write)
        self._late_write_hook = hook_for(self._before_late_write)
        self._note_earlier_gradients()
        for other in _running_overlaps():
            if other.transfers:
                self.left_to_sync |= self._positions_of(other.inventory.parameters)
        _running.add(weakref.ref(self, _running.discard))
        if self.is_observing:
            specs = forecast.manifest.specs
            watched = [
                i
                for i, parameter in enumerate(parameters)
                if parameter.requires_grad and specs[i].device == self._device
            ]
        else:
            watched = [cue.position for cue in self._cues if cue]
            if self._has_streams:  # Only a gradient's own hook can tell which stream wrote it.
                watched += forecast.members
        self._hook_writes(watched)

    def _hook_writes(self, positions: list[int]) -> None:
        leaves = [self.inventory.parameters[i] for i in positions]
        self._hooked.update(zip(map(id, leaves), positions))
        self._hook_removers.append(_torch.hook_briefly(leaves, self._write_hook, after=True))

    def _note_earlier_gradients(self) -> None:
        """Notes the gradients from before backward, to which the program may hold references."""
        grads = {
            i: grad
            for i, grad in enumerate(_torch.gradients_of(self.inventory.parameters))
            if type(grad) is Tensor and grad.layout is torch.strided
        }
        uses = Counter(map(id, grads.values()))
        in_bucket = Counter(map(_torch.storage_address, filter(is_early_result, grads.values())))
        for i, grad in grads.items():
            # The program may read or zero a gradient through another tensor on its memory, such as
            # a flat buffer. Then that memory must stay in `.grad`.
            known = in_bucket[_torch.storage_address(grad)] or 1
            if uses[id(grad)] > 1 or _torch.tensors_on_memory_of(grad) != known:
                self.left_to_sync.add(i)
            self._originals[i] = weakref.ref(grad)

    # During backward.

    def _after_write(self, parameter: Tensor) -> None:
        """Notes that backward has written a gradient, and starts the buckets that are complete."""
        if (grad := parameter.grad) is None or _torch.is_in_compiled_autograd():
            return
        position = self._hooked[id(parameter)]
        self.writes.append(position)
        self._write_counts[position] += 1
        if self.is_observing or self.taken >> position & 1:
            self._snapshots[position] = snapshot_of(grad)
        if self._has_streams:
            self._streams.add(torch.accelerator.current_stream(self._device))
        if self._collectives is None:
            self._collectives = self._count_collectives()
        del grad  # Drop our reference, so that packing can free the gradient.
        while self._next_bucket_is_due() and not self._notice_collective():
            self._start_next_bucket()

    def _next_bucket_is_due(self) -> bool:
        if self.transfers is None or self.transfers.started == len(self._cues):
            return False
        cue = self._cues[self.transfers.started]
        return cue is not None and self._write_counts[cue.position] >= cue.writes

    def _notice_collective(self) -> bool:
        """Notes and returns whether another NCCL collective has begun since the first gradient.

        NCCL can deadlock if the ranks start two communicators' collectives in different orders.
        """
        if self._collectives is not None and self._collectives != self._count_collectives():
            self.has_met_collective = True
        return self.has_met_collective

    def _count_collectives(self) -> int:
        """Counts the NCCL collectives that this process has begun, less this overlap's own."""
        if not self._is_on_nccl:
            return 0
        own = self.transfers.started if self.transfers else 0
        others = EarlyTransfers.started_in_process - own
        return _torch.collectives_begun(self._device.type) + others

    @torch.no_grad()
    def _start_next_bucket(self) -> None:
        transfers, scaling, weight = self.transfers, self.scaling, self._options.weight
        assert transfers is not None and scaling is not None
        bucket = transfers.buckets[transfers.started]
        if self._shard_zeros is None:
            self._before_first_bucket()
        # Each of these streams wrote gradients, and may reuse their memory once we free them.
        stream = current_stream(self._device)
        others = self._streams - {stream}
        for other in others:
            stream.wait_stream(other)
        with _torch.profiled("send early"):
            transfers.convert_finished(scaling.after)
            grads = self._take(bucket)
            flat, views = _pack(bucket, grads if weight else {})
            transfers.start(flat, views, scaling.before(weight) or 1.0)
        if self._is_on_nccl:
            self._state.group.note_early_starts(transfers.started)
        for other in others:
            other.wait_stream(stream)

    def _before_first_bucket(self) -> None:
        """Asks the table which gradients must stay in `.grad`, and forbids optimizer steps."""
        state, inventory = self._state, self.inventory
        # With a divisor, the survey reports every earlier result, and so the means too.
        options = replace(self._options, divisor=1.0) if self._skips_means else self._options
        past, zeros, _ = books.survey_gradients(state, inventory, options, SyncCause.BACKWARD, 0)
        # The sync must find these in `.grad`, to refuse them or to pass over them.
        self.left_to_sync.update(indices_in(past.counted_twice | past.stale_shards | past.synced))
        if not options.weight:  # Once taken, they would not count in `sent`, and would end as None.
            self.left_to_sync.update(indices_in(past.zeroed_shards))
        parameters = inventory.parameters
        self._shard_zeros = {i: snapshot_of(parameters[i].grad) for i in indices_in(zeros)}
        _guard_optimizers()

    def _take(self, bucket: EarlyBucket) -> dict[int, Tensor]:
        """Replaces a bucket's sendable gradients by placeholders, and returns them by index."""
        parameters, kept, shapes = (
            self.inventory.parameters,
            self.left_to_sync,
            bucket.manifest.shapes,
        )
        if self._shard_zeros:
            zeros = self._shard_zeros.items()
            kept = kept | {i for i, then in zeros if self._matches_snapshot(i, then)}
        grads: dict[int, Tensor] = {
            n: grad
            for n, i in enumerate(bucket.positions)
            if (grad := parameters[i].grad) is not None
            and _is_plain(grad, bucket.dtype)
            and grad.shape == shapes[i]
            and i not in kept
        }
        self.has_deviated |= len(grads) < len(bucket.positions)
        positions = [bucket.positions[n] for n in grads]
        leaves = [parameters[i] for i in positions]
        self.taken |= mask_at(positions)
        for n, leaf in zip(grads, leaves):
            leaf.grad = bucket.placeholders[n]
        for i in self._snapshots.keys() & positions:
            del self._snapshots[i]
        self._hook_removers.append(_torch.hook_briefly(leaves, self._late_write_hook, after=False))
        return grads

    def _before_late_write(self, _: Tensor) -> None:
        """Clears the placeholder away before backward writes a gradient that has been taken."""
        if _torch.is_in_compiled_autograd() or (parameter := _torch.leaf_being_written()) is None:
            return
        (position,) = self._positions_of([parameter])
        self.has_deviated = True
        if position in self._snapshots:
            self._check_for_edit(position)
            return
        assert self.transfers is not None
        bucket = next(bucket for bucket in self.transfers.buckets if position in bucket.positions)
        self._clear_placeholders(bucket, [bucket.positions.index(position)])
        self._snapshots[position] = snapshot_of(parameter.grad)
        if id(parameter) not in self._hooked:
            self._hook_writes([position])

    # The end of backward.

    def close(self) -> None:
        """Starts the buckets that are left. `.grad` then holds only what has yet to be sent."""
        try:
            if weakref.ref(self) in _running:
                self._notice_collective()
            while (transfers := self.transfers) and transfers.started < len(transfers.buckets):
                self.has_deviated |= self._cues[transfers.started] is not None
                self._start_next_bucket()
        finally:
            self._unhook()

    def _unhook(self) -> None:
        """Removes the hooks and the placeholders, and notes what the program has edited."""
        if self._is_closed:
            return
        self._is_closed = True
        while self._hook_removers:
            self._hook_removers.pop()()
        for position in self._snapshots:
            self._check_for_edit(position)
        untouched = set(indices_in(self.taken)) - self._snapshots.keys()
        for bucket in self.transfers.buckets if self.transfers and untouched else ():
            members = [n for n, i in enumerate(bucket.positions) if i in untouched]
            self._clear_placeholders(bucket, members)
        self._snapshots.clear()
        # This comes last, since an optimizer in another thread may be waiting to step.
        _running.discard(weakref.ref(self))

    def _clear_placeholders(self, bucket: EarlyBucket, members: list[int]) -> None:
        """Sets these members' gradients to None, and notes those whose placeholder was edited."""
        parameters, placeholders = self.inventory.parameters, bucket.placeholders
        for n, version in zip(members, _torch.versions([placeholders[n] for n in members])):
            parameter = parameters[bucket.positions[n]]
            if is_there := parameter.grad is placeholders[n]:
                parameter.grad = None
            if version or not is_there:
                self._edited.add(bucket.positions[n])

    def _matches_snapshot(self, position: int, snapshot: Snapshot | None) -> bool:
        """Whether a gradient is as it was at the snapshot."""
        grad = self.inventory.parameters[position].grad
        return snapshot is None if grad is None else is_unchanged(grad, snapshot)

    def _check_for_edit(self, position: int) -> None:
        if not self._matches_snapshot(position, self._snapshots[position]):
            self.left_to_sync.add(position)
            if self.taken >> position & 1:
                self._edited.add(position)

    def refuse_edits(self) -> None:
        """Raises if the program has changed a gradient after it was taken."""
        if self._edited:
            raise RuntimeError(
                "gradients were changed, as by zeroing or clipping, while they were being sent: "
                f"{self._names(self._edited)}. {_DO_IT_AFTER_BACKWARD}"
            )

    @property
    def sent(self) -> int:
        """The mask of this rank's gradients that count in the early sums."""
        return self.taken if self._options.weight else 0

    def observed(self) -> tuple[int, int]:
        """Returns two masks: the gradients that could have been sent early, and all that exist."""
        if not self._options.weight:  # This rank sends zeros, so it rules no gradient out.
            return -1, -1
        parameters, manifest = self.inventory.parameters, self.forecast.manifest
        present = mask_of([p.grad is not None for p in parameters]) | self.taken
        fit = [
            i
            for i in (self._write_counts.keys() - self.left_to_sync if self.is_observing else ())
            if self.taken >> i & 1 or _is_plain(parameters[i].grad, manifest.grad_dtypes[i])
        ]
        return mask_at(fit), present

    def held_originals(self) -> dict[int, Tensor]:
        """Returns the taken gradients from before this backward that the program still holds."""
        originals = ((i, known()) for i, known in self._originals.items() if self.taken >> i & 1)
        return {i: grad for i, grad in originals if grad is not None}

    def finish(self) -> None:
        """Notes that the sync has taken the early results over."""
        self.is_over = True
        if self.transfers:
            self.transfers.sender = dead_ref

    def abandon(self, fails_everywhere: bool = False) -> None:
        """Ends the overlap without its sync. What it has sent cannot be taken back.

        `fails_everywhere` says that the other ranks will raise too, so their sums are of no use.
        """
        if not self.is_over:
            self.finish()
            if self.transfers:
                self.transfers.was_abandoned = fails_everywhere or bool(self.taken)
            self._unhook()

    __del__ = abandon

    def abandon_if_pass_has_raised(self) -> bool:
        """Ends the overlap of a failed pass, which a graph or a traceback may keep alive.

        Inside backward, as when a checkpoint runs the forward again, it does nothing.
        """
        if self.pass_monitor is None or _torch.current_graph_task() != -1:
            return False
        has_ended, thread = self.pass_monitor
        seconds = _SECONDS_FOR_A_FAILED_PASS_TO_END if thread == threading.get_ident() else 0
        if not comes_true(has_ended, seconds):
            return False
        self.abandon()
        # The device thread may have begun to abandon it first.
        comes_true(lambda: weakref.ref(self) not in _running, seconds)
        return True

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(parameter): i for i, parameter in enumerate(self.inventory.parameters)}

    def _positions_of(self, parameters: list[Tensor]) -> set[int]:
        """Returns the positions of those parameters that belong to this overlap's target."""
        return {self._positions[key] for key in map(id, parameters) if key in self._positions}

    def _names(self, positions: Iterable[int]) -> str:
        return ", ".join(abridge(self.inventory.manifest.names(list(positions)), 2))


def _is_plain(grad: Tensor | None, dtype: torch.dtype) -> bool:
    return type(grad) is Tensor and grad.layout is torch.strided and grad.dtype is dtype


def _pack(bucket: EarlyBucket, grads: dict[int, Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Returns a flat tensor of these members and zeros for the rest, and each member's part."""
    if bucket.may_stay_in_place and grads and bucket.wire_dtype is bucket.dtype:
        grad = grads[0]
        if (
            is_writable(bucket.templates[0], grad, bucket.dtype)
            and _torch.tensors_on_memory_of(grad) == 1
        ):
            with _torch.without_view_tracking():
                return grad.as_strided((bucket.numel,), (1,)), [grad]
    flat = torch.empty(bucket.numel, dtype=bucket.wire_dtype, device=bucket.device)
    views = bucket.packing.views(flat)
    if len(grads) < len(views) or bucket.packing.has_gaps:  # NCCL may check all of it for NaNs.
        flat.zero_()
    if len(grads) == len(views):
        bucket.packing.pack(flat, views, list(grads.values()))
    elif grads:
        _torch.copy_each([views[n] for n in grads], list(grads.values()))
    return flat, views


def _abandon_failed_overlaps(parameters: list[Tensor]) -> None:
    for overlap in _running_overlaps():
        if overlap._positions_of(parameters):
            overlap.abandon_if_pass_has_raised()


@cache
def _guard_optimizers() -> None:
    """Installs the hook for good: removing it in one thread could break a step in another."""
    register_optimizer_step_pre_hook(_refuse_step)


@_torch.never_compiled
def _refuse_step(optimizer: Optimizer, *_: Any) -> None:
    """Keeps an optimizer from stepping on the NaNs that lie in the place of a taken gradient."""
    if not _running:
        return
    parameters = parameters_of(optimizer)
    _abandon_failed_overlaps(parameters)
    if any(o.taken & mask_at(o._positions_of(parameters)) for o in _running_overlaps()):
        raise RuntimeError(
            "an optimizer stepped while lazyreduce was overlapping backward, when .grad is "
            "undefined. Step after backward, and outside lazyreduce.overlap."
        )


def begin_overlap(scope: Scope, options: Options, skips_means: bool = False) -> Overlap | None:
    """Begins an overlap that expects each rank's last `weight` again. It does not communicate."""
    state = state_of(options.group)
    if options.comm_hook or not state.group.is_usable:
        return None
    try:
        inventory = collect(state.manifests, scope, options)
    except Exception:  # The sync will hit the same error, and tell all ranks.
        return None
    return Overlap(state, inventory, options, None, skips_means)


def leave_to_sync(parameters: list[Tensor]) -> None:
    """Keeps running overlaps from sending these gradients, which a sync is about to work on."""
    if not _running:
        return
    _abandon_failed_overlaps(parameters)
    for overlap in _running_overlaps():
        shared = overlap._positions_of(parameters)
        overlap.left_to_sync |= shared
        if gone := indices_in(mask_at(shared) & overlap.taken):
            raise RuntimeError(
                "gradients were to be synced while an overlap was sending them: "
                f"{overlap._names(gone)}. {_DO_IT_AFTER_BACKWARD}"
            )
