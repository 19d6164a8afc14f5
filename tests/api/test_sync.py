"""The guarantees and options of sync that the parity suite does not draw."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from faulty import eventually
from ranks import on_ranks
from strict_backend import StrictGroup
from torch import nn
from training import assert_equal_on_all_ranks, data, mlp, with_grad

import lazyreduce

# Small gradients travel inline unless the bucket is smaller still.
PATHS = pytest.mark.parametrize(
    "path",
    [{}, {"transport": "shm"}, {"transport": "collective", "bucket_mb": 1e-6}],
    ids=["inline", "shm", "collective"],
)


def backward(model):
    model(data(dist.get_rank())).square().mean().backward()


def test_without_a_process_group_the_result_is_that_of_one_process():
    model = nn.ParameterDict({"used": with_grad(6.0), "spare": with_grad(None)})
    lazyreduce.broadcast(model)
    lazyreduce.check_replicas(model)
    report = lazyreduce.sync(model, weight=3, comm_dtype=torch.bfloat16)
    assert (report.reduced, report.unused, model["used"].grad[0]) == (("used",), ("spare",), 6)
    lazyreduce.sync(model, weight=3, loss_reduction="sum", unused="zeros")
    assert (model["used"].grad[0], model["spare"].grad[0]) == (2, 0)
    lazyreduce.sync(model, weight=0, unused="zeros")
    assert model["used"].grad is model["spare"].grad is None


@on_ranks(2)
def test_nothing_is_attached_to_the_model():
    model = mlp(4, 4)
    backward(model)
    before = repr([vars(module) for module in model.modules()])
    lazyreduce.broadcast(model)
    lazyreduce.sync(model)
    assert before == repr([vars(module) for module in model.modules()])
    for parameter in model.parameters():
        assert not vars(parameter) and not parameter._backward_hooks
        assert not parameter._post_accumulate_grad_hooks
    assert b"lazyreduce" not in pickle.dumps(copy.deepcopy(model))


@PATHS
@on_ranks(2)
def test_caches_keep_no_model_or_gradient_alive(path):
    wrapped = lazyreduce.wrap_optimizer(torch.optim.SGD([with_grad(None)]))  # Wakes the ledger.
    model = mlp(4, 4)
    backward(model)
    report = lazyreduce.sync(model, **path)
    watched = [weakref.ref(item) for item in (model, model[0].weight, model[0].weight.grad)]
    del model
    # Gloo's thread lets go of a tensor only just after it has finished with it.
    eventually(lambda: gc.collect() >= 0 and all(reference() is None for reference in watched))
    assert report.reduced == ("0.weight", "0.bias") and wrapped


@on_ranks(2)
def test_a_gradient_counts_even_if_its_parameter_has_since_been_frozen():
    parameter = with_grad(2.0 if dist.get_rank() else None).requires_grad_(False)
    lazyreduce.sync(parameter)
    assert parameter.grad.tolist() == [1.0] * 3


@PATHS
@on_ranks(2)
def test_two_gradients_on_the_same_memory_get_their_own_results(path):
    first, second = with_grad(None, (2, 2)), with_grad(None, (2, 2))
    if dist.get_rank() == 0:
        (2 * (first.view(-1) + second.view(-1))).sum().backward()
        assert first.grad.data_ptr() == second.grad.data_ptr()
    else:
        (4 * first + 8 * second).sum().backward()
    lazyreduce.sync([first, second], **path)
    assert (first.grad.unique().tolist(), second.grad.unique().tolist()) == ([3], [5])


@PATHS
@on_ranks(2)
def test_a_gradient_outside_the_target_that_shares_memory_is_left_alone(path):
    first, second = with_grad(None, (2, 2)), with_grad(None, (2, 2))
    ((first.view(-1) + second.view(-1)) * torch.tensor(dist.get_rank() + 1.0)).sum().backward()
    lazyreduce.sync([first, second], exclude=second, **path)
    assert (first.grad[0, 0], second.grad[0, 0]) == (1.5, dist.get_rank() + 1)


@PATHS
@on_ranks(2)
def test_views_of_a_flat_gradient_buffer_are_reduced_in_place(path):
    flat, parameters = torch.full((6,), 2.0 * dist.get_rank()), [with_grad(None), with_grad(None)]
    parameters[0].grad, parameters[1].grad = flat[:3], flat[3:].detach()
    lazyreduce.sync(parameters, **path)
    assert flat.tolist() == [1.0] * 6


@on_ranks(2)
def test_one_tensor_serving_as_two_gradients_is_scaled_once():
    first, second = with_grad(1.0), with_grad(None)
    second.grad = first.grad
    lazyreduce.sync([first, second], divisor=1, bucket_mb=1e-6)
    assert first.grad.tolist() == second.grad.tolist() == [2.0] * 3


@on_ranks(2)
def test_a_gradient_with_a_graph_is_detached_and_the_graph_is_untouched():
    parameter = nn.Parameter(torch.ones(3))
    loss = (parameter.exp() * (dist.get_rank() + 1)).sum()
    (local,) = torch.autograd.grad(loss, parameter, create_graph=True)
    parameter.grad, before = local, local.detach().clone()
    lazyreduce.sync(parameter)
    assert not parameter.grad.requires_grad and torch.equal(local, before)
    torch.testing.assert_close(parameter.grad, torch.full((3,), 1.5 * torch.e))


@on_ranks(2)
def test_unusual_gradients_come_back_in_the_layout_of_their_parameter():
    rank = dist.get_rank()
    values = torch.arange(6.0).view(2, 3) * (rank + 1)
    expanded, transposed, signs = (with_grad(None, (2, 3)) for _ in range(3))
    conjugate = with_grad(None, (2, 3), torch.complex64)
    expanded.grad = torch.tensor(rank + 1.0).expand(2, 3)
    transposed.grad = values.T.contiguous().T
    conjugate.grad = (values * 1j).conj()
    signs.sgn().sum().backward()  # Autograd may answer with zeros that have no memory.
    parameters = [expanded, transposed, conjugate, signs]
    lazyreduce.sync(parameters, bucket_mb=1e-6)
    mean = torch.arange(6.0).view(2, 3) * 1.5
    wanted = [torch.full((2, 3), 1.5), mean, mean * -1j, torch.zeros(2, 3)]
    torch.testing.assert_close([p.grad for p in parameters], wanted, check_stride=True)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="torch has no grad_dtype")
@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
@on_ranks(3)
def test_a_gradient_keeps_a_dtype_that_differs_from_its_parameters(grad_dtype):
    parameter = with_grad(None, dtype=torch.bfloat16)
    parameter.grad_dtype = grad_dtype
    if dist.get_rank():
        parameter.grad = torch.full((3,), 1.001)
    lazyreduce.sync(parameter, divisor=2)
    torch.testing.assert_close(parameter.grad, torch.full((3,), 1.001))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@on_ranks(2)
def test_a_compressed_sparse_parameter_is_broadcast_and_reduced():
    rank = dist.get_rank()
    parameter = nn.Parameter((torch.ones(3, 3).triu(rank) * (rank + 1)).to_sparse_csr())
    lazyreduce.broadcast(parameter)
    assert torch.equal(parameter.detach().to_dense(), torch.ones(3, 3).triu())
    if rank:
        parameter.grad = (4 * torch.eye(3)).to_sparse_csr()
    lazyreduce.sync(parameter)
    assert parameter.grad.layout is torch.sparse_csr
    assert torch.equal(parameter.grad.to_dense(), 2 * torch.eye(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
@on_ranks(3)
def test_sparse_terms_of_one_two_or_three_ranks_add_up_in_order(dtype):
    def term(rank, sparse_dim):
        dense = torch.zeros(9, 9, 2, dtype=dtype)
        dense[[4, 8 - rank, rank], [4, rank, 7]] = rank + 1
        return dense.to_sparse(sparse_dim)

    rank, parameter = dist.get_rank(), nn.Parameter(torch.zeros(9, 9, 2, dtype=dtype))
    for holders, sparse_dim in itertools.product((1, 2, 3), repeat=2):
        parameter.grad = term(rank, sparse_dim) if rank < holders else None
        lazyreduce.sync(parameter, divisor=2)
        wanted = sum(term(holder, sparse_dim).to_dense() for holder in range(holders)) / 2
        assert torch.equal(parameter.grad.indices(), wanted.to_sparse(sparse_dim).indices())
        torch.testing.assert_close(parameter.grad.to_dense(), wanted)


@on_ranks(4)
def test_sparse_rows_go_dense_on_the_wire_only_where_that_is_cheaper():
    embedding = nn.Embedding(100, 8, sparse=True)
    for rows, payload_bytes in ((2, 4 * 2 * (32 + 8)), (99, 100 * (32 + 4))):
        embedding.zero_grad()
        (embedding(torch.arange(rows))[1:].sum()).backward()
        assert lazyreduce.sync(embedding).payload_bytes == payload_bytes
        # Row 0 is there, though all zeros; the last rows are not.
        assert embedding.weight.grad.indices().tolist() == [list(range(rows))]
        assert embedding.weight.grad.values().sum() == (rows - 1) * 8


@PATHS
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@on_ranks(3)
def test_an_inf_or_nan_on_one_rank_reaches_all(path, poison):
    parameter = with_grad(poison if dist.get_rank() == 2 else 1.0)
    lazyreduce.sync(parameter, weight=1e-3 if dist.get_rank() == 2 else 1, **path)
    assert not parameter.grad.isfinite().any()


@on_ranks(4)
def test_a_sum_larger_than_the_wire_dtype_holds_does_not_overflow():
    parameter = with_grad(40000.0)
    lazyreduce.sync(parameter, divisor=1, comm_dtype=torch.float16)
    assert parameter.grad.tolist() == [160000.0] * 3


@on_ranks(2)
def test_the_report_names_counts_and_prints():
    model = nn.ModuleDict({"z": nn.Linear(16, 16), "spare": nn.Linear(2, 2), "a": mlp(4, 16)})
    model["spare"].bias.requires_grad_(False)
    backward(nn.Sequential(model["a"], model["z"]))
    report = lazyreduce.sync(model, weight=dist.get_rank() + 1)
    assert report.reduced == ("z.weight", "z.bias", "a.0.weight", "a.0.bias")
    assert (report.unused, report.payload_bytes) == (("spare.weight",), 4 * (272 + 80))
    assert str(report) == "Report(4 reduced, 1.4 KiB, total weight 3, 1 unused: spare.weight)"
    assert lazyreduce.sync(model, comm_dtype=torch.bfloat16).payload_bytes == 2 * (272 + 80)


@on_ranks(2)
def test_names_lose_the_prefixes_of_wrappers_and_gain_their_position():
    model = mlp(4, 4)
    backward(model)
    wrapped = torch.compile(lazyreduce.DistributedDataParallel(model), backend="eager")
    assert lazyreduce.sync(wrapped if dist.get_rank() else model).reduced == ("0.weight", "0.bias")
    named = torch.optim.SGD([("extra", with_grad(1.0))])
    unnamed = torch.optim.SGD([with_grad(1.0)])
    target = (part for part in [with_grad(1.0), model, model[0].bias, named, unnamed])
    assert lazyreduce.sync(target).reduced == ("0", "1.0.weight", "1.0.bias", "3.extra", "4.0")


@on_ranks(2)
def test_lazy_parameters_are_ignored_until_they_are_made():
    model = nn.ModuleList([nn.LazyLinear(2), nn.LazyBatchNorm1d(affine=False)])
    lazyreduce.broadcast(model)
    assert lazyreduce.sync(model, buffers="mean").reduced == ()
    backward(model[0])
    assert lazyreduce.sync(model).reduced == ("0.weight", "0.bias")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no TorchScript")
@on_ranks(2)
def test_a_scripted_module_and_one_that_contains_its_parent_are_walked():
    model = mlp(4, 4)
    backward(model)
    holder = nn.ModuleDict({"net": torch.jit.script(model)})
    holder["loop"] = nn.ModuleList([holder])
    assert lazyreduce.sync(holder).reduced == ("net.0.weight", "net.0.bias")


@on_ranks(2)
def test_unused_error_names_the_parameter_and_changes_nothing():
    model = nn.ParameterDict({"used": with_grad(dist.get_rank()), "lost": with_grad(None)})
    with pytest.raises(lazyreduce.MismatchError, match=r"no gradient on any rank.*\n  lost\n"):
        lazyreduce.sync(model, unused="error")
    assert model["used"].grad[0] == dist.get_rank()
    model["lost"].requires_grad_(False)
    assert lazyreduce.sync(model, unused="error").unused == ()


@pytest.mark.parametrize("by", ["module", "parameters", "glob"])
@on_ranks(2)
def test_excluded_parameters_stay_local_and_may_exist_on_one_rank_only(by):
    rank = dist.get_rank()
    model = nn.ModuleDict(
        {"shared": nn.ParameterList([with_grad(rank)]), "own": nn.ParameterList()}
    )
    if rank:
        model["own"].append(with_grad(7.0))
    exclude = {"module": model["own"], "parameters": model["own"].parameters(), "glob": "own.*"}[by]
    assert lazyreduce.sync(model, exclude=exclude).reduced == ("shared.0",)
    assert [p.grad[0] for p in model.parameters()] == [0.5, 7.0][: rank + 1]


def with_buffers():
    rank, model = dist.get_rank(), nn.Module()
    model.register_buffer("level", torch.full((2,), [torch.nan, 2.0, 6.0][rank]))
    model.register_buffer("constant", torch.tensor([0.1, -torch.inf]))
    model.register_buffer("count", torch.tensor(rank, dtype=torch.int16))
    model.register_buffer("flag", torch.tensor([rank == 1]))
    model.register_buffer("expanded", torch.tensor(float(rank)).expand(2, 2))
    model.register_buffer("graph", (torch.eye(3)[: rank + 1].sum(0)).to_sparse())
    return model


@pytest.mark.parametrize("transport", ["shm", "collective"])
@pytest.mark.parametrize(("mode", "level"), [("broadcast", 2.0), ("mean", 5.0)])
@on_ranks(3)
def test_buffers_come_from_the_ranks_with_weight(transport, mode, level):
    model = with_buffers()
    lazyreduce.sync(model, buffers=mode, weight=[0, 1, 3][dist.get_rank()], transport=transport)
    assert model.level.tolist() == [level] * 2
    assert torch.equal(model.constant, torch.tensor([0.1, -torch.inf]))
    assert (model.count, model.flag.item()) == (1, True)
    assert model.expanded.unique().tolist() == [1.0 if mode == "broadcast" else 1.75]
    assert model.graph.to_dense().tolist() == [1, 1, 0]


@on_ranks(3, "strict", LAZYREDUCE_CHANNEL="group")
def test_buffers_of_dtypes_that_nccl_lacks_are_broadcast():
    model = with_buffers()
    lazyreduce.broadcast(model, src=2)
    assert (model.count, model.level[0], model.graph.to_dense().sum()) == (2, 6, 3)


@on_ranks(2)
def test_a_computed_tensor_is_no_target_unless_it_comes_among_parameters():
    parameter = with_grad(float(dist.get_rank()))
    for target in (parameter.sum(), [parameter.double()], [nn.Linear(1, 1), parameter.exp()]):
        with pytest.raises(TypeError, match="target is a computed tensor"):
            lazyreduce.sync(target)
    assert lazyreduce.sync([parameter, 2 * parameter]).reduced == ("0",)


@pytest.mark.parametrize("launcher", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launched_rank_without_a_process_group_does_not_train_alone(launcher, monkeypatch):
    model = nn.BatchNorm1d(4)
    wrapper = lazyreduce.DistributedDataParallel(model)
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(model.parameters()))
    monkeypatch.setenv(launcher, "2"), monkeypatch.setenv("SLURM_PROCID", "0")
    for call in (lazyreduce.sync, lazyreduce.broadcast, lazyreduce.DistributedDataParallel):
        with pytest.raises(RuntimeError, match=r"no process group.*init\(\).*WORLD_SIZE=1"):
            call(model)
    assert optimizer.full_state_dict()["state"] == {}  # As after the group has been destroyed.
    with torch.no_grad():
        assert wrapper(torch.ones(2, 4)).shape == (2, 4)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert lazyreduce.sync(model).total_weight == 1


@on_ranks(2, "strict", LAZYREDUCE_CHANNEL="private")
def test_several_buckets_are_in_flight_but_never_many():
    StrictGroup.most_in_flight = 0
    lazyreduce.sync(
        [with_grad(1.0, (20,)) for _ in range(500)], bucket_mb=1e-3, transport="collective"
    )
    assert 1 < StrictGroup.most_in_flight <= 4 and StrictGroup.in_flight == 0


@on_ranks(2)
def test_sync_works_inside_compiled_code_and_in_inference_mode():
    parameter = with_grad(2.0 if dist.get_rank() else None)
    with torch.inference_mode():
        lazyreduce.sync(parameter)
    assert not parameter.grad.is_inference()

    @torch.compile(backend="eager")
    def step():
        parameter.grad.mul_(dist.get_rank() + 1)
        lazyreduce.sync(parameter)

    step()
    assert parameter.grad.tolist() == [1.5] * 3
    assert_equal_on_all_ranks(parameter.grad)


@on_ranks(2)
def test_autocast_does_not_reach_into_sync():
    parameters = [with_grad(float(dist.get_rank()), dtype=torch.float16) for _ in range(2)]
    with torch.autocast("cpu"):
        lazyreduce.sync(parameters)
    assert parameters[1].grad.tolist() == [0.5] * 3


@on_ranks(2)
def test_the_phases_show_in_the_profiler_and_open_no_range_without_it():
    parameter = with_grad(1.0, (2**17,))
    with torch.profiler.profile() as profile:
        lazyreduce.sync(parameter, transport="collective")
    phases = ["sync", "collect", "agree", "verify", "plan", "pack", "transfer", "wait", "unpack"]
    assert {f"lazyreduce.{phase}" for phase in phases} <= {e.name for e in profile.events()}
    with mock.patch("torch.profiler.record_function") as record_function:
        lazyreduce.sync(parameter)
    record_function.assert_not_called()
