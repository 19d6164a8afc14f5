"""What each cache and fast path gains: a sync with it, and with it switched off."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import lazyreduce
from lazyreduce._reducer.packing import Packing
from lazyreduce._reducer.state import state_of
from lazyreduce._torch import copy_each

from .timing import progress, time_in_turns

Switch = Callable[[Any], contextlib.AbstractContextManager[Any]]


class _Forgetful(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def _uncached(owner: Any, name: str) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(owner, name, getattr(owner, name).__wrapped__)


@contextlib.contextmanager
def _without_guards(state: Any) -> Any:
    with (
        mock.patch.object(state.manifests, "recognise", lambda _: None),
        mock.patch("lazyreduce._reducer.manifest.metadata_guard", lambda _: None),
        mock.patch("lazyreduce._reducer.gradients.metadata_guard", lambda _: None),
        _uncached(state.manifests, "gradient_guard"),
    ):
        yield


@contextlib.contextmanager
def _without_manifests(state: Any) -> Any:
    with _without_guards(state), _uncached(state.manifests, "_build"):
        yield


_ON_MANY_TENSORS: dict[str, Switch] = {
    "metadata guards": _without_guards,
    "guards and manifests": _without_manifests,
    "plans": lambda state: _uncached(state, "plan_gradients"),
    "bucket views": lambda state: mock.patch.object(state.staging, "_buckets", _Forgetful()),
    "packing by runs": lambda _: mock.patch.object(
        Packing, "pack", lambda _, flat, views, members: copy_each(views, members)
    ),
}
_ON_A_SMALL_MODEL: dict[str, Switch] = {
    "inline gradients": lambda state: mock.patch.object(state.inline, "_rows_for", lambda *_: None),
    "the inline rows": lambda state: _uncached(state.inline, "_rows_for"),
}
_IN_SHARED_MEMORY: dict[str, Switch] = {
    "the agreement in shared memory": lambda state: mock.patch.object(
        state.group.channel, "shortcut", None
    ),
}


def measure(device: torch.device, seconds: float) -> dict[str, Any]:
    rows = {}
    for label, layers, width, transport, switches in (
        ("tiny", 500, 32, "auto", _ON_MANY_TENSORS),
        ("rl", 3, 64, "auto", _ON_A_SMALL_MODEL | _IN_SHARED_MEMORY),
        ("rl, collective", 3, 64, "collective", _ON_A_SMALL_MODEL),
    ):
        progress(f"  {label}")
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device)
        options: Any = {"group": dist.new_group(), "transport": transport}
        work = partial(lazyreduce.sync, model, **options)
        state = state_of(options["group"])
        work()  # This opens the transports, which a switch would otherwise undo.
        for name, switch in switches.items():
            rows[f"{name}, on {label}"] = _with_and_without(
                model, work, partial(switch, state), device, seconds / 8
            )
    return rows


def _with_and_without(
    model: nn.Module, work: Any, switch: Any, device: torch.device, seconds: float
) -> Any:
    active = contextlib.ExitStack()

    def prepare(name: str) -> None:
        active.close()
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        if name == "without":
            active.enter_context(switch())

    with active:
        steps = dict.fromkeys(("with", "without"), lambda _: work())
        return time_in_turns(steps, device, seconds, prepare)
