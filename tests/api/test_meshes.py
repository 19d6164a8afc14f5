"""DTensors on a mesh. tests/parity/test_meshes.py draws whole runs; these are the edges."""

import gc
import io
import logging
import weakref
from unittest import mock

import mixture_of_experts
import pytest
import torch
import torch.distributed as dist
from on_meshes import (
    FULLY_SHARD,
    Model,
    batch,
    data_mesh,
    data_rank,
    parallelize,
    runs_fully_shard,
    the_mesh,
    whole,
)
from ranks import Ranks, from_all_ranks, on_ranks, shared_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

import lazyreduce
from lazyreduce import MismatchError


def set_up(layout):
    """Returns the model, its group, and this rank's number among those with different data."""
    model = parallelize(Model(), layout, the_mesh())
    return model, data_mesh(layout, the_mesh()), data_rank(layout, dist.get_rank())


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, foreach=False, **options)


def gradients(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def weights(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def alone(ranks, steps=(0,)):
    model = Model()
    (sum(model(batch(s, rank)).mean() for s in steps for rank in ranks) / len(ranks)).backward()
    return model


def sharded(values, mesh, placements=None):
    return nn.Parameter(distribute_tensor(values, mesh, placements or [Shard(0)]))


def give_gradient(parameter, value):
    parameter.grad = torch.full_like(parameter, value)


def local_gradients(model):
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return [(grad.to_local() if isinstance(grad, DTensor) else grad).clone() for grad in grads]


def assert_refused(model, attempt, kind, pattern):
    """Every rank raises, no gradient changes, and the mesh stays usable."""
    before = local_gradients(model)
    with pytest.raises(kind, match=pattern):
        attempt()
    torch.testing.assert_close(local_gradients(model), before, rtol=0, atol=0)
    lazyreduce.sync(nn.Parameter(torch.ones(1)), group=the_mesh())


# Right results


@pytest.mark.parametrize("layout", ["tensor", "sequence", "experts", FULLY_SHARD])
@on_ranks(4)
def test_the_report_has_all_names_in_the_models_order(layout):
    model, group, rank = set_up(layout)
    model(batch(0, rank), skipped=[1]).mean().backward()
    report = lazyreduce.sync(model, group=group)
    names = [name for name, _ in Model().named_parameters()]
    assert report.unused == tuple(name for name in names if name.startswith("blocks.1"))
    assert report.reduced == tuple(name for name in names if name not in report.unused)
    assert lazyreduce.last_report(model.blocks[0].experts) is report


@pytest.mark.parametrize("layout", ["tensor", FULLY_SHARD])
@pytest.mark.parametrize("way", ["class", "optimizer"])
@on_ranks(4)
def test_a_backward_after_a_sync_is_synced_too(way, layout):
    model, group, rank = set_up(layout)
    if way == "class":
        net, optimizer = lazyreduce.DistributedDataParallel(model, device_mesh=group), sgd(model)
    else:
        net, optimizer = model, lazyreduce.wrap_optimizer(sgd(model), group=group)
    net(batch(0, rank)).mean().backward()
    if way == "optimizer":
        optimizer.sync()
    net(batch(1, rank)).mean().backward()
    optimizer.step()
    torch.testing.assert_close(gradients(model), gradients(alone(range(group.size()), (0, 1))))


@on_ranks(4)
def test_experts_accumulate_inside_no_sync_and_refuse_to_be_divided_twice():
    model, group, rank = set_up("experts")
    net = lazyreduce.DistributedDataParallel(model, device_mesh=group)
    with net.no_sync():
        net(batch(0, rank)).mean().backward()
    net(batch(1, rank)).mean().backward()
    torch.testing.assert_close(gradients(model), gradients(alone(range(4), (0, 1))))
    with pytest.raises(MismatchError, match=r"(?s)counted again.*blocks.0.experts.weight.*no_sync"):
        net(batch(2, rank)).mean().backward()


@runs_fully_shard
@on_ranks(4)
def test_a_sum_that_fully_shard_has_added_to_after_a_step_is_refused():
    model, group, rank = set_up("fully_shard")

    def sync():
        lazyreduce.sync(model, group=group, loss_reduction="sum")

    for step in range(2):
        model.zero_grad(set_to_none=False)
        model(batch(step, rank)).mean().backward()
        sync()
        torch.optim.SGD(model.parameters(), 0.0).step()
    torch.testing.assert_close(gradients(model), gradients(alone(range(4), [1])))
    model(batch(2, rank)).mean().backward()
    assert_refused(model, sync, MismatchError, r"(?s)counted again.*zero_grad")


@runs_fully_shard
@on_ranks(4)
def test_the_class_leaves_out_an_excluded_module_of_a_fully_sharded_root():
    model, group, rank = set_up("fully_shard")
    net = lazyreduce.DistributedDataParallel(model, device_mesh=group, exclude=model.head)
    net(batch(0, rank)).mean().backward()
    own_pair = [rank // 2 * 2, rank // 2 * 2 + 1]
    torch.testing.assert_close(gradients(model.head), gradients(alone(own_pair).head))
    torch.testing.assert_close(gradients(model.blocks), gradients(alone(range(4)).blocks))


@pytest.mark.parametrize("way", ["sync", "optimizer"])
@runs_fully_shard
@on_ranks(4)
def test_a_replica_that_has_run_only_a_forward_gets_the_new_weights(way):
    model, group, rank = set_up("fully_shard")
    optimizer, twin = sgd(model), alone([0, 1])
    if way == "optimizer":
        optimizer = lazyreduce.wrap_optimizer(optimizer, model, group=group, weight=rank < 2)
    loss = model(batch(0, rank)).mean()
    if rank < 2:
        loss.backward()
    if way == "sync":
        lazyreduce.sync(model, group=group, weight=rank < 2)
    optimizer.step()
    sgd(twin).step()
    torch.testing.assert_close(model(batch(1, rank)), twin(batch(1, rank)))


@pytest.mark.skipif(not hasattr(FSDPModule, "set_force_sum_reduction_for_comms"), reason="too old")
@on_ranks(4)
def test_what_fully_shard_has_divided_by_is_undone():
    model, group, rank = set_up("fully_shard")
    model.blocks[0].set_gradient_divide_factor(7.0)
    model.blocks[0].set_force_sum_reduction_for_comms(True)  # Gloo cannot scale.
    model(batch(0, rank)).mean().backward()
    lazyreduce.sync(model.parameters(), group=group)  # Without the modules, too.
    torch.testing.assert_close(gradients(model), gradients(alone(range(4))))


@pytest.mark.skipif(not hasattr(FSDPModule, "set_force_sum_reduction_for_comms"), reason="too old")
@on_ranks(4)
def test_a_divide_factor_that_torch_may_apply_twice_is_refused():
    mesh = the_mesh((4, 1))
    model = fully_shard(nn.Linear(2, 2), mesh=mesh["inner"])
    model.set_gradient_divide_factor(3.0)
    assert_refused(model, lambda: lazyreduce.sync(model, group=mesh), RuntimeError, "divisor=")


@on_ranks(4)
def test_a_shard_gets_zeros_if_only_other_shards_have_a_gradient():
    used, unused = (sharded(torch.ones(2), the_mesh()["inner"]) for _ in range(2))
    if dist.get_rank() == 0:
        give_gradient(used, 8.0)
    lazyreduce.sync([used, unused], group=the_mesh())
    assert whole(used.grad).tolist() == [2, 0] and unused.grad is None


@on_ranks(4)
def test_experts_without_replicas_and_on_a_mesh_of_their_own():
    world, apart = the_mesh((4,), ("all",)), the_mesh((2, 2), ("outer", "experts"))
    model = nn.ParameterList(
        [sharded(torch.ones(4), world), sharded(torch.ones(2), apart["experts"])]
    )
    for parameter in model:
        give_gradient(parameter, 4.0 * dist.get_rank())
    lazyreduce.sync(model, group=world)
    assert [whole(p.grad).tolist() for p in model] == [[0, 1, 2, 3], [2, 4]]
    norm = lazyreduce.clip_grad_norm_(model, torch.inf, group=world)
    assert norm == pytest.approx(34**0.5)


def sync_on_three_dimensions():
    mesh, rank = the_mesh((2, 2, 2), ("dp", "ep", "tp")), dist.get_rank()
    _dp, _ep, tp = mesh.get_coordinate()
    model = nn.ParameterDict(
        {
            "plain": torch.ones(1),
            "split": sharded(torch.ones(2), mesh["tp"]),
            "experts": sharded(torch.ones(2), mesh["ep"]),
            "both": sharded(torch.ones(2, 2), mesh["ep", "tp"], [Shard(0), Shard(1)]),
        }
    )
    lazyreduce.broadcast(model, group=(group := mesh["dp", "ep"]))
    for name, parameter in model.items():
        give_gradient(parameter, 4.0 * (rank if name in ("split", "both") else rank - tp))
    lazyreduce.sync(model, group=group)
    return gradients(model), lazyreduce.clip_grad_norm_(model, torch.inf, group=group)


def test_three_dimensions_with_experts_beside_tensor_parallelism():
    wanted = {"plain": [12], "split": [12, 16], "experts": [4, 8], "both": [[4, 6], [8, 10]]}
    with Ranks(8) as ranks:
        for grads, norm in ranks.run(sync_on_three_dimensions):
            assert {name: grad.tolist() for name, grad in grads.items()} == wanted
            assert norm == pytest.approx((144 + 400 + 80 + 216) ** 0.5)


@pytest.mark.parametrize("way", ["class", "sync"])
@on_ranks(4)
def test_shards_that_torch_has_made_local_are_synced_though_the_module_drops_them(way):
    model, group, rank = set_up("tensor")
    _pre_dp_module_transform(model)
    shard, net, group = model.blocks[0].up.weight, model, group.get_group()
    if way == "class":
        net = lazyreduce.DistributedDataParallel(model, process_group=group)
    else:
        lazyreduce.broadcast(model, group=group)
    net(batch(0, rank)).mean().backward()
    if way == "sync":
        lazyreduce.sync(model, group=group)
    wanted = alone([0, 1]).blocks[0].up.weight.grad.chunk(2)[dist.get_rank() % 2]
    torch.testing.assert_close(shard.grad, wanted)


@on_ranks(4)
def test_a_mesh_keeps_no_model_alive():
    model, group, rank = set_up("experts")
    model(batch(0, rank)).mean().backward()
    lazyreduce.sync(model, group=group)
    parameter = weakref.ref(model.blocks[0].experts.weight)
    del model
    gc.collect()
    assert parameter() is None


@on_ranks(4)
def test_the_summary_counts_a_sync_once_and_logs_a_forgotten_layer_once():
    model, group, rank = set_up("experts")
    model(batch(0, rank), skipped=[1]).mean().backward()
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    with mock.patch.object(logging.getLogger("lazyreduce"), "warning") as warning:
        for _ in range(300):
            for parameter, grad in grads.items():
                parameter.grad = None if grad is None else grad.clone()
            lazyreduce.sync(model, group=group)
    summary = lazyreduce.summary(model)
    assert summary.syncs == 300 and summary.usage["blocks.0.experts.weight"] == 1
    assert summary.never_trained == lazyreduce.last_report(model).unused != ()
    forgotten = [call for call in warning.call_args_list if "blocks.1" in call.args[0]]
    assert len(forgotten) == (rank == 0)


# Replicas


@on_ranks(4)
def test_broadcast_copies_shards_buffers_and_optimizer_state_from_the_replica_of_src():
    model, mesh, rank = nn.Module(), the_mesh(), dist.get_rank()
    model.weight = sharded(torch.zeros(2), mesh["inner"])
    model.register_buffer("counts", model.weight.detach().clone())
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    if rank >= 2:
        give_gradient(model.weight, rank)
        optimizer.step()
    with torch.no_grad():
        model.weight.to_local().fill_(rank), model.counts.to_local().fill_(-rank)
    lazyreduce.broadcast([model, optimizer], src=3, group=mesh)
    assert (whole(model.weight).tolist(), whole(model.counts).tolist()) == ([2, 3], [-2, -3])
    assert whole(optimizer.state[model.weight]["exp_avg"]).tolist() == pytest.approx([0.2, 0.3])
    lazyreduce.check_replicas([model, optimizer], group=mesh, include_buffers=True)


@runs_fully_shard
@on_ranks(4)
def test_the_replicas_of_torchs_hsdp_are_compared_copied_and_not_averaged_again():
    mesh, rank = the_mesh(), dist.get_rank()
    model = fully_shard(Model(seed=1 - rank // 2), mesh=mesh)
    with pytest.raises(MismatchError, match=r"differs between rank 0 \| rank 2"):
        lazyreduce.check_replicas(model, group=mesh)
    lazyreduce.broadcast(model, src=3, group=mesh)
    torch.testing.assert_close(weights(model), weights(Model()), rtol=0, atol=0)
    model(batch(0, rank)).mean().backward()
    lazyreduce.sync(model, group=mesh)
    torch.testing.assert_close(gradients(model), gradients(alone(range(4))))


@pytest.mark.parametrize("is_partial", [True, False])
@on_ranks(4)
def test_sharers_whose_copies_drift_apart_are_told_of_grad_placements(is_partial):
    mesh, rank = the_mesh(), dist.get_rank()
    parameter = sharded(torch.zeros(1), mesh["inner"], [Replicate()])
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD([parameter], 1.0), group=mesh)

    def train():
        for _ in range(8):
            optimizer.zero_grad()
            local = parameter.to_local(grad_placements=[Partial()] if is_partial else None)
            (rank * local).backward()
            optimizer.step()

    if is_partial:
        train()
        assert parameter.to_local().item() == -8 * 1.5
    else:
        with pytest.raises(MismatchError, match=r"(?s)ranks 0, 2 \| ranks 1, 3.*grad_placements"):
            train()


@on_ranks(4)
def test_the_class_broadcasts_dtensor_buffers_before_a_forward():
    model, group, rank = set_up("experts")
    model.register_buffer("counts", sharded(torch.zeros(2), group["inner"]).detach())
    net = lazyreduce.DistributedDataParallel(model, device_mesh=group)
    model.counts.to_local().fill_(rank)
    net(batch(0, rank)).mean().backward()
    assert whole(model.counts).tolist() == [0, 1]


@pytest.mark.parametrize("layout", ["experts", "fully_shard"])
@on_ranks(4)
def test_drift_in_one_shard_raises_on_all_ranks_and_names_the_dimension(layout):
    model, group, rank = set_up(layout)
    optimizer = lazyreduce.wrap_optimizer(sgd(model), model, group=group)
    pattern = r"(?s)blocks.0.experts.weight +differs between rank 1 \| rank 3.*dimension 'dp'"
    with pytest.raises(MismatchError, match=pattern):
        for step in range(110):
            if (step, rank) == (1, 3):
                model.blocks[0].experts.weight.detach().to_local().add_(1)
            for parameter in model.parameters():
                give_gradient(parameter, 0.01)
            optimizer.step()
            optimizer.zero_grad()
    with pytest.raises(MismatchError, match=pattern):
        lazyreduce.check_replicas(model, group=group)


@on_ranks(4)
def test_a_step_on_unsynced_shards_raises():
    parameter = sharded(torch.ones(2), the_mesh()["inner"])
    lazyreduce.broadcast(parameter, group=the_mesh())
    give_gradient(parameter, 1.0)
    with pytest.raises(MismatchError, match="no sync has seen"):
        torch.optim.SGD([parameter], foreach=False).step()


@pytest.mark.parametrize("by", ["hand", "torch"])
@runs_fully_shard
@on_ranks(4)
def test_clipping_shards_before_a_wrapped_step_raises(by):
    model, group, rank = set_up("fully_shard")
    optimizer = lazyreduce.wrap_optimizer(sgd(model), model, group=group)
    model(batch(0, rank)).mean().backward()
    if by == "hand":
        model.head.weight.grad.mul_(0.5)
    else:  # Its foreach kernel moves no version.
        nn.utils.clip_grad_norm_(model.head.parameters(), 0.01, foreach=True)
    assert_refused(
        model, optimizer.step, MismatchError, r"(?s)before they were synced.*head.weight"
    )


@runs_fully_shard
@on_ranks(4)
def test_the_last_report_is_found_behind_the_whole_tensors_of_fully_shard():
    model = fully_shard(nn.Linear(2, 2), mesh=the_mesh()["inner"], reshard_after_forward=False)
    model(torch.ones(2)).sum().backward()
    report = lazyreduce.sync(model, group=the_mesh(), verify=False)
    model(torch.ones(2))
    assert lazyreduce.last_report(model) is report


# What cannot be right


@on_ranks(4)
def test_no_gradient_moves_unless_all_groups_agree():
    model, group, rank = set_up("experts")
    model(batch(0, rank)).mean().backward()
    if rank == 3:  # Ranks 0 and 2 would find nothing wrong among themselves.
        model.blocks[1].experts.weight.detach().to_local().add_(1)
    pattern = r"(?s)blocks.1.experts.weight.*lazyreduce.broadcast.*dimension 'dp'"
    assert_refused(model, lambda: lazyreduce.sync(model, group=group), MismatchError, pattern)


@on_ranks(4)
def test_other_placements_are_named_with_their_dimension():
    placement = Shard(dist.get_rank() // 2)
    model = nn.ParameterDict({"w": sharded(torch.ones(2, 2), the_mesh()["inner"], [placement])})
    pattern = r"w +Shard\(dim=0\) along 'inner' of 2 on ranks 0-1, Shard\(dim=1\)"
    assert_refused(model, lambda: lazyreduce.sync(model, group=the_mesh()), MismatchError, pattern)


@on_ranks(4)
def test_unequal_weights_among_sharers_need_a_sum():
    model, group, rank = set_up("experts")
    model(batch(0, rank)).mean().backward()

    def sync():
        lazyreduce.sync(model, group=group, weight=1 + (rank == 3))

    assert_refused(model, sync, ValueError, r"ranks 2-3 have unequal.*loss_reduction='sum'")


@runs_fully_shard
@on_ranks(4)
def test_gradients_that_fully_shard_has_not_reduced_are_refused():
    model, group, rank = set_up("fully_shard")
    model.set_requires_gradient_sync(rank < 2)
    model(batch(0, rank)).mean().backward()
    pattern = r"(?s)ranks 2-3.*set_requires_gradient_sync\(True\)"
    assert_refused(model, lambda: lazyreduce.sync(model, group=group), MismatchError, pattern)


@on_ranks(4)
def test_a_partial_gradient_on_only_some_sharers_is_refused():
    mesh = the_mesh()
    model = nn.ParameterDict({"w": sharded(torch.ones(2), mesh["inner"], [Replicate()])})
    if dist.get_rank() != 3:
        model["w"].grad = DTensor.from_local(torch.ones(2), mesh["inner"], [Partial()])
    pattern = "only some of ranks 2-3 have a partial gradient of w"
    assert_refused(model, lambda: lazyreduce.sync(model, group=mesh), MismatchError, pattern)


@on_ranks(4)
def test_a_group_that_does_not_fit_the_parameters_mesh_is_refused():
    mesh, crossed = the_mesh(), DeviceMesh("cpu", [[0, 3], [1, 2]], mesh_dim_names=("a", "b"))
    on_all = nn.ParameterList([sharded(torch.ones(4), the_mesh((4,), ("all",)))])
    on_inner = nn.ParameterList([sharded(torch.ones(2), mesh["inner"])])
    for model, group, kind, pattern in [
        (on_all, mesh["dp"], ValueError, "only some of the ranks along mesh dimension 'all'"),
        (on_inner, crossed["b"], ValueError, "do not all hold the same set of its shards"),
        (set_up("fully_shard")[0], mesh["dp"], ValueError, "fully_shard averages it along"),
        (on_inner, None, TypeError, "0 is a DTensor.*Pass as group= the DeviceMesh"),
    ]:
        assert_refused(model, lambda: lazyreduce.sync(model, group=group), kind, pattern)  # noqa: B023


@on_ranks(4)
def test_what_does_not_work_with_dtensors_names_what_does():
    model, group, rank = set_up("experts")
    net = lazyreduce.DistributedDataParallel(model, device_mesh=group)
    optimizer = lazyreduce.wrap_optimizer(sgd(model), model, group=group)

    def shard():
        lazyreduce.wrap_optimizer(sgd(model), model, group=group, shard=True)

    assert_refused(model, shard, TypeError, "experts.weight is a DTensor.*shard=False.*fully_shard")
    assert_refused(model, optimizer.full_state_dict, TypeError, "torch.distributed.checkpoint")
    assert_refused(model, net.join, NotImplementedError, "lockstep")
    net.register_comm_hook(None, allreduce_hook)
    with pytest.raises(TypeError, match=r"communication hook.*comm_dtype"):
        net(batch(0, rank)).mean().backward()
    assert len({grad.sum().item() for grad in from_all_ranks(model.head.weight.grad)}) == 4


def lose_a_rank_in_its_part():
    model, group, rank = set_up("experts")
    model(batch(0, rank)).mean().backward()
    lazyreduce.sync(model, group=group)
    model.zero_grad()
    model(batch(1, rank)).mean().backward()
    if rank == 3:
        lazyreduce._reducer.steps._check_part = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError if rank == 3 else lazyreduce.PeerError):
        lazyreduce.sync(model, group=group)


def test_a_rank_that_drops_out_of_its_part_releases_all_ranks():
    with Ranks(4) as ranks:
        ranks.run(lose_a_rank_in_its_part, deadline=40)


# Saving


@on_ranks(4)
def test_a_wrapped_optimizer_is_saved_whole_with_its_mesh():
    model, group, rank = set_up("experts")
    torch.save(
        (model, lazyreduce.wrap_optimizer(sgd(model), model, group=group)), file := io.BytesIO()
    )
    model, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model(batch(0, rank)).mean().backward()
    optimizer.step()
    torch.testing.assert_close(gradients(model), gradients(alone(range(4))))


def run_example(steps, folder=None):
    mesh = the_mesh(names=("replicas", "experts")) if dist.is_initialized() else None
    model, norms = mixture_of_experts.train(steps, "cpu", mesh, folder)
    return weights(model), norms


def test_the_example_trains_as_one_process_and_resumes_before_an_expert_has_trained(tmp_path):
    ranks, steps = shared_ranks(4), mixture_of_experts.GROWS_AT + 4
    uninterrupted = ranks.run(run_example, steps)[0]
    torch.testing.assert_close(uninterrupted, run_example(steps))
    ranks.run(run_example, 2, tmp_path)
    ranks.run(run_example, 3, tmp_path)  # This saves the untrained expert as it was loaded.
    resumed, norms = ranks.run(run_example, steps, tmp_path)[0]
    assert len(norms) == steps - 3
    torch.testing.assert_close(resumed, uninterrupted[0], rtol=0, atol=0)
