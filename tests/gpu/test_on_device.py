"""What the entry points do on an accelerator, besides steady training."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from device_training import (
    Routed,
    assert_trained_as,
    batches,
    on_cpu,
    replica_and_twin,
    train_twin,
)
from ranks import from_all_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import adamw, assert_equal_on_all_ranks, data, mean_over_ranks, mlp

import lazyreduce
from gpu.device import DEVICE, SIZE, on_device


def assert_has_gradients_of(model, twin):
    grads = [p.grad.cpu() for p in model.parameters()]
    torch.testing.assert_close(grads, [p.grad for p in twin.parameters()])
    assert_equal_on_all_ranks(grads)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int16", "uint16", "complex32", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"],
)
@on_device
def test_broadcast_copies_dtypes_that_cuda_or_nccl_handle_only_in_part(dtype):
    model = nn.Module()
    for name in ("first", "second"):
        raw = torch.full((8,), dist.get_rank(), dtype=torch.uint8, device=DEVICE)
        model.register_buffer(name, raw.view(getattr(torch, dtype)))
    lazyreduce.broadcast(model, src=1)
    assert [buffer.view(torch.uint8).tolist() for buffer in model.buffers()] == [[1] * 8] * 2


@on_device
def test_check_replicas_names_the_tensor_that_differs():
    model = Routed().to(DEVICE)
    lazyreduce.check_replicas(model, include_buffers=True)
    model.head.bias.detach().add_(dist.get_rank())
    with pytest.raises(lazyreduce.MismatchError, match=r"head\.bias"):
        lazyreduce.check_replicas(model)


@on_device
def test_lockstep_keeps_a_rank_that_has_run_out():
    weight, seen = nn.Parameter(torch.zeros(2, device=DEVICE)), []
    for item, active in lazyreduce.lockstep([4.0, 8.0] if dist.get_rank() else [2.0]):
        weight.grad = torch.full_like(weight, item) if active else None
        lazyreduce.sync(weight, weight=active)
        seen.append(weight.grad[0].item())
    assert seen == pytest.approx([4 - 2 / SIZE, 8])


@on_device
def test_a_model_may_lie_partly_on_the_cpu():
    def loss(net, rank):
        return net[2:](net[:2](data(rank)).to(net[2].weight.device)).sum()

    twin = mlp(4, 6, 2)
    model = copy.deepcopy(twin)
    model[2].to(DEVICE)
    loss(model, dist.get_rank()).backward()
    lazyreduce.sync(model)
    mean_over_ranks(lambda rank: loss(twin, rank)).backward()
    assert_has_gradients_of(model, twin)


@on_device
def test_device_ids_moves_the_inputs():
    twin, indices = mlp(4, 2), [torch.accelerator.current_device_index()]
    model = lazyreduce.DistributedDataParallel(copy.deepcopy(twin).to(DEVICE), indices)
    model(data(dist.get_rank())).sum().backward()
    mean_over_ranks(lambda rank: twin(data(rank)).sum()).backward()
    assert_has_gradients_of(model, twin)


@on_device
def test_output_device_shows_as_an_index():
    model, index = mlp(4, 2).to(DEVICE), torch.accelerator.current_device_index()
    for given, shown in [(None, index), ([3], index), (DEVICE, index), (3, 3), (f"{DEVICE}:3", 3)]:
        assert lazyreduce.DistributedDataParallel(model, [index], given).output_device == shown
    assert lazyreduce.DistributedDataParallel(model, None, 3).output_device is None


@on_device
def test_a_mismatch_in_the_device_thread_reaches_the_caller_of_backward():
    model = lazyreduce.DistributedDataParallel(mlp(4, 2).to(DEVICE))
    if dist.get_rank():
        model.module.extra = nn.Parameter(torch.zeros(1, device=DEVICE))
    with pytest.raises(lazyreduce.MismatchError, match="extra"):
        model(data(0).to(DEVICE)).sum().backward()


@pytest.mark.parametrize(("inside", "output"), [(DEVICE, DEVICE), (DEVICE, "cpu"), ("cpu", DEVICE)])
@on_device
def test_the_class_in_a_reentrant_checkpoint_syncs_after_the_outer_pass(inside, output):
    """With two devices, the inner pass ends in another thread than the one that began it."""

    def loss(forward, net, rank, inside, output):
        # A tied use before the checkpoint gets its gradient after the inner pass is over.
        embedded = data(rank).to(inside) @ net[0].weight
        return checkpoint(lambda x: forward(x).to(output), embedded, use_reentrant=True).sum()

    twin = mlp(4, 4, 2)
    model = lazyreduce.DistributedDataParallel(copy.deepcopy(twin).to(inside))
    # Any thread that is awake may end a pass. The pause leaves that to the one with the last node.
    model.module[2].bias.register_hook(lambda _: time.sleep(0.05))
    loss(model, model.module, dist.get_rank(), inside, output).backward()
    mean_over_ranks(lambda rank: loss(twin, twin, rank, "cpu", "cpu")).backward()
    assert_has_gradients_of(model, twin)


@pytest.mark.parametrize(("fused", "shard"), [(False, False), (True, False), (True, True)])
@on_device
def test_an_overflow_on_one_rank_makes_all_skip_the_step(fused, shard):
    model, scaler = Routed().to(DEVICE), torch.amp.GradScaler(DEVICE, 8.0)
    optimizer = lazyreduce.wrap_optimizer(adamw(model.parameters(), fused=fused), shard=shard)
    before, (batch,) = on_cpu(model), batches(1)
    scaler.scale(model(*batch) * (torch.inf if dist.get_rank() == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(on_cpu(model), before, rtol=0, atol=0)
    assert from_all_ranks(scaler.get_scale()) == [4] * SIZE


@pytest.mark.parametrize("shard", [False, True])
@on_device
def test_the_full_state_comes_to_the_cpu_and_training_resumes_from_it(shard):
    def train(some_batches, state=None):
        optimizer = lazyreduce.wrap_optimizer(adamw(model.parameters()), model, shard=shard)
        if state:
            optimizer.load_state_dict(state)
        for batch in some_batches:
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
        optimizer.zero_grad()
        return optimizer.full_state_dict()

    (model, twin), mine = replica_and_twin(), batches(4)
    state, *others = from_all_ranks(train(mine[:2]))
    wanted = train_twin(copy.deepcopy(twin), 2).state_dict()
    torch.testing.assert_close(state["state"], wanted["state"])
    assert others == [None] * (SIZE - 1)
    train(mine[2:], state)
    train_twin(twin, 4)
    assert_trained_as(model, twin)


@on_device
def test_drift_is_noticed_though_the_devices_do_not_keep_pace():
    model, (first, *later) = Routed().to(DEVICE), batches(100)
    optimizer = lazyreduce.wrap_optimizer(adamw(model.parameters()), model)

    def step(batch):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    step(first)
    model.head.weight.detach().add_(dist.get_rank())
    # The ranks turn the warning into an error.
    with pytest.raises(lazyreduce.MismatchError, match=r"head\.weight"):
        for batch in later:
            step(batch)
