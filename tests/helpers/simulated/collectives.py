"""Puts the collectives of `strict_backend` on a stream of their own, as torch does NCCL's.

That stream waits for the caller's at the launch, and the caller's waits for it only at `wait()`.
Until then the tensors' memory is not reused, even if the program drops them.
"""

import functools

from . import stream
from .memory import is_on_device

_GROUP_METHODS = (
    *("allreduce", "reduce", "broadcast", "allgather", "gather", "send", "recv", "barrier"),
    *("all_gather_single", "reduce_scatter_single", "_allgather_base", "_reduce_scatter_base"),
)


def install():
    import strict_backend  # It imports this package.

    work, group = strict_backend.LateWork, strict_backend.StrictGroup
    work.__init__, work.wait = _noting_tensors(work.__init__), _ordering_the_caller(work.wait)
    for name in _GROUP_METHODS:
        setattr(group, name, _on_the_groups_stream(getattr(group, name)))


def _noting_tensors(initialize):
    @functools.wraps(initialize)
    def initialize_and_note(self, name, work, deliveries, inputs=(), *args, **kwargs):
        initialize(self, name, work, deliveries, inputs, *args, **kwargs)
        self.kernel = name, list(inputs), [output for output, _ in deliveries]

    return initialize_and_note


def _on_the_groups_stream(collective):
    @functools.wraps(collective)
    def launch(self, *args, **kwargs):
        work = collective(self, *args, **kwargs)
        if "stream" not in vars(self):
            self.stream = stream.Stream()
        name, reads, writes = work.kernel
        self.stream.wait_stream(stream.current_stream())
        self.stream.enqueue(name, reads, writes)
        work.stream, work.end = self.stream, self.stream.record_event()
        work.held = [t.untyped_storage().block for t in reads + writes if is_on_device(t)]
        for block in work.held:
            block.recorded_streams.append(self.stream)
        return work

    return launch


def _ordering_the_caller(wait):
    @functools.wraps(wait)
    def wait_and_order(self, *args, **kwargs):
        result = wait(self, *args, **kwargs)
        if "end" in vars(self):  # A test may have made the work itself.
            self.end.wait()
            while self.held:
                self.held.pop().recorded_streams.remove(self.stream)
        return result

    return wait_and_order
