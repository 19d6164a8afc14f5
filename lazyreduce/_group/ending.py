"""Keeps a rank from aborting NCCL while the other ranks still need its data.

An idle stream does not mean that all was delivered. Between hosts, a thread of NCCL's goes on
sending after the kernel has ended, and an abort drops the rest. So each rank says in the store
when its own work has ended, and aborts only once all have said so.
"""

import time
from collections.abc import Callable

from .heartbeat import Heartbeat

# How long a rank waits for slower ranks, which may be doing anything, such as saving a model.
WAIT_SECONDS = 60.0
# How long it still gives its data once a rank, or the store, has gone.
LINGER_SECONDS = 5.0


class Ending:
    """`prefix` is a part of the store that no earlier group has used."""

    def __init__(self, heartbeat: Heartbeat, prefix: str, rank: int, size: int) -> None:
        self._heartbeat, self._prefix, self._rank, self._size = heartbeat, prefix, rank, size
        self.is_announced = False

    def announce(self) -> None:
        """Says that this rank's device has finished, and that it makes no further call."""
        self.is_announced = True
        self._heartbeat.replace(f"{self._prefix}/first-ended", "", str(self._rank))
        self._count("ended", 1)

    def first_ended(self) -> list[int]:
        """The group rank that announced its end first, if any has. A call waits for it in vain."""
        rank = self._heartbeat.read(f"{self._prefix}/first-ended")
        return [int(rank)] if rank else []

    def wait_for_others(self, has_lost_a_rank: Callable[[], bool], may_host_store: bool) -> None:
        """Returns when all ranks have announced their end, or one has given up, or time is up."""
        all_ended = self._reaches("ended", self._size, WAIT_SECONDS, has_lost_a_rank)
        if not may_host_store:
            self._count("left", 1)
        elif all_ended:  # torch would log a stack trace on each rank that still asks the store.
            self._reaches("left", self._size - 1, LINGER_SECONDS, has_lost_a_rank)

    def _count(self, name: str, amount: int) -> int | None:
        return self._heartbeat.add(f"{self._prefix}/{name}", amount)

    def _reaches(
        self, name: str, total: int, seconds: float, has_lost_a_rank: Callable[[], bool]
    ) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.005
        while (count := self._count(name, 0)) != total:
            if count is None or has_lost_a_rank():
                deadline = min(deadline, time.monotonic() + LINGER_SECONDS)
            if time.monotonic() >= deadline or self._heartbeat.announced():
                return False
            time.sleep(pause)
            pause = min(2 * pause, self._heartbeat.roll_call_seconds / 2)
        return True
