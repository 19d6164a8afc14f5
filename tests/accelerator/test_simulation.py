"""The other tests here mean something only if the simulation is as strict as a GPU."""

import copy
import inspect
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from simulated import NAME, counting, on_host
from torch import nn

on_two_ranks = on_ranks(2, "simulated")


@on_two_ranks
def test_a_model_computes_as_on_the_cpu_with_backward_in_the_device_thread():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.LayerNorm(36)
    twin, inputs, threads = nn.Sequential(*layers, nn.Linear(36, 2)), torch.randn(3, 2, 5, 5), []
    model = copy.deepcopy(copy.deepcopy(twin).to(NAME))
    model[0].weight.register_hook(lambda _: threads.append(threading.get_ident()))
    for net, device in ((model, NAME), (twin, "cpu")):
        net(inputs.to(device)).square().sum().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)
    assert len(threads) == 1 and threads != [threading.get_ident()]


@on_two_ranks
def test_moving_a_module_keeps_its_parameters():
    model = nn.Linear(2, 2)
    weight = model.weight
    assert model.to(NAME).weight is weight and weight.device.type == NAME
    assert model.cpu().weight is weight and weight.is_cpu


@on_two_ranks
def test_an_error_in_the_device_thread_reaches_the_caller():
    weight = torch.ones(2, device=NAME, requires_grad=True)
    weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        weight.sum().backward()


@on_two_ranks
def test_mixed_devices_are_refused_as_by_cuda():
    there, here = torch.ones(2, device=NAME), torch.ones(2)
    assert (there * torch.tensor(3.0))[torch.tensor([0])].tolist() == [3]
    assert (there.int() & 3).dtype is torch.int32
    for mix in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: torch.zeros(()).add_(there.sum()),
        lambda: torch._foreach_add_([there], [here]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()


@on_two_ranks
def test_the_foreach_copy_lacks_the_dtypes_that_it_lacks_on_cuda():
    for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.complex32, torch.uint16):
        tensor = torch.zeros(4, dtype=torch.uint8, device=NAME).view(dtype)
        with pytest.raises(NotImplementedError, match="foreach_tensor_copy"):
            torch._foreach_copy_([tensor], [tensor.clone()])


def _wait_for_an_event(_):
    event = torch.Event()
    event.record()
    event.synchronize()


def _spin_on_an_event(_):
    event = torch.accelerator.current_stream().record_event()
    while not event.query():
        pass


@on_two_ranks
def test_each_way_to_wait_for_the_device_counts_as_a_sync():
    for wait in (
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.equal(x, x),
        lambda x: x.cpu(),
        lambda x: torch.empty(3).copy_(x, non_blocking=True),
        lambda x: torch.tensor(1.0, device=NAME),
        lambda x: torch.accelerator.synchronize(),
        lambda x: torch.accelerator.current_stream(x.device).synchronize(),
        _wait_for_an_event,
        _spin_on_an_event,
    ):
        tensor = torch.ones(3, device=NAME)
        with counting() as costs:
            wait(tensor)
        assert costs.syncs.total() == 1, inspect.getsource(wait)


@on_two_ranks
def test_costs_go_to_the_line_that_caused_them():
    tensors = [torch.ones(4, device=NAME) for _ in range(3)]
    with counting() as costs:
        line = inspect.currentframe().f_lineno
        torch._foreach_mul_(tensors, 2.0)
        torch._foreach_neg_([tensor[::2] for tensor in tensors])
        dist.all_reduce(tensors[0])
    assert costs.kernels == {
        f"{__file__}:{line + 1} _foreach_mul_.Scalar": 1,
        f"{__file__}:{line + 2} _foreach_neg_.default": 3,
    }
    assert (costs.collectives, costs.syncs) == ({f"{__file__}:{line + 3} all_reduce": 1}, {})


@on_two_ranks
def test_a_copy_to_the_host_arrives_only_with_its_event():
    tensor = torch.ones(3, device=NAME)
    with counting() as costs:
        total = tensor.view(torch.int32).sum().to("cpu", non_blocking=True)
        event, polls = torch.Event(tensor.device), 0
        event.record(torch.accelerator.current_stream(tensor.device))
        while not event.query():
            assert total != 3 * 0x3F800000
            polls += 1
            tensor.add_(1)
        event.synchronize()
    assert total == 3 * 0x3F800000 and not costs.syncs
    assert from_all_ranks(polls) == [1, 2]


@on_two_ranks
def test_flat_collectives_work_in_place_and_deliver_late():
    rank, group = dist.get_rank(), dist.group.WORLD
    whole = torch.arange(4.0, device=NAME) + rank
    mine, others = whole.chunk(2)[rank], whole.chunk(2)[1 - rank]
    work = group.reduce_scatter_single(mine, whole)
    assert on_host(mine).isnan().all()
    work.wait()
    group.all_gather_single(whole, mine).wait()
    assert whole.tolist() == [1, 3, 5, 7]
    for share, message in ((others, "In place"), (whole, "world_size"), (mine.cpu(), "No backend")):
        with pytest.raises((ValueError, RuntimeError), match=message):
            group.all_gather_single(whole, share)
