import importlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "adapter, missing, extra",
    [
        ("lightning", "lightning", "lightning"),
        ("fabric", "lightning", "lightning"),
        ("accelerate", "accelerate", "accelerate"),
        ("transformers", "accelerate", "transformers"),
        ("transformers", "transformers", "transformers"),
    ],
)
def test_a_missing_framework_says_what_to_install(adapter, missing, extra, monkeypatch):
    for name in [missing, *(name for name in sys.modules if name.startswith(f"{missing}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"lazyreduce.integrations.{adapter}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"lazyreduce.integrations.{adapter}")


def test_the_core_imports_no_framework():
    script = (
        "import sys, lazyreduce, lazyreduce.integrations\n"
        "assert not {'lightning', 'accelerate', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
