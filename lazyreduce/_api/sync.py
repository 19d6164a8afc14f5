"""The entry point for a training loop of your own."""

from typing import TYPE_CHECKING

from .._options import SyncOptions, parse
from .._pipeline.agree.agreement import checking
from .._pipeline.call import call
from .._pipeline.collect.inventory import Target, scope_of
from .._pipeline.ledger.ledger import Occasion
from .._pipeline.report import Report
from .._pipeline.steps import synchronize
from .._torch import never_compiled

if TYPE_CHECKING:
    from typing_extensions import Unpack


@never_compiled
def sync(target: Target, **options: "Unpack[SyncOptions]") -> Report:
    """Averages the gradients of `target` over the ranks. Call it on all of them, after backward.

    A gradient that some ranks lack counts as zeros; one that all lack stays None. Afterwards
    the gradients are the same on all ranks, bit for bit.

    Args:
        target: A module, an optimizer, a tensor, or an iterable of these.
        group: The process group; by default the world.
        weight: How many items this rank's loss covers. 0 leaves this rank out.
        loss_reduction: How the local loss combined those items: "mean" or "sum".
        divisor: Replaces the sum of the weights as the denominator.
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
        with checking(state.group, "sync"):
            scope, checked = scope_of(target), parse(options)
        return synchronize(state, scope, checked, Occasion.TOLD)
