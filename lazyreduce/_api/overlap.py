"""The entry point for a loop of your own that syncs while backward runs."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._errors import PeerError
from .._options import SyncOptions, parse
from .._pipeline.agree.agreement import checking, tell_of_failure
from .._pipeline.call import call
from .._pipeline.collect.inventory import Target, scope_of
from .._pipeline.early.begin import begin_overlap
from .._pipeline.early.ending import restoring_on_error
from .._pipeline.ledger.ledger import Occasion
from .._pipeline.report import Report
from .._pipeline.steps import synchronize
from .._torch import never_compiled

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The others may be waiting for a rank that has failed in a collective of the user's, and not come.
_SECONDS_TO_TELL_OF_A_FAILURE = 30.0


class overlap:
    """Put it around backward, in place of `sync`, whose arguments and result it has.

    Gradients that came on all ranks in the last steps are sent while backward goes on. Inside the
    block, `.grad` is undefined from the first backward on.

    If the block raises on some ranks, the others raise MismatchError. The group stays usable, and
    the gradients must be zeroed.

    Attributes:
        report: What `sync` would have returned, once the block has ended.
    """

    __module__ = "lazyreduce"

    def __init__(self, target: Target, **options: "Unpack[SyncOptions]") -> None:
        self._given: tuple[Target, Any] | None = target, options
        self._call_options = options
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("there is no report yet. Read it after the with block has ended.")
        return self._report

    @never_compiled
    def __enter__(self) -> "overlap":
        with call("overlap", self._call_options) as state:
            with checking(state.group, "overlap"):
                if self._given is not None:  # Either may be a generator, and this a second use.
                    self._scope, self._options = scope_of(self._given[0]), parse(self._given[1])
            self._given = self._report = None
            self._overlap = begin_overlap(state, self._scope, self._options)
        return self

    @never_compiled
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        running, self._overlap, options = self._overlap, None, self._options
        if error is None:
            early = running.finish() if running else None
            with call("sync", {}, options) as state, restoring_on_error(early):
                self._report = synchronize(state, self._scope, options, Occasion.TOLD, early)
            return
        if running is not None:
            running.abandon()
        seconds = min(options.timeout or float("inf"), _SECONDS_TO_TELL_OF_A_FAILURE)
        with (
            contextlib.suppress(PeerError),
            call("overlap", {}, replace(options, timeout=seconds)) as state,
        ):
            if not isinstance(error, Exception):  # Such as Ctrl-C, which waits for nobody.
                state.end_with(error)
            elif not state.group.has_heard(error):
                tell_of_failure(state.group, "the overlap block", error)
