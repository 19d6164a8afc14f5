"""What `sync` returns, and the latest for each parameter."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from .._errors import abridge
from .collect.inventory import Inventory
from .collect.manifest import Manifest
from .identity import TensorTable, keys_of
from .masks import indices_in


class Report:
    """What one `sync` did. It is equal on all ranks, and keeps no tensor alive.

    Attributes:
        reduced: The names of the parameters that had a gradient on some rank.
        unused: The names of the trainable parameters that had none on any rank.
        payload_bytes: The gradient bytes put into the reduction, in the dtype of the wire.
        total_weight: The sum of the ranks' weights.
    """

    __module__ = "lazyreduce"

    def __init__(
        self, manifest: Manifest, reduced: int, unused: int, payload_bytes: int, total_weight: float
    ) -> None:
        self._manifest, self._reduced, self._unused = manifest, reduced, unused
        self.payload_bytes = payload_bytes
        self.total_weight = total_weight

    @cached_property
    def reduced(self) -> tuple[str, ...]:
        return self._manifest.names(indices_in(self._reduced))

    @cached_property
    def unused(self) -> tuple[str, ...]:
        return self._manifest.names(indices_in(self._unused))

    def __repr__(self) -> str:
        size = f"{self.payload_bytes} B"
        for power, unit in enumerate(("KiB", "MiB", "GiB"), 1):
            if self.payload_bytes >= 1024**power:
                size = f"{self.payload_bytes / 1024**power:.1f} {unit}"
        unused = f"{len(self.unused)} unused"
        if self.unused:
            unused += f": {', '.join(abridge(self.unused))}"
        reduced = f"{self._reduced.bit_count()} reduced, {size}"
        return f"Report({reduced}, total weight {self.total_weight:g}, {unused})"


_serials = itertools.count()


@dataclass(slots=True)
class Latest:
    """One for all parameters of a target, so that a steady sync writes just once."""

    keys: list[int] | None  # None once some of them have been synced in another target.
    report: Report
    serial: int


class Reports:
    def __init__(self) -> None:
        self._latest: TensorTable[Latest] = TensorTable()

    def note(self, inventory: Inventory, report: Report) -> None:
        keys = inventory.keys
        if keys and (latest := self._latest.get(keys[0])) and latest.keys == keys:
            latest.report, latest.serial = report, next(_serials)
            return
        for earlier in self.about(inventory.parameters):
            earlier.keys = None
        latest = Latest(keys, report, next(_serials))
        for parameter in inventory.parameters:
            self._latest.put(parameter, latest)

    def about(self, parameters: list[Tensor]) -> list[Latest]:
        return list(filter(None, map(self._latest.get, keys_of(parameters))))
