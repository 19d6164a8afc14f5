"""The manual's snippets run, its links lead somewhere, and the demo does what it says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import Ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def execute(script, folder):
    os.chdir(folder)
    exec(compile(script, "<snippets>", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p)], ids=lambda page: page.name)
def test_the_snippets_of_a_page_run_as_one_script(page, size, tmp_path):
    with Ranks(size, "gloo" if size > 1 else None) as ranks:
        ranks.run(execute, script_of(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def torchrun(*arguments, cwd=ROOT):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, text=True, timeout=300)


def test_the_readme_script_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT / "lazyreduce", source / "lazyreduce")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.check_call([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source])
    (wheel,), installed = tmp_path.glob("*.whl"), tmp_path / "installed"
    subprocess.check_call([*pip, "install", "--no-deps", "--target", installed, wheel])
    (installed / "train.py").write_text(script_of(PAGES[0]) + "print(lazyreduce.__file__)")
    output = torchrun("train.py", cwd=installed)
    assert output.count("never trained") == output.count(str(installed)) == 2
    assert (installed / "lazyreduce" / "py.typed").exists()


def test_the_demo_learns_and_ends_where_one_process_does():
    output = torchrun("examples/demo.py", ROOT / "docs" / "interface.md", "--steps", 20)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1
    assert float(re.search(r"from lazyreduce in any weight: (\S+)", output)[1]) < 1e-3
    assert output.count(" fails: ") == 3


def test_the_benchmark_runs_under_torchrun(tmp_path):
    suites = ["--suites", "reducers", "optimizers", "--only", "rl", "--seconds", 0.1]
    output = torchrun("-m", "benchmarks", *suites, "--output", tmp_path)
    assert "| rl " in output and "| rl fused " in output
    assert (tmp_path / "results.json").exists()
