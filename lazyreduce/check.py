"""Checks lazyreduce on your own cluster, in about a minute. Launch it as you launch training:

    torchrun --nproc-per-node 8 -m lazyreduce.check

It describes the ranks, trains awkward models through each entry point against one process,
measures how much overlap sends early, and times a step beside torch's DDP. It exits with status 1
if anything is wrong.
"""

import argparse
import copy
import os
import platform
import socket
import statistics
import sys
import time
import traceback
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import lazyreduce

from ._check import count_ranks, gather, own_rank, say, summarize
from ._check.parity import STEPS, compare_all, error_of
from ._comm.shm import SharedMemoryTransport
from ._errors import name_ranks
from ._reducer.state import state_of

__all__: list[str] = []


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    settings, stage = _parse(arguments), "joining the other ranks"
    try:
        chosen = lazyreduce.init(settings.backend, settings.timeout)
        device, stage = settings.device or chosen, "describing the ranks"
        _describe(device)
        stage = "training against one process"
        problems = compare_all(device)
        stage = "measuring overlap"
        problems += _measure_overlap(device)
        if settings.seconds:
            stage = "timing a step"
            problems += _compare_with_ddp(device, settings.width, settings.seconds)
        say("", *problems, "FAILED" if problems else "PASSED")
        gather(None)  # A launcher ends all ranks when one fails, so none leaves before the report.
    except Exception:
        # The other ranks may be out of reach, so each rank prints its own error.
        print(f"\nFAILED on rank {own_rank()} while {stage}:\n{traceback.format_exc()}", flush=True)
        return 1
    return 1 if problems else 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "lazyreduce.check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--backend", help="as for lazyreduce.init, which chooses by default")
    add("--device", help="a kind of device, such as cpu; by default that of lazyreduce.init")
    add("--timeout", type=float, default=120, help="seconds to wait for other ranks (120)")
    add("--seconds", type=float, default=30, help="how long to time steps (30); 0 skips that")
    add("--width", type=int, help="of the timed model (2048, or 512 on CPUs)")
    settings = parser.parse_args(arguments)
    if not 0 <= settings.seconds < float("inf"):
        parser.error("--seconds must be a finite number, 0 or more.")
    if not settings.timeout > 0 or (settings.width is not None and settings.width < 1):
        parser.error("--timeout and --width must be positive.")
    try:
        settings.device = settings.device and torch.device(settings.device)
    except RuntimeError:
        parser.error(f"--device must be a kind of device, such as cuda, not {settings.device!r}.")
    if settings.device == torch.device("cpu"):
        settings.backend = settings.backend or "gloo"
    return settings


# The software, the machines, and how the ranks communicate.

_VARIABLES = ("LAZYREDUCE_", "NCCL_", "TORCH_NCCL_", "GLOO_", "OMP_NUM_THREADS")


def _describe(device: torch.device) -> None:
    """Prints the ranks' setup. What needs no sync comes first, in case the first sync fails."""
    backend = str(dist.get_backend_config()) if dist.is_initialized() else "none"
    variables = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_VARIABLES))
    say("lazyreduce check", "")
    _show(
        versions=_versions(device),
        system=platform.platform(),
        ranks=f"{count_ranks()}" if count_ranks() > 1 else "1, so no communication is checked",
        hosts=socket.gethostname(),
        devices=_device_name(device),
        backend=backend,
        variables=" ".join(variables) or "none",
    )
    lazyreduce.broadcast(torch.zeros(1, device=device))  # The first call opens the channel.
    _show(**_channel_and_transport(device))


def _show(**topics: str) -> None:
    of_all_ranks = gather(topics)
    for topic in topics:
        lines = summarize([theirs[topic] for theirs in of_all_ranks])
        say(*(f"  {'' if i else topic:<10} {line}" for i, line in enumerate(lines)))


