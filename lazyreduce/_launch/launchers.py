"""Reads from the environment which launcher started this process, and as which rank."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

Environment = Mapping[str, str]

# The ports that we derive from a job's id. They lie above those of services, and below those that
# Linux hands out. Their number is a prime, which spreads similar ids.
_PORTS = range(15000, 15000 + 13997)
# SLURM gives the ids above this to the batch script and to salloc's shell.
_LAST_STEP_ID = 0xFFFFFFF0


@dataclass(frozen=True)
class _Launcher:
    """The names of a launcher's variables. The launcher is present if `mark` is set."""

    name: str
    mark: str
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""


def _mpirun(prefix: str) -> _Launcher:
    names = ("RANK", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return _Launcher("mpirun", *(f"{prefix}_COMM_WORLD_{name}" for name in names))


_TORCHRUN = _Launcher("torchrun", "RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK")
_SRUN = _Launcher(
    "srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"
)
# The first launcher that is present counts. The order matters: mpirun starts its daemons with srun,
# whose variables its ranks inherit; and srun sets those of PMI or PMIx beside its own.
_CLUSTER_LAUNCHERS = (
    _mpirun("OMPI"),
    _mpirun("MV2"),
    _Launcher(
        "mpirun", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
    ),
    _SRUN,
    _Launcher("a PMI launcher", "PMI_RANK", "PMI_RANK", "PMI_SIZE"),
    _Launcher("a PMIx launcher", "PMIX_RANK", "PMIX_RANK", "PMIX_SIZE"),
)


@dataclass(frozen=True)
class Launch:
    """This process's part in a job.

    `job` is an id that tells this job from another on the same port. `address`, the store's host
    and port, is None if the launcher has set torchrun's variables itself.
    """

    rank: int
    size: int
    local_rank: int | None = None
    job: str = ""
    address: tuple[str, int] | None = None


def is_one_of_several(env: Environment = os.environ) -> bool:
    """Whether any launcher started this process as one of several tasks. It never raises."""
    try:
        if (size := _number(env, "WORLD_SIZE")) is not None:
            return size > 1
        return _cluster_launcher(env) is not None
    except RuntimeError:
        return False


def find_launch(env: Environment = os.environ) -> Launch | None:
    """Reads this process's part in its job, or returns None if it runs alone.

    Raises if it is one of several tasks, but the variables do not suffice to join them.
    """
    stated_size = _number(env, "WORLD_SIZE")
    if env.get("RANK") and stated_size is not None:
        return Launch(*_ranks_and_size(env, _TORCHRUN, stated_size))
    if stated_size == 1:
        return None
    launcher = _cluster_launcher(env)
    if launcher is None:
        if stated_size:
            raise RuntimeError(
                "WORLD_SIZE is set but RANK is not. Start the script with torchrun, srun or "
                "mpirun, or set RANK, MASTER_ADDR and MASTER_PORT as well."
            )
        return None
    size = _number(env, launcher.size) or stated_size
    if size is None:
        raise RuntimeError(
            f"{launcher.name} started this task, but does not say how many there are. Set "
            "WORLD_SIZE to their number, or to 1 to let each run alone."
        )
    if stated_size not in (None, size):
        raise RuntimeError(
            f"WORLD_SIZE is {stated_size}, but {launcher.name} started {size} tasks. Unset "
            "WORLD_SIZE, and start one task for each rank."
        )
    rank, size, local_rank = _ranks_and_size(env, launcher, size)
    # Under mpirun, the ranks are not all in one SLURM step, so the step's id cannot name the job.
    step = "SLURM_STEP_ID" if launcher is _SRUN else "PMIX_NAMESPACE"
    job = ".".join(filter(None, [env.get("SLURM_JOB_ID"), env.get(step)]))
    host = env.get("MASTER_ADDR") or _host_of_first_rank(env, launcher, rank, size)
    return Launch(rank, size, local_rank, job, (host, _port(env, launcher, job)))


def has_unjoined_tasks(env: Environment = os.environ) -> bool:
    """Returns whether WORLD_SIZE=1 keeps this task apart from others that were started with it."""
    return env.get("WORLD_SIZE") == "1" and _cluster_launcher(env) is not None


def local_rank(env: Environment = os.environ) -> int | None:
    return _number(env, "LOCAL_RANK")


def first_host(hosts: str) -> str:
    """Returns the first host of a SLURM list, such as `rack[1-2]-gpu[07,09-12],spare`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _cluster_launcher(env: Environment) -> _Launcher | None:
    """Returns the launcher, other than torchrun, that started this process as one of several."""
    for launcher in _CLUSTER_LAUNCHERS:
        if env.get(launcher.mark) and env.get(launcher.rank):
            if launcher is _SRUN and _is_typed_into_a_shell(env):
                return None
            size = _number(env, launcher.size) or _number(env, "WORLD_SIZE")
            # Without a size, only a rank above 0 can tell that there are several tasks. It then
            # raises in `find_launch`.
            several = size > 1 if size else _number(env, launcher.rank)
            return launcher if several else None
    return None


def _is_typed_into_a_shell(env: Environment) -> bool:
    """Returns whether the script was started from a SLURM shell or batch script, and not as a task.

    `srun -n 4 --pty bash` is a step of four tasks, of which only the first runs anything.
    """
    if (_number(env, "SLURM_STEP_ID") or 0) > _LAST_STEP_ID:
        return True
    # A step that is started from such a shell inherits SLURM_PTY_PORT, but not the terminal.
    is_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in env and env["SLURM_PROCID"] == "0" and not is_task and os.isatty(0)


def _ranks_and_size(
    env: Environment, launcher: _Launcher, size: int
) -> tuple[int, int, int | None]:
    """Returns this task's rank, the job's size, and the local rank if the launcher gives one."""
    rank = _number(env, launcher.rank) or 0
    if not 0 <= rank < size:
        raise RuntimeError(
            f"{launcher.rank} is {rank}, but the job has {size} ranks, counted from 0. Correct "
            f"{launcher.rank} or WORLD_SIZE."
        )
    return rank, size, _number(env, launcher.local_rank)


def _host_of_first_rank(env: Environment, launcher: _Launcher, rank: int, size: int) -> str:
    if launcher is _SRUN:
        one_host, hosts = env.get("SLURM_STEP_NUM_NODES") == "1", env.get("SLURM_STEP_NODELIST")
    else:
        one_host, hosts = _number(env, launcher.local_size) == size, env.get("SLURM_JOB_NODELIST")
    if one_host:
        return "127.0.0.1"
    if not hosts:
        raise RuntimeError(
            f"{launcher.name} started {size} tasks, but does not say where the first is. Set "
            "MASTER_ADDR to its host and MASTER_PORT to a free port, for every task."
        )
    host = first_host(hosts)
    if rank == 0 and (here := env.get("SLURMD_NODENAME", host)) != host:
        raise RuntimeError(
            f"rank 0 runs on {here}, but the others look for it on SLURM's first host, {host}. "
            f"Set MASTER_ADDR={here} for every task."
        )
    return host


def _port(env: Environment, launcher: _Launcher, job: str) -> int:
    if (port := _number(env, "MASTER_PORT")) is not None:
        return port
    if not job:
        # With a fixed default, the tasks of two jobs on one host could join each other.
        raise RuntimeError(
            f"{launcher.name} started several tasks, but gives them no job id to choose a port "
            "by. Set MASTER_PORT to a free port, for every task."
        )
    # Unlike a hash, this never gives one port to ids that differ in two adjacent digits alone.
    return _PORTS[int.from_bytes(job.encode(), "big") % len(_PORTS)]


def _number(env: Environment, name: str) -> int | None:
    if not (text := env.get(name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise RuntimeError(f"{name} must be a whole number, not {text!r}.") from None
