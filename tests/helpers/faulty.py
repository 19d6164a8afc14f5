"""What the fault tests do on their ranks, and the faults themselves."""

import contextlib
import fcntl
import functools
import logging
import os
import pickle
import signal
import socket
import stat
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from ranks import DEADLINE, Ranks

import lazyreduce
from lazyreduce._comm import gloo
from lazyreduce._comm.communicator import Communicator
from lazyreduce._comm.shm import SharedMemoryTransport
from lazyreduce._comm.transports import TreeTransport
from lazyreduce._launch import devices
from lazyreduce._reducer.state import all_states

# With a GPU in sight, `init` would pick NCCL.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "CUDA_VISIBLE_DEVICES": "",
}
TRANSPORTS = ["collective", "shm"] if sys.platform == "linux" else ["collective"]
# Long enough for the healthy ranks of a loaded machine to arrive.
TIMEOUT = 2


def new_ranks(size, **env):
    ranks = Ranks(size, env={**LOOPBACK, **env})
    ranks.run(dist.barrier)
    return ranks


@contextlib.contextmanager
def launch_environment(size):
    """Holds the port, so that no other test takes it before the store does."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = str(holder.getsockname()[1])
        yield {**LOOPBACK, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(size)}


@contextlib.contextmanager
def launched_ranks(size, **env):
    """Ranks that have yet to join. The first will host the store."""
    with launch_environment(size) as launch, Ranks(size, None, {**launch, **env}) as ranks:
        for rank in range(size):
            on(ranks, [rank], set_environment, RANK=str(rank))
        yield ranks


@contextlib.contextmanager
def launchers_store(size):
    """As under torchrun, the store and its keys outlive the group."""
    with launched_ranks(size, TORCHELASTIC_USE_AGENT_STORE="True") as ranks:
        port = int(on(ranks, [0], os.getenv, "MASTER_PORT")[0])
        store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        yield ranks
        del store


def on(ranks, only, function, *args, **kwargs):
    ranks.start(function, *args, only=only, **kwargs)
    return ranks.results(only)


def set_environment(**variables):
    os.environ.update(variables)


def set_fan_out(members):
    """Makes a tree of the private channel on a few ranks. It must precede the first call."""
    gloo.FAN_OUT = members


def join(how="lazyreduce"):
    lazyreduce.init() if how == "lazyreduce" else dist.init_process_group("gloo")


def show(uuids, device_type="cuda", name="H100", patch=setattr):
    """Makes lazyreduce see these GPUs. Returns the indices that it goes on to select."""
    selected = []
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device(device_type),
        device_count=lambda: len(uuids),
        current_device_index=lambda: selected[-1] if selected else 0,
        set_device_index=selected.append,
    )
    module = SimpleNamespace(
        get_device_properties=lambda index: SimpleNamespace(uuid=uuids[index], name=name)
    )
    fake = SimpleNamespace(
        accelerator=accelerator, device=torch.device, get_device_module=lambda _: module
    )
    patch(devices, "torch", fake)
    return selected


def strike(ranks, victim, fault):
    """Kills or stops a rank, and returns once that has taken effect."""
    process = ranks.processes[victim]
    if fault == "killed":
        process.kill()
        process.join()
        return
    # A rank that stopped with the lock on the store's file would silence the store for all.
    with open(os.path.join(ranks._folder.name, "store"), "a") as store:
        fcntl.flock(store, fcntl.LOCK_EX)
        os.kill(process.pid, signal.SIGSTOP)
        eventually(lambda: _has_stopped(process.pid))


def _has_stopped(pid):
    """Whether all threads of a process have stopped. Without Linux's /proc it is always true."""
    try:
        stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    except OSError:  # A thread has ended meanwhile.
        return False
    return all(text.rpartition(") ")[2].startswith("T") for text in stats)


def strike_self(fault):
    """Kills or stops this rank. Unlike with `os.kill`, the calling thread gets no further."""
    if fault == "stopped":
        # A heartbeat that stopped in the middle of a post would keep the store's file locked.
        for state in all_states():
            if state.group.link:
                state.group.link.watchdog.heartbeat.stop()
    signal.raise_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)


def timeout_for(fault):
    """A death must be noticed without one."""
    return TIMEOUT if fault == "stopped" else None


@functools.cache
def model():
    """Too large to travel inline."""
    torch.manual_seed(0)
    return torch.nn.Linear(512, 512)


def fill_gradients():
    for parameter in model().parameters():
        parameter.grad = torch.full_like(parameter, dist.get_rank())


def step(**options):
    """A sync of several transfers, with its result checked."""
    fill_gradients()
    lazyreduce.sync(model(), bucket_mb=0.125, **options)
    members = dist.get_process_group_ranks(options.get("group") or dist.group.WORLD)
    for parameter in model().parameters():
        mean = torch.full_like(parameter, sum(members) / len(members))
        torch.testing.assert_close(parameter.grad, mean)


def overlapped_step(**options):
    """Like `step`. From the third on, its transfers run beside backward."""
    model().zero_grad()
    with lazyreduce.overlap(model(), bucket_mb=0.125, transport="collective", **options):
        sum(dist.get_rank() * parameter.sum() for parameter in model().parameters()).backward()
    mean = (dist.get_world_size() - 1) / 2
    torch.testing.assert_close(model().weight.grad, torch.full_like(model().weight, mean))


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was raised")


def peer_error(function=step, **options):
    """The message, once the weights have proved intact and the group unusable."""
    before = [parameter.detach().clone() for parameter in model().parameters()]
    message = raised(function, **options)
    assert message.startswith("PeerError"), message
    assert all(map(torch.equal, before, model().parameters()))
    assert raised(function, **options).startswith("PeerError: an earlier call")
    return message


def lost_ranks(function=step, **options):
    """The message and `ranks` of the PeerError, which a later call and a pickle must repeat."""
    errors = []
    for _ in range(2):
        try:
            function(**options)
        except lazyreduce.PeerError as error:
            errors += [error, pickle.loads(pickle.dumps(error))]
    first, copy, later, _ = errors
    assert first.ranks == copy.ranks == later.ranks
    assert str(first) == str(copy) and str(first) in str(later)
    return str(first), first.ranks


def sockets():
    """The local address of each of this process's TCP connections, by descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.family != socket.AF_UNIX and connection.getpeername():
                        found[descriptor] = connection.getsockname()[0]
    return found


def fail_in_transfer(fault, after=2):
    """Arms this rank. `fault` is "killed", "stopped" or an exception."""
    started = 0

    def arm(transport):
        start = transport.start

        def start_or_fail(*args):
            nonlocal started
            started += 1
            if started == after + 1:
                if isinstance(fault, BaseException):
                    raise fault
                strike_self(fault)
            return start(*args)

        transport.start = start_or_fail

    arm(Communicator)
    arm(SharedMemoryTransport)
    arm(TreeTransport)


@functools.cache
def logged():
    """The messages logged since the first call."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("lazyreduce").addHandler(handler)
    return messages


def eventually(condition):
    end = time.monotonic() + DEADLINE / 2
    while not condition():
        assert time.monotonic() < end, "it never came true"
        time.sleep(0.02)
