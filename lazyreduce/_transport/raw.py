"""A tensor's memory as bytes, which torch offers only through NumPy."""

import ctypes

from torch import Tensor


def to_bytes(contiguous: Tensor) -> bytes:
    """The tensor must be on the CPU."""
    start, nbytes, step = contiguous.data_ptr(), contiguous.nbytes, 1 << 30  # It takes a C int.
    pieces = range(0, nbytes, step)
    return b"".join([ctypes.string_at(start + at, min(step, nbytes - at)) for at in pieces])
