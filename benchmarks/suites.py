"""The measurements. Each runs on every rank, and returns rows of contenders' results."""

import copy
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import lazyreduce

from . import contenders
from .caches import measure as measure_caches
from .timing import progress, time_in_turns
from .workloads import WORKLOADS, Task

Rows = dict[str, dict[str, dict[str, float]]]
MIB = 2**20


def _build(name: str, device: torch.device) -> Task:
    progress(f"  {name}")
    torch.manual_seed(0)
    task = WORKLOADS[name].build().to(device)
    task.inputs = task.inputs.to(device)
    return task


def _twin(task: Task) -> Task:
    """Shares the weights' memory, which these steps only read."""
    shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in task.parameters()}
    return copy.deepcopy(task, shared)


def _check_gradients(models: dict[str, Task], steps: dict[str, Any], step: int) -> None:
    """A contender that is fast because it is wrong must not get into the table."""

    def sample(name: str) -> Tensor:
        torch.manual_seed(step)
        steps[name](step)
        grads = [(p, p.grad) for p in models[name].parameters() if p.requires_grad]
        grads = [(p, g.to_local() if hasattr(g, "to_local") else g) for p, g in grads]
        return torch.stack(
            [p.new_zeros(()) if g is None else g.to_dense().norm() for p, g in grads]
        )

    wanted = sample(next(name for name in steps if name.startswith("lazyreduce")))
    for name in [name for name in steps if not name.startswith("no sync")]:
        error = (sample(name) - wanted).norm() / wanted.norm()
        if not error < (1e-2 if "bf16" in name else 1e-4):
            raise RuntimeError(f"{name} and lazyreduce differ in their gradients, by {error:.1e}")


def _repeated(step: contenders.Step, times: int, number: int) -> None:
    for _ in range(times):
        step(number)


def reducers(
    workloads: list[str], device: torch.device, seconds: float, skip: str = "^$", in_a_row: int = 1
) -> Rows:
    rows = {}
    for name in workloads:
        task, makers = _build(name, device), contenders.reducers(WORKLOADS[name], device)
        makers = {label: make for label, make in makers.items() if not re.search(skip, label)}
        models = {label: _twin(task) for label in makers}
        steps = {label: make(models[label]) for label, make in makers.items()}
        turns = {label: partial(_repeated, step, in_a_row) for label, step in steps.items()}
        rows[name] = time_in_turns(turns, device, seconds)
        _check_gradients(models, steps, step=0)
    return rows


def loop(workloads: list[str], device: torch.device, seconds: float) -> Rows:
    """Twenty steps in each turn, so that a short step finds the caches as in a training loop."""
    return reducers(workloads, device, seconds, "per tensor|bf16", in_a_row=20)


def hosts(workloads: list[str], device: torch.device, seconds: float) -> Rows:
    """Here the default is the collectives, and a round is slow, so there are fewer contenders."""
    return reducers(
        workloads, device, seconds, "^(collective|per tensor|flat|no sync:|lazyreduce:)"
    )


def host(_: list[str], device: torch.device, seconds: float) -> Rows:
    """The processor time of the thread that runs a step of 1,000 tensors, without its waits.

    On a GPU, where the kernels of so small a model take no time, this is what limits the step.
    """
    task, makers = _build("tiny", device), contenders.on_the_host(WORKLOADS["tiny"])
    steps = {label: make(_twin(task)) for label, make in makers.items()}
    # On a GPU, backward runs in another thread, and the step does not wait for the transfers.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    return {"tiny": time_in_turns(steps, device, seconds, host_clock=clock)}


def mesh(workloads: list[str], device: torch.device, seconds: float) -> Rows:
    if dist.get_world_size() % 2:
        raise SystemExit("The mesh suite needs an even number of ranks.")
    rows, makers = {}, contenders.on_a_mesh(device)
    for name in workloads:
        task = _build(name, device)
        models = {label: copy.deepcopy(task) for label in makers}
        steps = {label: make(models[label]) for label, make in makers.items()}
        rows[name] = time_in_turns(steps, device, seconds)
        _check_gradients(models, steps, step=0)
    return rows


def optimizers(workloads: list[str], device: torch.device, seconds: float) -> Rows:
    rows = {}
    for name in workloads:
        for fused in (False, True):
            task, makers = _build(name, device), contenders.optimizers(WORKLOADS[name], fused)
            steps: Any = {label: make(copy.deepcopy(task)) for label, make in makers.items()}
            row = rows[name + " fused" * fused] = time_in_turns(steps, device, seconds)
            for label, step in steps.items():
                optimizer = step.finish.__self__
                states = getattr(optimizer, "optim", optimizer).state.values()
                nbytes = sum(value.nbytes for state in states for value in state.values())
                row[label]["state_mib"] = _most(nbytes / MIB, device)
    return rows


