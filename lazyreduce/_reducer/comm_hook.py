"""Hands dense gradients to a communication hook of DDP's, which takes the place of our transfers.

A hook may keep state for each bucket. So a parameter keeps its place for good, filled with zeros
when it has no gradient, and one that becomes trainable later gets a place in a new bucket.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._comm.group import Group
from .._torch import collectives_begun, copy_each, multiply_each, profiled
from .gradients import ids_with_sparse_gradients
from .inventory import Inventory
from .manifest import Spec
from .packing import Packing
from .records import indices_in

DDP_BUCKET_MB = 25


class GradBucket:
    """Imitates `torch.distributed.GradBucket`, which cannot be created from Python."""

    def __init__(self, index: int, buffer: Tensor, parameters: list[Tensor], is_last: bool) -> None:
        self._index, self._buffer = index, buffer
        self._parameters, self._is_last = parameters, is_last
        self._packing = Packing([_as_real(p).shape for p in parameters])

    def index(self) -> int:
        return self._index

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[Tensor]:
        # A hook may pad the buffer, as torch's batched PowerSGD does.
        return self._packing.views(self._buffer[: self._packing.numel])

    def is_last(self) -> bool:
        return self._is_last


class _Place(NamedTuple):
    """Identifies a parameter's place in the buckets, the same in every step and on every rank."""

    target: object
    key: str
    shape: torch.Size
    dtype: torch.dtype
    device: str

    @staticmethod
    def of(target: object, spec: Spec) -> "_Place":
        return _Place(target, spec.key, spec.shape, spec.grad_dtype, spec.place)


