"""Copies and averages values that are not gradients: parameters, buffers and single numbers."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._comm.communicator import Route
from .._torch import inner_tensors, local
from . import sparse
from .buckets import BucketRunner
from .gradients import as_coo, in_layout_of
from .inventory import Inventory
from .manifest import Spec
from .plan import BucketKey, Item, Weights, schedule
from .state import GroupState

# Buffers are averaged in these wider dtypes, so one that is equal on all ranks stays exactly equal.
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def copy_values(runner: BucketRunner, entries: Sequence[tuple[Spec, Tensor, int]]) -> None:
    """Takes (spec, tensor, source rank), and gives each tensor its source's value, bit for bit."""
    dense = [(s, t, Route(source)) for s, t, source in entries if t.layout is torch.strided]
    _move(runner, dense, lambda dtype: dtype, 1.0)
    if len(dense) < len(entries):
        _copy_sparse(runner, [entry for entry in entries if entry[1].layout is not torch.strided])


def average_values(
    runner: BucketRunner, entries: Sequence[tuple[Spec, Tensor]], share: float
) -> None:
    """Averages tensors in place. With a `share` of 0, this rank's are left out, NaNs too."""
    if share == 0:
        for _, tensor in entries:
            tensor.data.zero_()

    def widen(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype.itemsize < 4 else _WIDER.get(dtype, dtype)

    _move(runner, [(spec, tensor, Route()) for spec, tensor in entries], widen, share or 1.0)


def _move(
    runner: BucketRunner,
    entries: list[tuple[Spec, Tensor, Route]],
    wire_dtype: Callable[[torch.dtype], torch.dtype],
    scale: float,
) -> None:
    if runner.group.size == 1 or not entries:
        return
    tensors: list[Tensor] = []
    items, copies = [], []
    for spec, tensor, route in entries:
        # Through .data, so that a graph which has saved a buffer stays valid.
        for part in inner_tensors(local(tensor).data):
            # These cannot be written slice by slice where they lie.
            if 0 in part.stride() or part.is_conj() or part.is_neg() or part.is_inference():
                copies.append((part, torch.empty_like(part).copy_(part).contiguous()))
                part = copies[-1][1]
            key = BucketKey(spec.place, part.dtype, wire_dtype(part.dtype), route)
            items.append(Item(len(tensors), part.numel(), key))
            tensors.append(part)
    runner.move(schedule(items, runner.bucket_mb), tensors, scale)
    for part, copy in copies:
        # An expanded tensor stores one element for all along such a dimension.
        stored = tuple(slice(None if stride else 1) for stride in part.stride())
        part[stored].data.copy_(copy[stored])


def _copy_sparse(runner: BucketRunner, entries: list[tuple[Spec, Tensor, int]]) -> None:
    group = runner.group
    mine = [as_coo(t) if source == group.rank else None for _, t, source in entries]
    sizes = group.exchange([None if t is None else tuple(t.indices().shape) for t in mine])
    sums = []
    for position, (spec, _, source) in enumerate(entries):
        sparse_dim, rows = sizes[source][position]
        counts = [rows * (rank == source) for rank in range(group.size)]
        sums.append(
            sparse.SparseSum(spec, spec.dtype, spec.dtype, sparse_dim, counts, mine[position])
        )
    for (_, tensor, _), result in zip(entries, sparse.add_up(runner, sums, 1.0, 1.0)):
        result = in_layout_of(tensor, result)
        if not tensor.is_sparse:
            tensor.resize_as_sparse_(result)
        tensor.copy_(result)


def sync_buffers(
    runner: BucketRunner, inventory: Inventory, mode: str | None, weights: Weights, weight: float
) -> None:
    """Averages the buffers as `mode` says, and copies the rest from `weights.first_rank`."""
    if not weights.ranks or runner.group.size == 1:
        return
    specs = inventory.manifest.specs[inventory.manifest.parameter_count :]
    averaged = [
        mode in ("mean", "statistics") and _can_average(buffer) for buffer in inventory.buffers
    ]
    entries, first = list(zip(specs, inventory.buffers, averaged)), int(weights.first_rank)
    copy_values(runner, [(spec, buffer, first) for spec, buffer, mean in entries if not mean])
    means = [(spec, buffer) for spec, buffer, mean in entries if mean]
    if mode == "statistics" and (doubles := [(s, b) for s, b in means if b.dtype is torch.float64]):
        means = [(spec, buffer) for spec, buffer in means if buffer.dtype is not torch.float64]
        _average_doubles(runner, doubles, weight / weights.total, first)
    average_values(runner, means, weight / weights.total)


def _average_doubles(
    runner: BucketRunner, entries: list[tuple[Spec, Tensor]], share: float, first_rank: int
) -> None:
    """Averages the distances from one rank's values, so that equal values come back exactly.

    Other dtypes get that by being averaged in a wider one.
    """
    origins = [buffer.clone() for _, buffer in entries]
    copy_values(runner, [(spec, origin, first_rank) for (spec, _), origin in zip(entries, origins)])
    distances = [(s, b - origin.nan_to_num_(0, 0, 0)) for (s, b), origin in zip(entries, origins)]
    average_values(runner, distances, share)
    for (_, buffer), origin, (_, distance) in zip(entries, origins, distances):
        buffer.data.copy_(origin + distance)


def _can_average(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and (buffer.is_floating_point() or buffer.is_complex())


def device_of(parameters: Iterable[Tensor]) -> torch.device:
    return next((parameter.device for parameter in parameters), torch.device("cpu"))


def add_across_ranks(state: GroupState, number: Tensor, transport: str) -> Tensor:
    """Replaces `number` by its sum over the ranks, and returns it. Every rank must call this."""
    for carrier in state.transports.choose([number.device.type], transport).values():
        carrier.start(number.view(-1), Route(), 1.0).wait()
    return number


def is_number(loss: Any) -> bool:
    return loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, numbers.Real)


def average_loss(
    state: GroupState, loss: Any, factor: float, device: torch.device, transport: str
) -> Any:
    """Returns the sum of `factor * loss` over the ranks, where `loss` is a closure's result.

    A line search must see one loss on all ranks, or they take different steps. A loss of None
    counts as 0, as a missing gradient does.
    """
    counts = is_number(loss)
    if state.group.size == 1:
        return loss * factor if factor != 1 else loss
    total = torch.zeros((), dtype=torch.float64, device=device)
    if counts and factor:
        total += factor * (loss.reshape(()).to(total) if isinstance(loss, Tensor) else loss)
    add_across_ranks(state, total, transport)
    if isinstance(loss, Tensor) and counts:
        return total.to(loss).reshape(loss.shape)
    return total.item() if counts else total if loss is None else loss
