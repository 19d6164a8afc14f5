"""The sharded step: a parameter's owner alone holds its state, steps it, and sends it back."""

import inspect
import weakref
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import abridge, name_ranks, warn_and_log
from ..._options import Options
from ..._pipeline.agree.agreement import Proposal, agree, agree_on, raise_if_any_failed
from ..._pipeline.agree.records import Holders
from ..._pipeline.collect.gradients import blank_gradient
from ..._pipeline.collect.inventory import Inventory, Scope, collect
from ..._pipeline.collect.layouts import overlapping
from ..._pipeline.drift.monitor import after_step
from ..._pipeline.masks import indices_in, mask_of, union
from ..._pipeline.pack.buckets import BucketRunner
from ..._pipeline.pack.values import copy_values
from ..._pipeline.state import GroupState
from ..._torch import post_hooks_held_back

LOST_WITH_A_RANK = (
    "With shard=True, a lost rank takes its share of the optimizer's state along, so "
    "full_state_dict() cannot be saved now. Resume the optimizer from an earlier checkpoint."
)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def check_shardable(optimizer: Optimizer) -> None:
    if needs_closure(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{type(optimizer).__name__} cannot be sharded: it updates each parameter from the "
            "gradients of all, and a rank would see only its own. Use shard=False."
        )


class StateNotice(NamedTuple):
    stateful: Holders
    expected: Annotated[int, union]  # What had state on some rank of an earlier group.


class _Stepped(NamedTuple):
    has_failed: Annotated[bool, any]
    stateful: Annotated[int, union]


