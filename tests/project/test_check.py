"""`python -m lazyreduce.check` passes where all is well, and fails where it is not."""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import simulated
import torch
import torch.distributed as dist
from ranks import Ranks, shared_ranks
from strict_backend import StrictGroup

import lazyreduce
from lazyreduce import check
from lazyreduce._check import parity, summarize
from lazyreduce._check.parity import ENTRY_POINTS, SkippedExperts, shares_of_ranks, train_alone

QUICK = ["--seconds", "0.01", "--width", "8"]
UNTIMED = ["--seconds", "0"]
CPU = ["--device", "cpu"]
SIMULATED = ["--device", simulated.NAME]


def run_check(arguments, fault=contextlib.nullcontext):
    with fault(), contextlib.redirect_stdout(io.StringIO()) as output:
        return check.main(arguments), output.getvalue()


def assert_passed(report, **facts):
    assert report.endswith("\nPASSED\n") and len(re.findall(r" ok\b", report)) == 36, report
    assert f"lazyreduce {lazyreduce.__version__}, torch {torch.__version__}" in report
    for topic, fact in facts.items():
        assert re.search(rf"^  {topic} +{fact}", report, re.MULTILINE), report


def test_it_passes_under_torchrun():
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", *launcher, "--nproc-per-node", "2", "-m", "lazyreduce.check"]
    command += [*QUICK, "--device", "cpu"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=300)
    assert_passed(report, ranks=2, backend="cpu:gloo", channel="private", transport="shm")
    assert len(re.findall(r" ms .* x the faster DDP", report)) == 5
    assert "Overlap: 100% of the gradients' bytes were sent early" in report


def test_it_passes_alone_and_says_how_little_that_shows():
    with Ranks(1, None) as alone:
        ((status, report),) = alone.run(run_check, QUICK)
    assert_passed(report, ranks="1, so no communication", backend="none")
    assert status == 0 and "DDP" not in report


def test_it_fails_when_the_weights_are_right_but_overlap_sends_nothing_early():
    """Without a private channel, overlap turns itself off."""
    ranks = shared_ranks(3, "simulated", LAZYREDUCE_CHANNEL="group")
    statuses, (report, *_) = zip(*ranks.run(run_check, UNTIMED + SIMULATED, _only_experts))
    assert "channel    the process group" in report and "LAZYREDUCE_CHANNEL=group" in report
    assert "Overlap: 0% of the gradients' bytes were sent early" in report, report
    assert "nothing was sent early on ranks 0-2" in report and "WRONG" not in report, report
    assert statuses == (1, 1, 1) and report.endswith("\nFAILED\n")


def test_the_share_sent_early_counts_bytes():
    (status, report), _ = shared_ranks(2).run(run_check, UNTIMED + CPU, _only_weights_overlap)
    assert status == 0 and f"Overlap: {64 / 65:.0%} of the gradients' bytes" in report, report


def _only_weights_overlap():
    @contextlib.contextmanager
    def overlap(model, real=lazyreduce.overlap, **options):
        weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        with real(weights, **options):
            yield
        lazyreduce.sync(biases, **options)

    return _only_experts(mock.patch.object(lazyreduce, "overlap", overlap))


@contextlib.contextmanager
def _only_experts(*faults):
    with mock.patch.object(parity, "MODELS", [SkippedExperts]), contextlib.ExitStack() as stack:
        for fault in faults:
            stack.enter_context(fault)
        yield


def _after_sync(spoil):
    def sync(model, real=lazyreduce.sync, **options):
        real(model, **options)
        spoil(next(model.parameters()).grad)

    return mock.patch.object(lazyreduce, "sync", sync)


def _weights_are_ignored():
    def sync(model, real=lazyreduce.sync, **_):
        real(model)

    return _only_experts(mock.patch.object(lazyreduce, "sync", sync))


def _nothing_is_clipped():
    def wrap(*arguments, max_grad_norm, real=lazyreduce.wrap_optimizer, **options):
        return real(*arguments, **options)

    return _only_experts(mock.patch.object(lazyreduce, "wrap_optimizer", wrap))


def _gradients_are_nan():
    return _only_experts(_after_sync(lambda grad: grad.fill_(torch.nan)))


def _one_rank_rounds_otherwise():
    return _only_experts(
        _after_sync(lambda grad: grad.mul_(1 + 1e-12 * dist.get_rank())),
        mock.patch.object(lazyreduce, "check_replicas"),
    )


def _the_network_spoils_sums():
    def allreduce(group, tensors, *options, real=StrictGroup.allreduce):
        if tensors[0].is_floating_point():
            tensors[0].mul_(1.0001)
        return real(group, tensors, *options)

    return _only_experts(mock.patch.object(StrictGroup, "allreduce", allreduce))


def _only_the_timed_model_is_wrong():
    return _only_experts(_after_sync(lambda grad: grad.mul_(1 + (grad.dtype is torch.float32))))


def _sync_raises():
    return mock.patch.object(lazyreduce, "sync", side_effect=OSError("out of luck"))


@pytest.mark.parametrize(
    ("fault", "backend", "arguments", "message"),
    [
        (_weights_are_ignored, "gloo", UNTIMED, "skipped experts, sync: the weights on ranks 0"),
        (_nothing_is_clipped, "gloo", UNTIMED, "skipped experts, sharded: the weights"),
        (_gradients_are_nan, "gloo", UNTIMED, "off by inf"),
        (_one_rank_rounds_otherwise, "gloo", UNTIMED, "sync: the ranks' weights differ"),
        (_the_network_spoils_sums, "simulated", UNTIMED + SIMULATED, "experts, class: the weights"),
        (_only_the_timed_model_is_wrong, "gloo", QUICK, "differs from that of torch DDP"),
        (_sync_raises, "gloo", UNTIMED, "OSError: out of luck"),
    ],
)
def test_it_fails_on_every_rank_when_something_is_broken(fault, backend, arguments, message):
    with Ranks(2, backend) as ranks:
        (first, report), (second, _) = ranks.run(run_check, CPU + arguments, fault)
    assert (first, second) == (1, 1)
    assert message in report and "FAILED" in report and "PASSED" not in report, report


def test_one_wrong_rank_in_a_thousand_is_beyond_the_tolerance():
    def train(shares):
        torch.manual_seed(0)
        model = SkippedExperts()
        start = model.stem.weight.detach().clone()
        train_alone(model, shares, ENTRY_POINTS[0])
        return model.stem.weight.detach(), start

    shares = shares_of_ranks(1000)
    wanted, start = train(shares)
    assert parity.error_of(train(shares[::-1])[0], wanted, start) < SkippedExperts.tolerance / 100
    shares[500] = shares[502]
    assert parity.error_of(train(shares)[0], wanted, start) > SkippedExperts.tolerance * 100


def test_the_description_of_hundreds_of_ranks_stays_short():
    lines = summarize([f"host{rank // 8}" for rank in range(512)])
    assert (lines[1], lines[8:]) == ("host1 (ranks 8-15)", ["... and 56 more"])


@pytest.mark.parametrize("flag", ["--seconds=-1", "--width=0", "--timeout=0", "--device=gpu"])
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main([flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
