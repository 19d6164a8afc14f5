"""The device's streams and events, which run behind the host.

A non-blocking copy to the host holds garbage until the host has waited for its stream, or has seen
a later event finish. An event finishes only after it was polled in vain and more kernels followed:
once on even ranks and twice on odd ones, since no two GPUs keep pace.

Torch's own events and streams do nothing on a device written in Python, so `torch.Event`,
`torch.Stream` and their functions in `torch.accelerator` are replaced. Torch's C++ sees none of
them. So a whole backward pass runs on its caller's stream, and not on those of its forward.
"""

import threading

import torch
import torch.distributed as dist

from . import races
from .meter import charge

NAME = "sim"

# Polling so often with no kernel in between is waiting.
_SPINS = 10

_streams = []  # By their ids. The first is the default stream.
_thread = threading.local()
_backward_stream = None
_launched = 0
_finished = {}  # The clock of what the host has seen finish.
_downloads = []


def launch(what, reads=(), writes=(), times=1):
    """Queues a kernel that uses these tensors on the current stream, and returns it."""
    charge("kernels", what, times)
    return current_stream().enqueue(what, reads, writes)


def download(kernel, destination, values):
    """Delivers the values once the host knows that the copy's kernel has finished."""
    with races.lock:
        _downloads.append((kernel, destination, values.clone()))
        destination.copy_(torch.full_like(values, _garbage(values.dtype)))


def _garbage(dtype):
    return torch.nan if dtype.is_floating_point or dtype.is_complex else 0x5A


def _has_finished(clock):
    return all(tick <= _finished.get(stream, 0) for stream, tick in clock.items())


def _finish(clock):
    global _finished
    with races.lock, torch.inference_mode():
        _finished = races.merged(_finished, clock)
        for kernel, destination, values in _downloads:
            if kernel.is_before(_finished):
                destination.copy_(values)
        _downloads[:] = [entry for entry in _downloads if not entry[0].is_before(_finished)]


def wait_for_device(what):
    """Blocks the host until the current stream has caught up."""
    charge("syncs", what)
    _finish(current_stream().clock)


def _bytes_of(tensor):
    """The range of its storage that a tensor spans, gaps included."""
    first, size = tensor.storage_offset(), tensor.element_size()
    last = first + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
    return first * size, (last + 1) * size


class Event:
    def __init__(self, device=None, **flags):
        self.clock, self._polled_at, self._rounds, self._spins = {}, None, 0, 0

    def record(self, stream=None):
        self.clock, self._polled_at, self._rounds = (stream or current_stream()).clock, None, 0

    def query(self):
        if not _has_finished(self.clock):
            self._poll()
        return _has_finished(self.clock)

    def _poll(self):
        if self._polled_at != _launched:
            self._polled_at, self._rounds, self._spins = _launched, self._rounds + 1, 0
        self._spins += 1
        if self._rounds > 1 + (dist.get_rank() % 2 if dist.is_initialized() else 0):
            _finish(self.clock)
        elif self._spins >= _SPINS:
            self.synchronize()

    def synchronize(self):
        if not _has_finished(self.clock):
            charge("syncs", "waiting for an event")
            _finish(self.clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)


class Stream(torch.Stream):
    def __new__(cls, device=None, *, priority=0):
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        with races.lock:
            self = super().__new__(cls, stream_id=len(_streams), device_index=0, device_type=kind)
            self.clock, self._polls, self._outer = {}, 0, []
            self._polled_at = None
            _streams.append(self)
        return self

    def enqueue(self, what, reads=(), writes=()):
        global _launched
        with races.lock:
            _launched += 1
            self.clock = races.merged(self.clock, _finished) | {self.stream_id: _launched}
            kernel = races.new_kernel(self, what)
            for tensors, is_write in ((reads, False), (writes, True)):
                for tensor in tensors:
                    if tensor.device.type == NAME and tensor.numel():
                        block = tensor.untyped_storage().block
                        block.access(kernel, self.clock, *_bytes_of(tensor), is_write)
        return kernel

    def synchronize(self):
        charge("syncs", "waiting for a stream")
        _finish(self.clock)

    def query(self):
        if self._polled_at != _launched:  # Only polls with no kernel between them are a wait.
            self._polled_at, self._polls = _launched, 0
        self._polls += not _has_finished(self.clock)
        if self._polls >= _SPINS:
            self.synchronize()
            self._polls = 0
        return _has_finished(self.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with races.lock:
            self.clock = races.merged(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def is_capturing(self):
        return False

    def __enter__(self):
        self._outer.append(getattr(_thread, "stream", None))
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._outer.pop())


def current_stream(device=None):
    if isinstance(device, (str, torch.device)) and torch.device(device).type != NAME:
        raise ValueError(f"{device} doesn't match the current accelerator {NAME}.")
    is_in_backward = torch._C._current_graph_task_id() != -1
    return getattr(_thread, "stream", None) or (is_in_backward and _backward_stream) or _streams[0]


def set_stream(stream):
    _thread.stream = stream


def record_stream(tensor, stream):
    """Torch hands a kernel a new object for the stream, so only its id counts."""
    recorded, stream = tensor.untyped_storage().block.recorded_streams, _streams[stream.stream_id]
    if stream not in recorded:
        recorded.append(stream)


def synchronize(device=None):
    charge("syncs", "waiting for the device")
    for stream in list(_streams):
        _finish(stream.clock)


def install():
    run_backward = torch.autograd._engine_run_backward

    def run_backward_on_this_stream(*args, **kwargs):
        global _backward_stream
        outer, _backward_stream = _backward_stream, current_stream()
        try:
            return run_backward(*args, **kwargs)
        finally:
            _backward_stream = outer

    Stream()
    torch.autograd._engine_run_backward = run_backward_on_this_stream
    torch.Event, torch.Stream = Event, Stream
    torch.accelerator.current_stream = current_stream
    torch.accelerator.set_stream = set_stream
    torch.accelerator.synchronize = synchronize
