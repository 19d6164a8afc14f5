"""Keeps the state of torch's PowerSGD hooks usable when a parameter has had no gradient."""

import torch


def recover_from_zeros(state: object, bucket_index: int) -> None:
    """PowerSGD normalizes the factors of each gradient, and starts from them in the next step.

    Those of a zero matrix become NaN or zero, and so would all later gradients of that parameter.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    if not isinstance(state, PowerSGDState):
        return
    if (error := state.error_dict.get(bucket_index)) is not None:
        error.nan_to_num_(0.0, 0.0, 0.0)
    if (factors := state.q_memory_dict.get(bucket_index)) is not None:
        generator = torch.Generator().manual_seed(0)  # The ranks' factors must stay equal.
        fresh = torch.randn(factors.shape, generator=generator, device="cpu").to(factors)
        factors.copy_(factors.where(factors.isfinite() & (factors != 0), fresh))
