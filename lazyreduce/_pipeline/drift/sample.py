"""Checksums of a few weights, taken on their device and read later, so that no host waits."""

import zlib

import torch
from torch import Tensor

from ..._group.channel import to_bytes
from ..agree.checksums import as_real, dense_parts, thinned

_MOST_VALUES = 1 << 16  # Of one tensor. Each sample of a larger one has other rows.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Sample:
    def __init__(self, turn: int) -> None:
        self._turn = turn
        self.sums: dict[int, list[Tensor]] = {}  # By the tensor's position in the manifest.
        self._on_host: list[Tensor] = []
        self._copies: list[torch.Event] = []

    def take(self, position: int, weight: Tensor) -> None:
        # Integer sums of the bits wrap around, so they come out the same in any order.
        parts = [as_real(thinned(part, _MOST_VALUES, self._turn)) for part in dense_parts(weight)]
        bits = [part.view(_INTEGERS[part.element_size()]) for part in parts]
        self.sums[position] = [part.sum(dtype=part.dtype) for part in bits]

    def send_to_host(self) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for position in sorted(self.sums):
            for total in self.sums[position]:
                alike.setdefault((total.device, total.dtype), []).append(total)
        for (device, _), totals in alike.items():
            self._on_host.append(torch.stack(totals).to("cpu", non_blocking=True))
            if device.type != "cpu":
                self._copies.append(torch.accelerator.current_stream(device).record_event())
        self.sums.clear()

    def read(self) -> int | None:
        """None if a device has not got there yet."""
        if not all(copy.query() for copy in self._copies):
            return None
        return zlib.crc32(b"".join(map(to_bytes, self._on_host)))
