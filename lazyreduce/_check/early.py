"""Measures how much overlap sends early. If it sends nothing, the gradients are right all the
same, so no comparison of weights can show that it has turned itself off.
"""

import torch
from torch import nn

import lazyreduce

from .._errors import name_ranks
from .ranks import count_ranks, gather, say
from .training import STEPS

_LAYERS, _WIDTH = 4, 64
_BUCKET_MB = 2**-7  # Half a layer, so that no gradient is small enough to be left to the end.


def measure_share(device: torch.device) -> list[str]:
    """Prints the smallest share of any rank, and returns the problems, the same on every rank."""
    if count_ranks() == 1:
        say("", "Overlap: a single rank has nothing to send.")
        return []
    shares = gather(_own_share(device))
    say("", f"Overlap: {min(shares):.0%} of the gradients' bytes were sent early.")
    if idle := [rank for rank, share in enumerate(shares) if not share]:
        return [
            f"overlap: nothing was sent early on {name_ranks(idle)}, so it hides no communication. "
            "It needs the private channel, and a backend such as NCCL or Gloo of which lazyreduce "
            "can open a second. Look for a warning above."
        ]
    return []


def _own_share(device: torch.device) -> float:
    """Trains a static model, and returns the share of its gradients' bytes that went early."""
    model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))).to(device)
    inputs = torch.ones(1, _WIDTH, device=device)
    lazyreduce.broadcast(model)
    for _ in range(STEPS):
        model.zero_grad()
        # Shared memory, the default between CPUs of one host, never sends early.
        with lazyreduce.overlap(model, transport="collective", bucket_mb=_BUCKET_MB):
            model(inputs).sum().backward()
            # Inside the block, a gradient that has been sent reads as NaN.
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            are_sent = [grad.isnan().all() for grad in grads]
    # Reading the flags waits for the device, which is safe only once every rank has sent its part.
    early = sum(grad.nbytes for grad, is_sent in zip(grads, are_sent) if is_sent)
    return early / sum(parameter.nbytes for parameter in model.parameters())
