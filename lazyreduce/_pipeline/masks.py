"""Sets of a manifest's tensors, as the bits of an int: small to send, and quick to combine."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import compress
from operator import and_, or_

_TO_DIGITS = bytes.maketrans(b"\0\1", b"01")
_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


def mask_of(flags: Iterable[bool]) -> int:
    return int(bytes(flags).translate(_TO_DIGITS)[::-1] or b"0", 2)


def mask_at(indices: Iterable[int]) -> int:
    members = set(indices)
    return mask_of(map(members.__contains__, range(max(members, default=-1) + 1)))


def indices_in(mask: int) -> list[int]:
    if mask & (mask + 1) == 0:  # None, or all up to some point: the usual case.
        return list(range(mask.bit_length()))
    flags = bin(mask)[:1:-1].encode().translate(_TO_FLAGS)
    return list(compress(range(len(flags)), flags))


union: Callable[[Iterable[int]], int] = partial(reduce, or_)
intersection: Callable[[Iterable[int]], int] = partial(reduce, and_)
