"""A rank killed at a random moment gives PeerError on all the others, and never a hang."""

import os
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch.distributed as dist
from faulty import TRANSPORTS, join, launched_ranks, overlapped_step, peer_error, step, strike

from . import progress, require

_AT_ONCE = 4


class Trial(NamedTuple):
    size: int
    victim: int  # Rank 0 hosts the store.
    transport: str  # Or "overlap".
    warm: bool  # Otherwise the kill may fall in the first call, while the ranks connect.
    delay: float


def run(kills: int, seed: int) -> str:
    generator = random.Random(seed)
    trials = [_draw(generator) for _ in range(kills)]
    seconds = []
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        for done, noticed in enumerate(pool.map(_kill, trials), 1):
            seconds.append(noticed)
            if done % 20 == 0 or done == kills:
                progress(f"{done} of {kills} kills")
    finally:
        pool.shutdown(cancel_futures=True)
    median, worst = statistics.median(seconds), max(seconds)
    return f"{kills} kills; all raised after {median:.1f} s (median), {worst:.1f} s (most)"


def _draw(generator: random.Random) -> Trial:
    size = generator.randint(2, 4)
    victim, transport = generator.randrange(size), generator.choice([*TRANSPORTS, "overlap"])
    return Trial(size, victim, transport, generator.random() < 0.7, generator.uniform(0, 0.15))


def _silence() -> None:
    """torch prints a stack trace when the store dies. A failure comes back through the pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _step_forever(transport: str) -> None:
    while True:
        overlapped_step() if transport == "overlap" else step(transport=transport)


def _kill(trial: Trial) -> float:
    """Returns how long the last survivor took to raise."""
    try:
        with launched_ranks(trial.size) as ranks:
            ranks.run(_silence)
            ranks.run(join, "torch")
            ranks.run(step if trial.warm else dist.barrier)
            ranks.start(peer_error, _step_forever, transport=trial.transport)
            time.sleep(trial.delay)
            killed = time.monotonic()
            strike(ranks, trial.victim, "killed")
            messages = ranks.results(set(range(trial.size)) - {trial.victim})
            seconds = time.monotonic() - killed
        for message in messages:
            named = re.search(rf"lost the connection to ranks? {trial.victim}\b", message)
            require(named, f"the victim is not named: {message!r}")
    except AssertionError as error:
        raise AssertionError(f"{error}\nin {trial}") from None
    return seconds
