"""Finds the accesses to device memory whose order a GPU would leave to chance.

Every kernel runs at once, so a race never changes a value here. Instead each stream has a vector
clock: for every stream, how many of its kernels are sure to come before this stream's next one.
Each storage remembers who has used it, and an access must come after those that it conflicts with.

As in CUDA's caching allocator, freed memory goes straight back to the stream that allocated it,
unless `record_stream` holds it back. Any later storage of that stream may lie on it.
"""

import threading
from collections import defaultdict, deque
from typing import NamedTuple

from .meter import calling_line

lock = threading.RLock()
# A race is not raised where it is found, since the code under test might catch the error.
_found = {}
# A storage can die in any thread at any time, so it only leaves its remains here.
_dead = deque()
# For each stream's pool of freed memory, the last kernel of each other stream that has used it.
_pools = defaultdict(dict)


class Kernel(NamedTuple):
    stream: int
    tick: int
    description: str

    def is_before(self, clock):
        return self.tick <= clock.get(self.stream, 0)


def merged(first, second):
    """Returns the later of two clocks for each stream. A clock is never changed in place."""
    return first | {stream: tick for stream, tick in second.items() if tick > first.get(stream, 0)}


def new_kernel(stream, what):
    """The stream's clock must count the kernel already."""
    number = stream.stream_id
    return Kernel(number, stream.clock[number], f"{what} on stream {number} at {calling_line()}")


class Block:
    """The history of one storage's memory."""

    def __init__(self, stream, nbytes):
        self._owner = stream.stream_id
        self.recorded_streams = []
        self._last = {}  # By stream.
        self._accesses = defaultdict(dict)  # By stream, and then by (start, stop, is_write).
        with lock:
            _bury_the_dead()
            for kernel in _pools[self._owner].values():
                if not kernel.is_before(stream.clock):
                    description = (
                        f"{kernel.description}, which used this memory before it was freed"
                    )
                    self._note(kernel._replace(description=description), 0, nbytes, True)

    def access(self, kernel, clock, start, stop, is_write):
        """Checks and notes that a kernel reads or writes a range of bytes."""
        for stream, last in self._last.items():
            if last.is_before(clock):
                continue
            for (begin, end, was_write), earlier in self._accesses[stream].items():
                overlaps = max(start, begin) < min(stop, end)
                if overlaps and (is_write or was_write) and not earlier.is_before(clock):
                    _found[f"{kernel.description}\n  may run before {earlier.description}"] = None
        self._note(kernel, start, stop, is_write)

    def _note(self, kernel, *access):
        self._last[kernel.stream] = self._accesses[kernel.stream][access] = kernel

    def __del__(self, dead=_dead):
        dead.append((self._owner, self._last, [stream.clock for stream in self.recorded_streams]))


def _bury_the_dead():
    while _dead:
        owner, users, awaited = _dead.popleft()
        pool = _pools[owner]
        for stream, kernel in users.items():
            if stream != owner and not any(map(kernel.is_before, awaited)):
                pool[stream] = max(kernel, pool.get(stream, kernel))


def raise_if_found():
    """Fails on the races since the last call. The ranks call this after every test."""
    with lock:
        races = list(_found)
        _found.clear()
    if races:
        raise AssertionError("\n".join(["a race between streams:", *races[:5]]))
