"""What lazyreduce holds of a process group, and when it lets go."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest
import strict_backend
import torch.distributed as dist
from faulty import eventually, launched_ranks, overlapped_step, set_fan_out, sockets, step
from ranks import DEADLINE
from together import together

from lazyreduce._reducer.state import state_of


def communication_objects():
    """Weak references to every live instance of a class from `lazyreduce._comm`."""
    ours = (o for o in gc.get_objects() if "lazyreduce._comm" in str(type(o).__module__))
    return [weakref.ref(item) for item in ours if not isinstance(item, tuple)]


def use_and_destroy_a_group(backend, uses_it):
    strict_backend.register()
    gc.collect()
    gc.disable()
    before, connections = communication_objects(), len(sockets())
    dist.init_process_group(backend)
    state_of(None)
    if uses_it:
        step()
        step(transport="collective")
        for _ in range(4):
            overlapped_step()
    made = [item for item in communication_objects() if not any(item is old for old in before)]
    assert {"Link", "Heartbeat"} <= {type(item()).__name__ for item in made}
    made.append(weakref.ref(dist.group.WORLD))
    dist.barrier()
    dist.destroy_process_group()
    eventually(lambda: not [item for item in made if item() is not None])
    assert not [thread for thread in threading.enumerate() if thread.name == "lazyreduce-watch"]
    if backend == "gloo":  # We leak a second communicator of NCCL's, whose destructor could block.
        eventually(lambda: len(sockets()) <= connections)


@pytest.mark.skipif(sys.platform != "linux", reason="counts sockets")
@pytest.mark.parametrize(
    ("backend", "channel", "size", "uses_it"),
    [
        ("gloo", "private", 2, False),
        ("gloo", "private", 2, True),
        ("gloo", "private", 3, True),
        ("gloo", "group", 2, True),
        ("strict", "private", 2, True),
        ("strict", "group", 2, True),
    ],
)
@together
def test_a_destroyed_group_is_freed_without_a_garbage_collection(backend, channel, size, uses_it):
    with launched_ranks(size, LAZYREDUCE_CHANNEL=channel) as ranks:
        ranks.run(set_fan_out, 2)  # Three ranks then form a tree.
        ranks.run(use_and_destroy_a_group, backend, uses_it)


IMPORT_AND_COMPARE = """
import os, signal, threading, torch, torch.distributed as dist

def process():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    descriptors = sorted(os.listdir("/dev/fd"))
    return threading.enumerate(), descriptors, handlers, dict(os.environ), dist.is_initialized()

before = process()
import lazyreduce
assert process() == before
"""


def test_importing_lazyreduce_starts_no_thread_and_opens_nothing():
    subprocess.run([sys.executable, "-c", IMPORT_AND_COMPARE], check=True, timeout=DEADLINE)
