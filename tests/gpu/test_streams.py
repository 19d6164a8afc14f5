"""Programs in which a missing wait between streams, or memory reused too soon, would show.

The simulated device reports the race itself. On a GPU, `lag` turns it into a wrong value.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lazyreduce
from gpu.device import DEVICE, SIZE, SMALL_BUCKETS, lag, on_device
from gpu.watching import after_each_separate_all_reduce

NUMEL = 16  # A gradient fills one small bucket.
MEAN = (SIZE + 1) / 2


@contextlib.contextmanager
def on_new_stream():
    outer, stream = torch.accelerator.current_stream(), torch.Stream(DEVICE)
    stream.wait_stream(outer)
    torch.accelerator.set_stream(stream)
    try:
        yield stream
    finally:
        torch.accelerator.set_stream(outer)


class Chain:
    """Weights whose gradients come last to first, and have been sent early in the last step.

    The last to come is left to the sync at the block's end. So is the spare weight, which has had
    no gradient so far.
    """

    def __init__(self):
        self.weights = [nn.Parameter(torch.ones(NUMEL, device=DEVICE)) for _ in range(4)]
        self.spare = nn.Parameter(torch.zeros(NUMEL, device=DEVICE))
        for weight in self.weights:
            weight.register_hook(lambda _: lag())
        for _ in range(3):
            with self.block():
                self.backward()

    @contextlib.contextmanager
    def block(self, notice=lambda: None, **options):
        def note():
            notice()
            lag()
            self._sent += 1

        self._sent = 0
        for weight in self.weights:
            weight.grad = None
        with (
            after_each_separate_all_reduce(note),
            lazyreduce.overlap([*self.weights, self.spare], **SMALL_BUCKETS, **options),
        ):
            yield

    def backward(self, layers=4):
        """Each gradient is the rank's number plus one."""
        hidden = torch.full((NUMEL,), dist.get_rank() + 1.0, device=DEVICE)
        for weight in self.weights[:layers]:
            hidden = hidden * weight
        hidden.sum().backward()

    def assert_has_sent(self):
        assert self._sent, "nothing was sent early"

    def assert_gradients(self, *values):
        got = torch.stack([weight.grad for weight in self.weights]).cpu()
        torch.testing.assert_close(got, torch.tensor(values)[:, None].expand(-1, NUMEL))


@pytest.mark.parametrize("stream", [contextlib.nullcontext, on_new_stream], ids=["default", "own"])
@on_device
def test_overlap_sends_a_gradient_once_it_is_written_and_hands_it_back_once_it_is_summed(stream):
    with stream():
        chain = Chain()
        chain.weights[0].register_hook(lambda _: chain.assert_has_sent())
        with chain.block():
            chain.backward()
        chain.assert_gradients(*[MEAN] * 4)


@on_device
def test_a_view_of_a_gradient_keeps_its_values_for_as_long_as_the_program_holds_it():
    """The program reads the view late in backward, and then frees it."""

    def read_and_free(_):
        chain.assert_has_sent()
        lag()
        read.append(views.pop().clone())
        torch.full((NUMEL,), torch.nan, device=DEVICE)  # This may lie on the freed memory.

    chain, views, read = Chain(), [], []
    chain.weights[3].register_post_accumulate_grad_hook(lambda w: views.append(w.grad.detach()))
    chain.weights[0].register_hook(read_and_free)
    with chain.block():
        chain.backward()
    chain.assert_gradients(*[MEAN] * 4)
    assert read[0].tolist() == [dist.get_rank() + 1] * NUMEL


@on_device
def test_a_bucket_waits_for_the_stream_that_wrote_each_of_its_gradients():
    """After steady steps, one gradient moves to another stream than the one that packs it."""

    def write_on_side_stream(is_last):
        if is_last:
            outer = torch.accelerator.current_stream()
            torch.accelerator.set_stream(side)
            lag()
            weights[3].grad = torch.full((NUMEL,), dist.get_rank() + 1.0, device=DEVICE)
            for hook in list(weights[3]._post_accumulate_grad_hooks.values()):
                hook(weights[3])  # As autograd does. The simulated device has no stream for a node.
            torch.accelerator.set_stream(outer)

    weights = [nn.Parameter(torch.ones(NUMEL, device=DEVICE)) for _ in range(4)]
    side = torch.Stream(DEVICE)
    for step in range(4):
        for weight in weights:
            weight.grad = None
        with lazyreduce.overlap(weights, transport="collective", bucket_mb=8 * NUMEL / 2**20):
            write_on_side_stream(step == 3)
            hidden = torch.full((NUMEL,), dist.get_rank() + 1.0, device=DEVICE)
            for weight in weights[: 3 if step == 3 else 4]:
                hidden = hidden * weight
            hidden.sum().backward()
    assert torch.stack([weight.grad for weight in weights]).cpu().unique().tolist() == [MEAN]


