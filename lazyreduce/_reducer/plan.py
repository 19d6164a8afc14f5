"""Decides how much each rank counts, which bytes travel together, and by which route.

These are pure functions of the agreement, so every rank comes to the same result.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise, zip_longest
from typing import Annotated, NamedTuple

import torch

from .._comm.communicator import Route
from .._options import Options
from .manifest import Manifest
from .records import Holders, indices_in


class Weights(NamedTuple):
    """The ranks' `weight` options, merged. These are their shares of the data, not parameters."""

    total: Annotated[float, sum]
    ranks: Annotated[int, sum]  # How many ranks have a `weight` above 0.
    first_rank: Annotated[float, min]  # The lowest of those ranks, or infinity.

    @staticmethod
    def of(rank: int, weight: float) -> "Weights":
        return Weights(weight, 1, rank) if weight else Weights(0.0, 0, math.inf)


class Scaling(NamedTuple):
    """Each rank multiplies its gradient by `before(its weight)`, and then the sum by `after`.

    The factors before the sum add up to 1, so the sum is no larger than its largest term.
    """

    weights: Weights
    by_weight: bool  # False for loss_reduction="sum", where all ranks with a `weight` count alike.
    after: float

    def before(self, weight: float) -> float:
        if not weight:
            return 0.0
        return weight / self.weights.total if self.by_weight else 1 / self.weights.ranks


def scaling_of(weights: Weights, options: Options, dtypes: list[torch.dtype]) -> Scaling:
    """Returns the factors that the ranks' `weight`s and the options call for.

    Raises ValueError, alike on all ranks, if they are beyond the range of these gradients' dtypes.
    """
    by_weight = options.loss_reduction == "mean"
    if not weights.ranks:
        return Scaling(weights, by_weight, 1.0)
    after = (weights.total if by_weight else weights.ranks) / (options.divisor or weights.total)
    if after != 1 or math.isinf(weights.total):
        is_double = {torch.float64, torch.complex128}.issuperset(dtypes)
        limits = torch.finfo(torch.float64 if is_double else torch.float32)
        if math.isinf(weights.total) or not limits.tiny <= after <= limits.max:
            raise ValueError(
                f"the ranks' weights add up to {weights.total:g}, and with divisor="
                f"{options.divisor} that scales the gradients beyond the range of {limits.dtype}. "
                "No gradient was changed. Pass numbers nearer to 1."
            )
    return Scaling(weights, by_weight, after)


class _Sizes(NamedTuple):
    """The default sizes of transfers, on one kind of device."""

    bucket_bytes: int
    # A tensor below 1/small_share of a bucket is packed: a copy costs less than a call of its own.
    small_share: int
    # A large tensor is sent in place, in slices. These give a slice's length, in buckets.
    slice_buckets: float  # For an all-reduce.
    one_way_slice_buckets: float  # For a tensor that comes from one rank, or goes to one.
    lone_slice_buckets: float  # For a gradient that one rank has and all need.


# Gloo needs several slices in flight to keep a link busy. A rank's request for a lone gradient
# queues behind the data that it sends, so long slices would make the two directions take turns.
# But short slices slow a sharded step on one host by up to a quarter. NCCL slices a call by itself.
_ON_CPU = _Sizes(8 << 20, 8, 2, 1, 1 / 8)
_ON_ACCELERATOR = _Sizes(64 << 20, 2, 16, 16, 16)
# If the tensors that only one rank has fill less than 1/32 of a bucket, an all-reduce with the
# other ranks' zeros costs less than a broadcast.
_BROADCAST_SHARE = 32

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class BucketKey(NamedTuple):
    """Tensors that have all of this in common can share a bucket."""

    place: str  # The device, as in `Spec.place`.
    dtype: torch.dtype
    wire_dtype: torch.dtype
    route: Route


class Item(NamedTuple):
    """A tensor that is to be scheduled."""

    position: int  # Its index among the tensors that will be moved.
    numel: int
    key: BucketKey


class Transfer(NamedTuple):
    """A bucket of whole small tensors; or, given `start`, a slice of a large one."""

    key: BucketKey
    positions: tuple[int, ...]
    numel: int
    start: int | None = None


def wire_dtype_of(dtype: torch.dtype, comm_dtype: torch.dtype | None) -> torch.dtype:
    """Returns the dtype in which a gradient travels. float8, for one, is summed as float32."""
    if not dtype.is_floating_point:
        return dtype
    return comm_dtype or (dtype if dtype in _SUMMABLE else torch.float32)


def _sizes(key: BucketKey) -> _Sizes:
    return _ON_CPU if key.place == "cpu" else _ON_ACCELERATOR


