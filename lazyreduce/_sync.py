"""The entry points for a training loop of your own: `sync`, `overlap` and `last_report`."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ._errors import PeerError
from ._options import SyncOptions, parse
from ._reducer.agreement import Proposal, agree_on_target, sharing_errors, tell_of_failure
from ._reducer.books import SyncCause, latest_report
from ._reducer.inventory import Target, named_parameters, scope_of
from ._reducer.overlap import Overlap
from ._reducer.overlap_end import ending_overlap
from ._reducer.plan import Weights
from ._reducer.report import Report
from ._reducer.state import GroupState, call
from ._reducer.steps import agreed_scaling, synchronize
from ._torch import never_compiled, shards_behind_whole_tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack


@never_compiled
def sync(target: Target, **options: "Unpack[SyncOptions]") -> Report:
    """Averages the gradients of `target` over the ranks. Call it on all of them, after backward.

    A gradient that some ranks lack counts as zeros; one that all lack stays None. Afterwards
    the gradients are the same on all ranks, bit for bit.

    Args:
        target: A module, an optimizer, a tensor, or an iterable of these.
        group: The process group; by default the world. For a model with DTensors, the
            `DeviceMesh` of the ranks that see different data.
        weight: How many items this rank's loss covers. 0 leaves this rank out.
        loss_reduction: How the local loss combined those items: "mean" or "sum".
        divisor: Replaces the sum of the ranks' `weight`s as the denominator.
        unused: For a trainable parameter without a gradient on any rank: "skip", "zeros"
            or "error".
        exclude: Parameters, modules or name globs that stay local.
        buffers: "statistics" averages the running statistics of torch's norm layers. "broadcast"
            and "mean" apply to all buffers, and None to none.
        tag: An int or a string that must be equal on all ranks, such as the step.
        verify: Whether to check that the parameters are equal on all ranks: each new one in
            full, and from then on a rotating sample. With "warn", drift gives a DriftWarning in
            place of the error.
        bucket_mb: The size of a bucket in MiB.
        comm_dtype: The dtype in which real floating gradients travel.
        transport: "auto", "collective" or "shm".
        timeout: Seconds to wait for the other ranks; by default the group's timeout.

    Raises:
        MismatchError: The ranks disagree, or their replicas differ. No gradient has changed.
        PeerError: A rank died or timed out. The group is unusable from then on.
    """
    with call("sync", options) as state:
        with sharing_errors(state.group, "sync"):
            scope, checked = scope_of(target), parse(options)
        return synchronize(state, scope, checked, SyncCause.SYNC)


# A rank whose `overlap` block has raised waits only this long to tell the others. They may never
# arrive, if they are waiting for this rank in one of the program's own collectives.
_SECONDS_TO_TELL_OF_A_FAILURE = 30.0


class overlap:
    """A block around backward that takes the place of `sync`, with the same arguments.

    Gradients that all ranks produced in the last two steps are sent while backward goes on. Inside
    the block, `.grad` is undefined from the first backward on.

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
            with sharing_errors(state.group, "overlap"):
                if self._given is not None:  # Read these once: they may hold generators.
                    self._scope, self._options = scope_of(self._given[0]), parse(self._given[1])
            self._given = self._report = None
            self._overlap = self._begin(state)
        return self

    def _begin(self, state: GroupState) -> Overlap | None:
        """Agrees on the ranks' `weight`s, and starts to overlap. Returns None on a single rank.

        `DistributedDataParallel` skips this agreement, but a block's `weight` may change each step.
        """
        if state.group.size == 1:
            return None
        options, weights = self._options, Weights.of(state.group.rank, self._options.weight)
        propose = partial(Proposal, "overlap", options.terms(), message=weights)
        agreement = agree_on_target(state, "overlap", self._scope, options, propose)
        scaling = agreed_scaling(state, agreement.merged, options, agreement.inventory.manifest)
        return Overlap(state, agreement.inventory, options, scaling)

    @never_compiled
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        running, self._overlap, options = self._overlap, None, self._options
        if error is None:
            with call("sync", {}, options) as state, ending_overlap(running):
                self._report = synchronize(state, self._scope, options, SyncCause.SYNC, running)
            return
        if running is not None:
            running.abandon(fails_everywhere=True)
        seconds = min(options.timeout or float("inf"), _SECONDS_TO_TELL_OF_A_FAILURE)
        with (
            contextlib.suppress(PeerError),
            call("overlap", {}, replace(options, timeout=seconds)) as state,
        ):
            if not isinstance(error, Exception):  # Such as Ctrl-C, which waits for nobody.
                state.end_with(error)
            elif not state.group.has_heard(error):
                tell_of_failure(state.group, "the overlap block", error)


def last_report(target: Target) -> Report | None:
    """Returns the report of the latest sync of these parameters, by any entry point; or None.

    It does not communicate, so one rank alone may call it.

    Args:
        target: A module, wrapped or not, or anything else that `sync` takes.
    """
    return latest_report(named_parameters(scope_of(target), shards_behind_whole_tensors())[1])
