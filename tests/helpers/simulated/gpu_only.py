"""What torch has for CUDA and not for the CPU: the kernels of `SyncBatchNorm`, and autocast.

The kernels take inputs of shape (rows, channels). Autocast lowers only `linear`.
"""

import torch

from .memory import NAME

_libraries = []  # A library's kernels last as long as it does.


def batch_norm_stats(inputs, eps):
    return inputs.mean(0), (inputs.var(0, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    inputs, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(inputs, weight, bias, mean, invstd, eps):
    return (inputs - mean) * invstd * weight + bias


def batch_norm_backward_reduce(grad, inputs, mean, invstd, weight, *wanted):
    centered = (grad * (inputs - mean)).sum(0)
    return grad.sum(0), centered, centered * invstd, grad.sum(0)


def batch_norm_backward_elemt(grad, inputs, mean, invstd, weight, summed, centered, counts):
    through_statistics = (summed + (inputs - mean) * invstd**2 * centered) / counts.sum()
    return (grad - through_statistics) * invstd * weight


def _linear_under_autocast(*tensors):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(t if t is None else t.to(dtype) for t in tensors))


def install():
    everything, aten = (torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries.extend([everything, aten])
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        aten.impl(kernel.__name__, kernel, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    aten.impl("linear", _linear_under_autocast, "AutocastPrivateUse1")
