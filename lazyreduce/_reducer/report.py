"""What `sync` returns."""

from functools import cached_property
from typing import Any

from .._errors import abridge
from .manifest import Manifest
from .records import indices_in


class Report:
    """What one `sync` did. It is equal on all ranks, and keeps no tensor alive.

    Attributes:
        reduced: The names of the parameters that had a gradient on some rank.
        unused: The names of the trainable parameters that had none on any rank.
        payload_bytes: The gradient bytes put into the reduction, in the dtype of the wire.
        total_weight: The sum of the ranks' `weight` options.
    """

    __module__ = "lazyreduce"

    def __init__(
        self, manifest: Manifest, reduced: int, unused: int, payload_bytes: int, total_weight: float
    ) -> None:
        self._manifest, self._reduced, self._unused = manifest, reduced, unused
        self.payload_bytes = payload_bytes
        self.total_weight = total_weight

    @staticmethod
    def _joined(reports: "list[Report]", order: list[str]) -> "Report":
        """Combines the reports of a sync and of its `mesh.Part`s, with the names in `order`."""
        joined, position = Report.__new__(Report), {name: i for i, name in enumerate(order)}
        for kind in ("reduced", "unused"):
            names = [name for report in reports for name in getattr(report, kind)]
            setattr(joined, kind, tuple(sorted(names, key=position.__getitem__)))
        joined.payload_bytes = sum(report.payload_bytes for report in reports)
        joined.total_weight = reports[0].total_weight
        return joined

    @cached_property
    def reduced(self) -> tuple[str, ...]:
        return self._manifest.names(indices_in(self._reduced))

    @cached_property
    def unused(self) -> tuple[str, ...]:
        return self._manifest.names(indices_in(self._unused))

    def __getstate__(self) -> dict[str, Any]:
        """A file holds only the attributes, and none of our private classes."""
        names = ("reduced", "unused", "payload_bytes", "total_weight")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        size = f"{self.payload_bytes} B"
        for power, unit in enumerate(("KiB", "MiB", "GiB"), 1):
            if self.payload_bytes >= 1024**power:
                size = f"{self.payload_bytes / 1024**power:.1f} {unit}"
        unused = f"{len(self.unused)} unused"
        if self.unused:
            unused += f": {', '.join(abridge(self.unused))}"
        reduced = f"{len(self.reduced)} reduced, {size}"
        return f"Report({reduced}, total weight {self.total_weight:g}, {unused})"
