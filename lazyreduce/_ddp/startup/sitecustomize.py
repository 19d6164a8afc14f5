"""Python runs this as it starts, in each process that a process under the switch has started.

It imports nothing but the standard library until the program imports torch, so other programs
do not pay for it, and a script can still set torch's environment variables. Those programs may
run on any Python, so it keeps to the syntax of 3.6.
"""

import atexit
import importlib.util
import json
import os
import sys
from typing import Any

VARIABLE = "LAZYREDUCE_SWITCH"
FOLDER = os.path.dirname(os.path.abspath(__file__))


class UnusedWarning:
    """Says, when a switch or the process ends, that no wrapper was built under the switch."""

    def __init__(self) -> None:
        self._pid, self._children_seconds = os.getpid(), _children_seconds()
        self._is_due = True
        atexit.register(lambda: self.end(has_failed=hasattr(sys, "last_value")))

    def cancel(self) -> None:
        self._is_due = False

    def end(self, has_failed: bool) -> None:
        was_due, self._is_due = self._is_due, False
        # After an error, the warning would only be taken for its cause.
        if not was_due or has_failed or os.getpid() != self._pid:
            return
        # A process that is no rank may have launched the ranks, and cannot see what they built.
        if "LOCAL_RANK" in os.environ or _children_seconds() == self._children_seconds:
            _say(
                "lazyreduce's switch has had no effect: no DistributedDataParallel was built under "
                "it in this process. Many programs build one only when they are launched on "
                "several ranks."
            )


def _children_seconds() -> float:
    """Returns the processor time of the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def _say(message: str) -> None:
    """Writes to stderr, since the program may have disabled our logger or closed its handlers."""
    if sys.stderr is not None:
        sys.stderr.write(f"{message}\n")


class _AfterImport:
    """Turns the switch on after the import of torch, or of lazyreduce if that imports torch."""

    _is_asking_others = False  # Other finders may ask us in turn. The import lock guards this.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "lazyreduce") or self._is_asking_others:
            return None
        self._is_asking_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking_others = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_inherit(module: Any) -> None:
            loader.exec_module = execute
            if self not in sys.meta_path:
                return execute(module)
            sys.meta_path.remove(self)
            execute(module)
            _inherit()

        loader.exec_module = execute_and_inherit


def _inherit() -> None:
    # The parent may have found the package by its working directory.
    root = os.path.normpath(os.path.join(FOLDER, *[os.pardir] * 3))
    sys.path.append(root)
    try:
        switch = importlib.import_module("lazyreduce._ddp.switch")
        switch.inherit(_FROM_PARENT["options"], _UNUSED_WARNING)
    except Exception as error:  # This may be another Python, whose program must still run.
        _refuse_ddp(f"lazyreduce's switch does not reach {sys.executable}: {error!r}")
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(root)]


def _refuse_ddp(reason: str) -> None:
    """Lets a program run that builds no wrapper, and keeps any other from training with torch's."""
    _say(reason)

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(
            f"{reason}\nInstall lazyreduce there, or remove {VARIABLE} from its environment."
        )

    parallel = getattr(sys.modules.get("torch.nn"), "parallel", None)
    if parallel is not None:
        parallel.DistributedDataParallel.__init__ = refuse


def _run_the_hidden_sitecustomize() -> None:
    """Runs the user's own `sitecustomize`, which this one hides on the path."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if os.environ.get(VARIABLE):
        _FROM_PARENT = json.loads(os.environ[VARIABLE])
        # Only the script of `lazyreduce.run` has the pid of the process that made the switch.
        _UNUSED_WARNING = UnusedWarning() if _FROM_PARENT.get("pid") == os.getpid() else None
        if "torch" in sys.modules:
            _inherit()
        else:
            sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_sitecustomize()
