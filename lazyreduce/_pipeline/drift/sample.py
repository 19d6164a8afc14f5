"""Checksums of a few weights, taken on their device and read later, so that no host waits."""

import zlib

import torch
from torch import Tensor, nn

from ..._comm.channel import to_bytes
from ..agree.checksums import as_real, dense_parts, sampled

_MOST_VALUES = 1 << 16  # Of one tensor. Each sample of a larger one has other rows.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Sample:
    def __init__(self, turn: int, most_values: int = _MOST_VALUES) -> None:
        self._turn, self._most_values, self.is_sent = turn, most_values, False
        self._taken: dict[int, list[int | Tensor]] = {}  # By the tensor's id.
        self._checksums: list[int] = []
        self._on_host: list[Tensor] = []
        self._copies: list[torch.Event] = []

    def has(self, weight: Tensor) -> bool:
        return id(weight) in self._taken

    def forget(self, weights: list[Tensor]) -> None:
        for weight in weights:
            self._taken.pop(id(weight), None)

    def take(self, weight: Tensor) -> None:
        is_plain = type(weight) is nn.Parameter and weight.layout is torch.strided
        parts = [weight] if is_plain else dense_parts(weight)
        views = [view for part in parts for view in sampled(part, self._most_values, self._turn)]
        self._taken[id(weight)] = list(map(_checksum, views))

    def send_to_host(self) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for checksums in self._taken.values():
            for value in checksums:
                if isinstance(value, int):
                    self._checksums.append(value)
                else:
                    alike.setdefault((value.device, value.dtype), []).append(value)
        for (device, _), values in alike.items():
            self._on_host.append(torch.stack(values).to("cpu", non_blocking=True))
            self._copies.append(torch.accelerator.current_stream(device).record_event())
        self._taken, self.is_sent = {}, True

    def read(self) -> int | None:
        """A checksum that depends on no order, or None until every device has sent its part."""
        if not self.is_sent or not all(copy.query() for copy in self._copies):
            return None
        from_devices = [value for sums in self._on_host for value in sums.tolist()]
        return hash(tuple(sorted(self._checksums + from_devices)))


def _checksum(part: Tensor) -> int | Tensor:
    if part.is_cpu:  # On a small model, even one of torch's operations would show in the step.
        part = part if part.is_contiguous() else part.detach().contiguous()
        return zlib.adler32(to_bytes(part))
    # Integer sums of the bits wrap around, so they come out the same in any order.
    part = as_real(part.detach())
    return part.view(_INTEGERS[part.element_size()]).sum(dtype=_INTEGERS[part.element_size()])
