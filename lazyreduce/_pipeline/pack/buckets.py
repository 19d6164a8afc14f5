"""Carries out transfers: packs, hands to a transport, unpacks. A few are in flight at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._torch import copy_each, multiply_each, profiled
from ..collect.layouts import is_dense
from ..plan import Transfer
from ..state import GroupState

_IN_FLIGHT = 4


class BucketRunner:
    """Moves tensors that exist on every rank, in place. All ranks make one together."""

    def __init__(
        self,
        session: GroupState,
        device_types: Iterable[str],
        transport: str,
        same_strides: bool = False,
    ) -> None:
        self.rank, self.same_strides = session.group.rank, same_strides
        self.transports = session.transports.choose(device_types, transport)
        self.staging = session.staging

    def move(
        self,
        transfers: Sequence[Transfer],
        tensors: Sequence[Any],
        before: float = 1.0,
        after: float = 1.0,
    ) -> None:
        """`before` scales what this rank sends, and `after` what it receives."""
        self.staging.expect(len(tensors))
        run = _Run(self, tensors, before, after)
        pending: deque[Callable[[], None]] = deque()
        started = 0
        for transfer in transfers:
            if len(pending) == _IN_FLIGHT:
                pending.popleft()()
            if finish := run.start(transfer, slot=started % _IN_FLIGHT):
                pending.append(finish)
                started += 1
        while pending:
            pending.popleft()()


@dataclass
class _Run:
    runner: BucketRunner
    tensors: Sequence[Any]
    before: float
    after: float
    # Row-major copies of large tensors that cannot be sliced where they lie.
    copies: dict[int, Tensor] = field(default_factory=dict)

    def start(self, transfer: Transfer, slot: int) -> Callable[[], None] | None:
        """Returns what is left to do, if the transport has not finished yet."""
        with profiled("pack"):
            pieces = self._pieces(transfer)
            flat, views = self._pack(transfer, slot, pieces)
        with profiled("transfer"):
            real = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
            transport = self.runner.transports[flat.device.type]
            wait = transport.start(real, transfer.lane.route, self.before)

        def finish() -> None:
            if wait is not None:
                with profiled("wait"):
                    wait()
            with profiled("unpack"):
                self._unpack(transfer, pieces, flat, views)

        if wait is not None:
            return finish
        finish()
        return None

    def _pieces(self, transfer: Transfer) -> list[Tensor]:
        if transfer.start is None:
            return [self.tensors[item] for item in transfer.items]
        (item,) = transfer.items
        tensor = self.copies.get(item, self.tensors[item])
        if not tensor.is_contiguous() and not (self.runner.same_strides and is_dense(tensor)):
            tensor = self.copies[item] = tensor.contiguous()
        offset = tensor.storage_offset() + transfer.start
        return [tensor.as_strided((transfer.numel,), (1,), offset)]

    def _pack(
        self, transfer: Transfer, slot: int, pieces: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """There are no views if the data travels from where it lies."""
        lane, runner = transfer.lane, self.runner
        if transfer.start is not None and lane.wire_dtype == lane.dtype:
            return pieces[0], []
        flat, views = runner.staging.bucket(transfer, slot, pieces, runner.same_strides)
        if lane.route.starts_at(runner.rank):
            copy_each(views, pieces)
        return flat, views

    def _unpack(
        self, transfer: Transfer, pieces: list[Tensor], flat: Tensor, views: list[Tensor]
    ) -> None:
        lane, rank, item = transfer.lane, self.runner.rank, transfer.items[0]
        converted = lane.wire_dtype != lane.dtype
        has_result = lane.route.source == rank and self.before == self.after == 1 and not converted
        changed = lane.route.ends_at(rank) and not has_result
        if changed:
            # The last factor may be above 1, so it goes where there is more room.
            on_wire = not converted or lane.wire_dtype.itemsize > lane.dtype.itemsize
            if self.after != 1 and on_wire:
                flat.mul_(self.after)
            if views:
                copy_each(pieces, views)
            if self.after != 1 and not on_wire:
                multiply_each(pieces, self.after)
        copy = self.copies.get(item)
        if copy is not None and (transfer.start or 0) + transfer.numel == copy.numel():
            del self.copies[item]
            if changed:
                self.tensors[item].copy_(copy)
