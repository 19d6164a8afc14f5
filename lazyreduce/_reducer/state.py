"""`GroupState`, which lazyreduce keeps for each process group, and the `call` context around it."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._comm.background import comes_true
from .._comm.gloo import keep_forever
from .._comm.group import Group
from .._comm.link import Link
from .._comm.meshes import group_of, name_dimensions
from .._comm.transports import Transports
from .._errors import DriftWarning, MismatchError, PeerError, name_ranks, warn_and_log
from .._launch.launchers import is_one_of_several
from .._options import DEFAULTS, Options, check_timeout
from .._torch import profiled, set_grad_enabled, without_autocast
from .buckets import BucketRunner, Staging
from .forecast import Forecasts
from .inline import InlineGradients
from .manifest import Manifests
from .plan import plan_gradients
from .summary import stopwatch
from .verify import ReplicaVerifier

_SECONDS_FOR_EARLY_TRANSFERS = 3.0

NO_OTHER_RANK = object()  # Passed as the `group` of a DTensor's shard that no other rank holds.
REPLICAS_ALONG = "These ranks are replicas along"  # Begins the note that mesh.py adds to errors.


class GroupState:
    """One group's transports, comparison of replicas and caches, which all end with the group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        # The value of `ParameterRecord.equal_on` for a gradient synced only in this group.
        self.only_this_group = frozenset([tuple(group.ranks)] if group.size > 1 else [])
        self.transports = Transports(group)
        self.replicas = ReplicaVerifier(group)
        self.manifests = Manifests()
        self.plan_gradients = functools.lru_cache(maxsize=8)(plan_gradients)
        self.inline = InlineGradients(group)
        self.staging = Staging()
        self.forecasts = Forecasts()

    def runner(
        self, device_types: Iterable[str], options: Options, same_strides: bool = False
    ) -> BucketRunner:
        """Returns a runner for these devices. Every rank must call this: it may open transports."""
        transports = self.transports.choose(device_types, options.transport)
        return BucketRunner(self.group, transports, self.staging, options.bucket_mb, same_strides)

    def end_with(self, error: BaseException) -> None:
        """Ends a call that has raised, and closes the transports if the group is now unusable."""
        if self.group.end_with(error):
            self.transports.close()

    def close(self) -> None:
        # A backward that raised may have left transfers that no other rank will ever join.
        link, early = self.group.link, self.group.early
        if link and early and not comes_true(early.has_finished, _SECONDS_FOR_EARLY_TRANSFERS):
            link.break_off()
            comes_true(early.has_finished, _SECONDS_FOR_EARLY_TRANSFERS)
        self.transports.close()
        self.group.close()

    def disown(self) -> None:
        """Closes a forked child's copies of our sockets, which would hide its rank's death."""
        self.group.disown()
        self.transports.close()
        keep_forever(self)  # Freeing device memory would call a driver that a fork has broken.


_ALONE = GroupState(Group())  # For a process that has no group, or no peer.
_states: "weakref.WeakKeyDictionary[Any, tuple[GroupState, weakref.finalize[Any, Any]]]" = (
    weakref.WeakKeyDictionary()
)
_all_states = [_ALONE]
_inherited_worlds: "weakref.WeakSet[Any]" = weakref.WeakSet()  # In a forked child: its parent's.


class SavedGroup(tuple[int, ...]):
    """Stands for a group in a loaded optimizer: its global ranks, looked up when it is used."""

    def find(self) -> dist.ProcessGroup:
        for group in _torch.all_groups():
            if tuple(dist.get_process_group_ranks(group)) == self:
                return group
        raise RuntimeError(
            f"this was saved with a group of {name_ranks(self)}, and there is no such group now. "
            "Create it with torch.distributed.new_group, or wrap the plain .optimizer anew."
        )


def as_saved(group: Any) -> tuple[int, ...] | DeviceMesh | None:
    """Returns what a file holds in place of a group. None stands for the world, of any size."""
    if group is None or group is dist.group.WORLD:
        return None
    if isinstance(group, DeviceMesh):  # torch saves a mesh, as it does with each DTensor.
        return group
    return tuple(group if isinstance(group, SavedGroup) else dist.get_process_group_ranks(group))


