"""lazyreduce for Lightning's Trainer. Importing this registers the strategy as "lazyreduce"."""

import contextlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._optim.shards import needs_closure
from .._reducer.inventory import excluded_names, parameters_of
from .._torch import ignoring_in_ddp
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
    from lightning.fabric.utilities.data import sized_len
    from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
    from lightning.pytorch.utilities import CombinedLoader

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
    from typing_extensions import Unpack

    from ._setup import StrategyOptions

__all__ = ["LazyReduceStrategy"]

_ALLOWS_NO_BATCHES = "allow_zero_length_dataloader_with_multiple_devices"


class LazyReduceStrategy(DDPStrategy):
    """Takes the place of `DDPStrategy`: `Trainer(strategy=LazyReduceStrategy())`.

    Args:
        overlap: Whether to send gradients while backward goes on, as `lazyreduce.overlap` does.
        **options: Those of `lazyreduce.sync`. `buffers` defaults to "forward", and `timeout`
            also becomes the process group's. The other arguments are `DDPStrategy`'s.
    """

    def __init__(
        self,
        accelerator: "Accelerator | None" = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: "ClusterEnvironment | None" = None,
        checkpoint_io: "CheckpointIO | None" = None,
        precision_plugin: "Precision | None" = None,
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        *,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        overlap: bool = False,
        **options: "Unpack[StrategyOptions]",
    ) -> None:
        checked = check_strategy_options(options)
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            ddp_comm_state=ddp_comm_state,
            model_averaging_period=model_averaging_period,
            process_group_backend=process_group_backend,
            timeout=group_timeout(checked),
            start_method=start_method,
        )
        self._options, self._overlaps, self._is_stepping = checked, overlap, False
        self._hook = CommHookChoice(ddp_comm_state, ddp_comm_hook, ddp_comm_wrapper)
        self._coordinator = Coordinator(checked, overlaps=check_overlap(overlap))

    def setup_environment(self) -> None:
        check_precision(self.precision_plugin)
        super().setup_environment()

    def setup(self, trainer: "Trainer") -> None:
        assert self.model is not None
        # Outside `fit`, Lightning itself broadcasts all but what DDP is told to ignore.
        with ignoring_in_ddp(self.model, excluded_names(self.model, self._options.exclude)):
            super().setup(trainer)

    def teardown(self) -> None:
        vars(self.precision_plugin).pop("clip_grad_by_norm", None)
        super().teardown()

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        plugin, coordinator = self.precision_plugin, self._coordinator
        if coordinator.has_local_parameters and not self._is_stepping:  # A step has waited already.
            coordinator.before("clip")
        if coordinator.clip_norm(list(plugin.main_params(optimizer)), clip_val) is None:
            type(plugin).clip_grad_by_norm(plugin, optimizer, clip_val)

    def configure_ddp(self) -> None:
        assert self.model is not None
        # Each `fit` comes here, perhaps with another model.
        self._coordinator = Coordinator(self._options, overlaps=self._overlaps)
        self._hook.register_on(self._coordinator)
        self._coordinator.adopt(self.model)
        # Lightning clips through the precision plugin, without asking the strategy.
        vars(self.precision_plugin)["clip_grad_by_norm"] = self._clip_by_norm

    @contextlib.contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        assert self.model is not None
        with self._coordinator.deferring(self.model):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        assert module is not None and self.model is not None
        # Under manual optimization, Lightning ends each of DDP's forwards with syncing turned off.
        self._coordinator.before_forward(self.model, may_sync=module.automatic_optimization)
        output = super().training_step(*args, **kwargs)
        if output is None and self.world_size > 1 and module.automatic_optimization:
            # Lightning refuses None on several ranks. This loss reaches no parameter.
            return torch.zeros((), device=self.root_device, requires_grad=True)
        return output

    def on_validation_start(self) -> None:
        assert self.lightning_module is not None
        # A loader without a length may give a rank no batch, and so no `validation_step`.
        loaders = CombinedLoader(self.lightning_module.trainer.val_dataloaders).flattened
        if any(sized_len(loader) is None for loader in loaders):
            self._before_validating()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._before_validating()
        return super().validation_step(*args, **kwargs)

    def _before_validating(self) -> None:
        """Broadcasts the buffers within `fit`, unless some ranks may skip the whole validation."""
        module = self.lightning_module
        assert module is not None and self.model is not None
        owners = (module, getattr(module.trainer, "datamodule", None))
        may_skip = any(getattr(owner, _ALLOWS_NO_BATCHES, False) for owner in owners)
        if module.trainer.state.fn == "fit" and not may_skip:
            self._coordinator.before_forward(self.model, may_sync=False)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        # Lightning's `post_backward` comes too late: `on_after_backward` expects synced gradients.
        module, precision = self.lightning_module, self.precision_plugin
        assert module is not None
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        with self._coordinator.backward():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        closure_loss = precision.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: "LightningModule | nn.Module | None" = None,
        **kwargs: Any,
    ) -> Any:
        assert self.lightning_module is not None
        scaler = getattr(self.precision_plugin, "scaler", None)

        def synced_closure() -> Any:
            loss = closure()
            self._coordinator.before("step", scaler, optimizer=optimizer)
            if scaler is not None and all(p.grad is None for p in parameters_of(optimizer)):
                return None  # Tells Lightning to skip the scaler, which fails without gradients.
            return loss

        # Averaging the loss waits for the GPU, so do it only for an optimizer that needs the loss.
        averaging_closure = self._coordinator.averaging_closure(closure, optimizer, scaler)
        evaluate = averaging_closure if needs_closure(optimizer) else synced_closure
        self._is_stepping = self.lightning_module.automatic_optimization
        try:
            result = super().optimizer_step(optimizer, evaluate, model, **kwargs)
        finally:
            self._is_stepping = False
        self._coordinator.after_step(optimizer)
        return result

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(
            "lazyreduce", cls, description="Data parallelism by lazyreduce", override=True
        )


LazyReduceStrategy.register_strategies(StrategyRegistry)
