"""What overlap expects of the next backward pass, and the buckets that it plans for it.

A forecast changes only at the end of a sync, by what the ranks have agreed on there. So all ranks
have the same plan for the next step, and need not talk before they begin on it. A wrong forecast
costs only time.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._comm.communicator import Communicator
from .._options import Options
from .gradients import is_dense
from .inventory import Inventory
from .manifest import Manifest
from .packing import Packing
from .plan import Scaling, wire_dtype_of

_MOST_TARGETS = 16  # How many forecasts a group keeps.


class _Sizes(NamedTuple):
    """The default sizes of early transfers, on one kind of device."""

    bucket_bytes: int
    # The size of the first bucket, kept small since nothing travels before it is full. Up to this
    # much of the last gradients is left to the sync: backward is over by then, so it hides nothing.
    edge_bytes: int
    slice_bytes: int  # The size of one all-reduce. Gloo needs several in flight to fill a link.


_ON_CPU = _Sizes(4 << 20, 192 << 10, 2 << 20)
_ON_ACCELERATOR = _Sizes(25 << 20, 1 << 20, 100 << 20)
_IN_PLACE_BUCKETS = 2  # A tensor larger than this many buckets is reduced in place, with no copy.
# Sending a gradient early takes the host about 5 µs more than syncing it. If it takes more than
# this many gradients to fill a bucket, a fast link carries each in less time than that.
_MOST_PER_BUCKET = 1024
# Members are aligned as a new tensor is. A `.grad` may lie in a bucket on one rank and in a tensor
# of its own on another, and kernels such as a norm's round differently at another alignment.
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True, eq=False)
class EarlyBucket:
    """Gradients of one dtype that are reduced together during backward."""

    manifest: Manifest
    positions: list[int]  # Where its members are in the manifest.
    wire_dtype: torch.dtype
    slice_bytes: int
    may_stay_in_place: bool = False  # True for one large tensor, which a copy would double.

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.manifest.specs[self.positions[0]].grad_dtype

    @cached_property
    def device(self) -> torch.device:
        return self.manifest.specs[self.positions[0]].device

    @cached_property
    def payload_bytes(self) -> int:
        return sum(self.manifest.numels[i] for i in self.positions) * self.wire_dtype.itemsize

    @cached_property
    def numel(self) -> int:
        """The length of the flat tensor, with the gaps between its members."""
        return self.packing.numel

    @cached_property
    def templates(self) -> list[Tensor]:
        """Tensors without memory, each with the shape and the strides of a member's gradient."""
        templates = []
        for i in self.positions:
            shape, strides = self.manifest.specs[i].shape, self.manifest.strides[i]
            like = torch.empty_strided(shape, strides or (0,) * len(shape), device="meta")
            templates.append(like if is_dense(like) else like.contiguous())
        return templates

    @cached_property
    def packing(self) -> Packing:
        alignment = _ALIGNMENT_BYTES // self.dtype.itemsize if len(self.positions) > 1 else 1
        return Packing([template.shape for template in self.templates], self.templates, alignment)

    @cached_property
    def placeholders(self) -> list[Tensor]:
        """Views of a single NaN, which stand in `.grad` while it travels, and reveal any edit."""
        nan = torch.full((), torch.nan, dtype=self.dtype, device=self.device)
        return [nan.expand(template.shape).data for template in self.templates]

    @cached_property
    def slice_numels(self) -> list[int]:
        """How many real numbers each of the bucket's all-reduces takes."""
        reals = self.numel * (2 if self.dtype.is_complex else 1)
        count = max(1, round(self.numel * self.wire_dtype.itemsize / self.slice_bytes))
        return [reals * (n + 1) // count - reals * n // count for n in range(count)]


def _sizes_for(manifest: Manifest, bucket_mb: float | None) -> tuple[_Sizes, float, float]:
    """Returns the device's defaults, and the bytes of a usual bucket and of the first."""
    sizes = _ON_ACCELERATOR if manifest.accelerator else _ON_CPU
    capacity = sizes.bucket_bytes if bucket_mb is None else bucket_mb * 2**20
    return sizes, capacity, min(sizes.edge_bytes, capacity)


def is_too_small_to_overlap(manifest: Manifest, bucket_mb: float | None) -> bool:
    """Whether the target's gradients are too small, in total or on average, to be sent early."""
    sizes, capacity, edge = _sizes_for(manifest, bucket_mb)
    least_mean = min(capacity, sizes.bucket_bytes) / _MOST_PER_BUCKET
    return manifest.gradient_bytes <= max(edge, least_mean * manifest.parameter_count)


def plan_buckets(
    manifest: Manifest, order: list[int], comm_dtype: torch.dtype | None, bucket_mb: float | None
) -> list[EarlyBucket]:
    """Returns buckets for gradients that come in this order, sorted by when each is complete."""
    if is_too_small_to_overlap(manifest, bucket_mb):
        return []
    sizes, capacity, edge = _sizes_for(manifest, bucket_mb)
    left = sum(manifest.numels[i] * manifest.grad_dtypes[i].itemsize for i in order)
    complete: list[tuple[list[int], bool]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for i in order:
        if left <= edge:
            break
        dtype = manifest.grad_dtypes[i]
        nbytes = manifest.numels[i] * dtype.itemsize
        left -= nbytes
        if nbytes > _IN_PLACE_BUCKETS * max(capacity, sizes.bucket_bytes):
            complete.append(([i], True))
        elif nbytes:
            members, filled = filling.pop(dtype, ([], 0))
            members.append(i)
            if filled + nbytes >= (capacity if complete else edge):
                complete.append((members, False))
            else:
                filling[dtype] = members, filled + nbytes
    complete += [(members, False) for members, _ in filling.values()]
    turn = {i: n for n, i in enumerate(order)}
    return [
        EarlyBucket(
            manifest,
            sorted(members, key=manifest.shapes.__getitem__),  # See packing.py.
            wire_dtype_of(manifest.grad_dtypes[members[0]], comm_dtype),
            sizes.slice_bytes,
            is_large,
        )
        for members, is_large in sorted(complete, key=lambda bucket: turn[bucket[0][-1]])
    ]


class Cue(NamedTuple):
    """The moment in backward at which a bucket is complete: a certain write of one gradient."""

    position: int  # Where the parameter is in the manifest.
    writes: int  # How many times it has been written by then: once for each pass that uses it.


def cues_for(buckets: list[EarlyBucket], writes: list[int]) -> list[Cue | None]:
    """Returns each bucket's cue, for a backward that writes the positions `writes` in turn.

    A cue of None stands for the end of backward.
    """
    counts: dict[int, int] = {}
    cues: list[Cue | None] = []
    for position in writes:
        counts[position] = counts.get(position, 0) + 1
        cues.append(Cue(position, counts[position]))
    cues.append(None)
    last_write = {position: n for n, position in enumerate(writes)}
    found = []
    for bucket in buckets:
        last = max(last_write.get(i, len(writes)) for i in bucket.positions)
        # An in-place bucket waits for one more write: until then autograd still uses its memory.
        found.append(cues[min(last + bucket.may_stay_in_place, len(writes))])
    return found


@dataclass(eq=False)
class Forecast:
    """What one target's last backward passes have shown. The ints are masks of its parameters.

    While the gradients change from step to step, every write of backward's is observed. Once two
    steps have been alike, only the cues are hooked.
    """

    manifest: Manifest
    number: int = 0  # An id that all ranks share. It is 0 until the target's first sync.
    successor: "Forecast | None" = None  # The target that was synced after it the last time.
    is_observing: bool = True
    is_off: bool = False  # Nothing can be sent early, for a reason that will last.
    written: int = 0  # What backward wrote on every rank, in the last step that was observed.
    present: int = 0  # The gradients that every rank had in that step.
    scaling: Scaling | None = None  # The last sync's, which the next is expected to have too.
    members: list[int] = field(default_factory=list)  # What the buckets were planned from.
    buckets: list[EarlyBucket] = field(default_factory=list)
    communicator: Communicator | None = None  # Carries the buckets, beside the program's own.
    cues: list[Cue | None] = field(default_factory=list)  # This rank's own, one for each bucket.

    def restart(self) -> None:
        """Drops the plan, and learns anew unless the forecast is off."""
        self.is_observing, self.written = not self.is_off, 0
        self.members, self.buckets, self.cues = [], [], []


class Forecasts:
    """A group's forecasts. They hold no tensor of the program's."""

    def __init__(self) -> None:
        self._by_target: dict[Hashable, Forecast] = {}  # The least recently used comes first.
        self._last: Forecast | None = None
        self._count = 0

    def of(self, inventory: Inventory, options: Options) -> Forecast:
        """Returns the forecast for these parameters and options, which may be a new one."""
        settings = options.comm_dtype, options.bucket_mb, options.transport, options.loss_reduction
        target = hash(tuple(inventory.keys)), inventory.manifest.parameters_digest, settings
        forecast = self._by_target.pop(target, None) or Forecast(inventory.manifest)
        self._by_target[target] = forecast
        if len(self._by_target) > _MOST_TARGETS:
            del self._by_target[next(iter(self._by_target))]
        return forecast

    def forget(self, forecast: Forecast) -> None:
        self._by_target = {key: f for key, f in self._by_target.items() if f is not forecast}

    def synced(self, forecast: Forecast) -> Forecast:
        """Notes a target's sync, and returns the forecast of the one that is expected next.

        Every rank must call this.
        """
        if not forecast.number:
            forecast.number = self._count = self._count + 1
        if self._last is not None:
            self._last.successor = None if self._last is forecast else forecast
        self._last = forecast
        return forecast.successor or forecast
