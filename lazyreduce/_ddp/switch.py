"""The switch: makes torch's DDP class build our wrapper, in this process and in its children.

No name is rebound. The class object stays torch's and only its `__init__` is replaced, so it does
not matter who has imported or subclassed it, or when. Children get the switch through the
environment, where `startup/sitecustomize.py` finds it.
"""

import copyreg
import functools
import gc
import inspect
import json
import os
import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from .._errors import logger, shorten
from .._options import CLASS_BUFFER_MODES, GroupArgument, SyncOptions, check_choice, parse
from .._torch import DDP_BUILDS_REDUCER, TorchDDP, torchs_wrappers
from . import module
from .startup.sitecustomize import FOLDER, VARIABLE, UnusedWarning

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CHOICES_BEYOND_SYNC = {"overlap": (True, False), "buffers": CLASS_BUFFER_MODES}
# A child process gets this in place of an option that JSON cannot carry, such as a group.
_LEFT_IN_PARENT = {"lost": True}

_active: list["Switch"] = []  # The oldest first.
_replaced: dict[str, tuple[Any, Any]] = {}  # Methods of torch's class: the old one, and ours.


def patch(*, overlap: bool | None = None, **options: "Unpack[SyncOptions]") -> "Switch":
    """Makes torch's `DistributedDataParallel` and its subclasses build lazyreduce's wrapper.

    The switch holds from the call on, whatever was imported before, and in the Python processes
    that this one starts. Call it on every rank, before the program wraps its model.

    Each wrapper is given `overlap` and the options of `sync`. A call under another switch adds its
    options to those of that one. Raises RuntimeError if it is too late: if torch's class has built
    a wrapper already, for example.
    """
    checked = _check_options({**options} if overlap is None else {**options, "overlap": overlap})
    if not _active:
        _refuse_if_late()
    # A child that reruns its parent's script may only load data, so it gets no `UnusedWarning`.
    is_child = any(switch.is_inherited for switch in _active)
    return Switch(checked, None if is_child else UnusedWarning())


def inherit(options: Mapping[str, Any], unused_warning: UnusedWarning | None) -> None:
    """Turns on the switch that the parent has handed on. `sitecustomize` calls this."""
    decoded = dict(options)
    if decoded.get("comm_dtype"):
        decoded["comm_dtype"] = getattr(torch, decoded["comm_dtype"])
    Switch(decoded, unused_warning, is_inherited=True)


class Switch:
    """An active `patch`. Call `undo` to end it, or use it as a context manager."""

    def __init__(
        self,
        options: dict[str, Any],
        unused_warning: UnusedWarning | None,
        is_inherited: bool = False,
    ) -> None:
        self.options, self.unused_warning, self.is_inherited = options, unused_warning, is_inherited
        self.has_logged = False
        _active.append(self)
        _update_class_and_environment()

    def undo(self) -> None:
        """Makes torch's class build torch's wrappers again. Existing wrappers stay as they are."""
        self._end(has_failed=False)

    def _end(self, has_failed: bool) -> None:
        if self in _active:
            _active.remove(self)
            _update_class_and_environment()
            if self.unused_warning:
                self.unused_warning.end(has_failed)

    def __enter__(self) -> "Switch":
        if self not in _active:
            raise RuntimeError("this switch was undone. Call lazyreduce.patch() again.")
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        self._end(has_failed=kind is not None)


def _active_options() -> dict[str, Any]:
    return {name: value for switch in _active for name, value in switch.options.items()}


def _check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        name: check_choice(name, given[name], choices)
        for name, choices in _CHOICES_BEYOND_SYNC.items()
        if name in given
    }
    others = {name: value for name, value in given.items() if name not in own}
    parsed = parse(others)
    if not isinstance(parsed.group, GroupArgument):
        raise TypeError(
            f"group must be a process group or a mesh of this rank, not {parsed.group!r}."
        )
    return {**own, **{name: getattr(parsed, name) for name in others}}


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
    if _has_fork_server():
        raise RuntimeError(
            "lazyreduce.patch() comes too late for multiprocessing's fork server, whose children "
            "would keep torch's DDP. Call it before the first of them is started, or in each."
        )


def _has_foreign_constructor() -> bool:
    code = getattr(vars(TorchDDP)["__init__"], "__code__", None)
    torchs = inspect.unwrap(TorchDDP.no_sync).__code__.co_filename
    return getattr(code, "co_filename", None) not in (torchs, _replace.__code__.co_filename)


def _has_fork_server() -> bool:
    """Returns whether multiprocessing's fork server is running.

    Its children get the environment of the time when it was started.
    """
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_forkserver_pid", None) is not None


# Replacing the constructor.


def _update_class_and_environment() -> None:
    """Makes torch's class and the environment follow the switches that are on."""
    _update_environment()
    if _active:
        # Loading or copying torch's wrapper skips its constructor, but still builds a reducer.
        _replace("__init__", _build_wrapper)
        _replace(DDP_BUILDS_REDUCER, _refuse_torchs_wrapper)
        return
    for name, (old, ours) in _replaced.items():
        if vars(TorchDDP)[name] is ours:  # Otherwise another library has wrapped it since.
            setattr(TorchDDP, name, old)
    _replaced.clear()


def _replace(name: str, replacement: Callable[..., None]) -> None:
    if name in _replaced or name not in vars(TorchDDP):
        return
    old = vars(TorchDDP)[name]

    @functools.wraps(old)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # Another library may go on calling this method after the last switch has ended.
        (replacement if _active else old)(self, *args, **kwargs)

    _replaced[name] = old, method
    setattr(TorchDDP, name, method)


