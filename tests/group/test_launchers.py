"""Jobs that srun or mpirun starts: the variables that each sets, and ranks that join by them."""

import os
import socket

import pytest
import torch.distributed as dist
from faulty import LOOPBACK, TIMEOUT, launch_environment, logged, on, raised, set_environment, step
from ranks import Ranks
from together import together

import lazyreduce
from lazyreduce._launch.launchers import Launch, find_launch, first_host, is_one_of_several

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_JOB_NODELIST": "gpu[01-04]"}
BATCH_SCRIPT = {**ALLOCATION, "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def variables(base=(), **values):
    return {**dict(base), **{name: str(value) for name, value in values.items()}}


def srun(rank, size, local=0, **more):
    step = variables(
        ALLOCATION,
        SLURM_PROCID=rank,
        SLURM_LOCALID=local,
        SLURM_STEP_ID=0,
        SLURM_STEP_NUM_TASKS=size,
        SLURM_STEP_NODELIST="gpu[03-04]",
    )
    return variables(step, **more)


def open_mpi(rank, size, local=0, local_size=1, **more):
    return variables(
        OMPI_COMM_WORLD_RANK=rank,
        OMPI_COMM_WORLD_SIZE=size,
        OMPI_COMM_WORLD_LOCAL_RANK=local,
        OMPI_COMM_WORLD_LOCAL_SIZE=local_size,
        PMIX_RANK=rank,
        PMIX_NAMESPACE="1887174657",
        **more,
    )


def mpich(rank, size, local=0, local_size=1, **more):
    return variables(
        PMI_RANK=rank, PMI_SIZE=size, MPI_LOCALRANKID=local, MPI_LOCALNRANKS=local_size, **more
    )


def pmix(rank, size, local=0, **more):
    return variables(PMIX_RANK=rank, PMIX_NAMESPACE="prterun-head-9@1", WORLD_SIZE=size, **more)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu7", "gpu7"),
        ("a.example,b.example", "a.example"),
        ("gpu[007-012]", "gpu007"),
        ("gpu[3,5-6],cpu[1-2]", "gpu3"),
        ("spare,gpu[1,2]", "spare"),
        ("rack[1-2]-gpu[07,09]-ib", "rack1-gpu07-ib"),
    ],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (srun(3, 4, 1), (3, 4, 1, "gpu03")),
        (srun(3, 4, 1, SLURM_STEP_NUM_NODES=1), (3, 4, 1, "127.0.0.1")),
        (srun(3, 4, 1, MASTER_ADDR="head", WORLD_SIZE=4), (3, 4, 1, "head")),
        (srun(3, 4, 1, PMI_RANK=3, PMI_SIZE=4, PMIX_RANK=3), (3, 4, 1, "gpu03")),
        (open_mpi(1, 2, 1, 2), (1, 2, 1, "127.0.0.1")),
        (open_mpi(5, 8, 1, 4, MASTER_ADDR="head"), (5, 8, 1, "head")),
        (
            variables(ALLOCATION, MV2_COMM_WORLD_RANK=1, MV2_COMM_WORLD_SIZE=2),
            (1, 2, None, "gpu01"),
        ),
        (mpich(5, 8, 1, 4, MASTER_ADDR="head", MASTER_PORT=1), (5, 8, 1, "head")),
        (variables(PMI_RANK=1, PMI_SIZE=2, **ALLOCATION), (1, 2, None, "gpu01")),
        (pmix(0, 2, MASTER_ADDR="head"), (0, 2, None, "head")),
        # mpirun's ranks inherit the step in which its daemons run.
        (open_mpi(5, 8, 1, 2, **srun(1, 3)), (5, 8, 1, "gpu01")),
        (mpich(5, 8, 1, 2, **srun(2, 4)), (5, 8, 1, "gpu01")),
    ],
)
def test_a_task_finds_its_place_and_the_first_host(env, expected):
    launch = find_launch(env)
    assert (launch.rank, launch.size, launch.local_rank, launch.address[0]) == expected
    assert is_one_of_several(env)


def test_torchrun_under_srun_follows_torchrun():
    assert find_launch(srun(1, 2, RANK=11, WORLD_SIZE=16, LOCAL_RANK=3)) == Launch(11, 16, 3)


@pytest.mark.parametrize(
    "env",
    [
        {},
        ALLOCATION,
        BATCH_SCRIPT,
        variables(BATCH_SCRIPT, PMIX_RANK=0),
        srun(0, 4, SLURM_STEP_ID=0xFFFFFFFA),
        srun(0, 1),
        srun(2, 4, WORLD_SIZE=1),
        open_mpi(0, 1, **srun(0, 4)),
    ],
)
def test_a_process_that_no_launcher_multiplied_runs_alone(env):
    assert find_launch(env) is None
    assert not is_one_of_several(env)


