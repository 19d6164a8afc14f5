"""Every member of torch's class, and the subclasses and frameworks that use the private ones."""

import contextlib
import copy
import inspect
import warnings
from contextlib import AbstractContextManager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.nn.parallel.distributed import _find_tensors
from training import assert_equal_on_all_ranks, counting_reductions, data, mlp

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP
from lazyreduce._ddp.torch_members import TorchMembers

AT_FORWARD = partial(DDP, buffers="forward")

# Every method of torch's class is in one of these lists. A new one in torch calls for a look.
WORKING = """
    forward train no_sync join register_comm_hook will_sync_module_buffers scatter gather
    to_kwargs finalize_backward _pre_forward _run_ddp_forward _post_forward _inside_ddp_forward
    _get_active_ddp_module _check_global_requires_backward_grad_sync _check_sync_bufs_pre_fwd
    _check_sync_bufs_post_fwd _sync_buffers _sync_module_buffers _assign_modules_buffers
    _default_broadcast_coalesced _distributed_broadcast_coalesced _find_common_rank
    _sync_final_model _register_buffer_comm_hook _register_builtin_comm_hook _check_comm_hook
    _remove_autograd_hooks _ddp_init_helper _build_params_for_reducer _update_process_group
    _build_debug_param_to_name_mapping _get_parameters _get_data_parallel_params _set_static_graph
    _set_params_and_buffers_to_ignore_for_model _get_ddp_logging_data _check_default_group
    _passing_sync_batchnorm_handle _set_ddp_sink_clone
    _lazy_init _setup_in_backward_optimizers
""".split()  # noqa: SIM905
REFUSED = {
    "_register_fused_optim": "Step after backward",
    "join_hook": r"with model\.join",  # Outside a Join.
    "_log_and_throw": "Use this",
    **dict.fromkeys(
        """
        _fire_reducer_autograd_hook _match_all_reduce_for_bwd_pass _match_unused_params_allreduce
        _set_ddp_runtime_logging_sample_rate _check_reducer_finalized _set_sparse_metadata
        """.split(),  # noqa: SIM905
        r"no reducer.*lazyreduce\.sync",
    ),
}
# Only torch's class itself calls these, from code that ours replaces or does not have.
NEVER_CALLED = """
    _register_accum_grad_hook _delayed_all_reduce_hook _register_delay_all_reduce_hook
    _clear_grad_buffer _root_copy_hook _module_wait_for_copy_hook _check_and_sync_module_buffers
    _should_disable_cpp_reducer _picklable_state _check_manual_backward_finalization_supported
""".split()  # noqa: SIM905


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp(4, 2))


def backward(net, *key):
    net(data(dist.get_rank(), *key)).square().mean().backward()


def grads(net):
    return [parameter.grad for parameter in net.parameters()]


def arguments_of(method, net):
    """By the parameter's name. A new name in torch is a KeyError, and calls for a look."""
    parameters = list(net.module.parameters())
    known = {
        "module": net.module,
        "m": net.module,
        "inputs": (data(0),),
        "outputs": [{}],
        "output": data(0),
        "kwargs": {},
        "device_ids": [],
        "device_id": 0,
        "output_device": "cpu",
        "parameters": parameters,
        "tensors": [torch.zeros(1)],
        "new_process_group": dist.group.WORLD,
        "params_and_buffers_to_ignore": [],
        "hook": default_hooks.allreduce_hook,
        "comm_hook_type": dist.BuiltinCommHookType.ALLREDUCE,
        "optim": torch.optim.SGD,
        "err_type": NotImplementedError,
        "err_msg": "Use this.",
        "buffer_size": 1024,
        "bucket_cap_mb": 1,
        "sample_rate": 1,
        **dict.fromkeys(["authoritative_rank", "input_rank", "idx"], 0),
        **dict.fromkeys(["is_last_joiner", "rank_cond", "val"], True),
        "is_joined_rank": False,
        **dict.fromkeys(["state", "grad", "param_to_hook_all_reduce", "global_unique_ids"]),
        **dict.fromkeys(["expect_sparse_gradient", "param_to_name_mapping", "static_graph"]),
    }
    formals = inspect.signature(method).parameters.values()
    required = [f for f in formals if f.default is f.empty and f.kind is f.POSITIONAL_OR_KEYWORD]
    takes_inputs = any(f.name == "inputs" and f.kind is f.VAR_POSITIONAL for f in formals)
    return [known[formal.name] for formal in required] + [data(0)] * takes_inputs