def _build_wrapper(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """Serves as the constructor of torch's class while a switch is on."""
    options = _active_options()
    if lost := [name for name, value in options.items() if value == _LEFT_IN_PARENT]:
        raise RuntimeError(
            f"the switch cannot carry {lost[0]}= into this process, since it holds objects of the "
            f"parent. Call lazyreduce.patch({lost[0]}=...) in this process, or exclude by name."
        )
    for switch in _active:
        if switch.unused_warning:
            switch.unused_warning.cancel()
    # Warn before constructing, which fails if another rank was started without the switch.
    _repair_python_path()
    asked_for: Any = type(wrapper)
    if not issubclass(asked_for, module.DistributedDataParallel):
        # Set __class__ directly: a subclass may override it, or __setattr__, to mimic its module.
        vars(object)["__class__"].__set__(wrapper, switched_class(asked_for))
    module.DistributedDataParallel.__init__(wrapper, *args, **{**options, **kwargs})
    _log_first_wrapper(wrapper, options)


def _refuse_torchs_wrapper(wrapper: Any, /, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        f"torch's own {type(wrapper).__name__} would be built in spite of lazyreduce's switch, as "
        "happens when one is loaded or copied. Load it without the switch, save its .module, and "
        "wrap that anew."
    )


def _log_first_wrapper(wrapper: Any, options: Mapping[str, Any]) -> None:
    if all(switch.has_logged for switch in _active):
        return
    if dist.is_initialized() and dist.get_rank(wrapper.process_group):
        return
    for switch in _active:
        switch.has_logged = True
    given = "".join(f", {name}={shorten(repr(value), 60)}" for name, value in options.items())
    # A lower level than a warning would not be shown by default.
    logger.warning(
        f"lazyreduce takes the place of torch's DDP: {type(wrapper).__name__}"
        f"({type(wrapper.module).__name__}{given})"
    )


# The class that a wrapper gets under the switch.


class _Switched(module.DistributedDataParallel):
    # `type(wrapper)(model)` bypasses torch's constructor, but must get the switch's options too.
    __init__ = _build_wrapper


class _EqualToTorchs(ABCMeta):
    """A metaclass that makes our class compare equal to torch's.

    Many scripts find a wrapper by `type(model) in (DataParallel, DistributedDataParallel)`. A
    subclass must not be equal: the compiler finds `super()` by equality, and would loop forever.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is TorchDDP and cls is DistributedDataParallel)

    # With an equal hash, the caches of `isinstance` would take one class for the other.
    __hash__ = ABCMeta.__hash__


class DistributedDataParallel(_Switched, metaclass=_EqualToTorchs):
    """The class that a wrapper gets if the program asked for torch's own, and not a subclass."""


class _WithoutSubclassHook:
    def __init_subclass__(cls) -> None:
        """Hides the user's `__init_subclass__`, which may want arguments or refuse a known name."""


@functools.cache
def switched_class(asked_for: type) -> type:
    """Returns the class that the switch builds in place of torch's DDP, or of a subclass of it.

    A subclass keeps its own methods, and its `super()` leads to ours before torch's. A saved
    wrapper names this function, so that it loads with or without the switch.
    """
    if asked_for is TorchDDP:
        return DistributedDataParallel
    if not (isinstance(asked_for, type) and issubclass(asked_for, TorchDDP)):
        raise TypeError(f"expected torch's DDP class or a subclass of it, not {asked_for!r}.")
    # The new class cannot be imported, so a metaclass of its own tells pickle how to make it.
    metaclass: Any = type("Switched", (type(asked_for),), {})
    copyreg.pickle(metaclass, lambda _: (switched_class, (asked_for,)))
    bases = _WithoutSubclassHook, asked_for, _Switched
    switched: type = metaclass(asked_for.__name__, bases, {"__module__": __name__})
    return switched


def _pickle_switched_class(kind: Any) -> Any:
    """Tells pickle how to store our class. A program's subclass of it is stored by name."""
    return (switched_class, (TorchDDP,)) if kind is DistributedDataParallel else kind.__qualname__


switched_class.__module__ = "lazyreduce"  # `torch.save` stores this public, stable name.
copyreg.pickle(_EqualToTorchs, _pickle_switched_class)


# Handing the switch on to child processes.


def _update_environment() -> None:
    current = os.environ.get("PYTHONPATH")
    paths = [path for path in current.split(os.pathsep) if path != FOLDER] if current else []
    if _active:
        options = {name: _encode(value) for name, value in _active_options().items()}
        os.environ[VARIABLE] = json.dumps({"options": options, "pid": os.getpid()})
        paths.insert(0, FOLDER)
    else:
        os.environ.pop(VARIABLE, None)
    if paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def _encode(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    try:
        json.dumps(value)
    except TypeError:
        return _LEFT_IN_PARENT
    return value


def _repair_python_path() -> None:
    """Restores our folder, with a warning, if the program has overwritten PYTHONPATH.

    A program that has removed our variable meant to, and is left alone.
    """
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if _active and os.environ.get(VARIABLE) and FOLDER not in paths:
        logger.warning(
            "PYTHONPATH was overwritten under lazyreduce's switch, so processes started since then "
            "keep torch's DDP. If they are ranks, add to PYTHONPATH and keep what it holds."
        )
        _update_environment()