@dataclass(frozen=True, eq=False)
class CommHook:
    """A registered hook, and the layout of its buckets.

    `dataclasses.replace` with another `target` gives a hook that shares the buckets' numbering.
    """

    state: object
    function: Callable[[Any, Any], Any]
    target: object = None  # Tells apart models whose parameters have the same names.
    buckets: list[list[_Place]] = field(default_factory=list)

    def __repr__(self) -> str:
        """The ranks compare this text, to check that they have the same hook and layout."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name}, {len(self.buckets)} buckets so far"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # As in torch, a copy of a wrapper has no hook.

    @property
    def drifts_on_purpose(self) -> bool:
        """Whether the hook lets the replicas differ, as local SGD does."""
        from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

        return isinstance(self.state, PostLocalSGDState)

    @property
    def may_chain_collectives(self) -> bool:
        """Whether the hook's callbacks may start collectives. False for torch's simple hooks."""
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

        single = (hooks.allreduce_hook, hooks.fp16_compress_hook, hooks.bf16_compress_hook)
        return self.function not in single


class HookedReduction:
    """One sync through a hook. Every rank must create it, with the same mask `wanted`.

    The parameters in `wanted` that have no place in a bucket yet are given one.
    """

    def __init__(
        self,
        group: Group,
        hook: CommHook,
        inventory: Inventory,
        wanted: int,
        bucket_mb: float | None,
    ) -> None:
        self._group, self._hook, self._inventory = group, hook, inventory
        specs, numels = inventory.manifest.specs, inventory.manifest.numels
        self._positions = {
            _Place.of(hook.target, specs[i]): i for i in indices_in(wanted) if numels[i]
        }
        if new := self._positions.keys() - {place for row in hook.buckets for place in row}:
            self._add_buckets(map(self._positions.__getitem__, new), bucket_mb)

    def run(self, grads: list[Any], held: int, before: float, after: float) -> int:
        """Replaces the `held` gradients by the hook's results. Returns the buckets' bytes."""
        hook, rows = self._hook, []
        for index, places in enumerate(hook.buckets):
            if not self._positions.keys().isdisjoint(places):
                rows.append((index, places))
        # As in torch, a hook sees all buckets before any of its futures has to finish.
        pending, nbytes = [], 0
        for index, places in rows:
            with profiled("pack"):
                bucket = self._bucket(index, places, is_last=index == rows[-1][0])
                positions = [self._positions.get(place, -1) for place in places]
                own = {n: _as_real(grads[i]) for n, i in enumerate(positions) if _has(held, i)}
                if own:
                    views = bucket.gradients()
                    copy_each([views[n] for n in own], list(own.values()))
                # A hook divides by the number of ranks.
                if (factor := before * self._group.size) != 1:
                    bucket.buffer().mul_(factor)
            nbytes += bucket.buffer().nbytes
            with profiled("transfer"):
                pending.append((bucket, own, bucket.buffer().numel(), self._start(bucket)))
        while pending:
            self._finish(*pending.pop(0), after)
        return nbytes

    def _add_buckets(self, new: Iterable[int], bucket_mb: float | None) -> None:
        manifest, parameters = self._inventory.manifest, self._inventory.parameters
        sparse = ids_with_sparse_gradients(self._inventory)
        dense = [i for i in new if id(parameters[i]) not in sparse or _is_dense(parameters[i].grad)]
        # Like torch, fill buckets in reverse order of definition, which is roughly backward's. The
        # ranks may have defined their parameters in different orders, so the first rank's counts.
        mine = sorted(dense, key=manifest.positions.__getitem__, reverse=True)
        order = self._group.merge(mine, lambda orders: orders[0])
        capacity = (bucket_mb or DDP_BUCKET_MB) * 2**20
        filling: dict[tuple[Any, ...], tuple[list[_Place], int]] = {}
        for place in [_Place.of(self._hook.target, manifest.specs[i]) for i in order]:
            bucket, filled = filling.get((place.dtype, place.device), ([], 0))
            if not bucket or filled >= capacity:
                bucket, filled = [], 0
                self._hook.buckets.append(bucket)
            bucket.append(place)
            filled += math.prod(place.shape) * place.dtype.itemsize
            filling[place.dtype, place.device] = bucket, filled

    def _bucket(self, index: int, places: list[_Place], is_last: bool) -> GradBucket:
        known = {
            p: self._inventory.parameters[self._positions[p]]
            for p in places
            if p in self._positions
        }
        zero = next(iter(known.values())).new_zeros((), dtype=places[0].dtype)
        parameters = [known[p] if p in known else zero.expand(p.shape) for p in places]
        buffer = zero.new_zeros(sum(math.prod(place.shape) for place in places))
        return GradBucket(index, _as_real(buffer).view(-1), parameters, is_last)

    def _start(self, bucket: GradBucket) -> Any:
        """Calls the hook, and returns its future."""
        device = bucket.buffer().device
        may_chain = self._group.backend_for(device) == "gloo" and self._hook.may_chain_collectives
        begun = collectives_begun(device.type) if may_chain else 0
        future = self._hook.function(self._hook.state, bucket)
        if not hasattr(future, "add_done_callback"):
            raise TypeError(
                f"the communication hook returned {type(future).__name__}. It must return a "
                "torch.futures.Future of the bucket's reduced buffer."
            )
        # Gloo runs callbacks in its own two threads. If those of several buckets began collectives,
        # the ranks could order them differently, or run out of threads. So wait for each bucket,
        # unless the hook may complete this future only at a later bucket. That takes a future that
        # the hook has made itself, and only such a one is a `torch.futures.Future`.
        may_be_held_back = isinstance(future, torch.futures.Future)
        if may_chain and not may_be_held_back and collectives_begun(device.type) != begun:
            self._result_of(future)
        return future

    def _finish(
        self, bucket: GradBucket, own: dict[int, Tensor], numel: int, future: Any, after: float
    ) -> None:
        with profiled("wait"):
            result = self._result_of(future)
        if not isinstance(result, Tensor) or result.numel() < numel:
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise TypeError(
                f"the communication hook's future holds {got}. It must hold one tensor like "
                f"bucket.buffer(), of {numel} elements."
            )
        if len(own) < len(bucket.parameters()):
            _recover_from_zeros(self._hook.state, bucket.index())
        if own:
            bucket.set_buffer(result.contiguous().view(-1))
            views = bucket.gradients()
            copy_each(list(own.values()), [views[n] for n in own])
            if after != 1:
                multiply_each(list(own.values()), after)

    def _result_of(self, future: Any) -> Any:
        link = self._group.link
        return link.wait_for_hook(future) if link else future.wait()


def _has(mask: int, position: int) -> bool:
    return position >= 0 and bool(mask >> position & 1)


def _is_dense(grad: Tensor | None) -> bool:
    return grad is not None and grad.layout is torch.strided


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _recover_from_zeros(state: object, bucket_index: int) -> None:
    """Repairs PowerSGD's state after it was given zeros for a missing gradient.

    PowerSGD normalizes the factors of each gradient, and starts from them in the next step. Those
    of a zero matrix become NaN or zero, and so would all later gradients of that parameter.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    if not isinstance(state, PowerSGDState):
        return
    if (error := state.error_dict.get(bucket_index)) is not None:
        error.nan_to_num_(0.0, 0.0, 0.0)
    if (factors := state.q_memory_dict.get(bucket_index)) is not None:
        generator = torch.Generator().manual_seed(0)  # The ranks' factors must stay equal.
        fresh = torch.randn(factors.shape, generator=generator, device="cpu").to(factors)
        factors.copy_(factors.where(factors.isfinite() & (factors != 0), fresh))