@on_device
def test_a_gradient_that_overlap_allocated_is_not_overwritten_while_the_program_reads_it():
    """A rank that lacks a gradient sends zeros, and the sum arrives in their memory."""
    chain, is_first = Chain(), dist.get_rank() == 0
    with chain.block():
        chain.backward(layers=3 if is_first else 4)
    others = MEAN - 1 / SIZE
    old_gradient = chain.weights[3].grad
    with chain.block():
        lag()
        read = old_gradient.clone()
        del old_gradient
        if not is_first:
            chain.backward()
    chain.assert_has_sent()
    chain.assert_gradients(*[others] * 4)
    assert read.tolist() == pytest.approx([others] * NUMEL)


@on_device
def test_a_late_gradient_is_not_reduced_while_overlap_copies_an_early_one_from_its_memory():
    chain = Chain()
    with chain.block():
        *others, last = chain.weights
        total = last.view(-1) + chain.spare.view(-1)  # Autograd gives these two one memory.
        (total * torch.stack(others).prod(0)).sum().mul(dist.get_rank() + 1).backward()
    chain.assert_has_sent()
    chain.assert_gradients(*[MEAN] * 4)
    assert chain.spare.grad.tolist() == pytest.approx([MEAN] * NUMEL)


@on_device
def test_a_sync_that_raises_hands_back_the_early_gradients_once_they_are_summed():
    chain = Chain()
    with pytest.raises(lazyreduce.MismatchError, match="reduced"), chain.block(unused="error"):
        chain.backward()
        chain.assert_has_sent()
    chain.assert_gradients(dist.get_rank() + 1.0, *[MEAN] * 3)


@on_device
def test_the_gradients_of_a_failed_backward_are_not_reused_while_they_are_in_flight():
    def fail(_):
        chain.assert_has_sent()
        raise ZeroDivisionError

    chain = Chain()
    with chain.weights[0].register_hook(fail), pytest.raises(ZeroDivisionError), chain.block():
        chain.backward()
    with chain.block():
        fresh = [torch.full((NUMEL,), 7.0, device=DEVICE) for _ in range(8)]
        chain.backward()
    chain.assert_gradients(*[MEAN] * 4)
    assert torch.stack(fresh).cpu().unique().tolist() == [7]


@on_device
def test_overlap_begins_no_collective_before_those_that_the_program_has_queued():
    """NCCL can deadlock if the ranks run two communicators' collectives in different orders."""
    chain, early = Chain(), []
    lag()
    dist.all_reduce(torch.ones(1, device=DEVICE))
    programs = torch.accelerator.current_stream().record_event()

    def note_order():
        torch.accelerator.current_stream().synchronize()
        early.append(programs.query())

    with chain.block(note_order):
        pass  # With no gradient to wait for, overlap sends zeros.
    assert early and all(early)


@on_device
def test_two_streams_that_sync_in_turn_do_not_share_a_bucket():
    models, streams = [], []
    for factor in (1, 10):
        with on_new_stream() as stream:
            weights = [nn.Parameter(torch.ones(NUMEL, device=DEVICE)) for _ in range(2)]
            lazyreduce.sync(weights)  # The first sync waits for the device, to compare the weights.
            for weight in weights:
                weight.grad = torch.full_like(weight, factor * (dist.get_rank() + 1))
        models.append(weights)
        streams.append(stream)
    outer = torch.accelerator.current_stream()
    for weights, stream in zip(models, streams):
        torch.accelerator.set_stream(stream)
        lag()
        lazyreduce.sync(weights)
        outer.wait_stream(stream)
    torch.accelerator.set_stream(outer)
    means = [weight.grad.mean().item() for weights in models for weight in weights]
    assert means == pytest.approx([MEAN, MEAN, 10 * MEAN, 10 * MEAN])
