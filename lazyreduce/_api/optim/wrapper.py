"""The entry point for a loop that would rather not mention syncing."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ... import _torch
from ..._options import Options, SyncOptions, check_choice, check_number, parse
from ..._pipeline import ledger
from ..._pipeline.agree.agreement import Proposal, agree, checking
from ..._pipeline.call import call
from ..._pipeline.collect.inventory import Scope, collect, parameters_of
from ..._pipeline.report import Report
from ..._pipeline.state import GroupState, state_of
from ..._pipeline.steps import synchronize
from ..._torch import never_compiled
from ..replicas import copy_replica
from . import joint
from .settle import Settled, settle
from .shards import Shards, check_shardable, on_cpu

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What a scaler sets on an optimizer for the length of a step.
_FROM_SCALER = ("found_inf", "grad_scale")


@never_compiled
def wrap_optimizer(
    optimizer: Optimizer,
    model: nn.Module | None = None,
    *,
    max_grad_norm: float | None = None,
    shard: bool = False,
    **options: "Unpack[SyncOptions]",
) -> "WrappedOptimizer":
    """Broadcasts the parameters, and returns an optimizer whose `step()` syncs, clips and steps.

    Args:
        optimizer: Only its own parameters are reduced.
        model: Supplies names and buffers, and is broadcast whole.
        max_grad_norm: Clips the averaged gradients to this norm.
        shard: Each rank steps, and holds state for, only its share of the parameters. The
            optimizer must update each parameter independently of the others.
        **options: Those of `sync`.
    """
    with call("wrap_optimizer", options) as session:
        with checking(session.group, "wrap_optimizer"):
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"expected a torch optimizer, not {type(optimizer).__name__}.")
            if isinstance(optimizer, WrappedOptimizer):
                raise TypeError("this optimizer is wrapped already. Wrap it only once.")
            if model is not None and not isinstance(model, nn.Module):
                raise TypeError(f"model must be a module or None, not {type(model).__name__}.")
            if max_grad_norm is not None and max_grad_norm != float("inf"):
                max_grad_norm = check_number("max_grad_norm", max_grad_norm)
            if check_choice("shard", shard, (True, False)):
                check_shardable(optimizer)
            checked = parse(options)
        scope = Scope((("", optimizer),), model)

        def propose(hidden: frozenset[str]) -> Proposal[None]:
            inventory = collect(scope, checked.exclude, False, hidden)
            terms: dict[str, Any] = {"max_grad_norm": max_grad_norm, "shard": bool(shard)}
            if not shard:  # Ranks with different state would step differently.
                entries = zip(inventory.manifest.specs, inventory.parameters)
                stateful = [spec.key for spec, p in entries if optimizer.state.get(p)]
                terms["parameters with optimizer state"] = stateful
            return Proposal(terms, inventory, None, None)

        agree(session.group, "wrap_optimizer", propose)
        whole = scope if model is None else Scope((("", model), *scope.parts), model)
        copy_replica(session, whole, checked)
        shards = Shards(optimizer) if shard else None
        if shards:
            shards.divide_state(session, scope, checked)
    return WrappedOptimizer(optimizer, scope, checked, max_grad_norm, shards)


class WrappedOptimizer(Optimizer):
    """Made by `wrap_optimizer`. Attributes, hooks and state are the wrapped optimizer's."""

    optimizer: Optimizer
    _scope: Scope
    _options: Options
    _max_grad_norm: float | None
    _shards: Shards | None

    def __init__(
        self,
        optimizer: Optimizer,
        scope: Scope,
        options: Options,
        max_grad_norm: float | None,
        shards: Shards | None,
    ) -> None:
        self.__setstate__(
            {
                "optimizer": optimizer,
                "_scope": scope,
                "_options": options,
                "_max_grad_norm": max_grad_norm,
                "_shards": shards,
            }
        )

    @never_compiled
    def sync(self, **options: "Unpack[SyncOptions]") -> Report:
        """Averages the gradients now, on every rank, with these options over the wrapper's.

        `step()` does not send them again unless a backward pass has run or a `.grad` was replaced.
        """
        with call("sync", options, self._options) as session:
            with checking(session.group, "sync"):
                checked = parse(options, self._options)
            return synchronize(session, self._scope, checked).report

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """With a closure, each evaluation is synced, and the loss is averaged as the gradients."""
        scaler = self._take_scaler()
        if closure is not None and scaler is None and self._shards is None:
            return self._step_with(closure, kwargs)
        with torch.enable_grad():
            loss = closure() if closure else None
        with call("step", {}, self._options) as session:
            settled = self._settle(session, scaler)
            loss = self._average(session, settled, loss) if closure else None
            step = self._prepare_step(session, settled, scaler, kwargs)
            if step and self._shards:
                step = self._shards.step(session, settled.inventory, self._options, step)
        result = step() if step else None
        if self._shards or not self._options.takes_mean:
            receipts, parameters = session.receipts, settled.inventory.parameters
            receipts.record(parameters, False, settled.factor, stepped=True)
        return loss if closure else result

    def _step_with(self, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        evaluated = False

        def synced_closure() -> Any:
            nonlocal evaluated
            evaluated, loss = True, closure()
            with call("step", {}, self._options) as session:
                settled = self._settle(session, None)
                self._clip(session, settled)
                return self._average(session, settled, loss)

        result = self.optimizer.step(synced_closure, **kwargs)
        if not evaluated:
            raise RuntimeError(
                f"{type(self.optimizer).__name__} stepped without calling the closure, so on "
                "gradients that were not synced. Run backward yourself, and call step() bare."
            )
        return result

    def _settle(self, session: GroupState, scaler: GradScaler | None) -> Settled:
        if scaler is not None and _torch.has_unscaled(scaler, self.optimizer):
            with checking(session.group, "step"):
                raise RuntimeError(
                    "scaler.unscale_ was given the plain optimizer, so the gradients would be "
                    "unscaled twice. Give it the one that wrap_optimizer returned."
                )
        unscaled = scaler is not None and _torch.has_unscaled(scaler, self)
        parameters = parameters_of(self.optimizer)
        settled = settle(session, self._scope, self._options, parameters, self._shards, unscaled)
        if self._shards and settled.owners:
            self._shards.keep_own(session.group.rank, settled.inventory, settled.owners)
        return settled

    def _prepare_step(
        self,
        session: GroupState,
        settled: Settled,
        scaler: GradScaler | None,
        kwargs: dict[str, Any],
    ) -> Callable[[], Any] | None:
        """Unscales and clips. Returns the step to take, or None if all ranks skip it."""
        step = partial(self.optimizer.step, **kwargs)
        if scaler is None:
            self._clip(session, settled)
            return step
        # torch's fused optimizers unscale and skip on the device, so the host need not wait.
        fused = bool(self.optimizer.defaults.get("fused")) and getattr(
            self.optimizer, _torch.SCALER_CALLS_STEP, False
        )
        is_scaled = not _torch.has_unscaled(scaler, self)
        unscale = is_scaled and (not fused or self._max_grad_norm is not None)
        overflow = joint.find_overflow(session, scaler, self, unscale, self._options.transport)
        if not fused and overflow.item():
            return None
        self._clip(session, settled)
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

    def _average(self, session: GroupState, settled: Settled, loss: Any) -> Any:
        transport = self._options.transport
        return joint.average_loss(session, settled.inventory, loss, settled.factor, transport)

    def _clip(self, session: GroupState, settled: Settled) -> None:
        if self._max_grad_norm is not None:
            sharded, transport = self._shards is not None, self._options.transport
            joint.clip(session, settled.inventory, sharded, self._max_grad_norm, transport)

    def _take_scaler(self) -> GradScaler | None:
        if not vars(self).pop("_scaler_is_calling", False):
            return None
        if scaler := _torch.calling_scaler():
            return scaler
        raise RuntimeError(
            "only torch's GradScaler can step a wrapped optimizer. With another scaler, call "
            "lazyreduce.sync(model) after backward, and step the plain optimizer."
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self.optimizer.zero_grad()  # Not every optimizer takes the argument.
        else:
            self.optimizer.zero_grad(set_to_none=False)
        if self._shards:
            self._shards.zero_dropped(set_to_none)
        receipts = state_of(self._options.group).receipts
        receipts.mark_zeroed(parameters_of(self.optimizer))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's. With `shard=True` it raises: use `full_state_dict`."""
        return self.optimizer.state_dict()

    @never_compiled
    def full_state_dict(self) -> dict[str, Any] | None:
        """Call it on all ranks. The first gets the plain optimizer's `state_dict`, on the CPU.

        The others get None. It serves with and without `shard`.
        """
        if self._shards is None:
            is_first = state_of(self._options.group).group.rank == 0
            return on_cpu(self.optimizer.state_dict()) if is_first else None
        with call("full_state_dict", {}, self._options) as session:
            return self._shards.gather(session, self._scope, self._options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a plain optimizer's `state_dict`. With `shard=True`, keeps this rank's share."""
        if self._shards is None:
            self.optimizer.load_state_dict(state_dict)
        else:
            inventory = collect(self._scope, self._options.exclude, False)
            self._shards.load(state_of(self._options.group), inventory, state_dict)

    def __getattr__(self, name: str) -> Any:
        if name == _torch.SCALER_CALLS_STEP:
            return True  # Otherwise a scaler would skip step() on the ranks with an inf alone.
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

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
        if self._shards:
            self._shards.refuse_partial_state()
        return {name: vars(self)[name] for name in WrappedOptimizer.__annotations__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ledger.readers.add(self)

    def __repr__(self) -> str:
        return f"lazyreduce.wrap_optimizer({self.optimizer!r})"
