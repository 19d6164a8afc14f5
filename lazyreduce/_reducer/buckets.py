"""Carries out transfers: packs a bucket, hands it to a transport, and unpacks it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._comm.communicator import FINISHED, Transport
from .._comm.group import Group
from .._torch import copy_each, multiply_each, profiled
from .gradients import is_dense
from .packing import Packing
from .plan import Transfer


class Staging:
    """The memory in which buckets are packed: a block for each transfer that can be in flight.

    The views of a block are cached too, since making them takes longer than a small copy.
    """

    def __init__(self) -> None:
        self._blocks: dict[tuple[torch.device, int], tuple[Tensor, Any]] = {}
        self._buckets: dict[tuple[Any, ...], tuple[Packing, Tensor, list[Tensor]]] = {}
        self._views = self._most_views = 0

    def expect(self, tensors: int) -> None:
        """Lets the cache of views grow in proportion to the most tensors that one move has had."""
        self._most_views = max(self._most_views, 4 * tensors)

    def bucket(
        self, transfer: Transfer, slot: int, pieces: list[Tensor], keep_strides: bool, layout: Any
    ) -> tuple[Packing, Tensor, list[Tensor]]:
        """Returns the pieces' packing, a flat tensor in the dtype of the wire, and its views.

        `layout` is None, or a key that determines the pieces' shapes and strides, such as their
        manifest. That saves reading them.
        """
        device, dtype = pieces[0].device, transfer.key.wire_dtype
        nbytes = transfer.numel * dtype.itemsize
        block = self._block(device, slot, nbytes)
        layout = layout or tuple([(piece.shape, piece.stride()) for piece in pieces])
        key = (device, slot, transfer, keep_strides, layout)
        if (bucket := self._buckets.get(key)) is None:
            if self._views > self._most_views:
                self._forget_views()
            packing = Packing([piece.shape for piece in pieces], pieces if keep_strides else ())
            flat = block[:nbytes].view(dtype)
            bucket = self._buckets[key] = packing, flat, packing.views(flat)
            self._views += len(pieces)
        return bucket

    def _block(self, device: torch.device, slot: int, nbytes: int) -> Tensor:
        # A block is not reused on another stream, which might overwrite what is still being read.
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        block, owner = self._blocks.get((device, slot), (None, None))
        if block is None or len(block) < nbytes or owner != stream:
            self._forget_views()
            block = torch.empty(nbytes, dtype=torch.uint8, device=device)
            self._blocks[device, slot] = block, stream
        return block

    def _forget_views(self) -> None:
        self._buckets.clear()
        self._views = 0


# Gloo works on several transfers at once. NCCL takes them in turn, so one more hides the packing.
_IN_FLIGHT_ON_CPU, _IN_FLIGHT_ON_ACCELERATOR = 4, 2


class BucketRunner:
    """Moves tensors that exist on every rank, in place. All ranks make one together."""

    def __init__(
        self,
        group: Group,
        transports: dict[str, Transport],
        staging: Staging,
        bucket_mb: float | None,
        same_strides: bool,
    ) -> None:
        self.group, self.transports, self.staging = group, transports, staging
        self.bucket_mb, self.same_strides = bucket_mb, same_strides
        is_cpu = all(kind == "cpu" for kind in transports)
        self._in_flight = _IN_FLIGHT_ON_CPU if is_cpu else _IN_FLIGHT_ON_ACCELERATOR
        self._pending: deque[Callable[[], None]] = deque()
        self._started = 0

    def move(
        self,
        transfers: Iterable[Transfer],
        tensors: Sequence[Any],
        before: float = 1.0,
        after: float = 1.0,
        layout: Any = None,
        finish: bool = True,
    ) -> None:
        """Carries out the transfers on `tensors`, in place. Every rank must call this.

        `before` scales what this rank sends, and `after` what it receives.

        With `finish=False`, the last transfers stay in flight, and the next `move` finishes them.
        """
        self.staging.expect(len(tensors))
        move, pending = _Move(self, tensors, before, after, layout), self._pending
        for transfer in transfers:
            if len(pending) == self._in_flight:
                pending.popleft()()
            if finish_transfer := move.start(transfer, slot=self._started % self._in_flight):
                pending.append(finish_transfer)
                self._started += 1
        while pending and finish:
            pending.popleft()()


@dataclass
class _Move:
    """The tensors and the factors of one `BucketRunner.move`."""

    runner: BucketRunner
    tensors: Sequence[Any]
    before: float
    after: float
    layout: Any  # As in `Staging.bucket`.
    # Row-major copies of large tensors that cannot be sliced where they lie.
    copies: dict[int, Tensor] = field(default_factory=dict)

    def start(self, transfer: Transfer, slot: int) -> Callable[[], None] | None:
        """Returns a function that waits and unpacks, or None if the transfer has finished."""
        with profiled("pack"):
            pieces = self._pieces(transfer)
            flat, views = self._pack(transfer, slot, pieces)
        with profiled("transfer"):
            real = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
            transport = self.runner.transports[flat.device.type]
            work = transport.start(real, transfer.key.route, self.before)

        def finish() -> None:
            if work is not FINISHED:
                with profiled("wait"):
                    work.wait()
            with profiled("unpack"):
                self._unpack(transfer, pieces, flat, views)

        if work is not FINISHED:
            return finish
        finish()
        return None

    def _pieces(self, transfer: Transfer) -> list[Tensor]:
        """Returns what the transfer carries: whole tensors, or one slice of a large one."""
        if transfer.start is None:
            return [self.tensors[position] for position in transfer.positions]
        (position,) = transfer.positions
        tensor = self.copies.get(position, self.tensors[position])
        if not tensor.is_contiguous() and not (self.runner.same_strides and is_dense(tensor)):
            tensor = self.copies[position] = tensor.contiguous()
        offset = tensor.storage_offset() + transfer.start
        return [tensor.as_strided((transfer.numel,), (1,), offset)]

    def _pack(
        self, transfer: Transfer, slot: int, pieces: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the flat tensor to send, and each piece's view of it; none if sent in place."""
        key, runner = transfer.key, self.runner
        if transfer.start is not None and key.wire_dtype == key.dtype:
            return pieces[0], []
        packing, flat, views = runner.staging.bucket(
            transfer, slot, pieces, runner.same_strides, self.layout
        )
        if key.route.starts_at(runner.group.rank):
            packing.pack(flat, views, pieces)
        return flat, views

    def _unpack(
        self, transfer: Transfer, pieces: list[Tensor], flat: Tensor, views: list[Tensor]
    ) -> None:
        key, rank, position = transfer.key, self.runner.group.rank, transfer.positions[0]
        converted = key.wire_dtype != key.dtype
        has_result = key.route.source == rank and self.before == self.after == 1 and not converted
        changed = key.route.ends_at(rank) and not has_result
        if changed:
            # `after` may be above 1, so apply it in the wider dtype, where it cannot overflow.
            on_wire = not converted or key.wire_dtype.itemsize > key.dtype.itemsize
            if self.after != 1 and on_wire:
                flat.mul_(self.after)
            if views:
                copy_each(pieces, views)
            if self.after != 1 and not on_wire:
                multiply_each(pieces, self.after)
        copy = self.copies.get(position)
        if copy is not None and (transfer.start or 0) + transfer.numel == copy.numel():
            del self.copies[position]
            if changed:
                self.tensors[position].copy_(copy)
