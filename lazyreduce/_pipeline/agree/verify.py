"""Checks that tensors have the same values on all ranks."""

import hashlib
import math
import weakref
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..._errors import MismatchError, compose
from ..._group.channel import to_bytes
from ..._group.group import Group
from ..._torch import inner_tensors, profiled
from ..collect.inventory import Inventory
from ..collect.layouts import as_coo
from ..masks import indices_in, mask_of, union
from . import explain

_CHUNK = 1 << 19
_CHECKSUM_BYTES = 8
_HAS_ARITHMETIC = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checksum(tensor: Tensor) -> bytes:
    """Depends on each value and its position, not on strides, a NaN's bits or a zero's sign."""
    parts = inner_tensors(tensor.detach())
    if tensor.layout is not torch.strided:
        sparse = as_coo(tensor)
        parts = [sparse.indices(), sparse.values()]
    digest = hashlib.sha256()
    for part in parts:
        for chunk in _chunks(part):
            chunk = chunk.resolve_conj().resolve_neg()
            chunk = torch.view_as_real(chunk) if chunk.is_complex() else chunk
            if chunk.dtype in _HAS_ARITHMETIC:
                chunk = (chunk + 0.0).nan_to_num_(math.nan, math.inf, -math.inf)
            digest.update(to_bytes(chunk.contiguous().cpu()))
    return digest.digest()[:_CHECKSUM_BYTES]


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for rows in tensor.split(max(1, _CHUNK * len(tensor) // tensor.numel())):
            yield from _chunks(rows)


def compare_values(group: Group, names: list[str], tensors: list[Tensor], cure: str) -> None:
    """Raises MismatchError on every rank unless the tensors are equal on all."""
    if group.size == 1:
        return
    with profiled("verify"):
        mine = b"".join(map(checksum, tensors))
        totals = group.exchange(hashlib.sha256(mine).digest())
        if len(set(totals)) == 1:
            return
        everyone = group.exchange(mine)

    def checksums(index: int, of: list[bytes]) -> list[bytes]:
        return [row[index * _CHECKSUM_BYTES : (index + 1) * _CHECKSUM_BYTES] for row in of]

    distinct = list(set(everyone))
    differing = {name: i for i, name in enumerate(names) if len(set(checksums(i, distinct))) > 1}
    lines = explain.different_values(
        list(differing), group.ranks, lambda name: checksums(differing[name], everyone)
    )
    headline = "the ranks hold different values; no gradient was changed."
    raise MismatchError(compose(headline, lines, cure))


class Verified:
    """The parameters whose values a group has compared, each under a number that the ranks share.

    The numbers also tell apart two models of one architecture.
    """

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._shapes: dict[int, torch.Size] = {}
        self._watchers: dict[int, weakref.ref[Tensor]] = {}
        self._count = 0

    def notice(self, inventory: Inventory) -> tuple[int, int]:
        """Which parameters are new here; or, if none is, a fingerprint of them all."""
        ids, shapes = list(map(id, inventory.parameters)), inventory.manifest.shapes
        known = list(map(self._shapes.get, ids))
        if known == shapes:
            return 0, hash(tuple(map(self._numbers.__getitem__, ids)))
        return mask_of(old != shape for old, shape in zip(known, shapes)), 0

    def check(self, group: Group, inventory: Inventory, notices: set[tuple[int, int]]) -> bool:
        """Compares what any rank's notice calls for. Returns whether there was anything."""
        new = indices_in(union(mask for mask, _ in notices))
        if not new and len(notices) == 1:
            return False
        cure = (
            "Call lazyreduce.broadcast(model) on every rank after creating or loading parameters, "
            "or keep these local with exclude=."
        )
        if not new:
            new = list(range(len(inventory.parameters)))
            cure = "The ranks passed different models of one shape. Sync them in the same order."
        parameters = [inventory.parameters[i] for i in new]
        compare_values(group, [inventory.manifest.specs[i].name for i in new], parameters, cure)
        for parameter in parameters:
            self._remember(parameter)
        return True

    def _remember(self, parameter: Tensor) -> None:
        identity = id(parameter)
        self._count += 1
        self._numbers[identity], self._shapes[identity] = self._count, parameter.shape
        self._watchers[identity] = weakref.ref(parameter, partial(self._forget, identity))

    def _forget(self, identity: int, _: object) -> None:
        del self._numbers[identity], self._shapes[identity], self._watchers[identity]
