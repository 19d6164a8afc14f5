"""What NCCL does and Gloo does not, on a stand-in that has the same habits."""

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from unittest import mock

import pytest
import strict_backend
import torch
import torch.distributed as dist
from faulty import (
    TIMEOUT,
    eventually,
    fill_gradients,
    launched_ranks,
    launchers_store,
    logged,
    lost_ranks,
    model,
    on,
    overlapped_step,
    raised,
    set_environment,
    show,
    sockets,
    step,
    strike,
    strike_self,
)
from ranks import DEADLINE
from strict_backend import HazardousGroup
from together import together
from training import with_grad

import lazyreduce
from lazyreduce._comm import failure, handshake, heartbeat, nccl
from lazyreduce._launch import devices

ABORTS_ANY_BACKEND = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch aborts only NCCL")


def init(**options):
    failure._EXIT_GRACE_SECONDS = nccl.EXIT_LINGER_SECONDS = 0.5
    strict_backend.register_hazardous()
    lazyreduce.init("hazardous", **options)


@contextlib.contextmanager
def joined_ranks(size, **env):
    with launched_ranks(size, **env) as ranks:
        ranks.run(init)
        yield ranks


def overlap_until_steady():
    messages = logged()
    for _ in range(3):
        overlapped_step()
    before = [group.sums for group in HazardousGroup.made]
    overlapped_step()
    return [group.sums > sums for group, sums in zip(HazardousGroup.made, before)], messages


@together
def test_overlap_gets_a_second_communicator_of_a_backend_that_takes_options():
    with joined_ranks(2) as ranks:
        assert ranks.run(overlap_until_steady) == [([False, True], [])] * 2


def sync_while_rank_1_aborts():
    """Returns whether the gradient is right. torch's watchdog aborts without telling anyone."""
    global on_gloo
    on_gloo = dist.new_group(backend="gloo")
    step(group=on_gloo)
    if dist.get_rank() == 1:
        dist.group.WORLD.abort()
    fill_gradients()
    lazyreduce.sync(model(), transport="collective")
    return bool((model().weight.grad == 0.5).all())


def error_of_next_step(backend):
    return lost_ranks(group=on_gloo if backend == "gloo" else None)[0]


@pytest.mark.parametrize("next_call_on", ["the same group", "gloo"])
@together
def test_a_transfer_that_ended_without_an_error_earns_no_promise(next_call_on):
    with joined_ranks(2) as ranks:
        assert ranks.run(sync_while_rank_1_aborts) == [False, False]
        strike(ranks, 1, "killed")
        (message,) = on(ranks, [0], error_of_next_step, next_call_on)
        assert "intact" not in message and "the weights may be wrong" in message
        assert "Let this process exit: torch's NCCL watchdog may end it" in message


def fail_when_connecting(operation, fault):
    connect = HazardousGroup.connect

    def connect_or_fail(group, launched):
        if launched == operation:
            strike_self(fault)
        connect(group, launched)

    HazardousGroup.connect = connect_or_fail


def save_sharded():
    optimizer = torch.optim.SGD(model().parameters())
    lazyreduce.wrap_optimizer(optimizer, model(), shard=True).full_state_dict()


def launch_for_the_first_time(operation):
    calls = {
        "all_reduce": lambda: step(group=group, transport="collective"),
        "broadcast": lambda: lazyreduce.DistributedDataParallel(model(), transport="collective"),
        "gather": save_sharded,
    }
    group = dist.new_group()
    return raised(calls[operation])


@pytest.mark.parametrize("operation", ["all_reduce", "broadcast", "gather"])
@together
def test_a_rank_that_dies_while_nccl_connects_is_named(operation):
    with joined_ranks(2) as ranks:
        on(ranks, [1], fail_when_connecting, operation, "killed")
        ranks.start(launch_for_the_first_time, operation)
        assert ranks.results([0])[0].startswith("PeerError: lost the connection to rank 1,")


def agree_over_a_new_group():
    return lost_ranks(group=dist.new_group(), timeout=TIMEOUT)[0]


