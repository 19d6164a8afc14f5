"""What the shared-memory transport needs of the host, and what it leaves there."""

import errno
import hashlib
import mmap
import os
import re
import socket
import stat
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faulty import fail_in_transfer, new_ranks, on, peer_error, raised, step
from together import together

import lazyreduce
from lazyreduce._comm import shm
from lazyreduce._comm.channel import to_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def mappings():
    """The size and inode of each piece of our shared memory in this process."""
    pattern = r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) +/memfd:lazyreduce"
    found = re.findall(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE)
    return [(int(end, 16) - int(start, 16), inode) for start, end, inode in found]


def sum_of_noise(cores):
    os.sched_setaffinity(0, cores)
    size, parameter = dist.get_world_size(), torch.nn.Parameter(torch.zeros(700_001))
    noise = torch.randn(size, len(parameter))
    for _ in range(3):
        parameter.grad = noise[dist.get_rank()].clone()
        lazyreduce.sync(parameter, transport="shm")
        torch.testing.assert_close(parameter.grad, noise.mean(0))
    return hashlib.sha256(to_bytes(parameter.grad)).digest()


@together
def test_more_ranks_than_cores_get_equal_bits():
    with new_ranks(7) as ranks:
        assert len(set(ranks.run(sum_of_noise, sorted(os.sched_getaffinity(0))[:2]))) == 1
        ((size, _),), *others = ranks.run(mappings)
        assert size == 2 * (7 + 1) * shm._slot_bytes(7)
        assert all(len(other) == 1 for other in others)


def test_the_memory_fits_a_containers_64_mib_with_any_number_of_ranks():
    assert max(2 * (size + 1) * shm._slot_bytes(size) for size in range(2, 2048)) < 64 << 20


def modes():
    step(transport="shm")
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    ours = [path for path in links if "memfd:lazyreduce" in os.readlink(path)]
    return {stat.S_IMODE(path.stat().st_mode) for path in ours}


@together
def test_only_its_user_can_read_the_memory():
    with new_ranks(2) as ranks:
        assert ranks.run(modes) == [{0o600}] * 2


def names_that_outlive_a_process():
    """Of what this rank has mapped to share, or listens on, all that has a place in a folder."""
    shared = re.findall(r"^\S+ rw-s .* (/.*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    sockets = re.findall(r" (\S*lazyreduce\S*)$", Path("/proc/net/unix").read_text(), re.MULTILINE)
    assert shared and sockets
    return [name for name in shared + sockets if os.path.exists(name)]


@together
def test_kill_9_leaves_nothing_behind():
    before = set(os.listdir("/dev/shm"))
    with new_ranks(3) as ranks:
        ranks.run(step, transport="shm")
        assert ranks.run(names_that_outlive_a_process) == [[]] * 3
        ranks.run(fail_in_transfer, "killed")
        ranks.start(step, transport="shm")
        ranks.processes[0].join(60)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "lazyreduce" in name]


def step_without_memfd_create():
    vars(os).pop("memfd_create", None)
    step(transport="shm")


@together
def test_it_works_where_python_lacks_memfd_create_as_condas_does():
    with new_ranks(2) as ranks:
        ranks.run(step_without_memfd_create)


def refuse(what):
    def fail(*_):
        raise OSError(errno.ENOSPC, "no room here")

    if what == "SO_PEERCRED":
        del socket.SO_PEERCRED
    else:
        owner = {"posix_fallocate": os, "connect": socket.socket, "mmap": mmap}[what]
        setattr(owner, what, fail)


@pytest.mark.parametrize(
    ("rank", "what"), [(1, "SO_PEERCRED"), (0, "posix_fallocate"), (2, "connect"), (1, "mmap")]
)
@together
def test_all_ranks_fall_back_if_one_cannot_share(rank, what):
    with new_ranks(3) as ranks:
        on(ranks, [rank], refuse, what)
        ranks.run(step)
        (message,) = set(ranks.run(raised, step, transport="shm"))
        assert message.startswith("RuntimeError: transport='shm' needs")
        assert f"on rank {rank}." in message
        ranks.run(step)
        assert ranks.run(mappings) == [[]] * 3


def die_in(what):
    setattr(socket, what, lambda *_: os._exit(1))


@pytest.mark.parametrize(("victim", "what"), [(0, "send_fds"), (1, "recv_fds")])
@together
def test_a_rank_that_dies_while_the_memory_is_handed_out_is_named(victim, what):
    with new_ranks(3) as ranks:
        on(ranks, [victim], die_in, what)
        ranks.start(peer_error)
        for message in ranks.results({0, 1, 2} - {victim}):
            assert f"lost the connection to rank {victim}," in message
