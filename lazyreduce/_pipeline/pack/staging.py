"""The buckets' memory, and cached views of it: making a view costs more than a small copy."""

from typing import Any

import torch
from torch import Tensor

from ..._torch import unflatten
from ..collect.layouts import is_dense
from ..plan import Transfer


class Staging:
    """A block for each transfer that can be in flight, on each device."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[torch.device, int], tuple[Tensor, Any]] = {}
        self._buckets: dict[tuple[Any, ...], tuple[Tensor, list[Tensor]]] = {}
        self._views = self._most_views = 0
        self._side_streams: dict[Any, torch.Stream] = {}

    def side_stream(self, device: Any) -> torch.Stream:
        """The same each time, since a block stays with its stream."""
        if device not in self._side_streams:
            self._side_streams[device] = torch.Stream(device)
        return self._side_streams[device]

    def expect(self, tensors: int) -> None:
        """Bounds the cache by the size of the largest model, however the plans change."""
        self._most_views = max(self._most_views, 4 * tensors)

    def bucket(
        self, transfer: Transfer, slot: int, pieces: list[Tensor], keep_strides: bool, layout: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """A flat tensor in the dtype of the wire, and a view of it for each piece.

        A `layout` that fixes the pieces' shapes and strides spares us reading them.
        """
        device, dtype = pieces[0].device, transfer.key.wire_dtype
        nbytes = transfer.numel * dtype.itemsize
        block = self._block(device, slot, nbytes)
        layout = layout or tuple([(piece.shape, piece.stride()) for piece in pieces])
        key = (device, slot, transfer, keep_strides, layout)
        if (bucket := self._buckets.get(key)) is None:
            if self._views > self._most_views:
                self._forget_views()
            flat = block[:nbytes].view(dtype)
            views = list(unflatten(flat, pieces))
            for i, piece in enumerate(pieces if keep_strides else ()):
                # With equal strides, one kernel copies a whole bucket on an accelerator.
                if not piece.is_contiguous() and is_dense(piece):
                    views[i] = views[i].as_strided(piece.shape, piece.stride())
            bucket = self._buckets[key] = flat, views
            self._views += len(views)
        return bucket

    def _block(self, device: torch.device, slot: int, nbytes: int) -> Tensor:
        # Another stream might overwrite what the last one is still reading.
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
