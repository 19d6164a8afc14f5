"""What this rank expects of the next backward, from the last few. Only time depends on it."""

from collections import Counter

from .records import mask_at

_STEADY_STEPS = 2
_MOST_TARGETS = 16


class Forecast:
    def __init__(self) -> None:
        self.order: list[int] = []  # Positions in the manifest, by their last write.
        self.writes: Counter[int] = Counter()
        self.last_sync = 0  # Its number among the group's overlapped syncs.
        self._streaks: dict[int, int] = {}

    def steady(self) -> int:
        return mask_at(i for i, streak in self._streaks.items() if streak >= _STEADY_STEPS)

    def learn(self, writes: list[int], unfit: set[int]) -> None:
        """`writes` has a position for each time that backward wrote a gradient."""
        self.order, self.writes = list(dict.fromkeys(reversed(writes)))[::-1], Counter(writes)
        self._streaks = {i: self._streaks.get(i, 0) + 1 for i in self.order if i not in unfit}


class Forecasts:
    def __init__(self) -> None:
        self._by_target: dict[int, Forecast] = {}
        self._syncs = 0

    def note_sync(self, forecast: Forecast) -> None:
        """On all ranks together."""
        forecast.last_sync = self._syncs = self._syncs + 1

    def of(self, keys: list[int]) -> Forecast:
        target = hash(tuple(keys))
        forecast = self._by_target[target] = self._by_target.pop(target, Forecast())
        if len(self._by_target) > _MOST_TARGETS:
            del self._by_target[next(iter(self._by_target))]
        return forecast