def _capacity(key: BucketKey, bucket_mb: float | None) -> int:
    """How many elements make a bucket."""
    nbytes = _sizes(key).bucket_bytes if bucket_mb is None else int(min(bucket_mb, 2**40) * 2**20)
    return max(1, nbytes // max(key.dtype.itemsize, key.wire_dtype.itemsize))


def schedule(
    items: Iterable[Item], bucket_mb: float | None, *, zeros_elsewhere: bool = False
) -> tuple[Transfer, ...]:
    """Packs small tensors into buckets, slices large ones, and puts the transfers in order.

    `zeros_elsewhere` says that the other ranks hold zeros for a tensor that has a single source.
    A few small ones are then added to an all-reduce, which saves their broadcast.
    """
    by_key: dict[BucketKey, list[Item]] = {}
    for item in items:
        if item.numel:
            by_key.setdefault(item.key, []).append(item)
    if zeros_elsewhere:
        for key in [key for key in by_key if key.route.source is not None]:
            little = _capacity(key, bucket_mb) // _BROADCAST_SHARE
            small = [item for item in by_key[key] if item.numel < little]
            if sum(item.numel for item in small) < little:
                summed = key._replace(route=Route(None, key.route.destination))
                by_key.setdefault(summed, []).extend(small)
                by_key[key] = [item for item in by_key[key] if item.numel >= little]
    # Taking turns between the routes keeps both directions of a link busy.
    turns = zip_longest(*(_fill(key, by_key[key], bucket_mb, zeros_elsewhere) for key in by_key))
    return tuple(filter(None, chain.from_iterable(turns)))


def _fill(
    key: BucketKey, items: list[Item], bucket_mb: float | None, are_gradients: bool
) -> list[Transfer]:
    """Returns the transfers for items that all have this key."""
    sizes, capacity = _sizes(key), _capacity(key, bucket_mb)
    if key.route == Route():
        buckets = sizes.slice_buckets
    elif are_gradients and key.route.destination is None:
        buckets = sizes.lone_slice_buckets
    else:
        buckets = sizes.one_way_slice_buckets
    length = math.ceil(capacity * (buckets if key.wire_dtype == key.dtype else min(1, buckets)))
    transfers: list[Transfer] = []
    bucket: list[int] = []
    filled = 0
    for position, numel, _ in items:
        if numel * sizes.small_share >= capacity:
            # A short remainder is not worth a transfer of its own.
            edges = [*range(0, max(1, numel - length // 4), length), numel]
            transfers += [Transfer(key, (position,), b - a, a) for a, b in pairwise(edges)]
            continue
        if filled + numel > capacity:
            transfers.append(Transfer(key, tuple(bucket), filled))
            bucket, filled = [], 0
        bucket.append(position)
        filled += numel
    return [*transfers, Transfer(key, tuple(bucket), filled)] if bucket else transfers


@dataclass(frozen=True)
class Plan:
    """How the dense gradients of one sync travel. They are known by position in the manifest."""

    transfers: tuple[Transfer, ...]
    kept: Mapping[int, list[int]]  # By rank, the gradients that it alone has and needs: not sent.
    overwritten: frozenset[int]  # These are broadcast, so other ranks need not zero them first.
    payload_bytes: int


def plan_gradients(
    manifest: Manifest,
    held: Holders,
    dtypes: tuple[tuple[int, torch.dtype], ...],
    owners: tuple[int, ...] | None,
    comm_dtype: torch.dtype | None,
    bucket_mb: float | None,
) -> Plan:
    """Plans the transfers of the `held` gradients: to all ranks, or else to their `owners`.

    `dtypes` has the position and the dtype of each gradient whose dtype is not the manifest's.
    """
    source_of, dtype_of = held.first_ranks(~held.repeated), dict(dtypes)
    keys: dict[tuple[object, ...], BucketKey] = {}
    items, payload_bytes = [], 0
    kept: dict[int, list[int]] = {}
    for i in sorted(indices_in(held.anywhere), key=manifest.shapes.__getitem__):  # See packing.py.
        spec, numel, source = manifest.specs[i], manifest.numels[i], source_of.get(i)
        dtype, owner = dtype_of.get(i, spec.grad_dtype), owners[i] if owners else None
        if (key := keys.get(fields := (spec.place, dtype, source, owner))) is None:
            wire_dtype = wire_dtype_of(dtype, comm_dtype)
            key = keys[fields] = BucketKey(spec.place, dtype, wire_dtype, Route(source, owner))
        payload_bytes += numel * key.wire_dtype.itemsize
        if source is not None and source == owner:
            kept.setdefault(source, []).append(i)
        else:
            items.append(Item(i, numel, key))
    transfers = schedule(items, bucket_mb, zeros_elsewhere=True)
    copies = (t.positions for t in transfers if t.key.route.source is not None)
    return Plan(transfers, kept, frozenset(chain.from_iterable(copies)), payload_bytes)


def assign_owners(
    manifest: Manifest, ranks: int, stateful: Holders, wanted: int
) -> tuple[int, ...]:
    """Returns the rank that steps each parameter under a sharded optimizer.

    Optimizer state never moves, so a parameter belongs to a rank that holds its state. One without
    state gets an owner only once it is in the mask `wanted`, so frozen ones do not upset the
    balance; until then it is under rank 0. No rank gets more than its share plus one parameter.
    """
    owners = [0] * manifest.parameter_count
    sizes = [numel * spec.dtype.itemsize for numel, spec in zip(manifest.numels, manifest.specs)]
    loads, bound = [0] * ranks, stateful.anywhere & ~stateful.everywhere
    for i, rank in stateful.first_ranks(bound).items():
        owners[i] = rank
        loads[rank] += sizes[i]
    rank, most = 0, max(loads)
    for i in sorted(indices_in((stateful.anywhere | wanted) & ~bound), key=lambda i: -sizes[i]):
        # Fewer owners mean fewer transfers, so stay with one until it would be the most loaded.
        if loads[rank] + sizes[i] > most:
            rank = loads.index(min(loads))
        owners[i] = rank
        loads[rank] += sizes[i]
        most = max(most, loads[rank])
    return tuple(owners)
