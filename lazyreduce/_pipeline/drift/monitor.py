"""A group's drift watches, and the warning about steps on gradients that no sync has seen."""

import math
import time
import weakref
from functools import cache
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._errors import DriftWarning, abridge, warn_and_log
from ..._group.group import Group
from ..._torch import never_compiled, torchs_wrappers
from ..agree.verify import Replica, Replicas, Unverified
from ..collect.inventory import Inventory, parameters_of
from ..identity import keys_of
from .watch import NO_READING, Reading, Watch

_MOST_WATCHES = 256
_UNSYNCED_STEPS = 5

# Optimizers belong to no group, so this and `_Window` are the process's.
_monitors: list["DriftMonitor"] = []


class _Window:
    """A few steps of one optimizer. At their end, we check that a sync came among them."""

    latest = 0.0  # When the newest window of any optimizer began.
    of: ClassVar["weakref.WeakKeyDictionary[Optimizer, _Window]"] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.steps = 0
        self.since = _Window.latest = time.monotonic()


class DriftMonitor:
    def __init__(self, group: Group, replicas: Replicas) -> None:
        self._group, self.replicas = group, replicas
        self.watches: dict[int, Watch] = {}  # By the fingerprint of the target's parameters.
        self.warnings: list[str] = []  # For the end of the call, since a filter may raise them.
        if group.size > 1:
            _monitors.append(self)
            _follow_optimizers()

    def close(self) -> None:
        _monitors[:] = [monitor for monitor in _monitors if monitor is not self]

    def notice(self, unverified: Unverified) -> Reading:
        watch = self.watches.get(unverified.fingerprint)
        return NO_READING if watch is None else watch.notice()

    def synced(self, inventory: Inventory, fingerprint: int, merged: Reading, trained: int) -> None:
        if (watch := self.watches.get(fingerprint)) is None:
            if len(self.watches) == _MOST_WATCHES:
                del self.watches[next(iter(self.watches))]
            watch = self.watches[fingerprint] = Watch(inventory)
        if warning := watch.synced(self._group, inventory, merged, trained):
            self.warnings.append(warning)
        if watch.noted_at <= _Window.latest:
            watch.noted_at = time.monotonic()
            self.note_gradients_seen(inventory, watch.noted_at)

    def note_gradients_seen(self, inventory: Inventory, when: float = math.inf) -> None:
        """What is excluded, or seen for good, may be trained alone from now on."""
        for keys, at in ((keys_of(inventory.excluded), math.inf), (inventory.keys, when)):
            for replica in filter(None, map(self.replicas.table.get, keys)):
                replica.synced_at = at

    def copied(self, inventory: Inventory) -> None:
        self.replicas.copied(inventory)
        for watch in self.watches.values():
            if not watch.key_set.isdisjoint(inventory.keys):
                watch.restart()


@cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(after_step)


@never_compiled
def after_step(optimizer: Optimizer, *_: Any, counts: bool = True) -> None:
    """Without `counts`, it only samples the weights again after the same step."""
    if waiting := [w for monitor in _monitors for w in monitor.watches.values() if w.awaits_step]:
        parameters = parameters_of(optimizer)
        weights = dict(zip(keys_of(parameters), parameters))
        for watch in waiting:
            watch.stepped(weights)
    window = _Window.of.get(optimizer) or _Window.of.setdefault(optimizer, _Window())
    window.steps += counts
    if window.steps == _UNSYNCED_STEPS:
        _Window.of[optimizer] = _Window()
        _warn_of_unsynced(optimizer, window.since)


def _warn_of_unsynced(optimizer: Optimizer, since: float) -> None:
    parameters = parameters_of(optimizer)
    keys = keys_of(parameters)
    unseen: dict[int, Replica] = {}
    seen: set[int] = set()
    for monitor in _monitors:
        for position, replica in enumerate(map(monitor.replicas.table.get, keys)):
            if replica is not None and replica.synced_at >= since:
                seen.add(position)
            elif replica is not None and _has_gradient(parameters[position]):
                unseen[position] = replica
    unseen = {position: replica for position, replica in unseen.items() if position not in seen}
    if not unseen:
        return
    for replica in unseen.values():
        replica.synced_at = math.inf  # One warning is enough.
    others = _synced_by_torch()
    if names := [r.name for position, r in unseen.items() if keys[position] not in others]:
        warn_and_log(
            f"{type(optimizer).__name__} has taken {_UNSYNCED_STEPS} steps on gradients that no "
            f"sync has seen, so the replicas drift apart: {', '.join(abridge(names))}.\nCall "
            "lazyreduce.sync(model) after backward. With DistributedDataParallel, call the wrapper "
            "and not its .module. If they differ on purpose, pass exclude= or verify=False.",
            DriftWarning,
        )


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.is_leaf and parameter.grad is not None


def _synced_by_torch() -> set[int]:
    """A program may use `broadcast` beside torch's own DDP."""
    return set(keys_of(p for wrapper in torchs_wrappers() for p in wrapper.parameters()))
