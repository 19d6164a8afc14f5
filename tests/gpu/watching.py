"""Watches the device and the backend from outside lazyreduce, on a GPU as on the simulation."""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import simulated
import torch
import torch.distributed as dist
from strict_backend import StrictGroup

from gpu.device import ON_GPU

_CUDA_SYNC = "called a synchronizing CUDA operation"


@contextlib.contextmanager
def counting_syncs():
    """Yields a Counter of the lines that made the host wait for the device, full at the end."""
    syncs = Counter()
    if ON_GPU:
        with _warnings_of_cuda_syncs() as caught:
            yield syncs
        syncs.update(f"{w.filename}:{w.lineno}" for w in caught if _CUDA_SYNC in str(w.message))
    else:
        with simulated.counting() as costs:
            yield syncs
        syncs.update(costs.syncs)


@contextlib.contextmanager
def _warnings_of_cuda_syncs():
    """CUDA's debug mode reports blocking copies and waits for a stream, but not for an event."""

    def warning_of(synchronize):
        def warn_and_synchronize(*args, **kwargs):
            warnings.warn(_CUDA_SYNC, stacklevel=2)
            synchronize(*args, **kwargs)

        return warn_and_synchronize

    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.filterwarnings("always", _CUDA_SYNC)
        for module in (torch.cuda, torch.accelerator):  # Nor does it report these two.
            stack.enter_context(
                mock.patch.object(module, "synchronize", warning_of(module.synchronize))
            )
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")
        yield caught


@contextlib.contextmanager
def after_each_separate_all_reduce(notice, group=None):
    """Calls `notice` once an all-reduce of floats has begun outside the program's process group.

    Overlap has a communicator of its own, which it calls from Python.
    """

    def noticing(allreduce):
        def reduce_and_notice(backend, tensors, *args, **kwargs):
            work = allreduce(backend, tensors, *args, **kwargs)
            if backend is not (group or dist.group.WORLD) and tensors[0].is_floating_point():
                notice()
            return work

        return reduce_and_notice

    is_strict = isinstance(dist.group.WORLD, StrictGroup)
    kind = StrictGroup if is_strict else torch._C._distributed_c10d.Backend
    with mock.patch.object(kind, "allreduce", noticing(kind.allreduce)):
        yield


@contextlib.contextmanager
def sending_early(model, group=None):
    """Fails unless an all-reduce begins while some backward pass has gradients yet to write."""
    sending_passes, seen = set(), []

    def note_pass():
        sending_passes.add(torch._C._current_graph_task_id())

    def look(_):
        seen.append(torch._C._current_graph_task_id() in sending_passes)

    with after_each_separate_all_reduce(note_pass, group), contextlib.ExitStack() as hooks:
        for parameter in model.parameters():
            hooks.enter_context(parameter.register_hook(look))
        yield
    assert any(seen), "nothing was sent early"