def _versions(device: torch.device) -> str:
    versions: dict[str, object] = {
        "lazyreduce": lazyreduce.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    if device.type == "cuda":
        versions["ROCm" if torch.version.hip else "CUDA"] = torch.version.hip or torch.version.cuda
        if dist.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu, threads per rank: {torch.get_num_threads()}"
    indexed = torch.empty(0, device=device).device
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{indexed} {get_name(indexed)}" if get_name else str(indexed)


def _channel_and_transport(device: torch.device) -> dict[str, str]:
    """Names how messages and tensors travel. Every rank must call this: it may open a transport."""
    state = state_of(None)
    if state.group.link is None:
        return {"channel": "none", "transport": "none"}
    transport = state.transports.choose([device.type], "auto")[device.type]
    return {
        "channel": "private" if state.group.link.levels else "the process group",
        "transport": "shm" if isinstance(transport, SharedMemoryTransport) else "collective",
    }


# How much overlap sends early. If it sends nothing early, the gradients are right all the same, so
# no comparison of weights can show that it has turned itself off.

_OVERLAP_LAYERS, _OVERLAP_WIDTH = 4, 64
_BUCKET_MB = 2**-7  # Half a layer, so that no gradient is small enough to be left to the end.


def _measure_overlap(device: torch.device) -> list[str]:
    """Prints the least share that a rank sent early. Returns the same problems on all ranks."""
    if count_ranks() == 1:
        say("", "Overlap: a single rank has nothing to send.")
        return []
    shares = gather(_share_sent_early(device))
    say("", f"Overlap: {min(shares):.0%} of the gradients' bytes were sent early.")
    if idle := [rank for rank, share in enumerate(shares) if not share]:
        return [
            f"overlap: nothing was sent early on {name_ranks(idle)}, so it hides no communication. "
            "It needs the private channel, and a backend such as NCCL or Gloo of which lazyreduce "
            "can open a second. Look for a warning above."
        ]
    return []


def _share_sent_early(device: torch.device) -> float:
    """Trains a static model, and returns the share of its gradients' bytes that went early."""
    model = nn.Sequential(
        *(nn.Linear(_OVERLAP_WIDTH, _OVERLAP_WIDTH) for _ in range(_OVERLAP_LAYERS))
    ).to(device)
    inputs = torch.ones(1, _OVERLAP_WIDTH, device=device)
    lazyreduce.broadcast(model)
    for _ in range(STEPS):
        model.zero_grad()
        # Shared memory, the default between CPUs of one host, never sends early.
        with lazyreduce.overlap(model, transport="collective", bucket_mb=_BUCKET_MB):
            model(inputs).sum().backward()
            # Inside the block, a gradient that has been sent reads as NaN.
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            are_sent = [grad.isnan().all() for grad in grads]
    # Reading the flags waits for the device, which is safe only once every rank has sent its part.
    early = sum(grad.nbytes for grad, is_sent in zip(grads, are_sent) if is_sent)
    return early / sum(parameter.nbytes for parameter in model.parameters())


# The time of a step. The timed model is static, where DDP is at its best.

_TIMED_LAYERS = 12
_STEPS_PER_TURN = 3
_LEAST_ROUNDS = 3
# All contenders run the same kernels on the same values, TF32 or not. Only the order of the sum
# differs.
_TOLERANCE = 1e-2

_ALONE, _DDP, _VIEWS = "no communication", "torch DDP", "torch DDP, bucket views"
_SYNC, _CLASS = "lazyreduce.sync", "lazyreduce's class"


class _Contender:
    def __init__(self, forward: nn.Module, inputs: Tensor, calls_sync: bool = False) -> None:
        self._forward, self._inputs, self._calls_sync = forward, inputs, calls_sync
        self._optimizer = torch.optim.SGD(forward.parameters(), lr=1e-3)

    def step(self) -> None:
        self._optimizer.zero_grad()
        self._forward(self._inputs).square().mean().backward()
        if self._calls_sync:
            lazyreduce.sync(self._forward)
        self._optimizer.step()

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self._forward.parameters() if p.grad is not None]

    def time_a_turn(self) -> float:
        """Returns seconds per step. An untimed step first lines the ranks up, and warms caches."""
        self.step()
        started = self._time_when_idle()
        for _ in range(_STEPS_PER_TURN):
            self.step()
        return (self._time_when_idle() - started) / _STEPS_PER_TURN

    def _time_when_idle(self) -> float:
        if not self._inputs.is_cpu:
            torch.accelerator.synchronize(self._inputs.device)
        return time.perf_counter()


