"""Ends all process groups when the interpreter exits, without depending on another rank.

An exit handler cannot tell the end of a job from `sys.exit` on this rank alone. Destroying an NCCL
group is a collective, and left to its destructor it warns and may block. So it is aborted.
"""

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from .. import _torch
from .._comm import nccl
from .._comm.gloo import keep_forever
from .._comm.link import Link
from .._errors import logger

# How long a queued collective may wait for slower ranks, which still need this rank's part in it.
DRAIN_SECONDS = 60.0


def end_all_groups(device: torch.device, links: Sequence[Link] = (), *, failed: bool) -> None:
    """Destroys Gloo groups, and aborts NCCL once the ranks no longer need each other.

    If this rank has `failed`, its pending work may wait for ranks that never come. It then waits
    only briefly for its device, and not at all for the other ranks.
    """
    groups = _torch.all_groups()
    backends = nccl.backends_in_use()
    if not any(map(nccl.is_like_nccl, backends)):
        if not failed:
            dist.destroy_process_group()
        return
    seconds = nccl.DRAIN_SECONDS if failed else DRAIN_SECONDS
    if not nccl.QueuedWork().drain(seconds, device) and not failed:
        logger.warning(
            "rank %d exits, though its GPU is still busy after %g s. That can leave wrong results "
            "on slower ranks: end the script with torch.distributed.barrier().",
            dist.get_rank(),
            seconds,
        )
    for link in links:
        link.announce_exit()
    for link in links:
        if link.backends.process_group() is dist.group.WORLD and not failed:
            link.wait_for_others_to_exit()
    if "mpi" not in backends:  # MPI's abort ends the whole job.
        # Python may refuse a new thread now, and none is reserved if `init` chose Gloo.
        with contextlib.suppress(RuntimeError):
            nccl.abort_in_background(_torch.abort_all_groups)
    if dist.is_initialized():  # The abort has failed, and the destructors might block.
        for group in groups:
            keep_forever(group)
