"""Fails when torch changes a private name that we rely on."""

import subprocess
import sys
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from on_meshes import runs_fully_shard, the_mesh
from ranks import DEADLINE, Ranks, on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from training import mlp, with_grad

from lazyreduce import _torch
from lazyreduce._comm.gloo import keep_forever


def test_tensors_are_copied_and_scaled_together_whatever_their_strides():
    tensors = [torch.arange(4.0).view(2, 2).T, torch.tensor(9.0)]
    _torch.copy_each(tensors, [torch.tensor([[1.0, 3], [2, 4]]), torch.tensor(10.0)])
    _torch.multiply_each(tensors, 2)
    assert tensors[0].tolist() == [[2, 6], [4, 8]]


def test_a_likeness_notices_all_that_we_rely_on_it_for():
    tensor = torch.ones(2, 2, dtype=torch.complex64)
    others = [
        tensor.T,
        tensor[:1],
        tensor.conj(),
        tensor.to_sparse(),
        tensor.to("meta"),
        tensor.to(torch.complex128),
        tensor.clone().requires_grad_(),
        nn.Parameter(tensor, requires_grad=False),
        torch._neg_view(tensor),
        torch._efficientzerotensor(2, 2, dtype=tensor.dtype),
    ]
    with torch.no_grad():
        is_like = _torch.metadata_guard([tensor])
        assert is_like(tensor.clone()) and not any(map(is_like, others))
    assert _torch.metadata_guard([])()
    watcher = weakref.ref(tensor)
    del tensor, others
    assert watcher() is None


def test_a_view_shares_the_storage_address_of_its_base():
    tensor = torch.zeros(3)
    view, address = tensor[1:], _torch.storage_address
    assert address(view) == address(tensor) != address(tensor.clone())
    assert _torch.view_base(view) is tensor


def test_a_wrapper_subclass_shows_its_tensors():
    inner = [torch.zeros(2), torch.ones(2)]
    assert list(map(id, _torch.inner_tensors(TwoTensor(*inner)))) == list(map(id, inner))


@on_ranks(4)
def test_a_dtensor_shows_its_shard_also_while_a_collective_runs():
    mesh, shard = the_mesh()["inner"], torch.ones(2)
    partial = DTensor.from_local(shard, mesh, [Partial()])
    assert _torch.is_dtensor(partial) and not _torch.is_dtensor(TwoTensor(shard, shard))
    assert _torch.local(partial) is _torch.local(partial)
    assert _torch.local(partial).data_ptr() == shard.data_ptr()
    total = _torch.local(partial.redistribute(placements=[Replicate()], async_op=True))
    assert type(total) is torch.Tensor and total.tolist() == [2, 2]


@on_ranks(4)
def test_a_parameter_tells_that_it_was_a_dtensor():
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(distribute_tensor(torch.ones(2, 2), the_mesh()["dp"], [Shard(0)]))
    _pre_dp_module_transform(layer)
    assert _torch.is_made_local(layer.weight) and not _torch.is_made_local(layer.bias)


@on_ranks(4)
def test_a_mesh_shows_its_root_and_is_flattened_once():
    mesh = the_mesh((2, 2, 1), ("a", "b", "c"))
    assert _torch.root_mesh(mesh["b"]) == _torch.root_mesh(mesh) == mesh
    group = _torch.flattened(mesh["b", "c"]).get_group()
    assert dist.get_process_group_ranks(group) == mesh["b"].mesh.tolist()
    assert _torch.flattened(mesh["b", "c"]).get_group() is group


@runs_fully_shard
@on_ranks(4)
def test_fully_shard_shows_its_whole_tensors_and_can_be_made_to_drop_them():
    layer = fully_shard(nn.Linear(2, 2), mesh=the_mesh()["inner"], reshard_after_forward=False)
    shard = layer.weight
    layer(torch.ones(2))
    assert layer.weight is not shard
    assert _torch.shards_behind_whole_tensors()[id(layer.weight)] is shard
    _torch.fully_sharded_parameters()[id(shard)].reshard()
    assert layer.weight is shard and id(shard) not in _torch.shards_behind_whole_tensors()


