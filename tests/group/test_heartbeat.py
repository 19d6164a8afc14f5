"""The thread that tells other ranks what this one is doing."""

import gc
import sys
import threading
import weakref
from unittest import mock

import torch
from faulty import eventually
from ranks import DEADLINE, Ranks

from lazyreduce._comm import heartbeat
from lazyreduce._comm.background import in_background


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


def test_a_look_at_the_main_thread_does_not_keep_its_tensors_alive():
    def step():
        loss = torch.ones(1)
        in_background(heartbeat._blocking_call).result(DEADLINE)
        return weakref.ref(loss)

    gc.disable()
    try:
        with mock.patch.object(gc, "isenabled", lambda: True), mock.patch.object(gc, "enable"):
            watcher = step()
        eventually(lambda: watcher() is None)
    finally:
        gc.enable()


def test_the_heartbeat_leaves_a_thread_that_compiles_alone():
    looks = []

    def look():
        looks.append(threading.current_thread().name)
        return {}

    def backend(graph, inputs):
        in_background(heartbeat._blocking_call).result(DEADLINE)
        return graph

    with mock.patch.object(heartbeat, "_current_frames", look):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        assert "lazyreduce-background" not in looks
        in_background(heartbeat._blocking_call).result(DEADLINE)
        assert "lazyreduce-background" in looks