@pytest.mark.parametrize("wrap", [DDP, AT_FORWARD], ids=["default", "forward"])
@on_ranks(2)
def test_every_method_works_or_names_a_cure_as_listed_and_leaves_the_wrapper_syncing(wrap):
    theirs = TorchDDP(build())
    members = {name: getattr(theirs, name) for name in vars(TorchDDP) if name[:2] != "__"}
    methods = {name: member for name, member in members.items() if inspect.isroutine(member)}
    assert len(methods) > 50 and not methods.keys() - {*WORKING, *REFUSED, *NEVER_CALLED}
    for name in sorted(methods.keys() - NEVER_CALLED):
        net = wrap(build())
        if name in ("scatter", "to_kwargs"):  # They need an accelerator, unless there is nothing.
            arguments = [(), {}, [0] if name == "scatter" else 0]
        else:
            arguments = arguments_of(methods[name], net)
        if name in REFUSED:
            with pytest.raises((NotImplementedError, AttributeError), match=REFUSED[name]):
                getattr(net, name)(*arguments)
        elif isinstance(result := getattr(net, name)(*arguments), AbstractContextManager):
            with result:
                pass
        if name not in ("_remove_autograd_hooks", "_register_buffer_comm_hook"):
            backward(net)
            assert_equal_on_all_ranks(grads(net))


@on_ranks(2)
def test_each_private_method_that_we_replace_exists_in_torch():
    """If torch renamed one, its new name would reach a reducer that is not there."""
    ours = {name for name, member in vars(TorchMembers).items() if inspect.isfunction(member)}
    assert ours - vars(TorchDDP).keys() == {"_sync_buffers_if_due"}


@on_ranks(2)
def test_every_public_attribute_can_be_read_and_set_and_describes_the_model_as_torchs_does():
    module, mesh = build(), dist.device_mesh.init_device_mesh("cpu", (2,))
    arguments = {"device_mesh": mesh, "bucket_cap_mb": 3, "static_graph": True}
    theirs, ours = TorchDDP(module, **arguments), AT_FORWARD(module, **arguments)
    Join([theirs]), Join([ours])
    names = {*vars(theirs), *vars(TorchDDP)} - vars(nn.Module()).keys()
    names = {n for n in names if n[0] != "_" and not inspect.isroutine(getattr(theirs, n))}
    assert {"reducer", "device_mesh", "modules_buffers", "join_device"} < names
    names |= {"_module_parameters", "_join_config", "_delay_all_reduce_all_params"}
    assert "_has_rebuilt_buckets" in vars(theirs)
    of_the_reducer = {"reducer", "logger", "use_side_stream_for_tensor_copies"}
    for name in sorted(names):
        value = getattr(ours, name)
        assert name in of_the_reducer or value == getattr(theirs, name), name
        if name in vars(theirs):
            setattr(ours, name, value)
    assert inspect.getmembers(ours)
    backward(copy.deepcopy(AT_FORWARD(build(), device_mesh=mesh)))


@on_ranks(2)
def test_the_reducer_and_the_logger_have_what_frameworks_call_and_name_a_cure_for_the_rest():
    net = DDP(build())
    of_reducer = {"prepare_for_forward": [], "prepare_for_backward": [[]]}
    of_reducer |= {"_rebuild_buckets": [], "_delay_all_reduce": []}
    of_logger = {"set_runtime_stats_and_log": [], "set_error_and_log": [""]}
    for kind, ours, working, cure in (
        (dist.Reducer, net.reducer, of_reducer, r"lazyreduce\.sync"),
        (dist.Logger, net.logger, of_logger, "last_report"),
    ):
        names = {name for name in vars(kind) if name[:2] != "__"}
        assert ours and working.keys() < names
        for name, arguments in working.items():
            assert not getattr(ours, name)(*arguments)
        for name in names - working.keys():
            with pytest.raises(AttributeError, match=f"{name} is not supported.*{cure}"):
                getattr(ours, name)


def own_step(net, inputs):
    """A subclass's second forward, made of torch's steps, as mmcv's `train_step`."""
    if torch.is_grad_enabled() and net.require_backward_grad_sync:
        net.logger.set_runtime_stats_and_log()
        net.reducer.prepare_for_forward()
    if work := Join.notify_join_context(net):
        net.reducer._set_forward_pass_work_handle(work, net._divide_by_initial_world_size)
    net.reducer._rebuild_buckets()
    if net._check_sync_bufs_pre_fwd():
        net._sync_buffers()
    if net._join_config.enable:
        net._check_global_requires_backward_grad_sync(is_joined_rank=False)
    output = net.module(inputs)
    net.require_forward_param_sync = net.require_backward_grad_sync
    if net.require_backward_grad_sync:
        net.reducer.prepare_for_backward(list(_find_tensors(output)))
    return output


def around_the_module(net, inputs):
    """As `torch.distributed._composable.replicate`."""
    (inputs,), _ = net._pre_forward(inputs)
    return net._post_forward(net.module(inputs))


def prepared_by_hand(net, inputs):
    """As Lightning's manual optimization, and Accelerate's `trigger_sync_in_backward`."""
    with net.no_sync():
        output = net(inputs)
    if net.require_backward_grad_sync:
        net.require_forward_param_sync = True
        net.reducer._rebuild_buckets()
        net.reducer.prepare_for_backward([])
    return output