@together
def test_an_agreement_over_nccl_keeps_its_deadline_while_nccl_connects():
    with joined_ranks(2, LAZYREDUCE_CHANNEL="group") as ranks:
        on(ranks, [1], fail_when_connecting, "all_gather", "stopped")
        ranks.start(agree_over_a_new_group)
        assert ranks.results([0])[0].startswith("timed out after 2 s")


def threads_that_launch_a_steady_step():
    step(transport="collective")
    threads = set()
    HazardousGroup.connect = lambda *_: threads.add(threading.current_thread())
    step(transport="collective")
    return threads == {threading.current_thread()}


@together
def test_a_steady_step_launches_from_its_own_thread():
    with joined_ranks(2) as ranks:
        assert all(ranks.run(threads_that_launch_a_steady_step))


@together
def test_init_connects_nccl_so_that_the_programs_first_collective_need_not():
    with launched_ranks(2) as ranks:
        on(ranks, [1], fail_when_connecting, "all_reduce", "killed")
        ranks.start(raised, init)
        assert ranks.results([0])[0].startswith("PeerError: lost the connection to rank 1,")


def init_with_gpus(visible, connect=None, **options):
    """Returns the GPU that `init` gives, and those that torch would take for a group of its own.

    Up to 2.14 torch guesses by the global rank, at an early barrier; from 2.15 by LOCAL_RANK.
    `connect` is called where NCCL connects if it has a GPU from the start.
    """
    show(visible)
    init_process_group, guesses = dist.init_process_group, set()

    def on_gloo(backend, device_id=None, **options):
        assert backend == "nccl"
        for number in (options["rank"], int(os.environ.get("LOCAL_RANK", options["rank"]))):
            guesses.add(device_id.index if device_id else number % len(visible))
        if connect:
            connect()
        init_process_group("gloo", **options)

    dist.init_process_group, dist.is_backend_available = on_gloo, lambda _: True
    return lazyreduce.init(**options).index, guesses


def start_under_srun(ranks, tasks, *function, **options):
    """A task is its host's name, its local rank and the GPUs that it sees."""
    for rank, (host, local_rank, visible) in enumerate(tasks):
        slurm = {"SLURM_STEP_NUM_TASKS": len(tasks), "SLURM_LOCALID": local_rank}
        on(ranks, [rank], become_task, host, **slurm, SLURM_PROCID=rank)
        ranks.start(*function, visible, only=[rank], **options)


def become_task(host, **variables):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    set_environment(**{name: str(value) for name, value in variables.items()})
    socket.gethostname = lambda: host


@pytest.mark.parametrize(
    "tasks",
    [
        [("x", 0, "ab"), ("y", 0, "cd"), ("x", 1, "ab"), ("y", 1, "cd")],
        [("x", 0, "ab"), ("y", 0, "cd")],
    ],
    ids=["cyclic", "fewer ranks than GPUs"],
)
@together
def test_torch_uses_the_gpu_that_init_returns(tasks):
    with launched_ranks(len(tasks)) as ranks:
        start_under_srun(ranks, tasks, init_with_gpus)
        assert ranks.results() == [(local, {local}) for _, local, _ in tasks]


def refuse_to_connect(*_):
    raise dist.DistBackendError("Cuda failure 101 'invalid device ordinal'")


def never_connect():
    threading.Event().wait()


@together
def test_init_keeps_its_deadline_where_nccl_connects_as_the_group_is_made():
    with launched_ranks(1) as ranks:
        (message,) = ranks.run(raised, init_with_gpus, "a", never_connect, timeout=1)
        assert message.startswith("PeerError: timed out after 1 s of waiting for nccl to connect")


def init_and_fail_in_the_first_launch(visible):
    """The ranks see GPUs, but compute on the CPU."""
    show(visible)
    strict_backend.register_hazardous()
    dist.Backend.backend_capability["hazardous"].append("cuda")
    devices.select = lambda *_: torch.device("cpu")
    HazardousGroup.connect = refuse_to_connect
    lazyreduce.init("hazardous")


