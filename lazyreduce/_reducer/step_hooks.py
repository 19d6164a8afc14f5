"""The hooks on every optimizer's step. They are installed by the first call that needs them."""

from functools import cache
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._torch import is_torchs_own, never_compiled
from . import unsynced
from .identity import keys_of
from .inventory import parameters_of
from .state import all_states


@cache
def follow_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Only the rare branch pays for keeping the compiler out.
    if not is_torchs_own(optimizer):
        _before_other_step(optimizer, args, kwargs)


@never_compiled
def _before_other_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    unsynced.before_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))


@never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    parameters = parameters_of(optimizer)
    keys = keys_of(parameters)
    for state in all_states():
        state.drift.stepped(optimizer, parameters, keys)
        state.sums.stepped(parameters, keys)
    unsynced.after_step(optimizer, parameters, keys)
