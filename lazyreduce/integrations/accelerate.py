"""lazyreduce for Hugging Face Accelerate."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ._coordinator import Coordinator
from ._setup import ChosenOptions, conflict, needing, pop_chosen_options

with needing("accelerate"):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import DistributedType

__all__ = ["LazyReduceAccelerator"]

_RIVALS = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "megatron_lm": "Megatron-LM"}
_CURE = "Take it out of the arguments and of `accelerate config`, or train without lazyreduce."


class LazyReduceAccelerator(Accelerator):
    """Takes the place of `Accelerator`. `prepare` returns each model without a DDP wrapper.

    It takes `Accelerator`'s arguments, and as keywords `overlap` and the options of
    `lazyreduce.sync`. `buffers` defaults to "forward".
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        choices = pop_chosen_options(kwargs)
        _refuse_rivals(kwargs)
        super().__init__(*args, **kwargs)
        self._take_over(choices)

    def _take_over(self, choices: ChosenOptions, owns_loop: bool = False) -> None:
        """Sets up the syncing. `owns_loop` says that the caller calls `before_forward` itself."""
        if self.distributed_type is DistributedType.XLA:
            raise conflict("XLA", "Train without lazyreduce.")
        if rival := _RIVALS.get(self.distributed_type.value.lower()):
            raise conflict(rival, _CURE)
        layout = self.parallelism_config
        if layout and layout.total_size != layout.dp_replicate_size:
            raise conflict("a parallelism_config that shards the model or its inputs", _CURE)
        handler = self.ddp_handler
        options = choices.options
        if handler and handler.broadcast_buffers is False and not choices.has_chosen_buffers:
            options = options.without_buffers()
        self._coordinator = Coordinator(
            options, overlaps=choices.overlaps, watches_forward=not owns_loop
        )

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        for model in self._models:
            self._unmark(model)
        return prepared

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if model in self._coordinator.models:
            model._is_accelerate_prepared = True
        # Accelerate's `evaluation_mode` prepares the model as usual, but leaves out DDP.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            if self.ddp_handler and not self._coordinator.models.options.comm_hook:
                self.ddp_handler.register_comm_hook(self._coordinator)
            self._coordinator.adopt(model)
        self._unmark(model)
        return model

    def _unmark(self, model: Any) -> None:
        """Clears the "prepared" mark, or a plain Accelerator would leave the model unsynced."""
        if model in self._coordinator.models:
            model._is_accelerate_prepared = False

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if self.has_lomo_optimizer:
            raise conflict("LOMO", "Use an optimizer that steps after backward.")
        if isinstance(prepared, AcceleratedOptimizer):
            prepared.__class__ = _SettlingOptimizer
            prepared._coordinator = self._coordinator
        return prepared

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with self._coordinator.deferring(model):
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with self._coordinator.backward():
            super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.unscale_gradients()
        norm = self._coordinator.clip_norm(parameters, max_norm, norm_type)
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type) if norm is None else norm

    def unscale_gradients(self, optimizer: Any = None) -> None:
        # Both of Accelerate's ways to clip start here, with or without a scaler.
        self._coordinator.before("clip", self.scaler)
        super().unscale_gradients(optimizer)

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.num_processes == 1:
            return super().join_uneven_inputs(*args, **kwargs)
        raise NotImplementedError(
            "join_uneven_inputs needs a DDP wrapper, which this adapter leaves out. Iterate with "
            "lazyreduce.lockstep(loader); on a rank that has run out, skip backward but still clip "
            "and step."
        )


class _SettlingOptimizer(AcceleratedOptimizer):
    """Waits for the other ranks before a step. Files of format 2 name it, so the name stays."""

    _coordinator: Coordinator | None = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        coordinator = self._coordinator
        if coordinator is None or not self.gradient_state.sync_gradients:
            return super().step(closure)
        if closure is None:
            coordinator.before("step", self.scaler, optimizer=self.optimizer)
        result = super().step(closure and coordinator.averaging_closure(closure, self.optimizer))
        coordinator.after_step(self.optimizer)
        return result

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles as Accelerate's own class, since no accelerator knows a copy's parameters."""
        state = {**super().__getstate__()}
        state.pop("_coordinator", None)
        return object.__new__, (AcceleratedOptimizer,), state


def _refuse_rivals(keywords: dict[str, Any]) -> None:
    """Raises for DeepSpeed, FSDP or Megatron-LM, before Accelerate imports or configures them."""
    for key, rival in _RIVALS.items():
        given = keywords.get(f"{key}_plugin") or keywords.get(f"{key}_plugins")
        if given or os.environ.get(f"ACCELERATE_USE_{key.upper()}", "").lower() == "true":
            raise conflict(rival, _CURE)