def test_python_typed_into_the_shell_of_a_step_runs_alone(monkeypatch):
    shell = srun(0, 4, SLURM_PTY_PORT=1, SLURM_TASK_PID=os.getppid())
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert find_launch(shell) is None
    assert find_launch(variables(shell, SLURM_TASK_PID=os.getpid())).size == 4
    monkeypatch.setattr(os, "isatty", lambda _: False)
    assert find_launch(shell).size == 4


def test_the_port_is_the_same_within_a_step_and_differs_between_neighbours():
    def port(env):
        return find_launch(env).address[1]

    assert port(srun(0, 4)) == port(srun(3, 4, 1))
    assert port(open_mpi(0, 4, **BATCH_SCRIPT)) == port(open_mpi(3, 4, **srun(2, 3)))
    assert port(srun(0, 4, MASTER_PORT=1234)) == 1234
    for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"):
        ports = {port(srun(0, 4, **{name: number})) for number in range(123400, 123500)}
        assert len(ports) == 100 and min(ports) > 1024 and max(ports) < 32768


@pytest.mark.parametrize(
    ("env", "cure"),
    [
        (open_mpi(5, 8, 1, 4), "Set MASTER_ADDR"),
        (mpich(1, 2, 1, 2), "Set MASTER_PORT"),
        (variables(PMIX_RANK=1), "Set WORLD_SIZE"),
        (srun(1, 2, WORLD_SIZE=16), "WORLD_SIZE is 16, but srun started 2 tasks"),
        (srun(0, 1, WORLD_SIZE=16), "WORLD_SIZE is set but RANK is not"),
        (srun(0, 2, SLURMD_NODENAME="gpu04"), "Set MASTER_ADDR=gpu04"),
        (srun(0, 2, MASTER_PORT="http"), "MASTER_PORT must be a whole number"),
        (variables(RANK=2, WORLD_SIZE=2), "Correct RANK or WORLD_SIZE"),
    ],
)
def test_a_task_that_cannot_join_names_the_cure(env, cure):
    with pytest.raises(RuntimeError, match=cure):
        find_launch(env)
    assert is_one_of_several(env)


def start_as(ranks, launcher, **more):
    for rank in range(ranks.size):
        on(ranks, [rank], set_environment, **launcher(rank, ranks.size, rank, **more))


def join_and_describe():
    lazyreduce.init()
    step()
    dist.destroy_process_group()
    return [
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    ]


@pytest.mark.parametrize("launcher", [srun, open_mpi, mpich, pmix])
@together
def test_the_tasks_join_and_get_torchruns_variables(launcher):
    with launch_environment(2) as env, Ranks(2, None, LOOPBACK) as ranks:
        start_as(ranks, launcher, MASTER_ADDR="127.0.0.1", MASTER_PORT=env["MASTER_PORT"])
        for _ in range(2):
            assert ranks.run(join_and_describe) == [[0, 2, 0, 2], [1, 2, 1, 2]]


def warnings_of_init_alone():
    messages = logged()
    lazyreduce.init()
    assert not dist.is_initialized()
    return messages


@together
def test_a_task_that_is_kept_apart_says_so():
    with Ranks(1, None, {**LOOPBACK, **srun(1, 2, WORLD_SIZE=1)}) as ranks:
        assert "this task runs alone" in ranks.run(warnings_of_init_alone)[0][0]


def on_this_host(job):
    return {"SLURM_JOB_ID": job, "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}


def job_with_a_free_port():
    for job in range(os.getpid(), os.getpid() + 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", find_launch(srun(0, 2, **on_this_host(job))).address[1]))
            except OSError:
                continue
        return job
    raise AssertionError("no port is free")


@together
def test_the_tasks_of_srun_need_no_address_or_port():
    with Ranks(2, None, LOOPBACK) as ranks:
        start_as(ranks, srun, **on_this_host(job_with_a_free_port()))
        assert ranks.run(join_and_describe) == [[0, 2, 0, 2], [1, 2, 1, 2]]


@together
def test_the_tasks_of_two_jobs_on_one_port_do_not_join_each_other():
    with launch_environment(2) as env, Ranks(2, None, env) as ranks:
        store = dist.TCPStore(
            "127.0.0.1", int(env["MASTER_PORT"]), is_master=True, wait_for_workers=False
        )
        start_as(ranks, srun, TORCHELASTIC_USE_AGENT_STORE=True)
        on(ranks, [1], set_environment, SLURM_JOB_ID="8")
        for message in ranks.run(raised, lazyreduce.init, timeout=TIMEOUT):
            assert message.startswith("PeerError: timed out")
        del store


@together
def test_a_port_that_is_taken_names_the_cure():
    with socket.create_server(("127.0.0.1", 0)) as taken, Ranks(1, None, LOOPBACK) as ranks:
        env = srun(0, 2, MASTER_ADDR="127.0.0.1", MASTER_PORT=taken.getsockname()[1])
        ranks.run(set_environment, **env)
        assert "MASTER_PORT to a port that is free" in ranks.run(raised, lazyreduce.init)[0]