@pytest.mark.parametrize("when", ["as the group is made", "in the first launch"])
@pytest.mark.parametrize("visible", [("a", "b"), ("ab", "ab")], ids=["hidden", "visible"])
@together
def test_a_failure_to_connect_names_the_cure_if_ranks_cannot_see_each_others_gpus(visible, when):
    # A store on rank 0 could end with that rank's error, before rank 1 has read its placement.
    with launchers_store(2) as ranks:
        tasks = [("x", local, seen) for local, seen in enumerate(visible)]
        if when == "in the first launch":
            start_under_srun(ranks, tasks, raised, init_and_fail_in_the_first_launch)
        else:
            start_under_srun(ranks, tasks, raised, init_with_gpus, connect=refuse_to_connect)
        for message in ranks.results():
            assert "invalid device ordinal" in message
            assert ("--gpus-per-node" in message) == (visible == ("a", "b"))


def addresses_in_use_after_init(backend):
    """The route to the store is made to start at another of loopback's addresses."""
    handshake.address_towards = lambda _: "127.0.0.7"
    init() if backend == "hazardous" else lazyreduce.init(backend)
    return set(sockets().values())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback")
@pytest.mark.parametrize("backend", ["hazardous", "gloo"])
@together
def test_beside_nccl_the_private_channel_takes_the_interface_chosen_for_nccl(backend):
    with launched_ranks(2, NCCL_SOCKET_IFNAME="lo") as ranks:
        ranks.run(choose_no_interface_for_the_channel)
        used = set.union(*ranks.run(addresses_in_use_after_init, backend))
        assert ("127.0.0.7" in used) == (backend == "gloo")


def choose_no_interface_for_the_channel():
    """GLOO_SOCKET_IFNAME stays set, to keep torch's own Gloo groups on loopback."""
    handshake.chosen_interfaces = list


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL runs only on Linux")
@pytest.mark.parametrize(
    ("choice", "interface"),
    [
        ("ib", "ib10"),
        ("=ib1", "ib1"),
        ("ib,eth", "eth0"),
        ("^lo,docker", "eth0"),
        ("^=lo,docker", "docker0"),
        ("=ib", None),
        ("", None),
    ],
)
def test_the_interface_is_read_as_nccl_reads_it(choice, interface, monkeypatch):
    names = ["lo", "docker0", "eth0", "ib10", "ib1"]
    monkeypatch.setattr(handshake, "_running_interfaces", lambda: dict(zip(names, names)))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", choice)
    assert handshake.address_chosen_for_nccl() == interface


def init_without_a_private_channel():
    handshake.chosen_interfaces, messages = lambda: ["missing0"], logged()
    init()
    step(transport="collective")
    return messages


@together
def test_losing_the_private_channel_beside_nccl_is_logged_with_its_price():
    with launched_ranks(2) as ranks:
        for (warning,) in ranks.run(init_without_a_private_channel):
            assert "makes the host wait for the GPU in every step" in warning


def exit_process():
    """Does what the interpreter would, and returns whether every communicator was aborted."""
    atexit._run_exitfuncs()
    return all(group.is_aborted for group in HazardousGroup.made)


def take_a_last_step_and_exit():
    if dist.get_rank() == 1:
        HazardousGroup.lag = 0.5
    lazyreduce.sync(with_grad(1), transport="collective")
    return exit_process()


@ABORTS_ANY_BACKEND
@together
def test_a_rank_that_exits_lets_its_data_reach_a_slower_rank():
    with joined_ranks(2) as ranks:
        assert ranks.run(take_a_last_step_and_exit, deadline=20) == [True, True]


def overlap_and_free_the_group():
    overlap_until_steady()
    second = HazardousGroup.made[-1]
    second.lag = 0.5 * dist.get_rank()
    second.allreduce([torch.ones(1)]).wait()  # This stands for a last bucket still on the device.
    dist.destroy_process_group()
    exit_process()
    return second.is_aborted


