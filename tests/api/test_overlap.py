"""What only overlap has. The parity suite and the state machine cover its results."""

import contextlib
import functools
import gc
import itertools
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from faulty import (
    eventually,
    fail_in_transfer,
    new_ranks,
    on,
    overlapped_step,
    peer_error,
)
from overlapping import OPTIONS, WAYS, Run, plain
from ranks import on_ranks
from together import together
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import (
    assert_equal_on_all_ranks,
    counting_reductions,
    data,
    mlp,
)

import lazyreduce
from lazyreduce._comm import gloo
from lazyreduce._comm.failure import Watchdog
from lazyreduce._reducer.state import state_of


def test_in_one_process_it_is_sync_and_its_report_comes_at_the_end():
    model = mlp(4, 4)
    with lazyreduce.overlap(model, unused="error") as block:
        plain(model, 0).backward()
        with pytest.raises(RuntimeError, match="after the with block"):
            print(block.report)
    assert block.report.reduced == ("0.weight", "0.bias")


@on_ranks(2)
def test_the_report_counts_early_gradients_and_what_none_had_stays_none():
    run = Run()
    run.backward(lambda net, rank: plain(net[:2], rank))
    assert run.block.report.payload_bytes == 4 * 148  # The plan was sent, with zeros.
    assert run.block.report.reduced == ("0.weight", "0.bias")
    assert len(run.block.report.unused) == 4
    run.check(lambda net, rank: plain(net[:2], rank))


@WAYS
@on_ranks(2)
def test_a_large_gradient_travels_before_backward_ends_and_where_it_lies(way):
    def wait_for_the_last_layer(_):
        eventually(lambda: torch.allclose(seen[0], wanted))
        seen[0] = seen[0].data_ptr()

    run, seen = Run(way, model=mlp(4, 8, 1500, 1500), bucket_mb=0.04), []
    last = run.model[4].weight
    wanted = last.grad.clone()
    last.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad))
    run.model[0].weight.register_hook(wait_for_the_last_layer)
    assert run.backward() == 4  # The first layer is left to the sync.
    assert last.grad.data_ptr() == seen[0]


@on_ranks(2)
def test_a_model_that_was_too_small_to_overlap_does_once_it_has_grown():
    run = Run("class", model=mlp(4, 4), bucket_mb=2**-10)
    assert run.backward() == 0
    run.model.extend(mlp(4, 32, 32))
    assert [run.backward() for _ in range(4)][-1] > 0
    run.check()


@WAYS
@pytest.mark.parametrize(("bucket_mb", "sends_early"), [(None, False), (1, True)])
@on_ranks(2)
def test_small_tensors_are_sent_early_only_in_small_buckets(way, bucket_mb, sends_early):
    run = Run(way, model=mlp(4, *[32] * 100), bucket_mb=bucket_mb)  # 400 KiB in 200 tensors.
    assert (run.backward() > 0) == sends_early
    run.check()


@on_ranks(2)
def test_the_class_takes_one_agreement_and_no_thread_in_a_steady_step():
    run, group = Run("class"), state_of(None).group
    with (
        # After a second's wait for a stalled rank, the watchdog would ask the store in a thread.
        mock.patch.object(Watchdog, "_watch", lambda _, poll: eventually(poll)),
        mock.patch.object(group, "merge", wraps=group.merge) as merges,
        mock.patch.object(threading.Thread, "start") as threads,
    ):
        assert run.backward() == 6
    assert (merges.call_count, threads.call_count) == (1, 0)


@contextlib.contextmanager
def backend_that_keeps_its_tensors():
    """Gloo's thread holds on to a collective's tensor until some time after the wait has ended."""
    with mock.patch.object(gloo, "finishes", wraps=gloo.finishes):  # The mock keeps every handle.
        yield


@WAYS
@on_ranks(2)
@backend_that_keeps_its_tensors()
def test_gradients_that_are_zeroed_in_place_go_on_being_sent_early(way):
    """They lie in the last step's buckets, which are no flat buffer of the program's."""

    def zero_as_old_scripts_do():
        for parameter in run.model.parameters():
            parameter.grad.detach_().zero_()

    run = Run(way, bucket_mb=3e-4)
    early, run.model.zero_grad = run.backward(), zero_as_old_scripts_do
    assert early > 1 and [run.backward() for _ in range(3)] == [early] * 3
    del run.model.zero_grad
    run.check()


@WAYS
@on_ranks(2)
@backend_that_keeps_its_tensors()
def test_a_gradient_that_was_reduced_in_place_goes_on_being_sent_early(way):
    run = Run(way, model=mlp(4, 8, 1500, 1500), bucket_mb=0.04)
    run.model.zero_grad = functools.partial(run.model.zero_grad, set_to_none=False)
    assert [run.backward() for _ in range(3)] == [4] * 3


