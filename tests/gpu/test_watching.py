"""The other tests mean something only on the right backend, and if their instruments can fail."""

import pytest
import torch
from training import data, mlp

import lazyreduce
from gpu.device import DEVICE, SMALL_BUCKETS, assert_backend, on_device
from gpu.watching import counting_syncs, sending_early


@on_device
def test_the_ranks_have_the_backend_under_test():
    assert_backend()


@on_device
def test_a_wait_for_the_device_is_counted_in_any_thread():
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    weight.register_hook(lambda grad: grad * grad[0].item())
    for wait in (
        lambda: weight.sum().item(),
        lambda: weight.square().sum().backward(),
        lambda: torch.accelerator.synchronize(),
    ):
        with counting_syncs() as syncs:
            wait()
        assert syncs


@on_device
def test_a_sync_after_backward_is_not_taken_for_overlap():
    net = lazyreduce.DistributedDataParallel(mlp(4, 4).to(DEVICE), **SMALL_BUCKETS)
    with pytest.raises(AssertionError, match="nothing was sent early"), sending_early(net):
        for _ in range(4):
            net.zero_grad()
            net(data(0).to(DEVICE)).sum().backward()