@together
def test_overlaps_communicator_outlasts_a_slower_rank_when_the_group_is_destroyed():
    with joined_ranks(2) as ranks:
        assert ranks.run(overlap_and_free_the_group, deadline=20) == [True, True]


def free_the_group_while_the_device_is_busy_for(seconds, patience):
    """Returns whether overlap's communicator was aborted too early, and what was logged."""
    nccl.FAILURE_DRAIN_SECONDS, nccl.EXIT_DRAIN_SECONDS = 0.1, patience
    _, messages = overlap_until_steady()
    stream, idle_at, was_busy = mock.Mock(), 0, []
    stream.query = lambda: time.monotonic() >= idle_at
    nccl.current_stream = lambda _: stream
    overlapped_step()
    HazardousGroup.made[-1].abort = lambda: was_busy.append(not stream.query())
    idle_at = time.monotonic() + seconds
    dist.destroy_process_group()
    exit_process()
    return was_busy, messages


@together
def test_a_destroyed_group_waits_for_a_device_that_is_far_behind_its_host():
    with joined_ranks(2) as ranks:
        assert ranks.run(free_the_group_while_the_device_is_busy_for, 2, 60) == [([False], [])] * 2


@together
def test_a_destroyed_group_warns_if_it_cannot_wait_for_the_device_any_longer():
    with joined_ranks(2) as ranks:
        results = ranks.run(free_the_group_while_the_device_is_busy_for, 600, 0.2)
        for rank, (was_busy, messages) in enumerate(results):
            assert was_busy == [True] and len(messages) == 1
            assert messages[0].startswith(f"rank {rank} ") and "still busy" in messages[0]


@ABORTS_ANY_BACKEND
@together
def test_a_rank_that_exits_alone_is_named_and_does_not_wait_for_the_others_to_end():
    with joined_ranks(2) as ranks:
        ranks.start(exit_process, only=[1])
        ranks.start(lost_ranks, only=[0])
        (_, lost), was_aborted = ranks.results(deadline=nccl.EXIT_WAIT_SECONDS / 2)
        assert lost == (1,) and was_aborted


def exit_after_waiting(seconds):
    nccl.EXIT_WAIT_SECONDS = seconds
    return exit_process()


@ABORTS_ANY_BACKEND
@pytest.mark.parametrize("other", ["busy", "killed"])
@together
def test_the_wait_at_exit_ends_without_the_other_ranks(other):
    with joined_ranks(2) as ranks:
        if other == "killed":
            strike(ranks, 1, "killed")
        assert on(ranks, [0], exit_after_waiting, 0.5 if other == "busy" else 600) == [True]


def test_a_rank_is_counted_at_exit_though_the_store_is_slow_to_answer(monkeypatch):
    store, may_answer = dist.HashStore(), threading.Event()

    def slowly(request):
        return lambda *arguments: may_answer.wait(DEADLINE) and request(*arguments)

    slow_store = mock.Mock(compare_set=slowly(store.compare_set), add=slowly(store.add))
    with monkeypatch.context() as patch:
        patch.setattr(heartbeat, "_STORE_SECONDS", 0)
        slow = nccl.ExitBarrier(heartbeat.Heartbeat(slow_store, 0, 2, bool), "job", 0, 2)
    slow.arrive()
    may_answer.set()
    other = nccl.ExitBarrier(heartbeat.Heartbeat(store, 1, 2, bool), "job", 1, 2)
    eventually(lambda: other.first_to_arrive() == [0])
    other.arrive()
    assert other._reaches("ended", 2, seconds=5, has_lost_a_rank=bool)


def exit_as_python_3_12_1_does():
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    if dist.get_world_size() > 1:
        overlap_until_steady()
    threading.Thread.start = refuse
    return exit_process()


@ABORTS_ANY_BACKEND
@pytest.mark.parametrize("size", [1, 2])
@together
def test_nccl_is_aborted_at_exit_though_no_thread_can_start(size):
    with joined_ranks(size) as ranks:
        assert all(ranks.run(exit_as_python_3_12_1_does))
