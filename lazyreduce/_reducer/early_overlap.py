"""One overlapped backward: the hooks that feed the early plan, and learn the next."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from .._options import Options
from .early_ending import Early
from .early_hold import Hold
from .early_sender import Sender
from .gradients import is_fit
from .hooks import weakly
from .inventory import Inventory, parameters_of
from .state import GroupState


class Overlap:
    """It ends with `finish` or `abandon`, or when it is dropped after a backward that raised."""

    def __init__(
        self,
        state: GroupState,
        inventory: Inventory,
        options: Options,
        sending: "Future[Sender | None]",
    ) -> None:
        self._inventory, self._sending, self._counts = inventory, sending, bool(options.weight)
        self._forecast = state.forecasts.of(inventory.keys)
        self._hold = Hold(state.group, inventory)
        self._writes: list[int] = []
        # Each is due at the write that was its last in the last step.
        self._writes_to_come = dict(self._forecast.writes)
        self._due: list[int] = []
        self._nodes: dict[int, Any] = {}  # One lives only while something holds it.
        written = _torch.never_compiled(weakly(self._written))
        hooks = [register_optimizer_step_pre_hook(_torch.never_compiled(weakly(self._refuse_step)))]
        for position, parameter in enumerate(inventory.parameters):
            if parameter.requires_grad:
                node = self._nodes[position] = _torch.accumulator_of(parameter)
                hooks.append(node.register_hook(lambda *_, i=position: written(i)))
        self.abandon: Callable[[], Any] = weakref.finalize(self, _end, hooks, self._hold, sending)

    def finish(self) -> Early:
        """Backward is over. What has not come travels as zeros."""
        try:
            wait([self._sending])
            self._take_due()
        finally:
            self.abandon()
        self._forecast.learn(self._writes, self._hold.unfit)
        return Early(_sender_of(self._sending), self._hold, self._forecast)

    def _written(self, position: int) -> None:
        parameter, manifest = self._inventory.parameters[position], self._inventory.manifest
        if (grad := parameter.grad) is None:
            return
        self._writes.append(position)
        self._hold.note(position)
        is_plain = type(grad) is Tensor and is_fit(parameter, grad, manifest.grad_dtypes[position])
        # The program may have converted the parameter since the ranks agreed on it.
        if not is_plain or _layout_of(parameter) != manifest.layouts[position]:
            self._hold.unfit.add(position)
        self._writes_to_come[position] = self._writes_to_come.get(position, 1) - 1
        if self._writes_to_come[position] == 0:
            self._due.append(position)
        if self._due and self._sending.done():
            self._take_due()

    def _take_due(self) -> None:
        due, self._due, hold = self._due, [], self._hold
        if (sender := _sender_of(self._sending)) is None:
            return
        for position in due:
            if (
                position in sender.planned
                and position not in hold.unfit
                and hold.is_as_left(position)
            ):
                grad = hold.take(position, self._nodes[position])
                if self._counts:  # Or else zeros take its place.
                    sender.take(position, grad)

    def _refuse_step(self, optimizer: Optimizer, *_: Any) -> None:
        written = {id(self._inventory.parameters[i]) for i in self._writes}
        if not written.isdisjoint(map(id, parameters_of(optimizer))):
            raise RuntimeError(
                "an optimizer stepped while lazyreduce was overlapping backward, when .grad is "
                "undefined. Step after backward, and outside lazyreduce.overlap."
            )


def _layout_of(parameter: Tensor) -> tuple[Any, Any]:
    return parameter.shape, parameter.stride() if parameter.layout is torch.strided else None


def _sender_of(sending: "Future[Sender | None]") -> Sender | None:
    """A failure has made the group unusable, so the sync will raise it."""
    return None if sending.exception() else sending.result()


def _end(hooks: list[Any], hold: Hold, sending: "Future[Sender | None]") -> None:
    for hook in hooks:
        hook.remove()
    hold.end()
    sending.add_done_callback(_release)


def _release(sending: "Future[Sender | None]") -> None:
    if sender := _sender_of(sending):
        sender.release()
