"""The sharded step: one rank owns each parameter, holds its state, steps it, and broadcasts it."""

import inspect
import marshal
import weakref
import zlib
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import abridge, compose, name_ranks
from .._options import Options, Verify
from .._reducer.agreement import Proposal, agree_on, agree_on_target, raise_if_any_failed
from .._reducer.checksums import differences_by_name
from .._reducer.drift import sample_after_step
from .._reducer.gradients import blank_gradient, sharing_memory
from .._reducer.inventory import Inventory, Scope, parameters_of
from .._reducer.manifest import digest_of
from .._reducer.optimizer_state import SHARDS, plain_settings
from .._reducer.plan import assign_owners
from .._reducer.records import DIFFERENT, Holders, indices_in, mask_of, same, union
from .._reducer.state import GroupState
from .._reducer.values import copy_values
from .._reducer.verify import same_once_read
from .._torch import is_torchs_own, post_hooks_held_back, pre_hooks_of

LOST_WITH_A_RANK = (
    "With shard=True, a lost rank takes its share of the optimizer's state along, so "
    "full_state_dict() cannot be saved now. Resume the optimizer from an earlier checkpoint."
)
PARTIAL_STATE = (
    "with shard=True a rank holds only a part of the optimizer's state. Call "
    "optimizer.full_state_dict() on every rank, and save the first rank's result."
)
_RESUME = (
    "Give load_state_dict a full_state_dict() that was saved earlier. To start all of the state "
    "anew, make a new optimizer, or call optimizer.state.clear() on every rank."
)
_OTHER_SETTINGS = "the ranks' optimizers have different settings, such as the learning rate."
_SCHEDULE_ALIKE = (
    "Step a scheduler equally often on every rank, and give it lazyreduce.mean(loss). "
    "lazyreduce.broadcast(optimizer), with the same exclude=, makes the settings equal again."
)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def check_shardable(optimizer: Optimizer, is_vouched_for: bool) -> None:
    if needs_closure(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{type(optimizer).__name__} cannot be sharded: it updates each parameter from the "
            "gradients of all, and a rank would see only its own. Use shard=False."
        )
    if not (is_torchs_own(optimizer) or is_vouched_for):
        raise ValueError(
            f"{type(optimizer).__name__} is not one of torch's own optimizers, so shard=True may "
            "train wrongly: a rank sees only its share of the gradients. If it updates each "
            "parameter from that parameter's gradient and state alone, pass per_parameter=True. If "
            "it pools a norm or a step size over them, as LAMB and Prodigy do, use shard=False."
        )


class StateMessage(NamedTuple):
    """What a rank tells the others of its optimizer state. A mask has a bit for each parameter."""

    stateful: Holders  # Which ranks hold optimizer state for which parameters.
    expected: Annotated[int, union]  # After a change of group: what had state in the old one.
    is_cleared: Annotated[bool, any]  # The program has since cleared a rank's `optimizer.state`.
    # Before a step: a digest of the settings, and the two results of `before_sharded_step`.
    settings: Annotated[Any, same]
    written: Annotated[int, union]
    spot_check: Annotated[int | None, same_once_read]


class _StepOutcome(NamedTuple):
    """What a rank reports after stepping its share: a failure, and the mask of what has state."""

    has_failed: Annotated[bool, any]
    stateful: Annotated[int, union]


