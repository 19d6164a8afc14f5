"""Carries out transfers: packs, hands to a transport, unpacks. A few are in flight at a time."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._comm.transport import Transport
from ._internals import copy_each, flatten, multiply_each, profiled, unflatten
from ._plan import Transfer

_IN_FLIGHT = 4


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


@dataclass(frozen=True)
class Mover:
    """Moves tensors that exist on every rank, in place."""

    rank: int
    transports: Mapping[str, Transport]  # By device type.
    same_strides: bool = False

    def move(
        self,
        transfers: Sequence[Transfer],
        tensors: Sequence[Any],
        before: float = 1.0,
        after: float = 1.0,
    ) -> None:
        """`before` scales what this rank sends, and `after` what it receives."""
        shipment = _Shipment(self, tensors, before, after)
        pending: deque[Callable[[], None]] = deque()
        for transfer in transfers:
            if len(pending) == _IN_FLIGHT:
                pending.popleft()()
            if finish := shipment.start(transfer):
                pending.append(finish)
        while pending:
            pending.popleft()()


@dataclass
class _Shipment:
    mover: Mover
    tensors: Sequence[Any]
    before: float
    after: float
    # Row-major copies of large tensors that cannot be sliced where they lie.
    copies: dict[int, Tensor] = field(default_factory=dict)

    def start(self, transfer: Transfer) -> Callable[[], None] | None:
        """Returns what is left to do, if the transport has not finished yet."""
        with profiled("pack"):
            pieces = self._pieces(transfer)
            flat = self._pack(transfer, pieces)
        with profiled("transfer"):
            real = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
            transport = self.mover.transports[flat.device.type]
            wait = transport.start(real, transfer.lane.route, self.before)

        def finish() -> None:
            if wait is not None:
                with profiled("wait"):
                    wait()
            with profiled("unpack"):
                self._unpack(transfer, pieces, flat)

        if wait is not None:
            return finish
        finish()
        return None

    def _pieces(self, transfer: Transfer) -> list[Tensor]:
        if transfer.start is None:
            return [self.tensors[item] for item in transfer.items]
        (item,) = transfer.items
        tensor = self.copies.get(item, self.tensors[item])
        if not tensor.is_contiguous() and not (self.mover.same_strides and is_dense(tensor)):
            tensor = self.copies[item] = tensor.contiguous()
        offset = tensor.storage_offset() + transfer.start
        return [tensor.as_strided((transfer.numel,), (1,), offset)]

    def _pack(self, transfer: Transfer, pieces: list[Tensor]) -> Tensor:
        lane = transfer.lane
        if len(pieces) == 1 and pieces[0].is_contiguous() and lane.wire_dtype == lane.dtype:
            return pieces[0].as_strided((transfer.numel,), (1,))
        if not lane.route.starts_at(self.mover.rank):
            return torch.empty(transfer.numel, dtype=lane.wire_dtype, device=pieces[0].device)
        flat: Tensor = flatten(pieces)
        return flat.to(lane.wire_dtype)

    def _unpack(self, transfer: Transfer, pieces: list[Tensor], flat: Tensor) -> None:
        lane, item = transfer.lane, transfer.items[0]
        unscaled = self.before == self.after == 1 and lane.wire_dtype == lane.dtype
        changed = lane.route.ends_at(self.mover.rank) and not (
            unscaled and lane.route.source == self.mover.rank
        )
        if changed:
            # The last factor may be above 1, so it goes where there is more room.
            on_wire = (
                lane.wire_dtype == lane.dtype or lane.wire_dtype.itemsize > lane.dtype.itemsize
            )
            if self.after != 1 and on_wire:
                flat.mul_(self.after)
            if flat.data_ptr() != pieces[0].data_ptr():
                copy_each(pieces, unflatten(flat, pieces))
            if self.after != 1 and not on_wire:
                multiply_each(pieces, self.after)
        if (
            item in self.copies
            and (transfer.start or 0) + transfer.numel == self.copies[item].numel()
        ):
            copy = self.copies.pop(item)
            if changed:
                self.tensors[item].copy_(copy)
