"""`lazyreduce.mean`."""

import math

import pytest
import torch
import torch.distributed as dist
from gpu.device import DEVICE, on_device
from gpu.watching import counting_syncs
from ranks import from_all_ranks, on_ranks
from training import data

import lazyreduce
from lazyreduce import mean


def test_one_process_gets_its_value_back_without_a_gradient():
    tensor, loss = torch.arange(3), torch.ones((), requires_grad=True) * 2
    assert mean(tensor, weight=5) is tensor and mean({"steps": 3}) == {"steps": 3}
    assert mean(loss) == 2 and not mean(loss).requires_grad
    assert math.isnan(mean(1.0, weight=0))


@on_ranks(3)
def test_it_weights_numbers_and_tensors_and_gives_all_ranks_the_same_bits():
    rank, values = dist.get_rank(), [data(rank).double() for rank in range(3)]
    items = [("number", 0.1 * rank), (7, values[rank].T), ("count", rank)]
    given = dict(items[::-1] if rank else items)
    found = mean(given, weight=rank + 1)
    assert list(found) == list(given) and torch.equal(given[7], data(rank).double().T)
    assert (found["number"], found["count"]) == pytest.approx((0.8 / 6, 8 / 6))
    torch.testing.assert_close(found[7], (values[0] + 2 * values[1] + 3 * values[2]).T / 6)
    first, *others = from_all_ranks((found["number"], found[7].tolist()))
    assert others == [first, first]


@on_ranks(2)
def test_each_kind_of_tensor_keeps_its_precision():
    rank = dist.get_rank()
    given = {
        "half": torch.tensor([60000.0, rank], dtype=torch.float16),
        "flags": torch.tensor([True, bool(rank)]),
        "integer": torch.tensor(rank),
        "loss": torch.ones((), requires_grad=True) * rank,
        "empty": torch.ones(0, 2),
    }
    expected = {
        "half": torch.tensor([60000.0, 0.5], dtype=torch.float16),
        "flags": torch.tensor([1.0, 0.5]),
        "integer": torch.tensor(0.5),
        "loss": torch.tensor(0.5),
        "empty": torch.ones(0, 2),
    }
    torch.testing.assert_close(found := mean(given, weight=1000), expected, rtol=0, atol=0)
    assert not found["loss"].requires_grad and mean({}) == {}


@on_ranks(2)
def test_a_rank_with_weight_0_is_left_out_and_may_pass_a_number():
    is_active = dist.get_rank() == 1
    assert mean(3.0 if is_active else math.nan, weight=is_active) == 3
    assert mean(torch.tensor([3.0 if is_active else math.inf]), weight=is_active) == 3
    found = mean(torch.tensor(0.1, dtype=torch.bfloat16) if is_active else 0, weight=is_active)
    assert isinstance(found, torch.Tensor if is_active else float)
    assert math.isnan(mean(1.0, weight=0)) and mean(torch.ones(2), weight=0).isnan().all()


@on_ranks(2)
def test_a_number_is_rounded_as_another_ranks_tensor_is():
    found = mean(torch.tensor(1.0, dtype=torch.bfloat16) if dist.get_rank() else 0.123)
    assert float(found) == torch.tensor(1.123 / 2, dtype=torch.bfloat16).item()


@on_ranks(3)
def test_a_subgroup_averages_alone():
    group, rank = dist.new_group([1, 2]), dist.get_rank()
    if rank:
        assert mean(torch.tensor(rank), group=group) == 1.5


@pytest.mark.parametrize(
    "values, named",
    [
        (({"a": 1, "b": 1}, {"a": 1}), r"\.\n  'b'  \(\) number on rank 0, missing on rank 1\nP"),
        (({"a": 1}, 1), "the value  missing on rank 0"),
        (([2], [3]), r"\(2,\) float32 on rank 0, \(3,\) float32 on rank 1"),
        ((torch.float16, torch.float32), r"\(1,\) float16 on rank 0, \(1,\) float32 on rank 1"),
    ],
    ids=["keys", "dict or not", "shapes", "dtypes"],
)
@on_ranks(2)
def test_ranks_that_disagree_are_told_in_what(values, named):
    value = values[dist.get_rank()]
    value = torch.ones(value) if isinstance(value, list) else value
    value = torch.ones(1, dtype=value) if isinstance(value, torch.dtype) else value
    with pytest.raises(lazyreduce.MismatchError, match=named):
        mean(value)
    assert mean(dist.get_rank()) == 0.5


@on_ranks(2)
def test_bad_input_raises_on_all_ranks():
    with pytest.raises(TypeError, match="'losses' is of type list"):
        mean({"losses": [1.0]})
    with pytest.raises(TypeError, match="view_as_real"):
        mean(torch.ones(1, dtype=torch.complex64))
    with pytest.raises(ValueError, match="weight must be finite and 0 or more"):
        mean(1.0, weight=-1)
    with pytest.raises(lazyreduce.MismatchError, match=r"rank 1 .*NoneType.*weight=0"):
        mean(None if dist.get_rank() else 1.0)


@on_device
def test_a_tensor_stays_on_its_device_and_the_host_does_not_wait():
    rank, size = dist.get_rank(), dist.get_world_size()
    loss = torch.tensor(float(rank), device=DEVICE)
    assert mean(loss if rank else math.nan, weight=rank > 0) == size / 2
    assert mean(loss if rank else loss.cpu()).is_cpu == (rank == 0)
    with counting_syncs() as syncs:
        found = mean({"loss": loss, "seconds": 2.0})
    assert not syncs and found["loss"].device == loss.device
    assert (found["loss"].item(), found["seconds"]) == ((size - 1) / 2, 2)
