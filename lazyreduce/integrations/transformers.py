"""lazyreduce for the Trainer of Hugging Face Transformers."""

from typing import Any

from ._setup import conflict, needing, pop_chosen_options

with needing("transformers", "accelerate"):
    import accelerate  # noqa: F401  Transformers would miss it only when a Trainer is made.
    from transformers import Trainer

from .accelerate import LazyReduceAccelerator, _refuse_rivals

__all__ = ["LazyReduceTrainer"]


class LazyReduceTrainer(Trainer):
    """Takes the place of `Trainer`. To a subclass of that, add it as the first base.

    It takes `Trainer`'s arguments, and as keywords `overlap` and the options of `lazyreduce.sync`.
    `buffers` defaults to "forward". Trainer weights the loss by token counts itself, and expects
    a plain mean over the ranks: leave `weight`, `loss_reduction` and `divisor` alone for that.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._choices = pop_chosen_options(kwargs)
        super().__init__(*args, **kwargs)
        if getattr(self, "is_distributed_loading_by_transformers", False):
            raise conflict("a model that is sharded as it loads", "Load it whole on each rank.")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Trainer calls DDP's wrapper only in `training_step`, which any subclass may override.
        own, training_step = vars(self).get("training_step"), self.training_step

        def broadcast_and_step(model: Any, *args: Any, **kwargs: Any) -> Any:
            self.accelerator._coordinator.before_forward(model)
            return training_step(model, *args, **kwargs)

        vars(self)["training_step"] = broadcast_and_step
        try:
            return super().train(*args, **kwargs)
        finally:
            del self.training_step
            if own is not None:
                vars(self)["training_step"] = own

    def create_accelerator_and_postprocess(self) -> None:
        for argument, rival in (("fsdp", "FSDP"), ("deepspeed", "DeepSpeed")):
            if getattr(self.args, argument):
                raise conflict(rival, f"Take {argument}= out of the TrainingArguments.")
        _refuse_rivals({})
        super().create_accelerator_and_postprocess()
        # Trainer offers no way to choose the accelerator's class, so change it afterwards. Unlike
        # overriding `training_step`, this covers the many subclasses that have their own.
        self.accelerator.__class__ = LazyReduceAccelerator
        self.accelerator._take_over(self._choices, owns_loop=True)
