"""The package's structure."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lazyreduce

PACKAGE = Path(lazyreduce.__file__).parent
# A module may import from its own line and those below.
LAYERS = [
    ["check", "run", "_check", "integrations"],
    ["__init__", "_stored"],
    ["_ddp"],
    ["_optim"],
    ["_init", "_lockstep", "_mean", "_replicas", "_sync"],
    ["_reducer"],
    ["_launch"],
    ["_comm"],
    ["_errors", "_options", "_torch"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for alias in node.names:
                candidates = (f"{base}.{alias.name}", base, f"{base}.__init__")
                found.add(next((name for name in candidates if name in MODULES), None))
    return found - {None}


def test_imports_point_down_the_pipeline():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in imports_of(module)
        if DEPTH[imported.split(".")[1]] < DEPTH[module.split(".")[1]]
    ]
    assert not upward
    assert "lazyreduce._reducer.steps" in imports_of("lazyreduce._sync")


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)


def private_attributes(path):
    """Those that a module reads but never sets, on any object: `self` and `super()` too."""
    nodes = ast.walk(ast.parse(path.read_text()))
    private = [n for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)]
    return {n.attr for n in private} - {n.attr for n in private if isinstance(n.ctx, ast.Store)}


def test_private_names_of_torch_appear_in_two_modules():
    allowed = {"lazyreduce._torch", "lazyreduce._ddp.torch_members"}
    spelled_out = re.compile(r"\b(torch|dist)[.\w]*\._[a-zA-Z]")
    assert {m for m, path in MODULES.items() if spelled_out.search(path.read_text())} <= allowed

    owners = [torch.Tensor, nn.Module(), DistributedDataParallel, torch.optim.SGD([torch.ones(1)])]
    owners += [torch.amp.GradScaler("cpu"), torch.distributed.ProcessGroup]
    torchs = {name for owner in owners for name in dir(owner)}
    used = {module: private_attributes(path) & torchs for module, path in MODULES.items()}
    assert "_parameters" in used["lazyreduce._torch"]
    assert {
        module: names for module, names in used.items() if names and module not in allowed
    } == {}


def test_the_core_imports_no_framework_and_not_the_compiler():
    code = "import sys, lazyreduce; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "accelerate", "transformers", "torch._dynamo"} & set(loaded)
