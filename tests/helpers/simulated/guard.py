"""The device guard, which lets an error in a backward hook reach the caller.

While such an error unwinds the device thread, a C++ destructor asks the guard for its type. A call
into Python with an error pending fails, and there it aborts the process. So the guard takes the
error aside, and it is raised when the backward pass returns.
"""

import ctypes

import torch

_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1
_raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # As does any call through pythonapi.


def create():
    errors, run_backward = [], torch.autograd._engine_run_backward

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self):
            try:
                _raise_if_pending()
            except BaseException as error:
                errors.append(error)
            return _PRIVATE_USE

    def run_backward_and_raise(*args, **kwargs):
        try:
            return run_backward(*args, **kwargs)
        finally:
            if errors:
                raise errors.pop() from None

    torch.autograd._engine_run_backward = run_backward_and_raise
    return Guard()
