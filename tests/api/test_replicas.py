"""broadcast, check_replicas and the verify option."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import assert_equal_on_all_ranks, mlp, with_grad

import lazyreduce
from lazyreduce._reducer.checksums import checksum

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [6, 2**20 + 2])
def test_the_checksum_notices_swapped_and_negated_values_but_not_strides(dtype, size):
    values = (torch.arange(size) % 101 + 1).to(dtype).view(2, -1)
    swapped, pair_negated = values.clone(), values.clone()
    swapped[1, -2:] = values[1, -2:].flip(0)
    pair_negated[1, -2:] *= -1
    variants = [values, swapped, pair_negated, -values, values.flip(0)]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(values.T.contiguous().T) == checksum(values)


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_the_checksum_accepts_equal_nans_and_tells_them_from_infinities(dtype):
    def of(value):
        return checksum(torch.tensor([1.0, value], dtype=dtype))

    assert of(float("nan")) == of(-float("nan")) and of(0.0) == of(-0.0)
    assert len({of(float("nan")), of(float("inf")), of(-float("inf")), of(0.0)}) == 4


@on_ranks(3)
def test_a_forgotten_broadcast_is_caught_by_the_first_sync_and_until_it_is_made():
    torch.manual_seed(dist.get_rank() // 2)
    model = mlp(4, 4).requires_grad_(False)
    for _ in range(2):
        with pytest.raises(
            lazyreduce.MismatchError, match=r"0.bias +differs between ranks 0-1 \| rank 2"
        ):
            lazyreduce.sync(model)
    assert lazyreduce.sync(model, verify=False).reduced == ()
    lazyreduce.broadcast(model)
    lazyreduce.sync(model)


@pytest.mark.parametrize("change", ["replaced on one rank", "resized"])
@on_ranks(2)
def test_a_parameter_is_verified_once_and_again_when_it_is_new_on_any_rank(change):
    model = nn.ParameterDict({"old": with_grad(None), "new": with_grad(None)})
    lazyreduce.sync(model)
    with mock.patch("lazyreduce._reducer.verify.checksum") as spy:
        lazyreduce.sync(model)
    spy.assert_not_called()
    if change == "resized":
        model["new"].data = torch.full((5,), float(dist.get_rank()))
    elif dist.get_rank():
        del model["new"]  # Frees the id for its successor.
        model["new"] = nn.Parameter(torch.ones(3))
    with pytest.raises(lazyreduce.MismatchError, match="new  differs"):
        lazyreduce.sync(model)


@on_ranks(2)
def test_check_replicas_names_what_has_drifted_and_looks_at_buffers_on_request():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].weight.data[0, 0] = torch.nan
    model[1].running_var += dist.get_rank()
    lazyreduce.check_replicas(model)
    with pytest.raises(lazyreduce.MismatchError, match=r"1.running_var  differs"):
        lazyreduce.check_replicas(model, include_buffers=True)
    if dist.get_rank():
        model[0].bias.data = torch.nextafter(model[0].bias.data, torch.tensor(9.0))
    with pytest.raises(lazyreduce.MismatchError, match=r"changed.\n  0.bias  differs[^\n]*\nLook"):
        lazyreduce.check_replicas(model)
    lazyreduce.check_replicas(model, exclude="*.bias")


@on_ranks(3)
def test_broadcast_copies_from_src_but_not_what_is_excluded():
    rank = dist.get_rank()
    model = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(2))
    for tensor in model.state_dict().values():
        tensor.fill_(rank)
    model[0].weight.data[0, 0] = -0.0
    lazyreduce.broadcast(model, src=1, exclude=["1.running_var", model[0].bias])
    assert (model[0].weight[-1, -1], model[1].num_batches_tracked) == (1, 1)
    assert (model[0].bias[0], model[1].running_var[0]) == (rank, rank)
    assert model[0].weight[0, 0].signbit()
    assert_equal_on_all_ranks(model[0].weight.detach()[:2])


@pytest.mark.parametrize("buffers", ["broadcast", "mean"])
@pytest.mark.parametrize("transport", ["auto", "collective"])
@on_ranks(2)
def test_a_large_buffer_that_was_made_in_inference_mode_is_synced(transport, buffers):
    model = mlp(4, 4)
    with torch.inference_mode():
        model.register_buffer("bank", torch.full((5000,), dist.get_rank() + 1.0))
    lazyreduce.sync(model, buffers=buffers, transport=transport, bucket_mb=0.01)
    assert model.bank.unique().tolist() == [1.0 if buffers == "broadcast" else 1.5]
