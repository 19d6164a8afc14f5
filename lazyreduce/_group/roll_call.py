"""Names the ranks that are absent, by reading all heartbeats twice."""

import time
from collections.abc import Callable

from .._errors import abridge, name_ranks, ranks_by_value
from . import tree
from .failure import Failure
from .heartbeat import SILENT_STORE, WAITING, Heartbeat, with_token, without_token

_KEY = "roll-call"
_CALLING = "calling"
_SILENT = "no sign: busy, stopped, cut off, or in a barrier or collective of your own"


class RollCall:
    """`done` is the wait that goes on meanwhile. It blocks for a tick."""

    def __init__(
        self, heartbeat: Heartbeat, rank: int, ranks: list[int], done: Callable[[], bool]
    ) -> None:
        self._heartbeat, self._rank, self._ranks, self._done = heartbeat, rank, ranks, done

    def run(self) -> Failure | None:
        """A line for each kind of absence, and the silent ranks; or None if the wait has ended."""
        return self._share() if tree.is_large(len(self._ranks)) else self._call()

    def _share(self) -> Failure | None:
        """One rank at a time calls for all, or the store's load would grow with their square."""
        heartbeat, seconds = self._heartbeat, self._heartbeat.roll_call_seconds
        seen = heartbeat.read(_KEY)
        if seen is not None and not seen.endswith(_CALLING):
            take_over_at = 0.0
        else:
            take_over_at = time.monotonic() + 3 * seconds
        while seen is not None:
            if time.monotonic() >= take_over_at:
                claim = with_token(_CALLING)
                now = heartbeat.replace(_KEY, seen, claim)
                if now == claim:
                    return self._call_for_all(claim)
            elif self._ends_within(seconds / 4):
                return None
            else:
                now = heartbeat.read(_KEY)
            if now != seen:
                if now and not now.endswith(_CALLING):
                    return Failure.decode(without_token(now))
                seen, take_over_at = now, time.monotonic() + 3 * seconds if now else 0.0
        return Failure(SILENT_STORE)

    def _call_for_all(self, claim: str) -> Failure | None:
        absent = self._call()
        self._heartbeat.replace(_KEY, claim, with_token(absent.encode()) if absent else "")
        return absent

    def _call(self) -> Failure | None:
        before = self._heartbeat.statuses()
        if self._ends_within(self._heartbeat.roll_call_seconds):
            return None
        after = self._heartbeat.statuses()
        if before is None or after is None:
            return Failure(SILENT_STORE)
        doing = [
            (without_token(new) or _SILENT) if new != old else _SILENT
            for old, new in zip(before, after)
        ]
        doing[self._rank] = WAITING
        grouped = ranks_by_value(self._ranks, doing)
        del grouped[WAITING]
        lines = abridge([f"{name_ranks(ranks)}: {what}" for what, ranks in grouped.items()])
        text = "\n".join(lines) or "every rank has arrived, but no data moves: check the network"
        return Failure(text, tuple(sorted(grouped.get(_SILENT, ()))))

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._done():
                return True
        return False
