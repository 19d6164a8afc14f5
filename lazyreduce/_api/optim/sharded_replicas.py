"""Compares the replicas before a sharded step, which would hide how they differ.

Each owner overwrites the other ranks' weights, so the drift watch would find them equal, though
they were mixed from several ranks' edits and learning rates.
"""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ..._errors import compose
from ..._options import Options
from ..._pipeline.agree.checksums import checksum, differences, differences_by_name
from ..._pipeline.agree.records import DIFFERENT, same
from ..._pipeline.collect.inventory import Inventory
from ..._pipeline.collect.manifest import digest_of
from ..._pipeline.masks import indices_in, mask_of, union
from ..._pipeline.state import GroupState
from ..._torch import versions
from .state import plain_settings

_EDITED = (
    "the replicas have drifted apart since the last step, and a sharded step would mix them.",
    "Make the same edit on every rank, or call lazyreduce.broadcast(model) after it. A forward may "
    "write weights too, as an embedding with max_norm does.",
)
_SETTINGS = (
    "the ranks' optimizers have different settings, such as the learning rate.",
    "Step a scheduler equally often on every rank, and give it a loss that is averaged over them. "
    "lazyreduce.broadcast(optimizer) makes the settings equal again.",
)


class ReplicaNotice(NamedTuple):
    written: Annotated[int, union] = 0  # The mask of the weights written to since the last step.
    settings: Annotated[bytes, same] = b""


class ShardedReplicas:
    def __init__(self) -> None:
        self._versions: dict[int, int] = {}  # By the parameter's key, when it was last sent.
        self._has_warned = False

    def note_equal(self, inventory: Inventory, positions: Iterable[int]) -> None:
        keys, now = inventory.keys, versions(inventory.parameters)
        if len(self._versions) > len(keys):
            self._versions = {key: self._versions[key] for key in keys if key in self._versions}
        self._versions.update({keys[i]: now[i] for i in positions})

    def notice(self, optimizer: Optimizer, inventory: Inventory, options: Options) -> ReplicaNotice:
        if not options.verify or self._has_warned:
            return ReplicaNotice()
        then = map(self._versions.get, inventory.keys)
        written = mask_of([a != b for a, b in zip(then, versions(inventory.parameters))])
        return ReplicaNotice(written, digest_of(_settings(optimizer, inventory)))

    def compare(
        self,
        state: GroupState,
        optimizer: Optimizer,
        inventory: Inventory,
        options: Options,
        merged: ReplicaNotice,
        stepped: int,
    ) -> None:
        """Every rank must call this. `stepped` is the mask of the weights to be overwritten."""
        table, (headline, cure) = [], _SETTINGS
        if merged.settings is DIFFERENT:
            table = differences_by_name(state.group, _settings(optimizer, inventory))
        elif state.group.size > 1 and (written := indices_in(merged.written & stepped)):
            names = [inventory.manifest.specs[i].name for i in written]
            checksums = [checksum(inventory.parameters[i]) for i in written]
            table, (headline, cure) = differences(state.group, names, checksums)[1], _EDITED
        if table:
            state.drift.report(compose(headline, table, cure), options.verify)
            self._has_warned = True


def _settings(optimizer: Optimizer, inventory: Inventory) -> dict[str, Any]:
    """The settings of the groups that have shared parameters."""

    def of_tensor(tensor: Tensor) -> Any:
        return tensor.tolist() if tensor.is_cpu else None  # Reading it would wait for the device.

    local = set(map(id, inventory.excluded))
    groups = [g for g in optimizer.param_groups if not local.issuperset(map(id, g["params"]))]
    return {
        f"{key} of group {number}": value
        for number, group in enumerate(groups)
        for key, value in plain_settings(group, of_tensor).items()
        if key in optimizer.defaults
    }
