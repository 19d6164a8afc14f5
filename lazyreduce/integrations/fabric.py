"""lazyreduce for Lightning Fabric. Importing this registers the strategy as "lazyreduce"."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._coordinator import Coordinator
from ._setup import (
    CommHookChoice,
    check_overlap,
    check_precision,
    check_strategy_options,
    group_timeout,
    needing,
)

with needing("lightning"):
    from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
    from lightning.fabric.strategies.strategy import _BackwardSyncControl

if TYPE_CHECKING:
    from lightning.fabric.accelerators import Accelerator
    from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, Precision
    from typing_extensions import Unpack

    from ._setup import StrategyOptions

__all__ = ["LazyReduceStrategy"]


class LazyReduceStrategy(DDPStrategy):
    """Takes the place of `DDPStrategy`: `Fabric(strategy=LazyReduceStrategy())`.

    Args:
        overlap: Whether to send gradients while backward goes on, as `lazyreduce.overlap` does.
        ddp_comm_state, ddp_comm_hook, ddp_comm_wrapper: A communication hook for all models, as
            the Trainer's `DDPStrategy` takes it.
        **options: Those of `lazyreduce.sync`. `buffers` defaults to "forward", and `timeout`
            also becomes the process group's. The other arguments are `DDPStrategy`'s.
    """

    def __init__(
        self,
        accelerator: "Accelerator | None" = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: "ClusterEnvironment | None" = None,
        checkpoint_io: "CheckpointIO | None" = None,
        precision: "Precision | None" = None,
        process_group_backend: str | None = None,
        *,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        overlap: bool = False,
        **options: "Unpack[StrategyOptions]",
    ) -> None:
        checked = check_strategy_options(options)
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision,
            process_group_backend,
            timeout=group_timeout(checked),
            start_method=start_method,
        )
        self._coordinator = Coordinator(
            checked, overlaps=check_overlap(overlap), watches_forward=True
        )
        self._hook = CommHookChoice(ddp_comm_state, ddp_comm_hook, ddp_comm_wrapper)
        self._backward_sync_control = _NoSyncControl(self._coordinator)

    def setup_environment(self) -> None:
        check_precision(self.precision)
        super().setup_environment()

    def setup_module(self, module: nn.Module) -> nn.Module:  # type: ignore[override]
        if not len(self._coordinator.models):
            self._hook.register_on(self._coordinator)
        self._coordinator.adopt(module)
        return module

    # If Fabric sees that `backward` is overridden, it forbids every other pass through a model,
    # such as a gradient penalty's `autograd.grad`. `wraps` hides the override from it.
    @functools.wraps(DDPStrategy.backward)
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        with self._coordinator.backward():
            super().backward(tensor, module, *args, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self._wait_to("clip")
        self.precision.unscale_gradients(optimizer)
        parameters: list[Tensor] = list(self.precision.main_params(optimizer))
        if (norm := self._coordinator.clip_norm(parameters, max_norm, norm_type)) is None:
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "the norm of the ranks' gradients is non-finite, so they cannot be clipped. To "
                "go on all the same, pass error_if_nonfinite=False."
            )
        return norm

    def clip_gradients_value(self, *args: Any, **kwargs: Any) -> None:
        self._wait_to("clip")
        super().clip_gradients_value(*args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:  # type: ignore[override]
        if kwargs.get("closure") is None:
            self._wait_to("step", optimizer)
        else:
            kwargs["closure"] = self._coordinator.averaging_closure(kwargs["closure"], optimizer)
        result = super().optimizer_step(optimizer, **kwargs)
        self._coordinator.after_step(optimizer)
        return result

    def _wait_to(self, action: str, optimizer: Optimizer | None = None) -> None:
        scaler = getattr(self.precision, "scaler", None)
        self._coordinator.before(action, scaler, optimizer=optimizer)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(
            "lazyreduce", cls, description="Data parallelism by lazyreduce", override=True
        )


class _NoSyncControl(_BackwardSyncControl):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def no_backward_sync(
        self, module: nn.Module, enabled: bool
    ) -> contextlib.AbstractContextManager[None]:
        return self._coordinator.deferring(module) if enabled else contextlib.nullcontext()


LazyReduceStrategy.register_strategies(STRATEGY_REGISTRY)
