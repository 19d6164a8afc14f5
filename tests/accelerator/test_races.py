"""The simulated device reports each kind of race between streams, and no correct program."""

import pytest
import torch
import torch.distributed as dist
from ranks import RankFailed, Ranks, on_ranks
from simulated import NAME, raise_if_raced


def current():
    return torch.accelerator.current_stream()


def read_after_write(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    if is_safe:
        side.wait_stream(current())
    with side:
        tensor.sum()
    current().wait_stream(side)


def write_after_read(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    side.wait_stream(current())
    with side:
        tensor.sum()
    tensor.sum()  # Two reads do not conflict.
    if is_safe:
        current().wait_stream(side)
    tensor.zero_()
    current().wait_stream(side)


def event_recorded_too_soon(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    too_soon = current().record_event()
    tensor.add_(1)
    side.wait_event(current().record_event() if is_safe else too_soon)
    with side:
        tensor.sum()
    current().wait_stream(side)


def host_waits_for_the_wrong_stream(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    (current() if is_safe else side).synchronize()
    with side:
        tensor.sum()
    current().wait_stream(side)


def overlapping_slices(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    side.wait_stream(current())
    with side:
        tensor[:2].zero_()
    tensor[2 if is_safe else 1 :].zero_()
    current().wait_stream(side)


def memory_freed_in_flight(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    side.wait_stream(current())
    with side:
        tensor.sum()
    if is_safe:
        tensor.record_stream(side)
    del tensor
    torch.zeros(4, device=NAME)


def collective_not_awaited(is_safe):
    tensor = torch.ones(4, device=NAME)
    work = dist.all_reduce(tensor, async_op=True)
    if is_safe:
        work.wait()
    tensor.sum()
    work.wait()


def collective_awaited_by_another_stream(is_safe):
    tensor = torch.ones(4, device=NAME)
    work = dist.all_reduce(tensor, async_op=True)
    with torch.Stream(NAME):
        work.wait()
    if is_safe:
        work.wait()
    tensor.sum()
    work.wait()


def buffer_of_a_collective_freed_in_flight(is_safe):
    tensor, side = torch.ones(4, device=NAME), torch.Stream(NAME)
    side.wait_stream(current())
    with side:
        dist.all_reduce(tensor)
    if is_safe:
        current().wait_stream(side)
    del tensor
    torch.zeros(4, device=NAME)


def backward_on_another_stream(is_safe):
    side = torch.Stream(NAME)
    with side:
        weight = torch.ones(4, device=NAME, requires_grad=True)
        weight.square().sum().backward()
    if is_safe:
        current().wait_stream(side)
    weight.grad.sum()
    side.wait_stream(current())


@pytest.mark.parametrize(
    "program",
    [
        read_after_write,
        write_after_read,
        event_recorded_too_soon,
        host_waits_for_the_wrong_stream,
        overlapping_slices,
        memory_freed_in_flight,
        collective_not_awaited,
        collective_awaited_by_another_stream,
        buffer_of_a_collective_freed_in_flight,
        backward_on_another_stream,
    ],
)
@on_ranks(2, "simulated")
def test_a_race_is_reported_with_its_lines_unless_the_program_prevents_it(program):
    program(is_safe=True)
    raise_if_raced()
    program(is_safe=False)
    torch.accelerator.synchronize()
    with pytest.raises(AssertionError, match=r"test_races.py:\d+\n  may run before "):
        raise_if_raced()


def test_a_race_fails_a_test_that_does_not_look_for_it():
    with Ranks(1, "simulated") as ranks, pytest.raises(RankFailed, match="a race between streams"):
        ranks.run(read_after_write, is_safe=False)
