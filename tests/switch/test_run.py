"""`python -m lazyreduce.run`, and the switch in child processes. Each test starts Pythons."""

import ast
import contextlib
import tempfile
from pathlib import Path

import pytest
from switched import NO_EFFECT, ROOT, TOOK_EFFECT, python
from together import together

RUN = "-m", "lazyreduce.run"
STARTUP = ROOT / "lazyreduce/_ddp/startup"

DESCRIBE = """
import atexit, logging, pickle, sys

logging.basicConfig(filename='log', filemode='w')  # This takes no lines at exit.

class Own: pass

print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.flags)
print(sys.stdout.write_through, "torch" in sys.modules, sys.modules["sitecustomize"].MARK)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own))))
sys.exit(7)
"""

# It never mentions lazyreduce, and DDP raises in its second step.
TRAIN = """
import sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

class Experts(torch.nn.ModuleList):
    def forward(self, rank):
        return self[rank](torch.ones(1)).sum() * (1 + 2**-12)

def train(rank, size=2):
    dist.init_process_group("gloo", store=dist.FileStore("store", size), rank=rank, world_size=size)
    model = DistributedDataParallel(Experts(torch.nn.Linear(1, 1) for _ in range(3)))
    for _ in range(2):
        model.zero_grad()
        model(rank).backward()
    grads = [e.bias.grad if e.bias.grad is None else e.bias.grad.item() for e in model.module]
    sys.stdout.write(f"{grads}\\n")
    sys.stdout.flush()
    dist.destroy_process_group()
"""
HALF = (1 + 2**-12) / 2


@contextlib.contextmanager
def folder_with(**files):
    with tempfile.TemporaryDirectory() as name:
        for path, text in files.items():
            file = Path(name, *path.split("__")).with_suffix(".py")
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
        yield Path(name)


@together
def test_under_torchs_launcher_a_script_gets_our_class_the_options_and_its_local_rank():
    script = TRAIN + "train(int(sys.argv[1].removeprefix('--local-rank=')))"
    launch = "-m torch.distributed.launch --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = "--unused zeros --comm-dtype bfloat16 --buffers none --no-verify"
    with folder_with(train=script) as cwd:
        output, errors = python(*launch.split(), *RUN, *options.split(), "train.py", cwd=cwd)
    assert output.splitlines() == ["[0.5, 0.5, 0.0]"] * 2
    assert errors.count(TOOK_EFFECT) == 1 and NO_EFFECT not in errors


@pytest.mark.parametrize(("flag", "status"), [("--verify=true", 1), ("--verify=warn", 0)])
@together
def test_drift_ends_the_job_unless_a_flag_says_otherwise(flag, status):
    script = """
import torch
torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(net.parameters(), 0.1 + torch.distributed.get_rank())
for _ in range(10):
    net(torch.ones(1)).backward()
    optimizer.step()
"""
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with folder_with(train=script) as cwd:
        _, errors = python(*launch.split(), *RUN, flag, "train.py", cwd=cwd, status=status)
    assert f"{'MismatchError' if status else 'DriftWarning'}: the replicas have drifted" in errors


@together
def test_spawned_forked_and_relaunched_ranks_inherit_it():
    """The relaunched rank imports lazyreduce first, and the spawned one torch."""
    launcher = """
import multiprocessing, subprocess

if __name__ == "__main__":
    import lazyreduce

    with lazyreduce.patch(unused="zeros"):
        command = [sys.executable, "-c", "import lazyreduce, train; train.train(2, 3)"]
        ranks = [
            multiprocessing.get_context(method).Process(target=train, args=(rank, 3))
            for rank, method in enumerate(["fork", "spawn"])
        ]
        for rank in ranks:
            rank.start()
        subprocess.check_call(command)
        for rank in ranks:
            rank.join()
"""
    with folder_with(train=TRAIN + launcher) as cwd:
        output, errors = python("train.py", cwd=cwd)
    assert list(map(eval, output.splitlines())) == [pytest.approx([HALF * 2 / 3] * 3)] * 3
    assert errors.count(TOOK_EFFECT) == 1 and NO_EFFECT not in errors