@on_ranks(4)
def test_fully_shard_shows_its_mesh_and_its_divisor():
    layer = fully_shard(nn.Linear(2, 2), mesh=the_mesh()["inner"])
    assert _torch.fully_sharded_parameters()[id(layer.weight)][:2] == (the_mesh()["inner"], 2)
    if is_readable := hasattr(layer, "set_gradient_divide_factor"):
        layer.set_gradient_divide_factor(3.0)
    else:
        layer.set_reduce_scatter_divide_factor(3.0)
    assert _torch.fully_sharded_parameters()[id(layer.weight)].divisor == 3 * is_readable


@pytest.mark.parametrize("held", ["whole", "in the dtype of the reduction", "reduced in part"])
@runs_fully_shard
@on_ranks(4)
def test_fully_shard_shows_a_gradient_that_it_has_not_reduced(held):
    dtypes = (torch.bfloat16, torch.float32) if "dtype" in held else ()
    layer = fully_shard(nn.Linear(2, 2), mesh=the_mesh(), mp_policy=MixedPrecisionPolicy(*dtypes))
    switch = layer.set_requires_all_reduce if "part" in held else layer.set_requires_gradient_sync
    for reduces in (False, True):
        switch(reduces)
        layer(torch.ones(2)).sum().backward()
        assert _torch.fully_sharded_parameters()[id(layer.weight)].has_unreduced_gradient != reduces


