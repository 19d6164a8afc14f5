"""A job of three ranks that ends in a given way. Prints how each survivor exited, as JSON.

The ranks are forked, to import torch only once, but each exits as a script does.
"""

import gc
import json
import os
import signal
import sys
import threading

import strict_backend
import torch._dynamo  # noqa: F401
import torch.distributed as dist
from faulty import TIMEOUT, fail_in_transfer, join, step

import lazyreduce
from lazyreduce._comm import nccl

SIZE = 3


def join_like_nccl(abort_is_stuck):
    """The teardown waits for ranks that never come, and the destructor warns."""

    def block(_):
        threading.Event().wait()

    def abort(group):
        group.aborted = True

    def destruct(group, write=os.write):
        if "aborted" not in group.__dict__:
            write(2, b"the group was left to its destructor")

    stand_in = strict_backend.StrictGroup
    stand_in.shutdown, stand_in.__del__ = block, destruct
    stand_in.abort = block if abort_is_stuck else abort
    nccl.ABORT_SECONDS = 1 if abort_is_stuck else 60
    strict_backend.register()
    lazyreduce.init("strict")


def run_rank(rank, how, transport, ending, victim):
    os.environ["RANK"] = str(rank)
    join_like_nccl(how == "stuck") if how in ("like_nccl", "stuck") else join(how)
    if ending == "absent":
        dist.barrier()
        if rank == victim:
            os.kill(os.getpid(), signal.SIGSTOP)
        step(timeout=TIMEOUT)
    step(transport=transport)
    if ending == "exit" and rank == 1:
        sys.exit(3)
    if ending in ("killed", "stopped") and rank == victim:
        fail_in_transfer(ending)
    step(transport=transport, timeout=TIMEOUT if ending == "stopped" else None)
    if ending == "destroy":
        dist.destroy_process_group()


def main(how, transport, ending, victim=None):
    victim = victim and int(victim)
    children = []
    if "triton" not in sys.modules:  # It would report its frozen objects as leaks.
        gc.freeze()  # Spares each rank's exit a walk through all of torch.
    for rank in range(SIZE):
        children.append(os.fork())
        if children[-1] == 0:
            return run_rank(rank, how, transport, ending, victim)
    survivors = [child for rank, child in enumerate(children) if rank != victim]
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in survivors]))
    if victim is not None:
        os.kill(children[victim], signal.SIGKILL)
        os.waitpid(children[victim], 0)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