class Shards:
    """One rank's part of a sharded optimizer.

    Who owns a parameter is not stored. It follows in each step from who holds which state.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # The optimizer's hooks hold this object.
        self.state_is_whole = False  # True while this rank holds all state, as after a plain load.
        self.is_vouched_for = False  # The `per_parameter` of the latest wrapper.
        self._is_stepping = False
        self.loads = 0  # How often `load_state_dict` has run.
        self._last_group: Callable[[], GroupState | None] = lambda: None
        # The parameters, and a mask of those that had state on any rank of that group.
        self._with_state: tuple[list[Tensor], int] = [], 0
        self._had_own_state = False
        self._to_send_back: dict[int, int] = {}  # The owner of each stepped parameter, by position.
        self._same_strides = False
        # The parameters whose gradients `drop_unowned` has dropped. Each comes with its gradient's
        # dtype or, if the gradient was sparse, with an empty sparse gradient.
        self._dropped: list[tuple[Tensor, Any]] = []
        # The hooks go on the plain optimizer, since the caller may still use that, or wrap it anew.
        optimizer.register_state_dict_pre_hook(self._refuse_partial_state, prepend=True)
        optimizer.register_load_state_dict_post_hook(self._loaded_whole)
        optimizer.register_step_pre_hook(self._refuse_unsharded_step)
        vars(optimizer)[SHARDS] = self

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @staticmethod
    def of(optimizer: Optimizer) -> "Shards | None":
        return vars(optimizer).get(SHARDS)

    def _refuse_partial_state(self, _: Optimizer) -> None:
        if not self.state_is_whole:
            raise RuntimeError(PARTIAL_STATE)

    def refuse_pre_hooks(self) -> None:
        """Raises if a hook of the program's would take this rank's gradients for all of them."""
        own = self._refuse_unsharded_step
        if not self.is_vouched_for and any(hook != own for hook in pre_hooks_of(self.optimizer)):
            raise ValueError(
                "with shard=True, a step pre-hook sees only this rank's share of the gradients. To "
                "clip, pass max_grad_norm=. If the hook reads no gradient, or treats each alone, "
                "pass per_parameter=True."
            )

    def terms(self) -> dict[str, Any]:
        # All ranks must load: each keeps only its share, so a lone load would drop the rest.
        return {"shard": True, "calls of load_state_dict": self.loads}

    def message(
        self, state: GroupState, inventory: Inventory, verify: Verify = False
    ) -> StateMessage:
        """Returns this rank's part of an agreement. A step passes `verify`, to compare replicas."""
        parameters = inventory.parameters
        strided = [i for i, p in enumerate(parameters) if p.layout is torch.strided]
        for position in sharing_memory([parameters[i] for i in strided]):
            raise ValueError(
                f"{inventory.manifest.specs[strided[position]].name} shares memory with another "
                "parameter, so two owners would overwrite each other's steps. Tie them by using "
                "one Parameter, or use shard=False."
            )
        # Within one group, only the program itself can have removed state.
        expected = 0 if self._last_group() is state else self._had_state(inventory)
        holders = Holders.of(state.group.rank, self._has_state(inventory))
        settings, written, spot_check = None, 0, None
        if state.replicas.checks_sharded_step(verify):
            values = _setting_values(self.optimizer, inventory)
            settings = _settings_digest(values) or digest_of(_settings(self.optimizer, inventory))
            on_device = [
                value for value in values if isinstance(value, Tensor) and not value.is_cpu
            ]
            written, spot_check = state.replicas.before_sharded_step(
                inventory, [*self._to_send_back], on_device, verify
            )
        return StateMessage(holders, expected, self._is_cleared(), settings, written, spot_check)

    def compare_replicas(
        self,
        state: GroupState,
        inventory: Inventory,
        merged: StateMessage,
        wanted: int,
        verify: Verify,
    ) -> None:
        """Raises if the ranks differ in their settings, or in the parameters of the mask `wanted`.

        The step overwrites those parameters. Afterwards the replicas would be equal, though mixed
        from several ranks' edits and learning rates. Every rank must call this.
        """
        if not (replicas := state.replicas).checks_sharded_step(verify):
            return
        if merged.settings is DIFFERENT and (
            table := differences_by_name(state.group, _settings(self.optimizer, inventory))
        ):
            replicas.report_sharded_step(compose(_OTHER_SETTINGS, table, _SCHEDULE_ALIKE), verify)
        written = merged.written & wanted
        replicas.compare_before_sharded_step(inventory, written, merged.spot_check, verify)

    def assign(
        self, state: GroupState, inventory: Inventory, merged: StateMessage, wanted: int
    ) -> tuple[int, ...]:
        """Returns each parameter's owner, from the `wanted` mask and from who holds which state.

        Raises if state was lost with a rank, unless the program has cleared the rest too.
        """
        if (lost := merged.expected & ~merged.stateful.anywhere) and not merged.is_cleared:
            names = ", ".join(abridge(inventory.manifest.names(indices_in(lost))))
            message = f"the optimizer's state for {names} was on a rank that is gone. {_RESUME}"
            raise state.group.on_all_ranks(RuntimeError(message))
        self.remember(state, inventory, merged.stateful.anywhere)
        return assign_owners(inventory.manifest, state.group.size, merged.stateful, wanted)

    def agree_on_owners(
        self,
        state: GroupState,
        operation: str,
        scope: Scope,
        options: Options,
        may_load_next: bool = False,
    ) -> tuple[Inventory, dict[int, int]]:
        """Returns the owners of the parameters that have state. Every rank must call this."""

        def propose(inventory: Inventory) -> Proposal[StateMessage]:
            return Proposal(operation, self.terms(), inventory, self.message(state, inventory))

        agreement = agree_on_target(state, operation, scope, options.without_buffers(), propose)
        inventory, stateful = agreement.inventory, agreement.merged.stateful
        if may_load_next and agreement.merged.expected & ~stateful.anywhere:
            # If the program does not load what was lost, the step raises.
            owners = assign_owners(inventory.manifest, state.group.size, stateful, 0)
        else:
            owners = self.assign(state, inventory, agreement.merged, 0)
        return inventory, {i: owners[i] for i in indices_in(stateful.anywhere)}

    def remember(self, state: GroupState, inventory: Inventory, stateful: int) -> None:
        """Records which parameters have state on any rank, to detect a later loss of some."""
        self._last_group, self._with_state = weakref.ref(state), (inventory.parameters, stateful)
        self._had_own_state = bool(self.optimizer.state)

    def loaded(self, state: GroupState, inventory: Inventory, stateful: int) -> None:
        self.remember(state, inventory, stateful)
        self.state_is_whole = False

    def _loaded_whole(self, _: Optimizer) -> None:
        self.loads += 1
        self.state_is_whole, self._with_state = True, ([], 0)

    def _is_cleared(self) -> bool:
        return self._had_own_state and not self.optimizer.state

    def _refuse_unsharded_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_stepping or self.state_is_whole:
            return
        parameters, stateful = self._with_state
        has_all = all(optimizer.state.get(parameters[i]) for i in indices_in(stateful))
        if not (has_all or self._is_cleared()):
            raise RuntimeError(
                "this optimizer was sharded, and a part of its state is on another rank, or on a "
                f"rank that is gone, so it cannot step without shard=True. {_RESUME}"
            )
        self.state_is_whole, self._with_state = True, ([], 0)

    def drop_unowned(
        self, rank: int, inventory: Inventory, owners: tuple[int, ...], same_strides: bool
    ) -> None:
        """Drops the gradients and state of other ranks' parameters, so the optimizer skips them."""
        self._dropped, self._to_send_back, self._same_strides = [], {}, same_strides
        self.state_is_whole, states = False, self.optimizer.state
        for i, (parameter, owner) in enumerate(zip(inventory.parameters, owners)):
            if (grad := parameter.grad) is not None:
                self._to_send_back[i] = owner
            if owner != rank:
                states.pop(parameter, None)
                if grad is not None:
                    is_sparse = grad.layout is not torch.strided
                    self._dropped.append((parameter, grad.zero_() if is_sparse else grad.dtype))
                    parameter.grad = None

    def zero_dropped(self, set_to_none: bool) -> list[Tensor]:
        """Gives zeros to the parameters whose gradients `drop_unowned` dropped; returns those."""
        dropped, self._dropped = self._dropped, []
        dropped = [entry for entry in dropped if not set_to_none and entry[0].grad is None]
        for parameter, zero in dropped:
            is_sparse = isinstance(zero, Tensor)
            parameter.grad = zero if is_sparse else blank_gradient(parameter, zero).zero_()
        return [parameter for parameter, _ in dropped]

    def step(
        self, state: GroupState, inventory: Inventory, options: Options, step: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Steps this rank's share, and broadcasts each stepped parameter from its owner.

        Returns a function that runs the optimizer's post-hooks, which must see all the new values.
        If `step` fails on some ranks, all still end with equal parameters, and then raise.
        """
        result, failure, self._is_stepping = None, None, True
        try:
            with post_hooks_held_back(self.optimizer) as hooks:
                result = step()
        except Exception as error:
            failure = error
        finally:
            self._is_stepping = False
        mine = _StepOutcome(failure is not None, self._has_state(inventory))
        manifest, parameters = inventory.manifest, inventory.parameters
        entries = [(manifest.specs[i], parameters[i], r) for i, r in self._to_send_back.items()]
        with state.group.overwriting_weights():
            merged = agree_on(state.group, "sharded step", {}, mine)
            self.remember(state, inventory, merged.stateful)
            runner = state.runner(manifest.device_types, options, self._same_strides)
            copy_values(runner, entries)
        torch.autograd.graph.increment_version([parameter for _, parameter, _ in entries])
        state.replicas.note_sharded_step(inventory, self._to_send_back)
        if merged.has_failed:
            raise_if_any_failed(state.group, "step", failure, _partly_stepped)

        def finish() -> Any:
            # Sample for drift again, since only now ought the replicas to be equal.
            sample_after_step(self.optimizer, parameters_of(self.optimizer))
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


def _partly_stepped(failures: dict[int, str]) -> str:
    return (
        f"the optimizer's step failed on {name_ranks(failures)} in "
        f"{next(iter(failures.values()))}\nThe replicas are equal, but only partly stepped."
    )


def _settings(optimizer: Optimizer, inventory: Inventory) -> dict[str, Any]:
    """Names the settings of the parameter groups that are not wholly excluded."""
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


def _setting_values(optimizer: Optimizer, inventory: Inventory) -> list[Any]:
    groups = _shared_groups(optimizer, inventory)
    return [group.get(key) for group in groups for key in optimizer.defaults]


def _settings_digest(values: list[Any]) -> bytes | None:
    """Hashes the settings quickly, since this runs in every step. None unless all are plain."""
    try:
        return zlib.crc32(marshal.dumps(values, 2)).to_bytes(4, "big")
    except ValueError:
        return None


def _read_if_on_cpu(tensor: Tensor) -> Any:
    return tensor.tolist() if tensor.is_cpu else None  # Reading it would wait for the device.
