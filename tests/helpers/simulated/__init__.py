"""An accelerator in pure Python, so that CI runs the code that a GPU would.

Its tensors are plain tensors on torch's PrivateUse1 device, over host memory and CPU kernels.
Backward runs in autograd's device thread. Like CUDA it refuses mixed devices, and `counting`
tells what a GPU would pay. A process cannot uninstall it, so only ranks have it: ask for the
backend "simulated".

It is not a GPU. It has one device, and no sparse tensors, generators, graph capture or
`pin_memory`. Kernels run at once; only copies to the host and collectives deliver late. Races
between its streams are found by their logical clocks, and fail the test at its end.
"""

import contextlib

import torch
from torch.utils import backend_registration

from . import collectives, gpu_only, guard, kernels, memory, stream
from .memory import NAME, on_host
from .meter import counting
from .races import raise_if_found as raise_if_raced

__all__ = ["AVAILABLE", "NAME", "counting", "install", "on_host", "raise_if_raced"]

AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


class _DeviceModule:
    """What `torch.cuda` is to CUDA. Random kernels draw from the CPU's generator."""

    Event, Stream = stream.Event, stream.Stream
    current_stream = staticmethod(stream.current_stream)
    synchronize = staticmethod(stream.synchronize)
    _initialized = True

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return contextlib.nullcontext()

    def memory_allocated(self):
        return memory.usage.allocated

    def max_memory_allocated(self):
        return memory.usage.peak

    def reset_peak_memory_stats(self):
        memory.usage.peak = memory.usage.allocated

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed_all(self, seed):
        pass


def install():
    """Call it before the process's first backward pass, which starts the device threads."""
    set_up = backend_registration._setup_privateuseone_for_python_backend
    set_up(NAME, _DeviceModule(), device_guard=guard.create())
    memory.install()
    kernels.install()
    gpu_only.install()
    stream.install()
    collectives.install()