@WAYS
@on_ranks(2)
def test_a_gradient_that_the_program_holds_stays_the_parameters(way):
    run = Run(way)
    held = [parameter.grad for parameter in run.model.parameters()]
    run.model.zero_grad = lambda: torch._foreach_zero_(held)
    assert [run.backward() for _ in range(2)] == [6, 6]
    assert all(p.grad is grad for p, grad in zip(run.model.parameters(), held))
    del run.model.zero_grad
    run.check()


@on_ranks(2)
def test_a_late_bucket_of_another_dtype_holds_up_no_other():
    class Norm(nn.LayerNorm):
        def forward(self, inputs):
            return super().forward(inputs.double()).float()

    def count_sent(_):
        sent.append(sum(bool(p.grad.isnan().all()) for p in model[3:].parameters()))

    layers = [[Norm(4, dtype=torch.float64), nn.Linear(4, 64), nn.Linear(64, 4)] for _ in range(4)]
    model, sent = nn.Sequential(*itertools.chain(*layers)), []
    model[2].bias.register_hook(count_sent)
    Run(model=model, bucket_mb=1e-3).check()
    assert sent[0] == 0 and sent[2] >= 10  # Of the 12 in float32.


@on_ranks(2)
def test_the_compiler_cuts_a_model_at_its_buckets():
    graphs = []
    net = lazyreduce.DistributedDataParallel(mlp(*[600] * 5), overlap=True, bucket_cap_mb=1)
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.randn(2, 600)).sum().backward()
    assert len(graphs) >= 3


@on_ranks(2)
def test_two_models_that_take_turns_both_send_early():
    runs = [Run("class"), Run("block")]
    for _ in range(3):
        early = [run.backward() for run in runs]
    assert early == [6, 6]
    for run in runs:
        run.check()


@pytest.mark.parametrize("comm_dtype", [torch.bfloat16, torch.float32])
@on_ranks(2)
def test_a_sum_in_another_dtype_is_the_same_on_all_ranks(comm_dtype):
    """One rank converts its first buckets during backward, and the other only at the end."""

    def loss(pair, rank):
        return sum((p * (rank + 0.3) * torch.arange(40) / 7).sum() for p in pair)

    pair = nn.ParameterList(torch.ones(40, dtype=torch.float16) for _ in range(4))
    pair[0].register_hook(lambda _: time.sleep(0.05 * dist.get_rank()))
    assert Run(loss=loss, model=pair, comm_dtype=comm_dtype, divisor=0.3).backward(loss) > 1
    wanted = (1.6 * torch.arange(40) / 7 / 0.3).half()
    torch.testing.assert_close([p.grad for p in pair], [wanted] * 4, rtol=0.02, atol=0)
    assert_equal_on_all_ranks([p.grad for p in pair])


@on_ranks(2)
def test_a_block_with_fewer_passes_than_the_last_sends_each_gradient_once():
    run = Run(loss=lambda net, rank: (plain(net, 7).backward(), plain(net, rank))[1])
    run.backward()
    assert run.block.report.payload_bytes == 4 * 148
    run.check()


@WAYS
@on_ranks(2)
def test_a_block_that_is_used_twice_under_checkpointing_is_sent_once(way):
    def loss(net, rank):
        hidden = data(rank).requires_grad_()
        for _ in range(2):
            hidden = checkpoint(net, hidden, use_reentrant=True)
        return hidden.square().mean()

    run = Run(way, loss)
    assert run.backward(loss) == 6
    run.check(loss)
    assert way == "class" or run.block.report.payload_bytes == 4 * 148


@on_ranks(2)
def test_gradients_on_the_same_memory_do_not_spoil_each_other():
    def loss(pair, rank):
        return ((pair[0].view(-1) + pair[1].view(-1)) * (1 + rank)).square().sum()

    run = Run(loss=loss, model=nn.ParameterList(torch.ones(8, 8) for _ in range(2)))
    assert run.backward(loss) == 2
    run.check(loss)


@WAYS
@on_ranks(2)
def test_a_collective_in_backward_is_not_paired_with_ours_wherever_the_ranks_reach_it(way):
    class Model(nn.Sequential):
        def forward(self, inputs):
            for place, layer in enumerate(self):
                inputs = layer(inputs)
                if place == (0, 3)[dist.get_rank()]:
                    inputs.register_hook(add_up)
            return inputs

    def add_up(_):
        sums.append(torch.ones(8))
        dist.all_reduce(sums[-1])

    sums = []
    run = Run(way, model=Model(*mlp(4, 8, 8, 4)))
    assert run.backward() == 6
    assert [total.tolist() for total in sums] == [[2] * 8] * 4
    assert_equal_on_all_ranks([parameter.grad for parameter in run.model.parameters()])


