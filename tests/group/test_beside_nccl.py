"""A process group that has a backend for an accelerator only, as one on NCCL has."""

import pytest
import torch
import torch.distributed as dist
from faulty import fail_in_transfer, lost_ranks, new_ranks, on, set_fan_out, step
from together import together

from lazyreduce._comm.communicator import Route
from lazyreduce._reducer.state import state_of


class AcceleratorGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def getBackendName(self):
        return "accelerator"


def join_accelerator_group():
    global group
    dist.Backend.register_backend("accelerator", AcceleratorGroup, devices=["cuda"])
    group = dist.new_group(backend="accelerator")


def move_along_every_route():
    step(group=group, transport="collective")
    transport = state_of(group).transports.choose(["cpu"], "collective")["cpu"]
    rank, size = dist.get_rank(), dist.get_world_size()
    terms = torch.randn(size, 1001)
    terms[:, 0] = -0.0
    for route in [Route(*ends) for ends in [(None, None), (None, 3), (1, None), (4, 0)]]:
        flat = terms[rank].clone()
        transport.start(flat, route, 0.5).wait()
        if route.ends_at(rank) and route.source is None:
            torch.testing.assert_close(flat, terms.sum(0) / 2)
        elif route.ends_at(rank):
            assert torch.equal(flat.view(torch.int32), (terms[route.source] / 2).view(torch.int32))
        if route == Route():
            total = flat.tolist()
    return total


def fail_in_group():
    return lost_ranks(group=group, transport="collective")


@pytest.mark.parametrize("fan_out", [2, 3, 8])
@together
def test_cpu_tensors_travel_over_the_private_channel(fan_out):
    with new_ranks(5) as ranks:
        ranks.run(set_fan_out, fan_out)
        ranks.run(join_accelerator_group)
        first, *others = ranks.run(move_along_every_route)
        assert others == [first] * 4
        on(ranks, [3], fail_in_transfer, "killed")
        ranks.start(fail_in_group)
        assert {lost for _, lost in ranks.results([0, 1, 2, 4])} == {(3,)}


def devices_of_the_fallback():
    ours, devices = state_of(group).group, []
    for device in ("cpu", "cuda:3", "meta", "cpu"):
        ours.prefer_device(torch.device(device))
        devices.append(str(ours.link.communicator_for_bytes()[1]))
    return devices


@together
def test_without_a_private_channel_messages_go_to_the_parameters_device():
    with new_ranks(2, LAZYREDUCE_CHANNEL="group") as ranks:
        ranks.run(join_accelerator_group)
        assert ranks.run(devices_of_the_fallback) == [["cuda", "cuda:3", "cuda:3", "cuda:3"]] * 2
