"""Ends all process groups when the interpreter exits, without depending on another rank.

An exit handler cannot tell the end of a job from `sys.exit` on this rank alone. Destroying an NCCL
group is a collective, and left to its destructor it warns and may block. So it is aborted.
"""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import wait

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import logger
from . import queued
from .background import in_background
from .gloo import keep_forever
from .link import Link

# How long a queued collective may wait for slower ranks, which still need this rank's part in it.
DRAIN_SECONDS = 60.0
# Even an abort can wait for the host's other ranks, or for a CUDA graph to be freed.
ABORT_SECONDS = 10.0


def end_all_groups(device: torch.device, links: Sequence[Link] = (), *, failed: bool) -> None:
    """Once this rank has `failed`, what is pending may be waiting for ranks that never come."""
    groups = _torch.all_groups()
    backends = queued.backends_in_use()
    if not any(map(queued.is_queueing, backends)):
        if not failed:
            dist.destroy_process_group()
        return
    # Even after a failure, aborting a transfer that is under way would spoil it on other ranks.
    seconds = queued.DRAIN_SECONDS if failed else DRAIN_SECONDS
    if device.type != "cpu" and not _drains(device, seconds) and not failed:
        logger.warning(
            "rank %d exits, though its GPU is still busy after %g s. That can leave wrong results "
            "on slower ranks: end the script with torch.distributed.barrier().",
            dist.get_rank(),
            seconds,
        )
    for link in links:
        link.announce_end()
    for link in links:
        if link.group is dist.group.WORLD and not failed:
            link.wait_for_others_to_end()
    if "mpi" not in backends:  # Its abort ends the whole job.
        with contextlib.suppress(RuntimeError):  # No thread is reserved if `init` chose Gloo.
            wait([in_background(_torch.abort_all_groups)], ABORT_SECONDS)
    if dist.is_initialized():
        for group in groups:
            keep_forever(group)


def _drains(device: torch.device, seconds: float) -> bool:
    """Polls, since `synchronize` has no timeout."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(RuntimeError):  # The device has failed, or has no streams.
        stream = torch.accelerator.current_stream(device)
        while not stream.query():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
    return True
