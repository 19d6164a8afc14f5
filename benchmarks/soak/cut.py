"""When the link between two hosts is cut, both ranks raise PeerError and exit."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from faulty import peer_error, step

import lazyreduce

from ..hosts import two_hosts
from . import ROOT, progress, require

_TIMEOUT = 5
_DEADLINE = 90


def run() -> str:
    with tempfile.TemporaryDirectory() as name, two_hosts("1gbit") as hosts:
        folder = Path(name)
        log = folder / "log"

        def wait_until(what: str, condition: Callable[[], bool]) -> None:
            end = time.monotonic() + _DEADLINE
            while not condition():
                require(time.monotonic() < end, f"{log.read_text()}\nnever saw that {what}")
                time.sleep(0.05)
            progress(what)

        with log.open("w") as output:
            hosts.torchrun(["-m", __name__, name], cwd=ROOT, stdout=output, stderr=output)
        wait_until("both ranks are syncing", lambda: len(list(folder.glob("pid-*"))) == 2)
        processes = [Path("/proc", path.name.removeprefix("pid-")) for path in folder.glob("pid-*")]
        time.sleep(1)
        require(not list(folder.glob("error-*")), "a rank failed before the cut")
        hosts.cut()
        cut = time.monotonic()
        wait_until("both have raised PeerError", lambda: len(list(folder.glob("error-*"))) == 2)
        raised = time.monotonic() - cut
        wait_until("both have exited", lambda: not any(map(Path.exists, processes)))
        exited = time.monotonic() - cut
        for rank in (0, 1):
            message = (folder / f"error-{rank}").read_text()
            progress(f"rank {rank}: {' '.join(message.splitlines()[:2])}")
            require(f"rank {1 - rank}" in message, f"the other host is not named: {message!r}")
    return f"timeout={_TIMEOUT}; both raised after {raised:.1f} s, and exited after {exited:.1f} s"


def _sync_until_cut(folder: Path) -> None:
    def step_forever() -> None:
        while True:
            step(timeout=_TIMEOUT)

    lazyreduce.init()
    step()
    (folder / f"pid-{os.getpid()}").touch()
    message = peer_error(step_forever)
    (folder / f"error-{os.environ['RANK']}").write_text(message)
    sys.exit(1)


if __name__ == "__main__":
    _sync_until_cut(Path(sys.argv[1]))