@pytest.mark.parametrize(
    "forward, joins",
    [(own_step, False), (own_step, True), (around_the_module, True), (prepared_by_hand, False)],
)
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_a_forward_that_is_made_of_private_steps_trains_as_with_torch(overlap, forward, joins):
    def train(wrap):
        net, rank = wrap(build()), dist.get_rank()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with warnings.catch_warnings(), net.join(enable=joins):
            for step in range(14 - 6 * rank * joins):
                with contextlib.nullcontext() if step % 2 else net.no_sync():
                    forward(net, data(rank, step)).square().mean().backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return net.state_dict()

    torch.testing.assert_close(train(partial(AT_FORWARD, overlap=overlap)), train(TorchDDP))


@on_ranks(2)
def test_a_backward_that_was_prepared_by_hand_syncs_beside_one_through_the_outputs():
    net = DDP(build().eval())
    output = net.module(data(dist.get_rank()))
    net.reducer.prepare_for_backward([output] * dist.get_rank())
    output.sum().backward()
    assert_equal_on_all_ranks(grads(net))


@on_ranks(2)
def test_a_subclass_may_replace_the_step_that_runs_the_module():
    class Doubling(DDP):
        def _run_ddp_forward(self, inputs):
            return 2 * self.module(inputs)

    net = Doubling(mlp(4, 4))
    assert torch.equal(net(data(0)), 2 * net.module(data(0)))
    backward(net)
    assert_equal_on_all_ranks(grads(net))


@on_ranks(2)
def test_a_subclass_that_skips_every_step_is_told_that_nothing_syncs():
    class Bypassing(DDP):
        def forward(self, inputs):
            return self.module(inputs)

    net = Bypassing(mlp(4, 4))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(lazyreduce.MismatchError, match="no sync has seen"):
        for step in range(5):
            backward(net, step)
            optimizer.step()


@on_ranks(2)
def test_a_subclass_may_skip_the_constructor_and_wrap_its_parts():
    class Separately(DDP):  # As mmengine's MMSeparateDistributedDataParallel.
        def __init__(self, module):
            super(DDP, self).__init__()
            self.module, self.device, self.broadcast_buffers = module, "cpu", False
            module[0] = DDP(module[0])

    net = Separately(nn.Sequential(mlp(4, 4))).train()
    backward(net.module)
    assert_equal_on_all_ranks(grads(net))


@on_ranks(2)
def test_a_wrapper_can_be_taken_off_and_put_back():
    net = DDP(build())
    loss = net(data(dist.get_rank())).square().mean()
    net._remove_autograd_hooks()
    with counting_reductions() as counter:
        loss.backward()
        backward(net)
        assert counter.call_count == 0 and not net.module[0].weight._post_accumulate_grad_hooks
        net._ddp_init_helper(*net._build_params_for_reducer(), {}, False)
        backward(net)
        assert counter.call_count == 1


@on_ranks(2)
def test_buffers_can_be_broadcast_by_hand_and_the_group_replaced():
    net, rank = DDP(build()), dist.get_rank()
    for broadcast, source in ((net._sync_buffers, 0), (partial(net._sync_module_buffers, 1), 1)):
        net.module[1].running_mean.fill_(rank)
        broadcast()
        assert net.module[1].running_mean[0] == source
    net._update_process_group(dist.new_subgroups(group_size=1)[0])
    backward(net)
    assert not torch.equal(*from_all_ranks(net.module[0].weight.grad))


@on_ranks(2)
def test_a_subclass_may_have_another_module_among_its_bases():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

    class Both(DDP, Counting):
        pass

    assert Both(build()).calls == 0


@pytest.mark.parametrize("register_hook", [True, False])
@on_ranks(2)
def test_an_optimizer_in_backward_is_refused_before_it_steps(register_hook):
    from torch.distributed.optim import _apply_optimizer_in_backward

    module = build()
    _apply_optimizer_in_backward(torch.optim.SGD, module[0].parameters(), {}, register_hook)
    with pytest.raises(NotImplementedError, match=r"Step after backward.*0\.weight"):
        backward(DDP(module))
    torch.testing.assert_close(module[0].weight, build()[0].weight)
    backward(DDP(module, exclude=module[0]))


@on_ranks(2)
def test_a_zero_redundancy_optimizer_that_overlaps_is_refused():
    from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
    from torch.distributed.optim import ZeroRedundancyOptimizer

    net = DDP(build(), process_group=dist.new_subgroups(group_size=1)[0])
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, overlap_with_ddp=True)
    with mock.patch.object(dist, "get_backend", return_value="nccl"):  # It takes no other.
        net.register_comm_hook(None, hook_with_zero_step(default_hooks.allreduce_hook, net, zero))
    with pytest.raises(NotImplementedError, match="overlap_with_ddp=False"):
        backward(net)
