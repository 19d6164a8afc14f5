"""Real ranks for tests. They start once and serve many tests; a hang is a failure, not a wait."""

import contextlib
import functools
import gc
import importlib
import itertools
import logging
import multiprocessing
import os
import pickle
import re
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import simulated
import strict_backend
import torch
import torch.distributed as dist

# Forking from a server that has imported torch starts a rank in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "hypothesis", "lazyreduce"])
# CUDA does not survive a fork, and some builds of torch start it on import.
_cuda_context = multiprocessing.get_context("spawn")

DEADLINE = 60

FINDING = "lazyreduce has found a likely mistake"
# These tests train as a framework's users do, so a finding of the summary's is a false alarm there.
_FRAMEWORK_TESTS = re.compile(r"tests/(integrations/|libraries/|\w+/test_\w*frameworks\.py)")


class RankFailed(AssertionError):
    pass


class Ranks:
    """Processes in one group. `backend=None` leaves joining one to the test.

    "strict" is the stand-in for NCCL on CPU tensors, and "simulated" on the simulated accelerator.
    With "nccl" the ranks take the GPUs in turn, and share them if there are too few.
    """

    def __init__(self, size, backend="gloo", env=None):
        if backend == "simulated" and not simulated.AVAILABLE:
            pytest.skip("this torch cannot have a device that is written in Python")
        self.size = size
        self._folder = tempfile.TemporaryDirectory()
        self.processes, self._pipes = [], []
        context = _cuda_context if backend == "nccl" else _context
        # On a GPU the first test also waits for imports and NCCL, and another for the compiler.
        self._deadline = 2 * DEADLINE if backend == "nccl" else DEADLINE
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, backend, env or {}, self._folder.name, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        self.alive = True

    def run(self, function, *args, deadline=None, **kwargs):
        """Calls `function` on every rank, and returns the results in rank order."""
        self.start(function, *args, **kwargs)
        return self.results(deadline=deadline)

    def start(self, function, *args, only=None, **kwargs):
        for rank in range(self.size) if only is None else only:
            self._pipes[rank].send_bytes(pickle.dumps((function, args, kwargs)))

    def results(self, only=None, deadline=None):
        """Any failure ends the ranks, since the others may be waiting for the one that failed."""
        wanted = list(range(self.size) if only is None else only)
        pending = {self._pipes[rank]: rank for rank in wanted}
        results, end = {}, time.monotonic() + (deadline or self._deadline)
        try:
            while pending:
                ready = wait(list(pending), max(0, end - time.monotonic()))
                if not ready:
                    raise RankFailed(f"ranks {sorted(pending.values())} hang")
                for pipe in ready:
                    rank = pending.pop(pipe)
                    try:
                        passed, results[rank] = pickle.loads(pipe.recv_bytes())
                    except EOFError:
                        raise RankFailed(f"rank {rank} died") from None
                    if not passed:
                        raise RankFailed(f"on rank {rank}:\n{results[rank]}")
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in wanted]

    def close(self):
        self.alive = False
        for process in self.processes:
            if process.is_alive():  # The fork server reaps it, so its id may be another's by now.
                process.kill()
        for process, pipe in zip(self.processes, self._pipes):
            process.join()
            pipe.close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def gpu_environment(rank, size, gpus):
    """The variables of a rank that runs NCCL on this host, over the loopback interface."""
    env = {"LOCAL_RANK": str(rank % gpus), "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    env["NVIDIA_TF32_OVERRIDE"] = "0"  # The tests compare float32 results with the CPU's.
    env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A killed rank would leave its workers behind.
    env |= {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    if size > gpus:
        # NCCL refuses two ranks on one GPU only within a host, so each rank poses as a host.
        env |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}
        env |= {f"NCCL_{feature}_ENABLE": "0" for feature in ("NVLS", "MNNVL", "CUMEM_HOST")}
    return env


def _make_summary_ignore_real_time():
    """Gives the summary a clock that moves by a microsecond at each reading, and not otherwise.

    On a busy machine one rank may really be slow. The summary would log that as a finding, and
    would add its times to the messages of other syncs than in the last run.
    """
    clock = itertools.count(0, 2**-20).__next__
    importlib.import_module("lazyreduce._reducer.summary").perf_counter = clock


def _serve(rank, size, backend, env, folder, pipe):
    gc.freeze()  # Collections, and lazyreduce's searches for objects, then skip what was imported.
    os.environ.update(env)
    torch.set_num_threads(1)
    # A GPU machine's libraries are not ours to choose, so what they deprecate is no error.
    modules = "lazyreduce" if backend == "nccl" else ""
    warnings.filterwarnings("error", category=DeprecationWarning, module=modules)
    warnings.filterwarnings("error", category=FutureWarning, module=modules)
    warnings.simplefilter("error", importlib.import_module("lazyreduce").DriftWarning)
    warnings.filterwarnings("default", module=r"torch\.(jit|_dynamo|_inductor|fx|utils)\b")
    warnings.filterwarnings("default", "`torch.jit.script` is deprecated")  # torch calls it itself.
    if backend != "nccl":
        _make_summary_ignore_real_time()
    if backend == "strict":
        strict_backend.register()
    if backend == "simulated":
        simulated.install()
        strict_backend.register(simulated.NAME)
        backend = "strict"
    if backend == "nccl":
        os.environ.update(gpu_environment(rank, size, torch.cuda.device_count()))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if backend is not None:
        store = dist.FileStore(os.path.join(folder, "store"), size)
        timeout = timedelta(seconds=2 * DEADLINE)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(job)
            torch.manual_seed(0)
            reply = pickle.dumps((True, function(*args, **kwargs)))
            simulated.raise_if_raced()
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


_shared = {}


def shared_ranks(size, backend="gloo", **env):
    """For tests that leave the group usable."""
    key = (size, backend, *sorted(env.items()))
    if key not in _shared or not _shared[key].alive:
        _shared[key] = Ranks(size, backend, env)
    return _shared[key]


def close_shared_ranks():
    while _shared:
        _shared.popitem()[1].close()


def on_ranks(size, backend="gloo", **env):
    """Runs the body of a test on every one of the shared ranks."""

    def decorate(test):
        @functools.wraps(test)
        def run(**kwargs):
            shared_ranks(size, backend, **env).run(_call, test.__module__, test.__name__, kwargs)

        return run

    return decorate


def _call(module, name, kwargs):
    tests = importlib.import_module(module)
    with logged_findings() as findings:
        getattr(tests, name).__wrapped__(**kwargs)
    assert not (findings and _FRAMEWORK_TESTS.search(tests.__file__)), findings


@contextlib.contextmanager
def logged_findings():
    """Gives a list of the findings that this process logs inside."""
    findings, logger = [], logging.getLogger("lazyreduce")

    def note(record):
        if record.getMessage().startswith(FINDING):
            findings.append(record.getMessage())
        return True

    logger.addFilter(note)  # A handler would keep logging from printing the other warnings.
    try:
        yield findings
    finally:
        logger.removeFilter(note)


def from_all_ranks(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def inline_and_in_buckets(size):
    """Like `on_ranks`, twice. A small model's gradients travel inline, which a GPU's never do."""

    def decorate(test):
        @functools.wraps(test)
        def run(**kwargs):
            for env in ({}, {"LAZYREDUCE_CHANNEL": "group"}):
                shared_ranks(size, **env).run(_call, test.__module__, test.__name__, kwargs)

        return run

    return decorate