def test_the_walk_finds_what_named_parameters_and_named_buffers_find():
    model = nn.Sequential(mlp(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    for buffers, named in ((False, model.named_parameters), (True, model.named_buffers)):
        names, tensors = [], []
        _torch.walk_module(torch.compile(model), "", names, tensors, buffers)
        assert list(zip(names, map(id, tensors))) == [(name, id(t)) for name, t in named()]


def test_the_fastest_walk_finds_the_parameters_through_cycles():
    model = nn.Sequential(mlp(2, 2), nn.Linear(2, 2, bias=False))
    model[0].add_module("parent", model)
    model.add_module("absent", None)
    found = _torch.parameters_of_module(model)
    assert sorted(map(id, found)) == sorted(map(id, model.parameters()))


def test_calls_of_a_module_can_be_watched_by_several_that_stop_in_any_order():
    module, calls = nn.Identity(), []
    module.compile(backend="eager")
    compiled = module._compiled_call_impl
    stops = [_torch.watch_calls(module, lambda i=i: calls.append(i)) for i in range(2)]
    for stop in stops:
        assert module(7) == 7
        stop()
    module(7)
    assert calls == [1, 0, 1] and module._compiled_call_impl is compiled


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_watched_module_can_be_scripted():
    _torch.watch_calls(module := Doubling(), lambda: None)
    assert torch.jit.script(module)(torch.ones(())) == 2


def test_a_hook_can_be_put_first():
    parameter, calls = with_grad(None), []
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append("other"))
    _torch.run_hook_first(_torch.hook_leaf(parameter, lambda _: calls.append("ours"), after=True))
    parameter.sum().backward()
    assert calls == ["ours", "other"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 takes the slower way")
def test_a_brief_hook_runs_last_and_leaves_nothing_behind():
    leaf, seen = torch.ones(1, requires_grad=True), []
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append("own"))
    removals = [
        _torch.hook_briefly([leaf], lambda _, a=a: seen.append(a), a) for a in (True, False)
    ]
    leaf.sum().backward()
    for remove in removals:
        remove()
    leaf.sum().backward()
    assert seen == [False, "own", True, "own"]


@pytest.mark.parametrize("after", [False, True])
def test_a_hook_that_comes_beside_a_brief_one_outlasts_it(after):
    leaf, seen = torch.ones(1, requires_grad=True), []
    register = leaf.register_post_accumulate_grad_hook if after else leaf.register_hook
    remove = _torch.hook_briefly([leaf, leaf], lambda _: seen.append("first"), after)
    register(lambda _: seen.append("own"))
    remove()
    _torch.hook_briefly([leaf], lambda _: seen.append("second"), after)()
    leaf.sum().backward()
    assert seen == ["own"]


def test_untracked_views_share_memory_but_no_version():
    flat = torch.zeros(4)
    with _torch.without_view_tracking():
        first, second = flat.view(2, 2).unbind()
    first.detach_().add_(1)
    assert flat.tolist() == [1, 1, 0, 0] and _torch.versions([first, second]) == [1, 0]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it falls back to a wrapper")
def test_a_hook_is_kept_from_the_compiler_without_a_wrapper():
    def hook(tensor):
        return tensor

    assert _torch.never_compiled_hook(hook) is hook


@on_ranks(2)
def test_torchs_class_has_the_attributes_of_a_join():
    net = nn.parallel.DistributedDataParallel(mlp(2, 2))
    with net.join():
        pass
    assert _torch.JOIN_CONFIG in vars(net) and net._authoritative_rank == 1
    _torch.note_last_to_join(net, 0)
    assert net._authoritative_rank == 0


def test_a_callback_can_tell_that_it_ends_an_inner_pass():
    nested = []

    def watched(tensor):
        tensor = tensor * 2
        if tensor.requires_grad:
            tensor.register_hook(lambda _: _torch.queue_callback(report))
        return tensor

    def report():
        nested.append(_torch.current_node() is not None)

    watched(checkpoint(watched, with_grad(None), use_reentrant=True)).sum().backward()
    assert nested == [True, False]


def test_a_pass_tells_whether_it_writes_a_leaf_which_can_be_hooked_while_frozen():
    parameter, calls = with_grad(None).requires_grad_(False), []
    _torch.hook_leaf(parameter, lambda _: calls.append("written"), after=True)
    assert not parameter.requires_grad
    loss = parameter.requires_grad_().sum()
    loss.register_hook(lambda _: calls.append(_torch.accumulates_gradients(lambda: [parameter])))
    torch.autograd.grad(loss, parameter, retain_graph=True)
    loss.backward(inputs=[parameter])
    assert calls == [False, True, "written"]


def test_the_tensors_on_a_storage_can_be_counted():
    tensor = torch.zeros(2)
    assert _torch.tensors_on_memory_of(tensor) == 1
    view = tensor[:1]
    assert _torch.tensors_on_memory_of(tensor) == _torch.tensors_on_memory_of(view) == 2


def test_the_tensor_under_a_transform_can_be_reached():
    tensor, seen = torch.ones(2, 3), []

    def look(row):
        with _torch.without_transforms():
            seen.append((_torch.outside_transforms(row), _torch.outside_transforms(tensor + 1)))
        return row.sum()

    torch.vmap(torch.func.grad(look))(tensor)
    assert seen[0][0] is tensor and seen[0][1].tolist() == [[2] * 3] * 2


def test_an_operation_tells_what_it_reads_and_writes():
    first, second, seen = torch.ones(2), torch.ones(2), []
    with _torch.before_each_operation(lambda *both: seen.append([list(map(id, t)) for t in both])):
        torch._foreach_add_([first], [second])
        torch.neg(first, out=second)
    assert seen == [[[id(second)], [id(first)]], [[id(first)], [id(second)]]]


def test_uncoalesced_values_and_versions_can_be_read():
    sparse = torch.ones(1).to_sparse()
    assert _torch.sparse_values(sparse + sparse).sum() == 2
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) == 0
    assert _torch.version(torch.ones(1).add_(1)) == 1


