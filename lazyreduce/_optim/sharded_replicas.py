"""Compares the replicas before a sharded step, which would hide how they differ.

Each owner overwrites the other ranks' weights, so the drift watch would find them equal, though
they were mixed from several ranks' edits and learning rates.
"""

import marshal
import operator
import zlib
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._errors import compose
from .._options import Options
from .._reducer.checksums import Sample, checksum, differences, differences_by_name
from .._reducer.drift import Readings, common_readings
from .._reducer.inventory import Inventory
from .._reducer.manifest import digest_of
from .._reducer.optimizer_state import plain_settings
from .._reducer.records import DIFFERENT, indices_in, mask_of, same, union
from .._reducer.state import GroupState
from .._torch import versions

_SPOT_CHECK_VALUES = 8192  # Reading this many costs less than picking fewer out of them.

_EDITED = (
    "the replicas have drifted apart between two steps, and a sharded step mixes them.",
    "Make the same edit on every rank, or call lazyreduce.broadcast(model) after it, with the same "
    "exclude=. A forward may write weights too, as an embedding with max_norm does.",
)
_SETTINGS = (
    "the ranks' optimizers have different settings, such as the learning rate.",
    "Step a scheduler equally often on every rank, and give it a loss that is averaged over them. "
    "lazyreduce.broadcast(optimizer), with the same exclude=, makes the settings equal again.",
)


class ReplicaMessage(NamedTuple):
    written: Annotated[int, union]  # The mask of the weights written to since the last step.
    settings: Annotated[bytes, same]
    spot_checks: Annotated[Readings, common_readings]


class ShardedReplicas:
    def __init__(self) -> None:
        self._versions: dict[int, int] = {}  # By the parameter's key, when it was last sent.
        self._has_warned = False
        # A write through `.data` moves no version. So each step also looks at one weight, which
        # finds a model that was loaded in that way. On a device, the result comes in a later step.
        self._spot_checks: dict[int, tuple[str, Sample]] = {}  # By the step, with a weight's name.
        self._steps, self._last_sent = 0, list[int]()

    def note_equal(self, inventory: Inventory, positions: Iterable[int]) -> None:
        keys, now = inventory.keys, versions(inventory.parameters)
        if len(self._versions) > len(keys):
            self._versions = {key: self._versions[key] for key in keys if key in self._versions}
        self._last_sent = list(positions)
        self._versions.update({keys[i]: now[i] for i in self._last_sent})

    def message(
        self, optimizer: Optimizer, inventory: Inventory, options: Options
    ) -> ReplicaMessage:
        if not options.verify or self._has_warned:
            return ReplicaMessage(0, b"", {})
        then = map(self._versions.get, inventory.keys)
        written = mask_of(map(operator.ne, then, versions(inventory.parameters)))
        return ReplicaMessage(
            written, _settings_digest(optimizer, inventory), self._look(inventory)
        )

    def _look(self, inventory: Inventory) -> Readings:
        """Samples this step's weight. Returns the checksums that have reached the host."""
        if self._steps and self._last_sent and inventory.parameters:
            i = self._last_sent[self._steps % len(self._last_sent)] % len(inventory.parameters)
            sample = Sample(self._steps, _SPOT_CHECK_VALUES)
            sample.take(inventory.parameters[i])
            sample.send_to_host()
            self._spot_checks[self._steps] = inventory.manifest.specs[i].name, sample
        read = {step: sample.read() for step, (_, sample) in self._spot_checks.items()}
        return {step: (value,) for step, value in read.items() if value is not None}

    def compare(
        self,
        state: GroupState,
        optimizer: Optimizer,
        inventory: Inventory,
        options: Options,
        merged: ReplicaMessage,
        stepped: int,
    ) -> None:
        """Every rank must call this. `stepped` is the mask of the weights to be overwritten."""
        table, (headline, cure) = [], _SETTINGS
        if merged.settings is DIFFERENT:
            table = differences_by_name(state.group, _settings(optimizer, inventory))
        if not table and merged.written & stepped and state.group.size > 1:
            written = indices_in(merged.written & stepped)
            names = [inventory.manifest.specs[i].name for i in written]
            checksums = [checksum(inventory.parameters[i]) for i in written]
            table, (headline, cure) = differences(state.group, names, checksums)[1], _EDITED
        self._steps += 1
        for step, (value,) in merged.spot_checks.items():
            name, _ = self._spot_checks.pop(step)
            if value is DIFFERENT and not table:
                table, (headline, cure) = [f"{name}  differs, and perhaps others"], _EDITED
        if table:
            state.drift.report(compose(headline, table, cure), options.verify)
            self._has_warned = True


def _settings(optimizer: Optimizer, inventory: Inventory) -> dict[str, Any]:
    """The settings of the groups that have shared parameters."""
    groups = _shared_groups(optimizer, inventory)
    return {
        f"{key} of group {number}": value
        for number, group in enumerate(groups)
        for key, value in plain_settings(group, _read_if_on_cpu).items()
        if key in optimizer.defaults
    }


def _shared_groups(optimizer: Optimizer, inventory: Inventory) -> list[dict[str, Any]]:
    if not (local := set(map(id, inventory.excluded))):
        return optimizer.param_groups
    return [g for g in optimizer.param_groups if not local.issuperset(map(id, g["params"]))]


def _settings_digest(optimizer: Optimizer, inventory: Inventory) -> bytes:
    """Plain settings take a short way, since this runs in every step."""
    values = [list(map(g.get, optimizer.defaults)) for g in _shared_groups(optimizer, inventory)]
    try:
        return zlib.crc32(marshal.dumps(values, 2)).to_bytes(4, "big")
    except ValueError:
        return digest_of(_settings(optimizer, inventory))


def _read_if_on_cpu(tensor: Tensor) -> Any:
    return tensor.tolist() if tensor.is_cpu else None  # Reading it would wait for the device.