def _compare_with_ddp(device: torch.device, width: int | None, seconds: float) -> list[str]:
    """Prints a table of step times, and returns any wrong gradients as problems."""
    width = width or (512 if device.type == "cpu" else 2048)
    rows = max(1, width // 4) if device.type == "cpu" else width
    contenders = _contenders(device, width, rows)
    problems = _compare_gradients(contenders)
    samples = _take_turns(contenders, seconds)
    medians = gather({name: statistics.median(times) for name, times in samples.items()})
    slowest = {name: max(theirs[name] for theirs in medians) for name in contenders}
    best_ddp = min((slowest[name] for name in (_DDP, _VIEWS) if name in slowest), default=None)

    mebibytes = _TIMED_LAYERS * width * (width + 1) * 4 / 2**20
    say(
        "",
        f"A step of {_TIMED_LAYERS} x Linear({width}), {mebibytes:.1f} MiB, on {rows} rows a rank",
    )
    say(f"(the slowest rank's median of {len(samples[_SYNC])} interleaved rounds)", "")
    for name, taken in slowest.items():
        ratio = f"  {taken / best_ddp:5.2f} x the faster DDP" if best_ddp else ""
        say(f"  {name:<24}{taken * 1e3:9.2f} ms{ratio}")
    return problems


def _contenders(device: torch.device, width: int, rows: int) -> dict[str, _Contender]:
    torch.manual_seed(0)
    layers = (part for _ in range(_TIMED_LAYERS) for part in (nn.Linear(width, width), nn.Tanh()))
    model = nn.Sequential(*layers).to(device)
    torch.manual_seed(1 + own_rank())
    inputs = torch.randn(rows, width).to(device)
    lazyreduce.broadcast(synced := copy.deepcopy(model))
    contenders = {_ALONE: _Contender(model, inputs)}
    if dist.is_initialized():
        for name, views in ((_DDP, False), (_VIEWS, True)):
            ddp = TorchDDP(copy.deepcopy(model), gradient_as_bucket_view=views)
            if isinstance(ddp, lazyreduce.DistributedDataParallel):
                raise RuntimeError("the switch has replaced torch's DDP. Run the check without it.")
            contenders[name] = _Contender(ddp, inputs)
    wrapper = lazyreduce.DistributedDataParallel(copy.deepcopy(model))
    return contenders | {
        _SYNC: _Contender(synced, inputs, calls_sync=True),
        _CLASS: _Contender(wrapper, inputs),
    }


def _compare_gradients(contenders: dict[str, _Contender]) -> list[str]:
    """Compares one step's gradients with DDP's, and returns the problems.

    Unlike the small models, this one has many transfers in flight at once.
    """
    for contender in contenders.values():
        contender.step()
    rival = _DDP if _DDP in contenders else _ALONE
    wanted, problems = contenders[rival].gradients(), []
    for name in (_SYNC, _CLASS):
        got = contenders[name].gradients()
        error = max(map(error_of, got, wanted)) if len(got) == len(wanted) else float("inf")
        if (worst := max(gather(error))) > _TOLERANCE:
            problems.append(
                f"{name}: a gradient differs from that of {rival} by {worst:.1e} of it."
            )
    return problems


def _take_turns(contenders: dict[str, _Contender], seconds: float) -> dict[str, list[float]]:
    """Times the contenders in rotating order, so that a change in load falls on all alike."""
    names, end = list(contenders), time.monotonic() + seconds
    samples: dict[str, list[float]] = {name: [] for name in names}
    while len(samples[_SYNC]) < _LEAST_ROUNDS or all(gather(time.monotonic() < end)):
        for name in names:
            samples[name].append(contenders[name].time_a_turn())
        names.append(names.pop(0))
    return samples


if __name__ == "__main__":
    sys.exit(main())