@on_ranks(2)
def test_two_classes_may_be_reached_in_different_orders():
    models = [nn.Linear(4, 1 + i, bias=False) for i in range(2)]
    nets = [lazyreduce.DistributedDataParallel(m, overlap=True, **OPTIONS) for m in models]
    for step in range(6):
        order = [1, 0] if dist.get_rank() and step > 3 else [0, 1]
        sum(nets[i](torch.ones(4) + dist.get_rank()).sum() for i in order).backward()
        assert [model.weight.grad.unique().item() for model in models] == [1.5 * (step + 1)] * 2


@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one rank", "all ranks"])
@on_ranks(2)
def test_an_exception_leaves_nobody_waiting_and_no_hook_behind(failing):
    def loss(net, rank):
        hidden = net[:2](data(rank))
        hidden.register_hook(lambda grad: 1 / 0 if rank in failing else grad)
        return net[2:](hidden).sum()

    run = Run()
    kind = ZeroDivisionError if dist.get_rank() in failing else lazyreduce.MismatchError
    with pytest.raises(kind, match="division by zero"):
        run.backward(loss)
    run.model.zero_grad()
    plain(run.model, 0).backward()
    assert all(parameter.grad is not None for parameter in run.model.parameters())
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in run.net.parameters())
    for _ in range(3):
        run.backward()
        run.check()
    assert run.backward() == 6


@on_ranks(2)
def test_the_class_goes_on_after_a_backward_that_raised():
    def loss(net, rank):
        inputs = data(rank).requires_grad_()
        inputs.register_hook(lambda _: 1 / 0)
        return net(inputs).sum()

    run = Run("class")
    with pytest.raises(ZeroDivisionError):
        run.backward(loss)
    run.backward()
    run.check()


@on_ranks(2)
def test_a_mismatch_raises_on_entry_with_nothing_changed():
    run = Run()
    before = [parameter.grad.clone() for parameter in run.model.parameters()]
    with (
        pytest.raises(lazyreduce.MismatchError, match="different options"),
        lazyreduce.overlap(run.model, tag=dist.get_rank()),
    ):
        pytest.fail("the block ran")
    torch.testing.assert_close([parameter.grad for parameter in run.model.parameters()], before)


@on_ranks(2)
def test_an_error_at_the_end_gives_the_gradients_back_and_says_that_they_are_reduced():
    run = Run(unused="error")
    with pytest.raises(lazyreduce.MismatchError, match=r"(?s)4\.bias.*already reduced"):
        run.backward(lambda net, rank: plain(net[:4], rank))
    assert run.model[0].weight.grad.any()


@on_ranks(2)
def test_a_step_inside_the_block_is_refused():
    run = Run()
    optimizer = torch.optim.SGD(run.model.parameters(), 1)
    with (
        pytest.raises(RuntimeError, match=r"outside lazyreduce\.overlap"),
        lazyreduce.overlap(run.model, **OPTIONS),
    ):
        plain(run.model, 0).backward()
        optimizer.step()


@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@on_ranks(2)
def test_a_wrapped_optimizer_does_not_send_again(shard):
    run = Run()
    optimizer = lazyreduce.wrap_optimizer(torch.optim.SGD(run.model.parameters(), 1), shard=shard)
    assert run.backward() == 6
    with counting_reductions() as counter:
        optimizer.step()
    assert not counter.called


@WAYS
@on_ranks(2)
def test_it_keeps_no_model_alive_and_no_thread(way):
    Run(way)
    threads, run = threading.active_count(), Run(way)
    watchers = [weakref.ref(item) for item in (run.model[0].weight, run.model[0].weight.grad)]
    del run
    eventually(lambda: gc.collect() >= 0 and all(watcher() is None for watcher in watchers))
    eventually(lambda: threading.active_count() <= threads)


@pytest.mark.parametrize("fault", ["killed", "stopped"])
@together
def test_a_rank_that_is_lost_in_an_early_transfer_is_named(fault):
    with new_ranks(3) as ranks:
        for _ in range(3):
            ranks.run(overlapped_step)
        on(ranks, [1], fail_in_transfer, fault, 0)
        ranks.start(overlapped_step, only=[1])
        timeout = 3 if fault == "stopped" else None
        for message in on(ranks, [0, 2], peer_error, overlapped_step, timeout=timeout):
            assert "rank 1" in message
