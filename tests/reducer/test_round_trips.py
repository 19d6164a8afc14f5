"""What a steady step costs in messages, and what the caches spare it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import data, mlp, with_grad

import lazyreduce
from lazyreduce._comm.channel import _Hop
from lazyreduce._options import parse_for_wrapper
from lazyreduce._reducer.packing import Packing
from lazyreduce._reducer.state import state_of
from lazyreduce.integrations._coordinator import Coordinator

ROUND_TRIPS = {
    "sync": 1,
    "class": 2,  # One is for the buffers, before the forward.
    "optimizer": 1,
    "optimizer.sync": 2,
    "closure": 1,
    "sharded": 2,
    "adapter": 2,
    "adapter, clipping": 3,
    "adapter, buffers before forward": 3,
}


@pytest.mark.parametrize("entry_point", ROUND_TRIPS)
@on_ranks(2, LAZYREDUCE_CHANNEL="group")
def test_a_steady_step_has_few_agreements_and_makes_no_new_views(entry_point):
    model = net = nn.Sequential(mlp(4, 64, 64), nn.BatchNorm1d(64))
    optimizer, options = torch.optim.SGD(model.parameters(), 0.1), {"buffers": "mean"}
    is_adapter, at_forward = (
        entry_point.startswith("adapter"),
        "forward" in entry_point,
    )
    coordinator = Coordinator(
        parse_for_wrapper({} if at_forward else options), watches_forward=at_forward
    )
    coordinator.adopt(model)
    if entry_point == "class":
        net = lazyreduce.DistributedDataParallel(model)
    elif entry_point != "sync" and not is_adapter:
        shard = entry_point == "sharded"
        optimizer = lazyreduce.wrap_optimizer(
            optimizer, model, max_grad_norm=1, shard=shard, **options
        )

    def backward():
        optimizer.zero_grad()
        (loss := net(data(dist.get_rank())).square().mean()).backward()
        return loss

    def step():
        if entry_point == "closure":
            return optimizer.step(backward)
        backward()
        if entry_point.endswith("sync"):
            lazyreduce.sync(model, **options) if entry_point == "sync" else optimizer.sync()
        elif is_adapter:
            coordinator.after_backward()
            for action in ("clip", "step") if "clipping" in entry_point else ("step",):
                coordinator.before(action)
        return optimizer.step()

    for _ in range(3):
        step()
    with (
        mock.patch.object(_Hop, "_send", autospec=True, side_effect=_Hop._send) as sent,
        mock.patch.object(Packing, "views", autospec=True, side_effect=Packing.views) as made_views,
    ):
        for _ in range(14):  # Two rounds of the drift watch.
            step()
    assert (sent.call_count, made_views.call_count) == (14 * ROUND_TRIPS[entry_point], 0)


@pytest.mark.parametrize("tensors", [1, 40_000], ids=["fits a slot", "does not"])
@on_ranks(2)
def test_on_one_host_messages_go_through_shared_memory(tensors):
    lazyreduce.sync(with_grad(1.0))
    message = [f"{dist.get_rank()} {i:40}" for i in range(tensors)]
    with mock.patch.object(_Hop, "_send", autospec=True, side_effect=_Hop._send) as sent:
        first, second = state_of(None).group.exchange(message)
    assert (first[-1][0], second[-1][0], len(second)) == ("0", "1", tensors)
    assert sent.called == (tensors > 1)