def state_of(group: Any) -> GroupState:
    """Returns the state of a process group or a mesh, or of the world for None."""
    if group is None:
        if not dist.is_initialized():
            return _ALONE
        group = dist.group.WORLD
    elif isinstance(group, SavedGroup):
        group = group.find()
    elif isinstance(group, DeviceMesh):
        group = group_of(group)
    elif group is NO_OTHER_RANK:
        return _ALONE
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in group=. Call lazyreduce only on the group's ranks.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup, a DeviceMesh or None, not {type(group).__name__}."
        )
    store = _torch.group_store(group)
    if store is None:
        raise ValueError("group was destroyed, or never registered. Get one from dist.new_group.")
    if group not in _states:
        if group.size() > 1 and dist.group.WORLD in _inherited_worlds:
            raise RuntimeError(
                "this process was forked from a rank, as a DataLoader's worker is, and cannot use "
                "its process group. Call lazyreduce in the rank: put lockstep around the loader."
            )
        _close_destroyed()
        state = GroupState(Group(Link(group, store) if group.size() > 1 else None, dist.get_rank()))
        _states[group] = state, weakref.finalize(group, _close, state)
        _all_states.append(state)
    return _states[group][0]


def all_states() -> list[GroupState]:
    return _all_states.copy()


def refuse_to_train_alone() -> None:
    """Raises if a launcher has started several ranks, and this one has no process group.

    Only syncs and broadcasts check this. Other calls may come after the group has been destroyed.
    """
    if not dist.is_initialized() and is_one_of_several():
        raise RuntimeError(
            "a launcher has started several ranks, but there is no process group, so each would "
            "train alone. Call lazyreduce.init() first. If they are separate runs, as in a sweep, "
            "set WORLD_SIZE=1."
        )


def _close(state: GroupState) -> None:
    _all_states.remove(state)
    state.close()


def _close_destroyed() -> None:
    """Ends our threads and sockets for destroyed groups, which something else may keep alive."""
    for group in [group for group in _states if _torch.group_store(group) is None]:
        _states.pop(group)[1]()


def _disown_all() -> None:
    for state, finalizer in _states.values():
        finalizer.detach()
        state.disown()
    _states.clear()
    del _all_states[1:]
    if dist.is_initialized():
        _inherited_worlds.add(dist.group.WORLD)


# Registered at import, since a worker may be forked before the rank's first call to lazyreduce.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


class call:
    """The context of every public call. It gives the group's state, without grad mode or autocast.

    If this rank drops out midway, the others raise PeerError rather than wait. It is a class
    because on a small model, generator-based contexts cost a tenth of a sync.
    """

    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        base: Options = DEFAULTS,
        if_lost: str | None = None,
    ) -> None:
        """`given` are unchecked options that override `base`. `if_lost` is added to a PeerError."""
        timeout = base.timeout
        if "timeout" in given:
            # A bad value is raised in the agreement, where the other ranks hear of it.
            with contextlib.suppress(TypeError, ValueError):
                timeout = check_timeout("timeout", given["timeout"])
        self._group = given.get("group", base.group)
        self._state = state_of(self._group)
        self._name, self._if_lost = name, if_lost
        try:
            self._state.group.begin(timeout)
        except PeerError as error:
            self._amend(error)
            raise

    def __enter__(self) -> GroupState:
        stopwatch.stop()
        self._contexts = [profiled(self._name), without_autocast()]
        if torch.is_inference_mode_enabled():  # Its tensors could not be updated outside it.
            self._contexts.append(torch.inference_mode(False))
        for context in self._contexts:
            context.__enter__()
        self._had_grad = torch.is_grad_enabled()
        set_grad_enabled(False)
        return self._state

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        stopwatch.start()
        set_grad_enabled(self._had_grad)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)
        if error is not None:
            self._state.end_with(error)
            self._amend(error)
        elif self._state.replicas.warnings:
            warn_and_log(self._state.replicas.warnings.pop(), DriftWarning)

    def _amend(self, error: BaseException) -> None:
        if self._if_lost and isinstance(error, PeerError):
            error.args = (f"{error.args[0]}\n{self._if_lost}", *error.args[1:])
        is_on_mesh = isinstance(error, MismatchError) and isinstance(self._group, DeviceMesh)
        if is_on_mesh and REPLICAS_ALONG not in str(error):
            error.args = (f"{error}\nThese ranks lie along {name_dimensions(self._group)}.",)
