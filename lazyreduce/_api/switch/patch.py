"""The entry point for programs that build torch's DDP where the user cannot reach it."""

import functools
import gc
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ..._options import BUFFER_MODES, SyncOptions, check_choice, parse
from ..._torch import DDP_BUILDS_REDUCER, TorchDDP, torchs_wrappers
from . import children, layers
from .classes import build
from .layers import Layer
from .startup.sitecustomize import report_at_exit, report_if_unused

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BEYOND_SYNC = {"overlap": (True, False), "buffers": ("forward", *BUFFER_MODES)}

_replaced: dict[str, tuple[Any, Any]] = {}  # Methods of torch's class: the old one, and ours.


class Switch:
    """What `patch` returns. Call `undo`, or use it as a context manager."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        layers.active.append(layer)
        _apply()

    def undo(self) -> None:
        """From now on torch's class builds torch's wrappers. Those that exist stay as they are."""
        self._end(has_failed=False)

    def _end(self, has_failed: bool) -> None:
        if self._layer in layers.active:
            layers.active.remove(self._layer)
            _apply()
            for mark, owner in self._layer.marks.items():
                report_if_unused(mark, owner, has_failed)

    def __enter__(self) -> "Switch":
        if self._layer not in layers.active:
            raise RuntimeError("this switch was undone. Call lazyreduce.patch() again.")
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        self._end(has_failed=kind is not None)


def patch(*, overlap: bool | None = None, **options: "Unpack[SyncOptions]") -> Switch:
    """Makes torch's `DistributedDataParallel` and its subclasses build lazyreduce's wrapper.

    It holds from the call on, whatever was imported before, and in the Python processes that this
    one starts. Call it on every rank, before the program wraps its model.

    Each wrapper is given `overlap` and the options of `sync`. A call under another switch adds its
    options to those of that one. Raises RuntimeError if it comes too late for some wrapper.
    """
    checked = _check({**options} if overlap is None else {**options, "overlap": overlap})
    if not layers.active:
        _refuse_if_late()
    # A child that runs its parent's script again may only load data. The parent reports for all.
    marks = {} if any(layer.is_inherited for layer in layers.active) else layers.new_mark()
    report_at_exit(marks)
    return Switch(Layer(checked, marks))


def inherit(record: Mapping[str, Any]) -> None:
    """`sitecustomize` calls this with what the parent has handed on."""
    Switch(Layer(children.received_options(record), record["marks"], is_inherited=True))


def _check(given: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        name: check_choice(name, given[name], choices)
        for name, choices in _BEYOND_SYNC.items()
        if name in given
    }
    others = {name: value for name, value in given.items() if name not in own}
    parsed = parse(others)
    if parsed.group is not None and not isinstance(parsed.group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group of this rank, not {parsed.group!r}.")
    return {**own, **{name: getattr(parsed, name) for name in others}}


def _apply() -> None:
    """Makes torch's class and the environment follow the switches that are on."""
    if layers.active:
        children.hand_on(layers.options(), layers.marks())
        for name, replacement in _REPLACEMENTS.items():
            if name not in _replaced and name in vars(TorchDDP):
                _replace(name, replacement)
        return
    children.stop_handing_on()
    for name, (old, ours) in list(_replaced.items()):
        if vars(TorchDDP)[name] is ours:  # Or else another library has wrapped it since.
            setattr(TorchDDP, name, old)
    _replaced.clear()


def _replace(name: str, replacement: Callable[..., None]) -> None:
    old = vars(TorchDDP)[name]

    @functools.wraps(old)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if layers.active:
            replacement(old, self, args, kwargs)
        else:
            old(self, *args, **kwargs)

    _replaced[name] = old, method
    setattr(TorchDDP, name, method)


def _build_ours(_: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    build(wrapper, *args, **kwargs)


def _refuse_torchs(_: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    raise RuntimeError(
        f"torch's own {type(wrapper).__name__} would be built in spite of lazyreduce's switch, as "
        "happens when one is loaded or copied. Load it without the switch, save its .module, and "
        "wrap that anew."
    )


# Every way to make torch's wrapper builds the reducer in the second of these.
_REPLACEMENTS: dict[str, Callable[..., None]] = {
    "__init__": _build_ours,
    DDP_BUILDS_REDUCER: _refuse_torchs,
}


def _refuse_if_late() -> None:
    if torchs_wrappers():
        gc.collect()  # They may be garbage.
    if wrappers := torchs_wrappers():
        name, wrappers = type(wrappers[0]).__name__, []  # A traceback must not keep them alive.
        raise RuntimeError(
            f"lazyreduce.patch() comes too late for the {name} that exists already, which would "
            "stay torch's. Call it before the model is wrapped."
        )
    if _has_foreign_constructor():
        raise RuntimeError(
            "lazyreduce.patch() comes too late for the code that has replaced the __init__ of "
            "torch's DDP, which would not run under the switch. Call it before that code."
        )
    if children.has_fork_server():
        raise RuntimeError(
            "lazyreduce.patch() comes too late for multiprocessing's fork server, whose children "
            "would keep torch's DDP. Call it before the first of them is started, or in each."
        )


def _has_foreign_constructor() -> bool:
    code = getattr(vars(TorchDDP)["__init__"], "__code__", None)
    torchs = inspect.unwrap(TorchDDP.no_sync).__code__.co_filename
    return getattr(code, "co_filename", None) not in (torchs, _replace.__code__.co_filename)