def test_a_torch_without_the_names_that_serve_speed_still_syncs():
    code = """if True:
        import torch, torch._dynamo
        del torch._C._dynamo.guards.TensorGuards
        del torch._C._storage_address, torch._foreach_copy_, torch._foreach_mul_
        del torch._C._current_autograd_node  # Only the class and a sum need this one.
        import lazyreduce
        from lazyreduce import _torch
        model = torch.nn.Linear(1, 1)
        for divisor in (None, 2):
            model(torch.ones(1)).backward()
            lazyreduce.sync(model, divisor=divisor)
        targets = [torch.zeros(2, 1), torch.zeros(())]
        _torch.copy_each(targets, [torch.tensor([[0.0], [1.0]]), torch.tensor(2.0)])
        print(model.bias.grad.item(), [target.tolist() for target in targets])
        try:
            _torch.current_node()
        except RuntimeError as error:
            print(error)
    """
    result, error = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert result == "1.0 [[[0.0], [1.0]], 2.0]"
    assert error.startswith("lazyreduce needs torch._C._current_autograd_node")


def test_inputs_are_moved_through_containers():
    args, kwargs = _torch.inputs_to_device(([torch.ones(1)], 3), {"a": "b"}, torch.device("cpu"))
    assert (args, kwargs) == (([torch.ones(1)], 3), {"a": "b"})
    assert _torch.inputs_to_device((), {}, torch.device("cpu")) == ((), {})


@on_ranks(3)
def test_a_join_shows_itself_and_its_hooks_and_a_joinable_can_be_kept_from_notifying():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Spy(ZeroRedundancyOptimizer):
        def join_hook(self, **kwargs):
            self.seen = _torch.calling_join()
            return super().join_hook(**kwargs)

    zero = Spy([with_grad(1)], torch.optim.SGD)
    assert _torch.calling_join() is None and not _torch.has_been_in_join(zero)
    join = Join([zero], throw_on_early_termination=True)
    assert zero.seen is join and _torch.joinables_of(join) == [zero]
    (hook,), is_enabled, throws = _torch.join_settings(join)
    assert is_enabled and throws and _torch.optimizer_of_join_hook(hook) is zero
    _torch.keep_from_notifying(zero)
    with mock.patch.object(dist, "all_reduce") as all_reduce:
        Join.notify_join_context(zero)
        assert _torch.has_been_in_join(zero) and not all_reduce.called
        _torch.notify_join(zero, is_first=True)
        assert all_reduce.called


def test_a_scaler_calls_step_from_a_frame_that_we_can_find():
    seen = []

    class Spy(torch.optim.SGD):
        def step(self):
            flags = _torch.overflow_flags(scaler, self)
            seen.extend([_torch.calling_scaler(), _torch.has_unscaled(scaler, self)])
            seen.append(sum(flags.values()).item())

    optimizer, scaler = Spy([with_grad(torch.inf)]), torch.amp.GradScaler("cpu", init_scale=8)
    setattr(optimizer, _torch.SCALER_CALLS_STEP, True)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert seen == [scaler, False, 1] and _torch.current_scale(scaler) == 8


@on_ranks(2)
def test_a_group_shows_its_store_its_backend_and_its_timeout():
    world = dist.group.WORLD
    assert isinstance(_torch.group_store(world), dist.Store)
    assert isinstance(_torch.group_backend(world, "cpu"), dist.ProcessGroupGloo)
    assert _torch.group_timeout(world, "cpu") == timedelta(seconds=2 * DEADLINE)


def test_all_groups_can_be_listed_and_gloo_takes_our_options():
    with Ranks(1) as ranks:
        ranks.run(list_groups_and_make_one)


def list_groups_and_make_one():
    options = _torch.gloo_options([], "127.0.0.1")
    _torch.set_gloo_timeout(options, timedelta(seconds=7))
    assert dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options._timeout.seconds == 7
    assert _torch.all_groups() == [dist.group.WORLD]
    assert callable(dist.distributed_c10d._abort_process_group)  # Only NCCL can run it.


@on_ranks(2)
def test_gloo_counts_the_collectives_of_each_group():
    for group in (None, dist.new_group()):
        before = _torch.collectives_begun("cpu")
        work = dist.all_reduce(torch.ones(0), group=group, async_op=True)
        assert _torch.collectives_begun("cpu") == before + 1
        work.wait()


