"""The entry point for programs that build torch's DDP where the user cannot reach it."""

import functools
import gc
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ..._errors import logger, shorten, warn_and_log
from ..._options import SyncOptions, check_choice, parse
from ..._torch import DDP_BUILDS_REDUCER, TorchDDP
from ..ddp.module import DistributedDataParallel
from . import children
from .classes import switched_class
from .startup.sitecustomize import remove_mark, report_at_exit, report_if_unused

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BEYOND_SYNC = {"overlap": (True, False), "buffers": ("forward", "broadcast", "mean", None)}

_switches: list["Switch"] = []  # Those that are on, the oldest first.
_replaced: dict[str, tuple[Any, Any]] = {}  # Methods of torch's class: the old one, and ours.


class Switch:
    """What `patch` returns. Call `undo`, or use it as a context manager."""

    def __init__(self, options: dict[str, Any], marks: dict[str, int], is_inherited: bool) -> None:
        self._options, self._marks, self._is_inherited = options, marks, is_inherited
        self._has_logged = False
        _switches.append(self)
        _apply()

    def undo(self) -> None:
        """From now on torch's class builds torch's wrappers. Those that exist stay as they are."""
        self._end(has_failed=False)

    def _end(self, has_failed: bool) -> None:
        if self in _switches:
            _switches.remove(self)
            _apply()
            for mark, owner in self._marks.items():
                report_if_unused(mark, owner, has_failed)

    def __enter__(self) -> "Switch":
        if self not in _switches:
            raise RuntimeError("this switch was undone. Call lazyreduce.patch() again.")
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        self._end(has_failed=kind is not None)


def patch(*, overlap: bool | None = None, **options: "Unpack[SyncOptions]") -> Switch:
    """Makes torch's `DistributedDataParallel` and its subclasses build lazyreduce's wrapper.

    It holds from the call on, whatever was imported before, and in the Python processes that this
    one starts. Call it on every rank, before the program wraps its model.

    Each wrapper is given `overlap` and the options of `sync`. `buffers` defaults to "forward", as
    in torch. A call under another switch adds its options to those of that one.
    """
    checked = _check({**options} if overlap is None else {**options, "overlap": overlap})
    if not _switches:
        _warn_if_late()
    # A child that runs its parent's script again may only load data. The parent reports for all.
    marks = {} if any(switch._is_inherited for switch in _switches) else _new_mark()
    report_at_exit(marks)
    return Switch(checked, marks, is_inherited=False)


def inherit(record: Mapping[str, Any]) -> None:
    """`sitecustomize` calls this with what the parent has handed on."""
    Switch(children.received_options(record), record["marks"], is_inherited=True)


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


def _new_mark() -> dict[str, int]:
    descriptor, path = tempfile.mkstemp(prefix="lazyreduce-unused-")
    os.close(descriptor)
    return {path: os.getpid()}


def _options() -> dict[str, Any]:
    return {name: value for switch in _switches for name, value in switch._options.items()}


def _marks() -> dict[str, int]:
    return {mark: owner for switch in _switches for mark, owner in switch._marks.items()}


def _apply() -> None:
    """Makes torch's class and the environment follow `_switches`."""
    if _switches:
        children.hand_on(_options(), _marks())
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
        call = functools.partial(old, self, *args, **kwargs)
        if _switches:
            replacement(call, self, args, kwargs)
        else:
            call()

    _replaced[name] = old, method
    setattr(TorchDDP, name, method)


def _build_ours(_: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    options = _options()
    if lost := [name for name, value in options.items() if value == children.LOST]:
        raise RuntimeError(
            f"the switch cannot carry {lost[0]}= into this process, since it holds objects of the "
            f"parent. Call lazyreduce.patch({lost[0]}=...) in this process, or exclude by name."
        )
    for mark in _marks():
        remove_mark(mark)
    if not isinstance(wrapper, DistributedDataParallel):
        wrapper.__class__ = switched_class(wrapper.__class__)
    DistributedDataParallel.__init__(wrapper, *args, **{"buffers": "forward", **options, **kwargs})
    _log_once(wrapper, options)


def _log_once(wrapper: DistributedDataParallel, options: Mapping[str, Any]) -> None:
    switch = _switches[-1]
    if switch._has_logged or (dist.is_initialized() and dist.get_rank(wrapper.process_group)):
        return
    switch._has_logged = True
    given = "".join(f", {name}={shorten(repr(value), 60)}" for name, value in options.items())
    # A lower level would not be shown by default.
    logger.warning(
        f"lazyreduce takes the place of torch's DDP: {type(wrapper).__name__}"
        f"({type(wrapper.module).__name__}{given})"
    )


def _warn_and_build_torchs(call: Callable[[], None], wrapper: Any, *_: Any) -> None:
    warn_and_log(
        f"torch's own {type(wrapper).__name__} is being built in spite of lazyreduce's switch, as "
        "happens when one is loaded or copied. Wrap its .module anew.",
        RuntimeWarning,
    )
    call()


# Every way to make torch's wrapper builds the reducer in the second of these.
_REPLACEMENTS: dict[str, Callable[..., None]] = {
    "__init__": _build_ours,
    DDP_BUILDS_REDUCER: _warn_and_build_torchs,
}


def _warn_if_late() -> None:
    if _torchs_wrappers():
        gc.collect()  # They may be garbage.
    if wrappers := _torchs_wrappers():
        warn_and_log(
            f"lazyreduce.patch() comes too late for the {type(wrappers[0]).__name__} that exists "
            "already, which stays torch's. Call it before the model is wrapped.",
            RuntimeWarning,
        )
    if children.has_fork_server():
        warn_and_log(
            "lazyreduce.patch() comes too late for multiprocessing's fork server, whose children "
            "keep torch's DDP. Call it before the first of them is started, or in each of them.",
            RuntimeWarning,
        )


def _torchs_wrappers() -> list[Any]:
    found = (item for item in gc.get_objects() if TorchDDP in type(item).__mro__)
    return [item for item in found if "reducer" in vars(item)]