@together
def test_a_child_is_told_of_an_option_that_cannot_be_carried():
    child = """
try:
    DistributedDataParallel(torch.nn.Linear(1, 1))
except RuntimeError as error:
    print(error)
import lazyreduce
lazyreduce.patch(exclude=())
train(0, 1)
"""
    parent = """
import multiprocessing.forkserver, os, subprocess, sys, torch, lazyreduce
assert torch.nn.parallel.DistributedDataParallel.__init__.__code__.co_name == "__init__"
assert "LAZYREDUCE_SWITCH" not in os.environ
with lazyreduce.patch(exclude=torch.nn.Linear(1, 1)):
    subprocess.check_call([sys.executable, "child.py"])
multiprocessing.forkserver.set_forkserver_preload([])
multiprocessing.forkserver.ensure_running()
lazyreduce.patch()
"""
    with folder_with(parent=parent, child=TRAIN + child) as cwd:
        output, errors = python("parent.py", cwd=cwd, status=1)
    assert "cannot carry exclude=" in output and f"[{2 * HALF}, None, None]" in output
    assert "too late for multiprocessing's fork server" in errors and NO_EFFECT not in errors


@pytest.mark.parametrize("target", [["job/main.py"], ["-m", "job.main"]], ids=" ".join)
@together
def test_a_script_runs_as_under_plain_python_and_hears_that_it_built_no_ddp(target):
    arguments = *target, "--overlap", "-m", "--", "--help"
    ours = "-s", "-um", "lazyreduce.run", "--timeout", 5
    with folder_with(job__main=DESCRIBE, site__sitecustomize="MARK = 'the user has one'") as cwd:
        env = {"PYTHONPATH": f"{cwd / 'site'}:{ROOT}", "PYTHONUNBUFFERED": ""}
        expected, _ = python("-s", "-u", *arguments, cwd=cwd, status=7, **env)
        output, errors = python(*ours, *arguments, cwd=cwd, status=7, **env)
    assert output == expected and "__main__.Own" in output
    assert errors.count(NO_EFFECT) == 1


@together
def test_a_python_that_ignores_the_environment_is_refused():
    _, errors = python("-E", *RUN, "train.py", cwd=ROOT, status=2)
    assert "-E, -I and -S" in errors


@together
def test_a_child_that_cannot_import_lazyreduce_builds_no_wrapper_of_torchs():
    code = "import torch; print('runs'); torch.nn.parallel.DistributedDataParallel(None)"
    with folder_with(broken__lazyreduce="raise ImportError('too old')") as cwd:
        env = {"PYTHONPATH": f"{STARTUP}:{cwd / 'broken'}"}
        env["LAZYREDUCE_SWITCH"] = '{"options": {}, "pid": 0}'
        output, errors = python("-c", code, cwd=cwd, status=1, **env)
    assert output == "runs\n" and "RuntimeError: lazyreduce's switch does not reach" in errors


def test_a_program_that_the_switch_cannot_reach_still_runs():
    """It has a torch that is too old, and the hooks of two installs, which ask each other."""
    source = (STARTUP / "sitecustomize.py").read_text()
    ast.parse(source, feature_version=(3, 6))
    with folder_with(other__sitecustomize=source, old__torch="VERSION = 1") as cwd:
        env = {"PYTHONPATH": f"{STARTUP}:{cwd / 'other'}:{cwd / 'old'}"}
        env["LAZYREDUCE_SWITCH"] = '{"options": {}, "pid": 0}'
        output, errors = python("-c", "import torch; print(torch.VERSION)", cwd=cwd, **env)
    assert output == "1\n" and "does not reach" in errors


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "name a script"),
        (["--unused", "ignore", "train.py"], "unused must be one of"),
        (["--overlab", "train.py"], "unrecognized arguments: --overlab"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, monkeypatch, capsys):
    from lazyreduce import run

    monkeypatch.setattr("sys.argv", ["run", *arguments])
    monkeypatch.delattr("os.execv")
    with pytest.raises(SystemExit, match="2"):
        run.main()
    assert message in capsys.readouterr().err
