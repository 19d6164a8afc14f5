"""Checks, once, that a parameter which is new to a group has the same value on all ranks."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .._comm.group import Group
from .._torch import profiled, version
from .checksums import SPOT_CHECK, checksum, differences, require_equal
from .identity import TensorTable, keys_of
from .inventory import Inventory
from .records import DIFFERENT, indices_in, mask_at, mask_of, same, union

_FORGOTTEN_BROADCAST = (
    "Call lazyreduce.broadcast(model) on every rank after creating or loading parameters, or keep "
    "these local with exclude=. No hook may step them before the sync. If they differ on purpose "
    "at this point of a step, as under SAM, pass verify=False."
)
_OTHER_MODELS = "The ranks passed different models of one shape. Sync them in the same order."


class Unverified(NamedTuple):
    new: Annotated[int, union] = 0
    edited: Annotated[int, union] = 0  # New, and not as a broadcast left them.
    fingerprint: Annotated[int, same] = 0  # Of all parameters, if none is new.


@dataclass(slots=True)
class Replica:
    """A parameter that is meant to be equal on all ranks."""

    name: str
    shape: torch.Size
    number: int | None = None  # The same on all ranks, once they have compared it.
    copied_version: int | None = None
    pinned: tuple[int, bytes, bytes | None] | None = None  # Version, spot check, full checksum.

    def is_edited(self, parameter: Tensor) -> bool:
        return self.copied_version != (self.pinned[0] if self.pinned else version(parameter))


class Replicas:
    """The numbers tell apart two models of one architecture."""

    def __init__(self) -> None:
        self.table: TensorTable[Replica] = TensorTable()
        self._count = 0
        self._last: tuple[object, Unverified] = None, Unverified()

    def copied(self, inventory: Inventory) -> None:
        """A broadcast has just made its parameters equal."""
        found = self._find(inventory.parameters)
        for spec, parameter, replica in zip(inventory.manifest.specs, inventory.parameters, found):
            if replica is None or replica.number is None:
                self.table.put(parameter, Replica(spec.name, spec.shape, None, version(parameter)))

    @torch.no_grad()
    def pin(self, inventory: Inventory) -> None:
        """Has the parameters compared as they are now: by the sync they may differ on purpose."""
        found = self._find(inventory.parameters)
        for spec, parameter, replica in zip(inventory.manifest.specs, inventory.parameters, found):
            if replica is None:
                self.table.put(parameter, replica := Replica(spec.name, spec.shape))
            if replica.number is None:
                then, _, full = replica.pinned or (None, None, None)
                if (now := version(parameter)) != replica.copied_version and now != then:
                    full = checksum(parameter)
                replica.pinned = now, checksum(parameter, SPOT_CHECK), full

    def numbers(self, inventory: Inventory) -> list[int | None]:
        """None for each parameter that the ranks have yet to compare."""
        found = zip(map(self.table.get, inventory.keys), inventory.manifest.shapes)
        return [r.number if r is not None and r.shape == shape else None for r, shape in found]

    def message(self, inventory: Inventory) -> Unverified:
        question = self.table.changes, inventory.manifest, inventory.keys
        if question == self._last[0]:
            return self._last[1]
        numbers = self.numbers(inventory)
        if None not in numbers:
            self._last = question, Unverified(0, 0, hash(tuple(numbers)))
            return self._last[1]
        new, parameters = mask_of(number is None for number in numbers), inventory.parameters
        replicas = self._find(parameters)
        edited = [
            i for i in indices_in(new) if (r := replicas[i]) is None or r.is_edited(parameters[i])
        ]
        return Unverified(new, mask_at(edited), 0)

    def verify(self, group: Group, inventory: Inventory, merged: Unverified, among: int) -> bool:
        """Compares what any rank's message calls for. Returns whether there was anything."""
        new, edited, cure = merged.new & among, merged.edited, _FORGOTTEN_BROADCAST
        if not merged.new and merged.fingerprint is DIFFERENT:
            new, edited, cure = among, among, _OTHER_MODELS
        if not new:
            return False
        indices, in_full = indices_in(new), set(indices_in(edited))
        parameters = [inventory.parameters[i] for i in indices]
        names = [inventory.manifest.specs[i].name for i in indices]
        replicas = self._find(parameters)

        def checksum_of(i: int, parameter: Tensor, replica: Replica | None) -> bytes:
            _, spot, full = (replica and replica.pinned) or (None, None, None)
            if i in in_full:
                return full or checksum(parameter)
            # Torch has seen no write since the broadcast, but one through `.data` leaves no trace.
            return spot or checksum(parameter, SPOT_CHECK)

        with profiled("verify"):
            mine = list(map(checksum_of, indices, parameters, replicas))
            for replica in filter(None, replicas):
                replica.pinned = None
            # What differed when it was pinned may have been made equal since.
            if differing := differences(group, names, mine)[0]:
                now = [checksum(parameters[position]) for position in differing]
                require_equal(group, [names[position] for position in differing], now, cure)
        for name, parameter in zip(names, parameters):
            self._count += 1
            self.table.put(parameter, Replica(name, parameter.shape, self._count))
        return True

    def _find(self, parameters: list[Tensor]) -> list[Replica | None]:
        found = zip(map(self.table.get, keys_of(parameters)), parameters)
        return [r if r is not None and r.shape == p.shape else None for r, p in found]
