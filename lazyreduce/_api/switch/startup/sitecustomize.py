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


def remove_mark(mark: str) -> bool:
    """A mark is an empty file that exists until some process has built a wrapper."""
    try:
        os.unlink(mark)
    except OSError:
        return False
    return True


def report_if_unused(mark: str, owner: int, has_failed: bool) -> None:
    """After an error, this would only be taken for its cause."""
    if os.getpid() == owner and remove_mark(mark) and not has_failed:
        _say(
            "lazyreduce's switch has had no effect: no DistributedDataParallel was built under it, "
            "in this process or in its children on this host. Many programs build one only when "
            "they are launched on several ranks."
        )


def report_at_exit(marks: dict) -> None:
    def report() -> None:
        for mark, owner in marks.items():
            report_if_unused(mark, owner, has_failed=hasattr(sys, "last_value"))

    atexit.register(report)


def _say(message: str) -> None:
    """Not by `logging`: the program may have disabled our logger, or closed its handlers."""
    if sys.stderr is not None:
        sys.stderr.write(f"{message}\n")


class _AfterImport:
    """Turns the switch on after the import of torch, or of lazyreduce if that imports torch."""

    _is_asking_others = False  # They may ask us in turn. Python's import lock guards this.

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
    root = os.path.normpath(os.path.join(FOLDER, *[os.pardir] * 4))
    sys.path.append(root)
    try:
        importlib.import_module("lazyreduce._api.switch.patch").inherit(_RECORD)
    except Exception as error:  # Another interpreter, whose program must still run.
        _say(f"lazyreduce's switch does not reach {sys.executable}, which keeps DDP: {error!r}")
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(root)]


def _run_the_hidden_sitecustomize() -> None:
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
        _RECORD = json.loads(os.environ[VARIABLE])
        report_at_exit(_RECORD["marks"])  # For `run`, whose script has the same pid.
        if "torch" in sys.modules:
            _inherit()
        else:
            sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_sitecustomize()
