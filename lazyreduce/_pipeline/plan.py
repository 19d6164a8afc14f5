"""Decides which bytes travel together and by which route. Pure functions of the agreement."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, zip_longest
from typing import NamedTuple

import torch

from .._transport.route import Route
from .collect.manifest import Manifest
from .masks import held_alone, indices_in, union

_CPU_BUCKET_BYTES = 8 << 20
_GPU_BUCKET_BYTES = 32 << 20
# Below this share of a bucket, a copy costs less than a round trip.
_SMALL_SHARE = 8
# Likewise for sending zeros in a shared bucket, against a broadcast for one rank's tensors.
_BROADCAST_SHARE = 32

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class BucketKey(NamedTuple):
    """Tensors that have all of this in common can share a bucket."""

    place: str
    dtype: torch.dtype
    wire_dtype: torch.dtype
    route: Route


class Item(NamedTuple):
    item: int  # An index into the tensors that will be moved.
    numel: int
    lane: BucketKey


class Transfer(NamedTuple):
    """A bucket of whole small tensors; or, given `start`, a slice of a large one."""

    lane: BucketKey
    items: tuple[int, ...]
    numel: int
    start: int | None = None


def wire_dtype_of(dtype: torch.dtype, comm_dtype: torch.dtype | None) -> torch.dtype:
    if not dtype.is_floating_point:
        return dtype
    return comm_dtype or (dtype if dtype in _SUMMABLE else torch.float32)


def _capacity(lane: BucketKey, bucket_mb: float | None) -> int:
    """How many elements make a bucket."""
    default = _CPU_BUCKET_BYTES if lane.place == "cpu" else _GPU_BUCKET_BYTES
    nbytes = default if bucket_mb is None else int(bucket_mb * (1 << 20))
    return max(1, nbytes // max(lane.dtype.itemsize, lane.wire_dtype.itemsize))


def schedule(
    parcels: Iterable[Item], bucket_mb: float | None, *, zeros_elsewhere: bool = False
) -> tuple[Transfer, ...]:
    """With `zeros_elsewhere`, the little that one rank alone has may be summed with zeros."""
    lanes: dict[BucketKey, list[Item]] = {}
    for parcel in parcels:
        if parcel.numel:
            lanes.setdefault(parcel.lane, []).append(parcel)
    if zeros_elsewhere:
        for lane in [lane for lane in lanes if lane.route.source is not None]:
            little = _capacity(lane, bucket_mb) // _BROADCAST_SHARE
            small = [parcel for parcel in lanes[lane] if parcel.numel < little]
            if sum(parcel.numel for parcel in small) < little:
                summed = lane._replace(route=Route(None, lane.route.destination))
                lanes.setdefault(summed, []).extend(small)
                lanes[lane] = [parcel for parcel in lanes[lane] if parcel.numel >= little]
    # Taking turns between the routes keeps both directions of a link busy.
    turns = zip_longest(*(_fill(lane, lanes[lane], _capacity(lane, bucket_mb)) for lane in lanes))
    return tuple(filter(None, chain.from_iterable(turns)))


def _fill(lane: BucketKey, parcels: list[Item], capacity: int) -> list[Transfer]:
    transfers: list[Transfer] = []
    bucket: list[int] = []
    filled = 0
    for item, numel, _ in parcels:
        if numel * _SMALL_SHARE >= capacity:
            starts = range(0, numel, capacity)
            transfers += [Transfer(lane, (item,), min(capacity, numel - s), s) for s in starts]
            continue
        if filled + numel > capacity:
            transfers.append(Transfer(lane, tuple(bucket), filled))
            bucket, filled = [], 0
        bucket.append(item)
        filled += numel
    return [*transfers, Transfer(lane, tuple(bucket), filled)] if bucket else transfers


@dataclass(frozen=True)
class Plan:
    """For the dense gradients of one call."""

    transfers: tuple[Transfer, ...]
    kept: Mapping[int, list[int]]  # By rank: what it alone both has and needs.
    overwritten: frozenset[int]  # What a rank that lacks it need not fill with zeros first.
    payload_bytes: int


def plan_gradients(
    manifest: Manifest,
    held: list[int],
    dtypes: Mapping[int, torch.dtype],
    owners: tuple[int, ...] | None,
    comm_dtype: torch.dtype | None,
    bucket_mb: float | None,
) -> Plan:
    """`held` is each rank's mask; `dtypes` has those that are not the manifest's.

    The manifest's sorting and hashing are not redone for a new set of gradients.
    """
    alone = held_alone(held)
    sources = tuple((rank, mask & alone) for rank, mask in enumerate(held) if mask & alone)
    if len(held) == 1:
        owners = (0,) * manifest.parameter_count
    return _plan(
        manifest, union(held), sources, tuple(dtypes.items()), owners, comm_dtype, bucket_mb
    )


@lru_cache(maxsize=8)
def _plan(
    manifest: Manifest,
    held: int,
    sources: tuple[tuple[int, int], ...],
    dtypes: tuple[tuple[int, torch.dtype], ...],
    owners: tuple[int, ...] | None,
    comm_dtype: torch.dtype | None,
    bucket_mb: float | None,
) -> Plan:
    source_of = {i: rank for rank, mask in sources for i in indices_in(mask)}
    dtype_of = dict(dtypes)
    lanes: dict[tuple[object, ...], BucketKey] = {}
    parcels, payload_bytes = [], 0
    kept: dict[int, list[int]] = {}
    for i in indices_in(held):
        spec, numel, source = manifest.specs[i], manifest.numels[i], source_of.get(i)
        dtype, owner = dtype_of.get(i, spec.grad_dtype), owners[i] if owners else None
        if (lane := lanes.get(key := (spec.place, dtype, source, owner))) is None:
            wire_dtype = wire_dtype_of(dtype, comm_dtype)
            lane = lanes[key] = BucketKey(spec.place, dtype, wire_dtype, Route(source, owner))
        payload_bytes += numel * lane.wire_dtype.itemsize
        if source is not None and source == owner:
            kept.setdefault(source, []).append(i)
        else:
            parcels.append(Item(i, numel, lane))
    transfers = schedule(parcels, bucket_mb, zeros_elsewhere=True)
    copies = (t.items for t in transfers if t.lane.route.source is not None)
    return Plan(transfers, kept, frozenset(chain.from_iterable(copies)), payload_bytes)


class Scaling(NamedTuple):
    """Rank r's gradient counts `before[r] * after` times.

    The factors before the sum add up to 1, so the sum is no larger than its largest input.
    """

    before: list[float]
    after: float
    total_weight: float


def scaling_of(weights: list[float], loss_reduction: str, divisor: float | None) -> Scaling:
    total = sum(weights)
    if total == 0:
        return Scaling(weights, 1.0, 0.0)
    shares = weights if loss_reduction == "mean" else [float(weight > 0) for weight in weights]
    whole = sum(shares)
    return Scaling([share / whole for share in shares], whole / (divisor or total), total)
