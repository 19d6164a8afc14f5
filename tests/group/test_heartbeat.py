"""The thread that tells other ranks what this one is doing."""

import gc
import sys

from ranks import Ranks

from lazyreduce._group import heartbeat


def look_at_the_main_thread_during_collections():
    # Like the finalizer of a thread-local, this needs the lock on the list of threads.
    gc.callbacks.append(lambda *_: sys._current_exceptions())
    gc.set_threshold(1)
    for _ in range(200):
        heartbeat._blocking_call()
    assert gc.isenabled()
    gc.disable()
    heartbeat._blocking_call()
    assert not gc.isenabled()


def test_a_garbage_collection_does_not_freeze_the_heartbeat():
    with Ranks(1, None) as ranks:
        ranks.run(look_at_the_main_thread_during_collections)
