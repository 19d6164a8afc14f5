"""An optimizer whose step syncs, clips and steps."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .. import _torch
from .._options import Options, SyncOptions, parse
from .._reducer.agreement import checking
from .._reducer.books import note_sums
from .._reducer.edits import BackwardWrites, forget_writes
from .._reducer.inventory import Inventory, Scope, collect, parameters_of
from .._reducer.ledger import Occasion, Reader
from .._reducer.report import Report
from .._reducer.state import GroupState, SavedGroup, all_states, call, ranks_of, state_of
from .._reducer.steps import agree_on_sync, finish_sync
from .._torch import never_compiled
from . import joint
from .before_step import Step, sync_before_step
from .checkpoints import gather_state, load_share, on_cpu, refuse_to_drop_state
from .own_methods import guarded, has_own_methods
from .shards import LOST_WITH_A_RANK, PARTIAL_STATE, Shards

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What a scaler sets on an optimizer for the length of a step.
_FROM_SCALER = ("found_inf", "grad_scale")


class WrappedOptimizer(Optimizer):
    """Made by `wrap_optimizer`. Attributes, hooks and state are the wrapped optimizer's."""

    __module__ = "lazyreduce"

    optimizer: Optimizer
    _scope: Scope
    _options: Options
    _max_grad_norm: float | None
    _shards: Shards | None
    _reader: Reader
    _writes: BackwardWrites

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
            _scope=scope,
            _options=options,
            _max_grad_norm=max_grad_norm,
            _shards=shards,
            _reader=Reader(partial(parameters_of, optimizer), may_sum),
            _writes=BackwardWrites(),
            _has_own_methods=has_own_methods(optimizer),
            _has_stepped=False,
        )
        self._writes.follow(parameters_of(optimizer))

    @never_compiled
    def sync(self, **options: "Unpack[SyncOptions]") -> Report:
        """Averages the gradients now, on every rank, with these options over the wrapper's.

        `step()` does not send them again unless a backward pass has run or a `.grad` was replaced.
        """
        with self._call("sync", options) as state:
            with checking(state.group, "sync"):
                checked = parse(options, self._options)
            agreement = agree_on_sync(state, self._scope, checked, Occasion.ASKED)
            report = finish_sync(state, agreement).report
            if checked.group is not self._options.group and not checked.takes_mean:
                note_sums(state, agreement.local.inventory)
            return report

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """With a closure, each evaluation is synced, and the loss is averaged as the gradients."""
        is_scaled = vars(self).pop("_scaler_is_calling", False)
        if closure is not None and not is_scaled and self._shards is None:
            return self._step_with(closure, kwargs)
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._call("step", {}) as state:
            with checking(state.group, "step"):
                scaler = joint.calling_scaler(self.optimizer) if is_scaled else None
                if scaler is not None and self._must_unscale(scaler):
                    joint.refuse_float16(self.optimizer)
            inventory, loss = self._sync_before_step(state, scaler, closure is not None, loss)
            step = self._prepare_step(state, inventory, scaler, kwargs)
            if step and self._shards:
                step = self._shards.step(state, inventory, self._options, step)
        result = step() if step else None
        return loss if closure else result

    def _step_with(self, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        evaluated, state = False, state_of(self._options.group)
        if self._options.verify and state.group.size > 1 and not self._has_stepped:
            # It may move the weights apart, as SAM does, before it calls the closure.
            state.replicas.pin(collect(state.manifests, self._scope, self._options))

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
        vars(self)["_has_stepped"] = True
        self._writes.follow(parameters_of(self.optimizer))
        unscaled = scaler is not None and _torch.has_unscaled(scaler, self)
        step = Step(has_closure, scaler is not None, unscaled, self._max_grad_norm)
        remember = self._reader.may_sum or self._has_own_methods
        return sync_before_step(
            state, self._scope, self._options, step, self._shards, loss, remember
        )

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
        overflow = joint.find_overflow(state, scaler, self, unscale, self._options.transport)
        if not fused and overflow.item():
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
        """torch's fused optimizers unscale and skip on the device, so the host need not wait."""
        takes_scale = getattr(self.optimizer, _torch.SCALER_CALLS_STEP, False)
        return bool(self.optimizer.defaults.get("fused") and takes_scale)

    def _must_unscale(self, scaler: GradScaler) -> bool:
        is_needed = not self._is_fused() or self._max_grad_norm is not None
        return is_needed and not _torch.has_unscaled(scaler, self)

    def _clip(self, state: GroupState, inventory: Inventory) -> None:
        if self._max_grad_norm is not None:
            sharded, transport = self._shards is not None, self._options.transport
            joint.clip(state, inventory, sharded, self._max_grad_norm, transport)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self.optimizer.zero_grad()  # Not every optimizer takes the argument.
        else:
            self.optimizer.zero_grad(set_to_none=False)
        stand_ins = self._shards.zero_dropped(set_to_none) if self._shards else []
        parameters = parameters_of(self.optimizer)
        for state in all_states():
            state.ledger.zeroed(parameters, stand_ins)
        forget_writes(parameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._writes.follow(parameters_of(self.optimizer))

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's. With `shard=True` it raises: use `full_state_dict`."""
        return self.optimizer.state_dict()

    @never_compiled
    def full_state_dict(self) -> dict[str, Any] | None:
        """Call it on all ranks. The first gets the plain optimizer's `state_dict`, on the CPU.

        The others get None. It works with and without `shard`, and raises where it would lose
        another rank's state for excluded parameters.
        """
        with self._call("full_state_dict", {}) as state:
            refuse_to_drop_state(state, self.optimizer, self._scope, self._options)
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
            # The values are of local gradients; we ask the scaler itself after the sync.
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
        """A file holds none of our private classes, so that those are free to change."""
        if self._shards:
            raise RuntimeError(PARTIAL_STATE)
        options = {name: getattr(self._options, name) for name in SyncOptions.__annotations__}
        return {
            "optimizer": self.optimizer,
            "model": self._scope.model,
            "norms": self._scope.norms,
            "options": {**options, "group": ranks_of(self._options.group)},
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
            ranks = state["options"]["group"]
            options = Options(**{**state["options"], "group": ranks and SavedGroup(ranks)})
        WrappedOptimizer.__init__(self, optimizer, scope, options, norm, None)

    def __repr__(self) -> str:
        return f"lazyreduce.wrap_optimizer({self.optimizer!r})"
