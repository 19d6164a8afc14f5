"""The device's one stream, which runs behind the host.

A non-blocking copy to the host holds garbage until the host has waited for the device, or has seen
a later event finish. An event finishes only after it was polled in vain and more kernels followed:
once on even ranks and twice on odd ones, since no two GPUs keep pace.

Torch's own events and streams do nothing on a device written in Python, so `torch.Event`,
`torch.accelerator.current_stream` and `torch.accelerator.synchronize` are replaced. Waits on a
`torch.Stream` that was got in another way, or from C++, go uncounted.
"""

from collections import deque

import torch
import torch.distributed as dist

from .memory import NAME
from .meter import charge

# Polling so often with no kernel in between is waiting.
_SPINS = 10

_launched = _finished = _stream_polls = 0
_downloads = deque()


def launch(what, times=1):
    global _launched
    _launched += 1
    charge("kernels", what, times)


def download(destination, values):
    """Call it after the copy's `launch`."""
    _downloads.append((_launched, destination, values.clone()))
    destination.copy_(torch.full_like(values, _garbage(values.dtype)))


def _garbage(dtype):
    return torch.nan if dtype.is_floating_point or dtype.is_complex else 0x5A


def _finish(position):
    global _finished
    _finished = max(_finished, position)
    while _downloads and _downloads[0][0] <= _finished:
        _, destination, values = _downloads.popleft()
        with torch.inference_mode():
            destination.copy_(values)


def wait_for_device(what):
    charge("syncs", what)
    _finish(_launched)


class Event:
    def __init__(self, device=None, **flags):
        self._position = self._polled_at = self._rounds = self._spins = 0

    def record(self, stream=None):
        self._position, self._polled_at, self._rounds = _launched, None, 0

    def query(self):
        if self._position > _finished:
            self._poll()
        return self._position <= _finished

    def _poll(self):
        if self._polled_at != _launched:
            self._polled_at, self._rounds, self._spins = _launched, self._rounds + 1, 0
        self._spins += 1
        if self._rounds > 1 + (dist.get_rank() % 2 if dist.is_initialized() else 0):
            _finish(self._position)
        elif self._spins >= _SPINS:
            self.synchronize()

    def synchronize(self):
        if self._position > _finished:
            charge("syncs", "waiting for an event")
            _finish(self._position)

    def wait(self, stream=None):
        """The only stream is in order already."""


class Stream(torch.Stream):
    def synchronize(self):
        wait_for_device("waiting for a stream")

    def query(self):
        global _stream_polls
        _stream_polls += _finished < _launched
        if _stream_polls == _SPINS:
            self.synchronize()
            _stream_polls = 0
        return _finished >= _launched

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def is_capturing(self):
        return False


def current_stream(device=None):
    if isinstance(device, (str, torch.device)) and torch.device(device).type != NAME:
        raise ValueError(f"{device} doesn't match the current accelerator {NAME}.")
    return Stream(torch.device(NAME, 0))


def synchronize(device=None):
    wait_for_device("waiting for the device")


def install():
    torch.Event, torch.Stream = Event, Stream
    torch.accelerator.current_stream = current_stream
    torch.accelerator.set_stream = lambda stream: None
    torch.accelerator.synchronize = synchronize
