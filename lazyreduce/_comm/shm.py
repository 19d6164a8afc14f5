"""The transport through shared memory, for CPU tensors when all ranks share a Linux host.

The memory is an anonymous file, passed over abstract Unix sockets, so neither has a name in any
file system to leave behind. The sockets also carry the signals: unlike a flag in the memory, a
system call orders memory on every processor, and fails when the peer has died.
"""

import contextlib
import ctypes
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._errors import name_ranks
from .background import TICK_SECONDS
from .communicator import FINISHED, Route, Work
from .group import Group

_LARGEST_SLOT = 1 << 20
_TOTAL_BYTES = 32 << 20
_SPIN_SECONDS = 300e-6
_SETUP_SECONDS = 10.0


class SharedMemoryUnavailable(Exception):
    """Some rank cannot share memory with the first. Every rank raises this."""


def _slot_bytes(size: int) -> int:
    share = _TOTAL_BYTES // (2 * (size + 1))
    return max(mmap.PAGESIZE, min(_LARGEST_SLOT, share - share % mmap.PAGESIZE))


def _anonymous_file() -> int:
    # conda's builds of Python lack os.memfd_create.
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"lazyreduce", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _signal_arrives(peer: socket.socket) -> bool:
    """Waits one tick for the peer's signal, and consumes it."""
    # Spin at first, since waking from sleep takes longer than most waits. Yield while spinning, in
    # case there are more ranks than cores.
    deadline = time.perf_counter() + _SPIN_SECONDS
    readable = select.poll()
    readable.register(peer, select.POLLIN)
    while not readable.poll(0):
        if time.perf_counter() > deadline:
            if not readable.poll(1000 * TICK_SECONDS):
                return False
            break
        os.sched_yield()
    if not peer.recv(1):
        raise ConnectionError("a rank closed its shared-memory connection")
    return True


