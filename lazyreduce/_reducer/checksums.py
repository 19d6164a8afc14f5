"""Checksums of tensors, in full or of a sample, and which of them differ between the ranks."""

import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._comm.channel import to_bytes
from .._comm.group import Group
from .._errors import MismatchError, compose
from .._torch import inner_tensors, local
from . import explain
from .gradients import as_coo
from .manifest import digest_of
from .records import DIFFERENT, same

# How many values a spot check reads to see whether a tensor was overwritten. Fewer would be no
# faster, since picking them out takes time too.
SPOT_CHECK = 8192

_CHUNK = 1 << 19
_CHECKSUM_BYTES = 8
_HAS_ARITHMETIC = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checksum(tensor: Tensor, most: int | None = None) -> bytes:
    """Hashes each value and its position, but not strides, a NaN's bits or a zero's sign.

    With `most`, it reads only about that many values. It waits for the tensor's device.
    """
    digest = hashlib.sha256()
    for part in dense_parts(tensor):
        for chunk in _chunks(part) if most is None else sampled(part, most):
            chunk = as_real(chunk)
            if chunk.dtype in _HAS_ARITHMETIC:
                chunk = (chunk + 0.0).nan_to_num_(math.nan, math.inf, -math.inf)
            digest.update(to_bytes(chunk.contiguous().cpu()))
    return digest.digest()[:_CHECKSUM_BYTES]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.strided:
        return inner_tensors(local(tensor).detach())
    sparse = as_coo(tensor)
    return [sparse.indices(), sparse.values()]


def as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def sampled(tensor: Tensor, most: int, turn: int = 0) -> list[Tensor]:
    """Returns views of about `most` values from all over the tensor. `turn` picks the rows.

    The last row is always among them, since that is where an embedding table grows.
    """
    if tensor.numel() <= most:
        return [tensor]
    return [_thinned(tensor, most, turn), _thinned(tensor[-1], most, turn)]


def _thinned(tensor: Tensor, most: int, turn: int) -> Tensor:
    if tensor.numel() <= most:
        return tensor
    step = -(-tensor.numel() // most)
    if step > len(tensor):
        return _thinned(tensor[turn % len(tensor)], most, turn // len(tensor))
    return tensor[turn % step :: step]


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for rows in tensor.split(max(1, _CHUNK * len(tensor) // tensor.numel())):
            yield from _chunks(rows)


def differences(
    group: Group, names: Sequence[str], checksums: Sequence[bytes]
) -> tuple[list[int], list[str]]:
    """Returns the positions of the checksums that differ, and a table. Every rank must call it."""
    mine = b"".join(checksums)
    if group.merge(hashlib.sha256(mine).digest(), same) is not DIFFERENT:
        return [], []
    everyone = group.exchange(mine)

    def at(position: int, rows: list[bytes]) -> list[bytes]:
        return [row[position * _CHECKSUM_BYTES : (position + 1) * _CHECKSUM_BYTES] for row in rows]

    distinct = list(set(everyone))
    differing = {name: i for i, name in enumerate(names) if len(set(at(i, distinct))) > 1}
    table = explain.different_values(
        list(differing), group.ranks, lambda name: at(differing[name], everyone)
    )
    return list(differing.values()), table


def differences_by_name(group: Group, values: dict[str, Any]) -> list[str]:
    """Returns a table of the plain values that differ between ranks, or that some ranks lack."""
    if group.merge(digest_of(sorted(values.items())), same) is not DIFFERENT:
        return []
    everyone = group.exchange(values)
    names = dict.fromkeys(name for theirs in everyone for name in theirs)
    columns = {name: [theirs.get(name) for theirs in everyone] for name in names}
    differing = [name for name, column in columns.items() if same(column) is DIFFERENT]
    return explain.different_values(differing, group.ranks, columns.__getitem__)


def require_equal(
    group: Group, names: Sequence[str], checksums: Sequence[bytes], cure: str
) -> None:
    if table := differences(group, names, checksums)[1]:
        headline = "the ranks hold different values; no gradient was changed."
        raise MismatchError(compose(headline, table, cure))


_MOST_VALUES = 1 << 16  # Sampled from one tensor. A larger one gives other rows in each turn.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Sample:
    """One checksum of parts of some tensors, which is made without waiting for their device.

    Call `take` for each tensor, then `send_to_host`, and then `read` until it gives the checksum.
    """

    def __init__(self, turn: int, most_values: int = _MOST_VALUES) -> None:
        self._turn, self._most_values, self.is_sent = turn, most_values, False
        self._taken: dict[int, list[int | Tensor]] = {}  # By the tensor's id.
        self._checksums: list[int] = []
        self._on_host: list[Tensor] = []
        self._copies: list[torch.Event] = []

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._taken

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._taken.pop(id(tensor), None)

    def take(self, tensor: Tensor) -> None:
        is_plain = type(tensor) is nn.Parameter and tensor.layout is torch.strided
        parts = [tensor] if is_plain else dense_parts(tensor)
        views = [view for part in parts for view in sampled(part, self._most_values, self._turn)]
        self._taken[id(tensor)] = list(map(_checksum, views))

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
        """Returns the checksum, whatever the order of `take`s; or None until it is on the host."""
        if not self.is_sent or not all(copy.query() for copy in self._copies):
            return None
        from_devices = [value for sums in self._on_host for value in sums.tolist()]
        return hash(tuple(sorted(self._checksums + from_devices)))


def _checksum(part: Tensor) -> int | Tensor:
    if part.is_cpu:  # Avoid torch's operations: on a small model, even one slows the step.
        part = part if part.is_contiguous() else part.detach().contiguous()
        return zlib.adler32(to_bytes(part))
    # Integer sums of the bits wrap around, so they come out the same in any order.
    part = as_real(part.detach())
    return part.view(_INTEGERS[part.element_size()]).sum(dtype=_INTEGERS[part.element_size()])
