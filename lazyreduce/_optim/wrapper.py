"""`wrap_optimizer`, and the optimizer that it returns, whose step syncs, clips and steps."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .. import _torch
from .._options import Options, SyncOptions, check_choice, check_number, parse
from .._reducer import books
from .._reducer.agreement import Proposal, agree_on_target, sharing_errors
from .._reducer.books import SyncCause
from .._reducer.clipping import clip_by_norm
from .._reducer.hooks import Tracker
from .._reducer.inventory import Inventory, Scope, collect, parameters_of
from .._reducer.report import Report
from .._reducer.state import GroupState, SavedGroup, as_saved, call, state_of
from .._reducer.steps import SyncMessage, check_sync, propose_sync, synchronize
from .._reducer.values import average_loss, device_of, is_number
from .._replicas import copy_replica
from .._torch import all_norm_layers, never_compiled
from .checkpoints import gather_state, load_share, on_cpu, refuse_to_drop_state
from .own_methods import guarded, has_own_methods
from .scaler import calling_scaler, find_overflow, refuse_float16
from .shards import LOST_WITH_A_RANK, PARTIAL_STATE, Shards, StateMessage, check_shardable

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What a scaler sets on an optimizer for the length of a step.
_FROM_SCALER = ("found_inf", "grad_scale")

_UNSCALED_TOO_EARLY = (
    "scaler.unscale_ ran before the gradients were synced, so it checked, and you may have "
    "clipped, this rank's gradients alone. Call optimizer.sync() before it, or leave both to "
    "wrap_optimizer(max_grad_norm=...)."
)
_ALREADY_SHARDED = (
    "which shard=True cannot give to one owner. Use shard=False. To shard the optimizer's state, "
    "apply torch's fully_shard to the model."
)
_ONLY_ONE_SHARD = (
    "of which the first rank holds only its own shard. Save the model and the optimizer with "
    "torch.distributed.checkpoint."
)


@never_compiled
def wrap_optimizer(
    optimizer: Optimizer,
    model: nn.Module | None = None,
    *,
    max_grad_norm: float | None = None,
    shard: bool = False,
    per_parameter: bool = False,
    **options: "Unpack[SyncOptions]",
) -> "WrappedOptimizer":
    """Broadcasts the parameters, and returns an optimizer whose `step()` syncs, clips and steps.

    Args:
        optimizer: Only its own parameters are reduced.
        model: Supplies names and buffers, and is broadcast whole. Without it, the running
            statistics are those of the norm layers whose `.weight` the optimizer holds now.
        max_grad_norm: Clips the averaged gradients to this norm.
        shard: Each rank steps, and holds state for, only its share of the parameters.
        per_parameter: Vouches that the optimizer updates each parameter from that parameter's
            gradient and state alone. Sharding needs this for an optimizer that is not torch's own.
        **options: Those of `sync`.
    """
    with call("wrap_optimizer", options) as state:
        with sharing_errors(state.group, "wrap_optimizer"):
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"expected a torch optimizer, not {type(optimizer).__name__}.")
            if isinstance(optimizer, WrappedOptimizer):
                raise TypeError("this optimizer is wrapped already. Wrap it only once.")
            if model is not None and not isinstance(model, nn.Module):
                raise TypeError(f"model must be a module or None, not {type(model).__name__}.")
            if max_grad_norm is not None and max_grad_norm != float("inf"):
                max_grad_norm = check_number("max_grad_norm", max_grad_norm)
            if check_choice("shard", shard, (True, False)):
                check_shardable(
                    optimizer, check_choice("per_parameter", per_parameter, (True, False))
                )
            checked = parse(options)
            finds_norms = model is None and checked.buffers == "statistics" and state.group.size > 1
            scope = Scope((("", optimizer),), model, _norms_of(optimizer) if finds_norms else ())
        earlier = Shards.of(optimizer)

        def propose(inventory: Inventory) -> Proposal[None]:
            if shard:
                _refuse_dtensors(inventory, _ALREADY_SHARDED)
            terms: dict[str, Any] = {"max_grad_norm": max_grad_norm, "shard": bool(shard)}
            # Ranks with different state would step differently.
            if not shard and (earlier is None or earlier.state_is_whole):
                entries = zip(inventory.manifest.specs, inventory.parameters)
                stateful = [spec.key for spec, p in entries if optimizer.state.get(p)]
                terms["parameters with optimizer state"] = stateful
            return Proposal("wrap_optimizer", terms, inventory, None)

        agree_on_target(state, "wrap_optimizer", scope, checked.without_buffers(), propose)
        whole = scope if model is None else Scope((("", model), *scope.parts), model)
        copy_replica(state, whole, checked)
        shards = (earlier or Shards(optimizer)) if shard else None
        if shards:
            shards.is_vouched_for = bool(per_parameter)
            inventory, owners = shards.agree_on_owners(
                state, "wrap_optimizer", scope, checked, may_load_next=True
            )
            for i in [i for i, owner in owners.items() if owner != state.group.rank]:
                optimizer.state.pop(inventory.parameters[i], None)
            shards.state_is_whole = False
    return WrappedOptimizer(optimizer, scope, checked, max_grad_norm, shards)


def _refuse_dtensors(inventory: Inventory, reason: str) -> None:
    if inventory.dtensors and inventory.dtensors.parameter_count:
        raise TypeError(f"{inventory.dtensors.names[0]} is a DTensor, {reason}")


def _norms_of(optimizer: Optimizer) -> tuple[tuple[str, nn.Module], ...]:
    """Finds the norm layers whose `.weight` the optimizer holds, named by its position there."""
    positions = {id(parameter): i for i, parameter in enumerate(parameters_of(optimizer))}
    found: dict[str, Any] = {}
    for norm in all_norm_layers():
        if norm.running_mean is not None and id(norm.weight) in positions:
            other = found.setdefault(f"norm of {positions[id(norm.weight)]}.", norm)
            if other.running_mean is not norm.running_mean:
                raise ValueError(
                    "two norm layers share a weight, so the ranks cannot match their running "
                    "statistics. Pass the model to wrap_optimizer too."
                )
    return tuple(found.items())


class _StepMessage(NamedTuple):
    """What a rank adds to the agreement of the sync before a step."""

    has_loss: Annotated[bool, any]  # The closure has returned a number.
    unscaled_too_early: Annotated[bool, any]
    shards: StateMessage | None


class WrappedOptimizer(Optimizer):
    """The optimizer that `wrap_optimizer` returns.

    Its hooks, its state and any attribute not listed here are those of the plain optimizer.

    Attributes:
        optimizer: The plain optimizer.
        grad_norm: The gradients' norm before the last step clipped them, as a 0-d tensor that is
            the same on all ranks. It is inf or NaN if a scaler has skipped that step, and None
            before the first step and without `max_grad_norm`.
    """

    __module__ = "lazyreduce"

    optimizer: Optimizer
    grad_norm: torch.Tensor | None
    _scope: Scope
    _options: Options
    _max_grad_norm: float | None
    _shards: Shards | None
    _tracker: Tracker

    def __init__(
        self,
        optimizer: Optimizer,
        scope: Scope,
        options: Options,
        max_grad_norm: float | None,
        shards: Shards | None,
    ) -> None:
        may_sum = shards is not None or not options.takes_mean
        vars(self).update(  # Any other attribute is set on the plain optimizer.
            optimizer=optimizer,
            grad_norm=None,
            _scope=scope,
            _options=options,
            _max_grad_norm=max_grad_norm,
            _shards=shards,
            _tracker=Tracker(partial(parameters_of, optimizer), may_sum),
            _has_own_methods=has_own_methods(optimizer),
            _has_stepped=False,
        )
        self._tracker.follow_writes()

    @never_compiled
    def sync(self, **options: "Unpack[SyncOptions]") -> Report:
        """Averages the gradients now. Call it on every rank. The options override the wrapper's.

        `step()` does not send them again unless a backward pass has run or a `.grad` was replaced.
        """
        with self._call("sync", options) as state:
            with sharing_errors(state.group, "sync"):
                checked = parse(options, self._options)
            return synchronize(state, self._scope, checked, SyncCause.OPTIMIZER_SYNC)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Syncs, clips and steps. Call it on every rank.

        With a closure, each evaluation is synced, and the loss is averaged as the gradients are.
        """
        is_scaled = vars(self).pop("_scaler_is_calling", False)
        if closure is not None and not is_scaled and self._shards is None:
            return self._step_with(closure, kwargs)
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._call("step", {}) as state:
            with sharing_errors(state.group, "step"):
                scaler = calling_scaler(self.optimizer) if is_scaled else None
                if scaler is not None and self._must_unscale(scaler):
                    refuse_float16(self.optimizer)
            inventory, loss = self._sync_before_step(state, scaler, closure is not None, loss)
            step = self._prepare_step(state, inventory, scaler, kwargs)
            if step and self._shards:
                step = self._shards.step(state, inventory, self._options, step)
        result = step() if step else None
        return loss if closure else result

    def _step_with(self, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        """Steps with a closure that syncs and clips each time that the optimizer evaluates it."""
        evaluated, state = False, state_of(self._options.group)
        if self._options.verify and state.group.size > 1 and not self._has_stepped:
            # The optimizer may move the replicas apart, as SAM does, before it calls the closure.
            state.replicas.save_checksums(collect(state.manifests, self._scope, self._options))

        def synced_closure() -> Any:
            nonlocal evaluated
            evaluated, loss = True, closure()
            with self._call("step", {}) as state:
                inventory, loss = self._sync_before_step(state, None, True, loss)
                self._clip(state, inventory)
                return loss

        result = self.optimizer.step(synced_closure, **kwargs)
        if not evaluated:
            raise RuntimeError(
                f"{type(self.optimizer).__name__} stepped without calling the closure, so on "
                "gradients that were not synced. Run backward yourself, and call step() without "
                "a closure."
            )
        return result

    def _call(self, name: str, given: Mapping[str, Any]) -> call:
        return call(name, given, self._options, LOST_WITH_A_RANK if self._shards else None)

    def _sync_before_step(
        self, state: GroupState, scaler: GradScaler | None, has_closure: bool, loss: Any
    ) -> tuple[Inventory, Any]:
        """Syncs the gradients that are not synced yet. Also returns `loss`, averaged alike."""
        vars(self)["_has_stepped"] = True
        self._tracker.follow_writes()
        options, shards = self._options, self._shards
        unscaled = scaler is not None and _torch.has_unscaled(scaler, self)

        def propose(inventory: Inventory) -> Proposal[SyncMessage]:
            if shards:
                _refuse_dtensors(inventory, _ALREADY_SHARDED)
                shards.refuse_pre_hooks()
            extra = _StepMessage(
                loss is not None and is_number(loss),
                unscaled and bool(books.with_unsynced_gradients(state, inventory.parameters)),
                shards.message(state, inventory, options.verify) if shards else None,
            )
            proposal = propose_sync(state, inventory, options, SyncCause.STEP, extra=extra)
            proposal.operation = "step"
            # Each of these chooses collectives, so it must be the same on every rank.
            proposal.terms.update(
                closure=has_closure,
                scaler=scaler is not None,
                unscaled=unscaled,
                max_grad_norm=self._max_grad_norm,
                **(shards.terms() if shards else {}),
            )
            return proposal

        agreement = agree_on_target(state, "step", self._scope, options, propose)
        merged, inventory, owners = agreement.merged, agreement.inventory, None
        if merged.extra.unscaled_too_early:
            raise state.group.on_all_ranks(RuntimeError(_UNSCALED_TOO_EARLY))
        if shards:
            wanted = merged.real | merged.without_grad if options.unused == "zeros" else merged.real
            shards.compare_replicas(state, inventory, merged.extra.shards, wanted, options.verify)
            owners = shards.assign(state, inventory, merged.extra.shards, wanted)
        checked = check_sync(state, agreement)
        factor = checked.finish(owners, record=False).factor
        if shards and owners is not None:
            shards.drop_unowned(state.group.rank, inventory, owners, agreement.same_strides)
        for sync in (checked, *checked.checked_parts):
            own, synced = sync.local, sync.merged.past.synced
            keep = bool(shards) or self._has_own_methods or not own.options.takes_mean
            books.note_wrapped_step(
                sync.state, own.inventory, own.options, synced, factor, bool(shards), keep
            )
        if merged.extra.has_loss:
            device = device_of(inventory.parameters)
            loss = average_loss(state, loss, factor, device, options.transport)
        return inventory, loss

    def _prepare_step(
        self,
        state: GroupState,
        inventory: Inventory,
        scaler: GradScaler | None,
        kwargs: dict[str, Any],
    ) -> Callable[[], Any] | None:
        """Unscales and clips. Returns the step to take, or None if all ranks skip it."""
        step = partial(self.optimizer.step, **kwargs)
        if scaler is None:
            self._clip(state, inventory)
            return step
        fused, unscale = self._is_fused(), self._must_unscale(scaler)
        is_scaled = not _torch.has_unscaled(scaler, self)
        overflow = find_overflow(state, scaler, self, unscale, self._options.transport)
        if not fused and overflow.item():
            if self._max_grad_norm is not None:
                self.grad_norm = torch.full_like(overflow, torch.inf)
            return None
        self._clip(state, inventory)
        if not fused:
            return step
        scale = _torch.current_scale(scaler) if is_scaled and not unscale else None

        def fused_step() -> Any:
            vars(self.optimizer).update(found_inf=overflow, grad_scale=scale)
            try:
                return step()
            finally:
                for name in _FROM_SCALER:
                    delattr(self.optimizer, name)

        return fused_step

    def _is_fused(self) -> bool:
        """Whether the optimizer unscales and skips on the device, so the host need not wait."""
        takes_scale = getattr(self.optimizer, _torch.SCALER_CALLS_STEP, False)
        return bool(self.optimizer.defaults.get("fused") and takes_scale)

    def _must_unscale(self, scaler: GradScaler) -> bool:
        """Whether the gradients are still scaled, and no fused step can be left to unscale them."""
        is_needed = not self._is_fused() or self._max_grad_norm is not None
        return is_needed and not _torch.has_unscaled(scaler, self)

    def _clip(self, state: GroupState, inventory: Inventory) -> None:
        """Clips by the norm over all ranks, in which each rank's excluded parameters count too."""
        if self._max_grad_norm is None:
            return
        synced, others = inventory.parameters, inventory.excluded + inventory.dtensor_parameters()
        self.grad_norm = clip_by_norm(
            state, synced, others, self._max_grad_norm, self._options.transport, bool(self._shards)
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self.optimizer.zero_grad()  # Not every optimizer takes the argument.
        else:
            self.optimizer.zero_grad(set_to_none=False)
        placeholders = self._shards.zero_dropped(set_to_none) if self._shards else []
        books.note_zeroed(parameters_of(self.optimizer), placeholders)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._tracker.follow_writes()

    def state_dict(self) -> dict[str, Any]:
        """Returns the plain optimizer's state.

        With `shard=True` it raises: use `full_state_dict`.
        """
        return self.optimizer.state_dict()

    @never_compiled
    def full_state_dict(self) -> dict[str, Any] | None:
        """Returns the plain optimizer's `state_dict`, on the CPU, to the first rank.

        Call it on every rank; the others get None. It works with and without `shard`, and raises
        where it would lose another rank's state for excluded parameters.
        """
        with self._call("full_state_dict", {}) as state:
            with sharing_errors(state.group, "full_state_dict"):
                inventory = collect(state.manifests, self._scope, self._options.without_buffers())
                _refuse_dtensors(inventory, _ONLY_ONE_SHARD)
            refuse_to_drop_state(state, self.optimizer, inventory.excluded)
            if self._shards is not None:
                return gather_state(state, self._shards, self._scope, self._options)
        return on_cpu(self.optimizer.state_dict()) if state.group.rank == 0 else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a plain optimizer's `state_dict`. With `shard=True`, keeps this rank's share."""
        if self._shards is None:
            self.optimizer.load_state_dict(state_dict)
        else:
            state = state_of(self._options.group)
            load_share(state, self._shards, self._scope, self._options, state_dict)

    def __getattr__(self, name: str) -> Any:
        if name == _torch.SCALER_CALLS_STEP:
            return True  # Otherwise a scaler would skip step() on the ranks with an inf alone.
        if name == "optimizer":
            raise AttributeError(name)
        value = getattr(self.optimizer, name)
        if inspect.ismethod(value) and isinstance(value.__self__, Optimizer):
            return guarded(value, self._scope, self._options, self._shards is not None)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FROM_SCALER:
            # A scaler sets these before it calls `step`. Drop them: they are from before the sync.
            vars(self)["_scaler_is_calling"] = True
        elif name in vars(self) or callable(getattr(type(self), name, None)):
            vars(self)[name] = value  # A scheduler patches `step`.
        else:
            setattr(self.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        elif name not in _FROM_SCALER:
            delattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        """Returns a state without our private classes, so that a file does not depend on them."""
        if self._shards:
            raise RuntimeError(PARTIAL_STATE)
        options = {name: getattr(self._options, name) for name in SyncOptions.__annotations__}
        return {
            "optimizer": self.optimizer,
            "model": self._scope.model,
            "norms": self._scope.norms,
            "options": {**options, "group": as_saved(self._options.group)},
            "max_grad_norm": self._max_grad_norm,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        optimizer = state["optimizer"]
        if "_scope" in state:  # Files of formats 1 and 2.
            scope, options, norm = state["_scope"], state["_options"], state["_max_grad_norm"]
        else:
            scope, norm = (
                Scope((("", optimizer),), state["model"], state["norms"]),
                state["max_grad_norm"],
            )
            saved = state["options"]["group"]
            group = SavedGroup(saved) if isinstance(saved, tuple) else saved
            options = Options(**{**state["options"], "group": group})
        WrappedOptimizer.__init__(self, optimizer, scope, options, norm, None)

    def __repr__(self) -> str:
        return f"lazyreduce.wrap_optimizer({self.optimizer!r})"
