"""Times contenders in turns, so that a change in the machine's speed meets all alike."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

WARM_UP_ROUNDS = 3
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 1000


def progress(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)


def _slowest(seconds: list[float], device: torch.device) -> list[float]:
    tensor = torch.tensor(seconds, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def time_in_turns(
    steps: Mapping[str, Callable[[int], None]],
    device: torch.device,
    seconds: float,
    prepare: Callable[[str], None] = lambda name: None,
    host_clock: Callable[[], float] | None = None,
) -> dict[str, dict[str, float]]:
    """The median and quartiles, in ms, of each step's time on the slowest rank.

    With a `host_clock`, a step ends when the host has queued it.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}

    def settle() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def run_round(number: int) -> float:
        started = time.perf_counter()
        for name in random.Random(number).sample(list(steps), len(steps)):
            prepare(name)
            dist.barrier()
            settle()
            before = (host_clock or settle)()
            steps[name](number)
            samples[name].append((host_clock or settle)() - before)
        return time.perf_counter() - started

    warm_up = [run_round(number) for number in range(WARM_UP_ROUNDS)]
    rounds = int(seconds / _slowest(warm_up, device)[-1])
    rounds = min(_MOST_ROUNDS, max(_LEAST_ROUNDS, rounds))
    progress(f"    {len(steps)} contenders, {rounds} rounds")
    for number in range(rounds):
        run_round(WARM_UP_ROUNDS + number)

    results = {}
    for name, own in samples.items():
        times = [1000 * value for value in _slowest(own[WARM_UP_ROUNDS:], device)]
        low, median, high = statistics.quantiles(times, n=4)
        mean = statistics.fmean(times)
        results[name] = {"ms": median, "low": low, "high": high, "mean": mean, "rounds": rounds}
    return results