class SharedMemoryTransport:
    """Moves tensors through memory that all ranks have mapped. All ranks must create it together.

    The memory has two halves, each with a slot for every rank and one for the sum. Transfers use
    the halves in turn. So a rank may write to one half as soon as it has passed a barrier of the
    other half's transfer: all ranks have then finished reading the first.
    """

    def __init__(self, group: Group) -> None:
        assert group.link is not None
        self._watchdog, self._rank, self._size = group.link.watchdog, group.rank, group.size
        # The first rank has a socket to each other rank, and each of those has one to the first.
        self._peers: list[socket.socket] = []
        self._turn = 0  # The half that is in use.
        self._slots: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        slot_bytes = _slot_bytes(self._size)
        try:
            memory = self._share(group, 2 * (self._size + 1) * slot_bytes)
        except BaseException:
            self.close()
            raise
        self._memory = torch.frombuffer(memory, dtype=torch.uint8).view(2, -1, slot_bytes)
        whole = memoryview(memory)
        slots = [whole[start : start + slot_bytes] for start in range(0, len(whole), slot_bytes)]
        self._raw_slots = slots[: self._size], slots[self._size + 1 : -1]

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    def swap(self, message: bytes) -> list[memoryview] | None:
        """Returns every rank's message, padded to a slot; or None if any rank's is too long."""
        self._turn ^= 1
        slots = self._raw_slots[self._turn]
        mine = slots[self._rank]
        mine[0] = fits = len(message) < len(mine)
        if fits:
            mine[1 : 1 + len(message)] = message
        self._barrier()
        return [slot[1:] for slot in slots] if all(slot[0] for slot in slots) else None

    def start(self, flat: Tensor, route: Route, scale: float) -> Work:
        """See `Transport.start`. The transfer has finished when this returns."""
        if flat.dtype not in self._slots:
            self._slots[flat.dtype] = [half.unbind() for half in self._memory.view(flat.dtype)]
        halves = self._slots[flat.dtype]
        length = halves[0][0].numel()
        for chunk in flat.split(length) if flat.numel() > length else (flat,):
            self._turn ^= 1
            slots = halves[self._turn]
            if chunk.numel() < length:
                slots = tuple(slot[: chunk.numel()] for slot in slots)
            self._move(chunk, slots, route, scale)
        return FINISHED

    def _move(self, chunk: Tensor, slots: tuple[Tensor, ...], route: Route, scale: float) -> None:
        rank, size = self._rank, self._size
        if route.starts_at(rank):
            if scale == 1:
                slots[rank].copy_(chunk)
            else:
                torch.mul(chunk, scale, out=slots[rank])
        self._barrier()
        if route.source is not None:
            result = slots[route.source]
        else:
            # Each rank sums one part of the chunk, so its work does not grow with the ranks.
            result = slots[size]
            start, stop = (chunk.numel() * edge // size for edge in (rank, rank + 1))
            parts = self._memory[self._turn, :size].view(chunk.dtype)[:, start:stop]
            torch.sum(parts, 0, dtype=chunk.dtype, out=result[start:stop])
            self._barrier()
        if route.ends_at(rank) and (route.source != rank or scale != 1):
            chunk.copy_(result)

    def _barrier(self) -> None:
        # The first rank hears from all others, and then releases them. It can release the last one
        # before hearing from it, so two ranks simply swap signals.
        *others, last = self._peers
        for peer in others:
            self._watchdog.wait(partial(_signal_arrives, peer))
        self._signal(last)
        self._watchdog.wait(partial(_signal_arrives, last))
        for peer in others:
            self._signal(peer)

    def _signal(self, peer: socket.socket) -> None:
        try:
            peer.send(b"\0", socket.MSG_NOSIGNAL)
        except OSError as error:
            self._watchdog.blame(error)

    def _share(self, group: Group, nbytes: int) -> mmap.mmap:
        """The first rank creates the memory and hands it to the others. Returns the mapping."""
        first = self._rank == 0

        def on_all_ranks(step: Callable[[], None]) -> None:
            reason = None
            try:
                step()
            except (OSError, AttributeError) as error:  # Other systems lack these calls.
                reason = f"{type(error).__name__}: {error}"
            if failed := group.failures(reason):
                raise SharedMemoryUnavailable(
                    f"{next(iter(failed.values()))} on {name_ranks(failed)}"
                )

        address = f"\0lazyreduce-{group.shared_token()}"

        with contextlib.ExitStack() as cleanup:
            endpoint: socket.socket
            descriptor: int
            memory: mmap.mmap

            def create() -> None:
                nonlocal endpoint, descriptor
                endpoint = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                endpoint.settimeout(_SETUP_SECONDS)
                if first:
                    descriptor = _anonymous_file()
                    cleanup.callback(os.close, descriptor)
                    os.fchmod(descriptor, 0o600)
                    os.posix_fallocate(descriptor, 0, nbytes)  # Fail now, not by SIGBUS later.
                    endpoint.bind(address)
                    endpoint.listen(self._size)

            def connect() -> None:
                if not first:
                    endpoint.connect(address)  # Refused on another host.
                    if not _is_same_user(endpoint):
                        raise PermissionError("the ranks belong to different users")
                    self._peers.append(endpoint.dup())

            def hand_out() -> None:
                while first and len(self._peers) < self._size - 1:
                    peer, _ = endpoint.accept()
                    if _is_same_user(peer):
                        self._peers.append(peer)
                        socket.send_fds(peer, [b"\0"], [descriptor])
                    else:
                        peer.close()

            def attach() -> None:
                nonlocal descriptor, memory
                if not first:
                    received = socket.recv_fds(endpoint, 1, 1)[1]
                    if not received:
                        raise OSError("out of file descriptors")
                    descriptor = received[0]
                    cleanup.callback(os.close, descriptor)
                memory = mmap.mmap(descriptor, nbytes)

            for step in (create, connect, hand_out, attach):
                on_all_ranks(step)
            for peer in self._peers:
                peer.settimeout(None)
            return memory
