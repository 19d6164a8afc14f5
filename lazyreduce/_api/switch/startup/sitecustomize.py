"""Python runs this as it starts, in each process that a process under the switch has started.

It imports nothing but the standard library until the program imports torch, so other programs
do not pay for it, and a script can still set torch's environment variables.
"""

import atexit
import importlib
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
        _log(
            "lazyreduce's switch has had no effect: no DistributedDataParallel was built under it, "
            "in this process or in its children on this host. Many programs build one only when "
            "they are launched on several ranks."
        )


def report_at_exit(marks: dict) -> None:
    def report() -> None:
        for mark, owner in marks.items():
            report_if_unused(mark, owner, has_failed=hasattr(sys, "last_value"))

    atexit.register(report)


def _log(message: str) -> None:
    importlib.import_module("logging").getLogger("lazyreduce").warning(message)


class _AfterImport:
    """Turns the switch on after the import of torch, or of lazyreduce if that imports torch."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "lazyreduce"):
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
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
    sys.path.append(root := os.path.normpath(os.path.join(FOLDER, *[os.pardir] * 4)))
    try:
        importlib.import_module("lazyreduce._api.switch.patch").inherit(_RECORD)
    except Exception as error:  # Another interpreter, whose program must still run.
        _log(f"lazyreduce's switch does not reach {sys.executable}, which keeps DDP: {error!r}")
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
    if VARIABLE in os.environ:
        _RECORD = json.loads(os.environ[VARIABLE])
        report_at_exit(_RECORD["marks"])  # For `run`, whose script has the same pid.
        if "torch" in sys.modules:
            _inherit()
        else:
            sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_sitecustomize()