def watch(workloads: list[str], device: torch.device, seconds: float) -> Rows:
    """Six steps with SGD, with and without the drift watch, whose work repeats every six."""
    rows = {}
    for name in workloads:
        task = _build(name, device)
        optimizer = torch.optim.SGD(task.parameters(), 1e-6)

        def six_steps(number: int, verify: bool, task: Task, optimizer: Any) -> None:
            for _ in range(6):
                optimizer.zero_grad()
                task(number).backward()
                lazyreduce.sync(task, verify=verify)
                optimizer.step()

        steps = {
            label: partial(six_steps, verify=verify, task=task, optimizer=optimizer)
            for label, verify in (("watched", True), ("unwatched", False))
        }
        rows[name] = time_in_turns(steps, device, seconds)
    return rows


def caches(_: list[str], device: torch.device, seconds: float) -> Rows:
    return measure_caches(device, seconds)


def _most(value: float, device: torch.device) -> float:
    tensor = torch.tensor(value, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def _with_gradients(sizes: list[int], device: torch.device) -> nn.ParameterList:
    """The weights are never written, so on Linux only the gradients take up memory."""
    model = nn.ParameterList(torch.empty(size, device=device) for size in sizes)
    for parameter in model:
        if parameter.nbytes < MIB or device.type != "cpu":
            parameter.data.zero_()  # Small blocks may be recycled ones.
        parameter.grad = torch.ones_like(parameter)
    return model


def growth(_: list[str], device: torch.device, seconds: float) -> Rows:
    """The time of sync alone, as the model grows in bytes or in tensors."""
    rows = {}
    for count, size, share in (
        (1000, 4096, 1.0),
        (1000, 40960, 1.0),
        (10000, 4096, 1.0),
        (10000, 4096, 0.1),
    ):
        label = f"{count:,} x {size:,}" + (f", a changing {share:.0%}" if share < 1 else "")
        progress(f"  {label}")
        model = _with_gradients([size] * count, device)
        entries = [(parameter, parameter.grad) for parameter in model]

        def step(number: int, options: Any, model: Any, entries: Any, share: float) -> None:
            if share < 1:
                used = random.Random(number * 4096 + dist.get_rank())
                for parameter, grad in entries:
                    parameter.grad = grad if used.random() < share else None
            lazyreduce.sync(model, **options)

        steps = {
            name: partial(step, options=options, model=model, entries=entries, share=share)
            for name, options in (("lazyreduce", {}), ("collective", contenders.as_between_hosts()))
        }
        rows[label] = time_in_turns(steps, device, seconds / 8)
    return rows


def _watch_peak(device: torch.device) -> Callable[[], float]:
    """Returns a function that gives the rise of peak memory since now, in MiB."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: (torch.cuda.max_memory_allocated(device) - allocated) / MIB

    def read(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    Path("/proc/self/clear_refs").write_text("5")
    resident = read("VmRSS")
    return lambda: read("VmHWM") - resident


class _Sum(nn.Module):
    def __init__(self, parameters: nn.ParameterList) -> None:
        super().__init__()
        self.parts = parameters

    def forward(self) -> Tensor:
        return sum(part[0] for part in self.parts)


def memory(cases: list[str], device: torch.device, seconds: float) -> Rows:
    """Peak memory beyond the gradients. Give each case, as `512/collective`, its own process."""
    rows: Rows = {}
    for case in cases:
        progress(f"  {case}")
        total, name = case.split("/")
        # Seven eighths in tensors of 32 MiB, and the rest in ones of 64 KiB.
        model = _with_gradients(
            [2**23] * (int(total) * 7 // 256) + [2**14] * 2 * int(total), device
        )
        lazyreduce.sync([])  # Loads what any optimizer would have loaded.
        if name in ("DDP", "overlap"):
            for parameter in model:
                parameter.data.zero_()
        rise = _watch_peak(device)
        if name == "DDP":
            wrapped = nn.parallel.DistributedDataParallel(_Sum(model), gradient_as_bucket_view=True)
        if name == "overlap":
            wrapped = lazyreduce.DistributedDataParallel(
                _Sum(model), overlap=True, transport="collective"
            )
        for _ in range(5):  # Overlap sends early from the third on.
            if name in ("DDP", "overlap"):
                model.zero_grad()
                wrapped().backward()
            else:
                options = {"collective": {"transport": "collective"}, "lazyreduce": {}}
                lazyreduce.sync(model, **options.get(name, {"comm_dtype": torch.bfloat16}))
        rows.setdefault(f"{total} MiB", {})[name] = {"mib": _most(rise(), device)}
    return rows