def test_a_plugin_that_takes_options_is_made_for_the_given_ranks_and_device():
    with Ranks(1, None) as ranks:
        ranks.run(make_a_plugin_that_takes_options)


def make_a_plugin_that_takes_options():
    dist.Backend.register_backend("echo", lambda options, _: options, True, ["cuda"])
    make = _torch.backend_maker("echo", [4, 6], torch.device("cuda", 3))
    first, second = (make(dist.HashStore(), 1, 2, timedelta(seconds=7)) for _ in range(2))
    assert (first.group_rank, first.group_size, first.timeout.seconds) == (1, 2, 7)
    assert first.global_ranks_in_group == [4, 6] and first.group_id != second.group_id
    if torch.__version__ >= "2.15":
        assert first.process_group.bound_device_id == torch.device("cuda", 3)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL")
def test_a_second_nccl_backend_gets_as_far_as_torchs_own_without_a_gpu():
    with Ranks(1, None, {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "1"}) as ranks:
        ranks.run(make_nccl_twice)


def make_nccl_twice():
    """Both attempts must reach the constructor in C++, which is the first to need a GPU."""
    device, given = torch.device("cuda", 3), []
    torch.cuda.device_count = lambda: 4
    if takes_gpu := torch.__version__ >= "2.15":
        real = dist.ProcessGroupNCCL2

        def construct(store, rank, size, options, gpu):
            # Without a driver, this class ends the process when it connects or is freed.
            given.append((gpu, options._timeout))
            if hasattr(options, "lazy_init"):
                options.lazy_init = True
                keep_forever(real(store, rank, size, options, gpu))
            raise ValueError("no GPUs found")

        dist.distributed_c10d.ProcessGroupNCCL2 = construct
    with pytest.raises(ValueError, match="no GPUs found"):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    make = _torch.backend_maker("nccl", [0], device)
    with pytest.raises(ValueError, match="no GPUs found"):
        make(dist.HashStore(), 0, 1, timedelta(seconds=7))
    if takes_gpu:  # Left to itself, torch goes by LOCAL_RANK.
        assert [gpu for gpu, _ in given] == [torch.device("cuda", 1), device]
        assert given[1][1].seconds == 7
    for method in ("allreduce", "reduce", "broadcast", "abort"):
        assert hasattr(dist.ProcessGroupNCCL, method)


def test_norm_layers_are_found_through_cycles_and_subclasses():
    class Custom(nn.BatchNorm2d):
        pass

    norms = [Custom(1), nn.InstanceNorm1d(1), nn.SyncBatchNorm(1), nn.LazyBatchNorm1d()]
    model = nn.Sequential(nn.LayerNorm(1), nn.Sequential(*norms))
    model[1].add_module("parent", model)
    assert _torch.norm_layers(model) == norms


def test_a_buffer_tells_whether_it_is_persistent():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert _torch.is_persistent(module, "saved") and not _torch.is_persistent(module, "cache")


def test_a_scalers_check_moves_no_version_of_a_gradient():
    parameter, scaler = with_grad(1.0), torch.amp.GradScaler("cpu")
    scaler.scale(torch.zeros(()))
    before = _torch.versions([parameter.grad])
    _torch.check_overflow(scaler, torch.optim.SGD([parameter]))
    assert _torch.versions([parameter.grad]) == before


def test_a_leafs_hook_can_tell_whether_its_gradient_is_about_to_be_written():
    parameter, seen = with_grad(None), []
    parameter.register_hook(lambda _: seen.append(_torch.leaf_being_written()))
    parameter.sum().backward()
    torch.autograd.grad(parameter.sum(), parameter)
    parameter.sum().backward(inputs=[parameter])
    parameter.backward(torch.ones(3))
    assert seen[0] is seen[2] is seen[3] is parameter and seen[1] is None