class Shards:
    """Ownership is not stored: it follows in each step from who holds which state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.state_is_whole = False
        self._loads = 0
        self._last_group: Callable[[], GroupState | None] = lambda: None
        self._with_state: tuple[list[Tensor], int] = [], 0  # On any rank of that group.
        self._to_send_back: dict[int, int] = {}
        self._same_strides = False
        # Each with its gradient's dtype; or, if that was sparse, with an empty one.
        self._dropped: list[tuple[Tensor, Any]] = []
        # On the optimizer itself, since the caller may still hold that, or wrap it again.
        optimizer.register_state_dict_pre_hook(self.refuse_partial_state, prepend=True)
        vars(optimizer)["_lazyreduce_shards"] = self

    @staticmethod
    def of(optimizer: Optimizer) -> "Shards | None":
        return vars(optimizer).get("_lazyreduce_shards")

    def refuse_partial_state(self, _: object = None) -> None:
        if not self.state_is_whole:
            raise RuntimeError(
                "with shard=True a rank holds only a part of the optimizer's state. Call "
                "optimizer.full_state_dict() on every rank, and save the first rank's result."
            )

    def terms(self) -> dict[str, Any]:
        # A rank that loads alone keeps its share, and the rest would be lost unnoticed.
        return {"shard": True, "calls of load_state_dict": self._loads}

    def notice(self, state: GroupState, inventory: Inventory) -> StateNotice:
        parameters = inventory.parameters
        strided = [i for i, p in enumerate(parameters) if p.layout is torch.strided]
        for position in overlapping([parameters[i] for i in strided]):
            raise ValueError(
                f"{inventory.manifest.specs[strided[position]].name} shares memory with another "
                "parameter, so two owners would overwrite each other's steps. Tie them by using "
                "one Parameter, or use shard=False."
            )
        # Within one group, only the program itself can have removed state.
        expected = 0 if self._last_group() is state else self._had_state(inventory)
        return StateNotice(Holders.of(state.group.rank, self._has_state(inventory)), expected)

    def assign(
        self, state: GroupState, inventory: Inventory, merged: StateNotice, wanted: int
    ) -> tuple[int, ...]:
        self.remember(state, inventory, merged.stateful.anywhere)
        _mention_lost_state(inventory, merged.expected & ~merged.stateful.anywhere)
        return state.assign_owners(inventory.manifest, state.group.size, merged.stateful, wanted)

    def agree_on_owners(
        self, state: GroupState, operation: str, scope: Scope, options: Options
    ) -> tuple[Inventory, dict[int, int]]:
        """The owners of the parameters that have state."""

        def propose(ignored: frozenset[str]) -> Proposal[StateNotice, Inventory]:
            inventory = collect(state.manifests, scope, options.without_buffers(), ignored)
            notice = self.notice(state, inventory)
            return Proposal(operation, self.terms(), inventory, notice, inventory)

        agreement = agree(state.group, operation, propose)
        owners = self.assign(state, agreement.local, agreement.notice, 0)
        return agreement.local, {
            i: owners[i] for i in indices_in(agreement.notice.stateful.anywhere)
        }

    def remember(self, state: GroupState, inventory: Inventory, stateful: int) -> None:
        self._last_group, self._with_state = weakref.ref(state), (inventory.parameters, stateful)

    def loaded(self, state: GroupState, inventory: Inventory, stateful: int) -> None:
        self.remember(state, inventory, stateful)
        self._loads += 1

    def mention_state_elsewhere(self, inventory: Inventory) -> None:
        """For an optimizer that goes on without sharding."""
        _mention_lost_state(inventory, self._had_state(inventory) & ~self._has_state(inventory))

    def keep_own(
        self, rank: int, inventory: Inventory, owners: tuple[int, ...], same_strides: bool
    ) -> None:
        """Drops other ranks' gradients, so that the optimizer passes those parameters over."""
        self._dropped, self._to_send_back, self._same_strides = [], {}, same_strides
        for i, (parameter, owner) in enumerate(zip(inventory.parameters, owners)):
            if (grad := parameter.grad) is not None:
                self._to_send_back[i] = owner
            if owner != rank:
                self.optimizer.state.pop(parameter, None)
                if grad is not None:
                    is_sparse = grad.layout is not torch.strided
                    self._dropped.append((parameter, grad.zero_() if is_sparse else grad.dtype))
                    parameter.grad = None

    def zero_dropped(self, set_to_none: bool) -> list[Tensor]:
        """Returns the parameters that it gave zeros, as a plain optimizer would have left."""
        dropped, self._dropped = self._dropped, []
        dropped = [entry for entry in dropped if not set_to_none and entry[0].grad is None]
        for parameter, zero in dropped:
            is_sparse = isinstance(zero, Tensor)
            parameter.grad = zero if is_sparse else blank_gradient(parameter, zero).zero_()
        return [parameter for parameter, _ in dropped]

    def step(
        self, state: GroupState, inventory: Inventory, options: Options, step: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Returns what is left: the optimizer's post-hooks, which must see all the new weights.

        If `step` fails on some ranks, all still end with equal weights, and then raise.
        """
        result, failure = None, None
        try:
            with post_hooks_held_back(self.optimizer) as hooks:
                result = step()
        except Exception as error:
            failure = error
        mine = _Stepped(failure is not None, self._has_state(inventory))
        manifest, parameters = inventory.manifest, inventory.parameters
        entries = [(manifest.specs[i], parameters[i], r) for i, r in self._to_send_back.items()]
        with state.group.overwriting_weights():
            merged = agree_on(state.group, "sharded step", {}, mine)
            self.remember(state, inventory, merged.stateful)
            runner = BucketRunner(state, manifest.device_types, options, self._same_strides)
            copy_values(runner, entries)
        torch.autograd.graph.increment_version([parameter for _, parameter, _ in entries])
        if merged.has_failed:
            raise_if_any_failed(state.group, "step", failure, _partly_stepped)

        def finish() -> Any:
            after_step(self.optimizer, counts=False)  # Only now ought the weights to be equal.
            for hook in hooks:
                hook(self.optimizer, (self.optimizer,), {})
            return result

        return finish

    def _has_state(self, inventory: Inventory) -> int:
        state = self.optimizer.state
        return mask_of([bool(state.get(parameter)) for parameter in inventory.parameters])

    def _had_state(self, inventory: Inventory) -> int:
        parameters, stateful = self._with_state
        known = {id(parameters[i]) for i in indices_in(stateful)}
        return mask_of([id(parameter) in known for parameter in inventory.parameters])


def _mention_lost_state(inventory: Inventory, lost: int) -> None:
    if lost:
        names = ", ".join(abridge(inventory.manifest.names(indices_in(lost))))
        warn_and_log(
            f"the optimizer's state for {lost.bit_count()} parameters was on a rank that is gone, "
            f"and starts anew: {names}. To keep it, give load_state_dict a full_state_dict that "
            "was saved earlier.",
            RuntimeWarning,
        )


def _partly_stepped(failures: dict[int, str]) -> str:
    return (
        f"the optimizer's step failed on {name_ranks(failures)} in "
        f"{next(iter(failures.values()))}\nThe replicas are equal, but only partly stepped."
    )
