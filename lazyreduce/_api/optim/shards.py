"""The sharded step: a parameter's owner alone holds its state, steps it, and sends it back."""

import inspect
import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import MismatchError, name_ranks, shorten
from ..._group.channel import from_bytes, to_bytes
from ..._options import Options
from ..._pipeline.agree.agreement import Proposal, agree
from ..._pipeline.collect.gradients import blank_gradient, overlapping
from ..._pipeline.collect.inventory import Inventory, Scope, collect, parameters_of
from ..._pipeline.masks import indices_in, mask_of, union
from ..._pipeline.pack.buckets import BucketRunner
from ..._pipeline.pack.values import Copier
from ..._pipeline.plan import BucketKey, Item, schedule
from ..._pipeline.state import GroupState
from ..._torch import post_hooks_held_back
from ..._transport.route import Route
from .owners import assign_owners


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def check_shardable(optimizer: Optimizer) -> None:
    if needs_closure(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{type(optimizer).__name__} cannot be sharded: it updates each parameter from the "
            "gradients of all, and a rank would see only its own. Use shard=False."
        )


class Shards:
    """Ownership is not stored: it follows in each step from who holds which state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._loads = 0
        # Each with its gradient's dtype; or, if that was sparse, with an empty one.
        self._dropped: list[tuple[Tensor, Any]] = []
        self._state_is_whole = False
        # On the optimizer itself, since the caller may still hold that.
        optimizer.register_state_dict_pre_hook(self.refuse_partial_state, prepend=True)

    def refuse_partial_state(self, _: object = None) -> None:
        if not self._state_is_whole:
            raise RuntimeError(
                "with shard=True a rank holds only a part of the optimizer's state. Call "
                "optimizer.full_state_dict() on every rank, and save the first rank's result."
            )

    def terms(self) -> dict[str, Any]:
        # A rank that loads alone keeps its share, and the rest would be lost unnoticed.
        return {"shard": True, "calls of load_state_dict": self._loads}

    def notice(self, inventory: Inventory) -> tuple[int, int]:
        state, parameters = self._optimizer.state, inventory.parameters
        strided = [i for i, p in enumerate(parameters) if p.layout is torch.strided]
        for position in overlapping([parameters[i] for i in strided]):
            raise ValueError(
                f"{inventory.manifest.specs[strided[position]].name} shares memory with another "
                "parameter, so two owners would overwrite each other's steps. Tie them by using "
                "one Parameter, or use shard=False."
            )
        claims = mask_of([bool(state.get(parameter)) for parameter in parameters])
        return claims, mask_of([parameter.requires_grad for parameter in parameters])

    def assign(
        self, inventory: Inventory, notices: list[Any], present: int, options: Options
    ) -> tuple[int, ...]:
        claims, trainable = zip(*notices)
        wanted = present | union(trainable) if options.unused == "zeros" else present
        return assign_owners(inventory.manifest, claims, wanted)

    def keep_own(self, rank: int, inventory: Inventory, owners: tuple[int, ...]) -> None:
        """Drops other ranks' gradients, so that the optimizer passes those parameters over."""
        self._dropped = []
        for parameter, owner in zip(inventory.parameters, owners):
            if owner != rank:
                self._optimizer.state.pop(parameter, None)
                if (grad := parameter.grad) is not None:
                    is_sparse = grad.layout is not torch.strided
                    self._dropped.append((parameter, grad.zero_() if is_sparse else grad.dtype))
                    parameter.grad = None

    def zero_dropped(self, set_to_none: bool) -> None:
        """Zeros count as a gradient, so all ranks need them: the owner's weight may be 0."""
        dropped, self._dropped = self._dropped, []
        for parameter, zero in () if set_to_none else dropped:
            if parameter.grad is None:
                is_sparse = isinstance(zero, Tensor)
                parameter.grad = zero if is_sparse else blank_gradient(parameter, zero).zero_()

    def divide_state(self, session: GroupState, scope: Scope, options: Options) -> None:
        inventory, owners, _ = self._agree_on_state(session, "wrap_optimizer", scope, options)
        for parameter, owner in zip(inventory.parameters, owners):
            if owner != session.group.rank:
                self._optimizer.state.pop(parameter, None)

    def step(
        self, session: GroupState, inventory: Inventory, options: Options, step: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Returns what is left: the optimizer's post-hooks, which must see all the new weights.

        If `step` fails on some ranks, all still end with equal weights, and then raise.
        """
        mine = mask_of([parameter.grad is not None for parameter in inventory.parameters])
        result, failure, reason = None, None, None
        try:
            with post_hooks_held_back(self._optimizer) as hooks:
                result = step()
        except Exception as error:
            failure, reason = error, shorten(f"{type(error).__name__}: {error}")
        manifest = inventory.manifest
        stepped, strides, reasons = zip(
            *session.group.exchange((mine, manifest.strides_digest, reason))
        )

        entries = [(i, rank) for rank, mask in enumerate(stepped) for i in indices_in(mask)]
        parameters = [inventory.parameters[i] for i, _ in entries]
        runner = BucketRunner(
            session, manifest.device_types, options.transport, len(set(strides)) == 1
        )
        Copier(session, runner, options.bucket_mb).broadcast(
            [manifest.specs[i] for i, _ in entries], parameters, [rank for _, rank in entries]
        )
        torch.autograd.graph.increment_version(parameters)

        if failure is not None and len(set(reasons)) == 1:
            raise session.group.on_all_ranks(failure)
        if failed := {rank: why for rank, why in zip(session.group.ranks, reasons) if why}:
            raise MismatchError(
                f"the optimizer's step failed on {name_ranks(failed)} with "
                f"{next(iter(failed.values()))}\nThe replicas are equal, but only partly stepped."
            ) from failure

        def finish() -> Any:
            for hook in hooks:
                hook(self._optimizer, (self._optimizer,), {})
            return result

        return finish

    def gather(self, session: GroupState, scope: Scope, options: Options) -> dict[str, Any] | None:
        """Moves one parameter's state at a time, and leaves it on the CPU."""
        optimizer = self._optimizer
        inventory, owners, claimed = self._agree_on_state(
            session, "full_state_dict", scope, options
        )
        gathered = {}
        for i in indices_in(claimed):
            if owners[i] != 0:
                parameter = inventory.parameters[i]
                data = (
                    _serialize(optimizer.state[parameter])
                    if owners[i] == session.group.rank
                    else b""
                )
                if data := _send_to_first(session, options, owners[i], data):
                    gathered[parameter] = _deserialize(data)
        if session.group.rank != 0:
            if any(optimizer.state.get(parameter) for parameter in inventory.excluded):
                warnings.warn(
                    "full_state_dict leaves out this rank's state for the parameters in exclude=. "
                    "Give them an optimizer of their own, and save it on each rank.",
                    stacklevel=2,
                )
            return None
        local = optimizer.state
        whole: defaultdict[Tensor, Any] = defaultdict(dict)
        for key in dict.fromkeys([*parameters_of(optimizer), *local]):
            if key in gathered:
                whole[key] = gathered[key]
            elif key in local:
                whole[key] = on_cpu(local[key])
        optimizer.state, self._state_is_whole = whole, True
        try:
            return optimizer.state_dict()
        finally:
            optimizer.state, self._state_is_whole = local, False

    def load(self, session: GroupState, inventory: Inventory, state_dict: dict[str, Any]) -> None:
        """Needs no other rank: all compute the same division from the same state."""
        saved_keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        key_of = dict(zip(map(id, parameters_of(self._optimizer)), saved_keys))
        keys = [key_of.get(id(parameter)) for parameter in inventory.parameters]
        state = dict(state_dict["state"])
        owners = assign_owners(
            inventory.manifest, (0,) * session.group.size, mask_of(key in state for key in keys)
        )
        for key, owner in zip(keys, owners):
            if owner != session.group.rank:
                state.pop(key, None)
        self._optimizer.load_state_dict({**state_dict, "state": state})
        self._loads += 1

    def _agree_on_state(
        self, session: GroupState, operation: str, scope: Scope, options: Options
    ) -> tuple[Inventory, tuple[int, ...], int]:
        def propose(hidden: frozenset[str]) -> Proposal[Inventory]:
            inventory = collect(scope, options.exclude, False, hidden)
            return Proposal(self.terms(), inventory, self.notice(inventory)[0], inventory)

        agreement = agree(session.group, operation, propose)
        claims = tuple(agreement.notices)
        return agreement.local, assign_owners(agreement.local.manifest, claims, 0), union(claims)


def on_cpu(state: Any) -> Any:
    """A copy that shares nothing with the live state."""
    return _deserialize(_serialize(state))


def _serialize(state: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(state, stream)
    return stream.getvalue()


def _deserialize(data: bytes) -> Any:
    # It comes from a rank of this job, and an optimizer may keep any object as state.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _send_to_first(session: GroupState, options: Options, source: int, data: bytes) -> bytes:
    assert session.group.channel is not None
    device, length = session.group.channel.device, session.group.exchange(len(data))[source]
    buffer = (
        from_bytes(data) if data else torch.empty(length, dtype=torch.uint8, device="cpu")
    ).to(device)
    lane = BucketKey(device.type, torch.uint8, torch.uint8, Route(source, 0))
    runner = BucketRunner(session, [device.type], options.transport)
    runner.move(schedule([Item(0, length, lane)], options.bucket_mb), [buffer])
    return to_bytes(buffer.cpu()) if session.group.rank == 0 else b""
