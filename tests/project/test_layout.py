"""The package's structure."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import lazyreduce

PACKAGE = Path(lazyreduce.__file__).parent
# A module may import from its own line and those below.
LAYERS = [
    ["check", "run", "_check", "integrations"],
    ["__init__", "_old_names"],
    ["_api"],
    ["_pipeline"],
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
    assert "lazyreduce._pipeline.steps" in imports_of("lazyreduce._api.sync")


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)


def test_private_names_of_torch_appear_in_one_module():
    private = re.compile(r"\b(torch|dist)[.\w]*\._[a-zA-Z]")
    users = {module for module, path in MODULES.items() if private.search(path.read_text())}
    assert users == {"lazyreduce._torch"}


def test_the_core_imports_no_framework_and_not_the_compiler():
    code = "import sys, lazyreduce; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "accelerate", "transformers", "torch._dynamo"} & set(loaded)
