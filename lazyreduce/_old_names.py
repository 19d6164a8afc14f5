"""`torch.save` of a whole object stores its class's module. These are the names in older files."""

import sys
from types import ModuleType

from ._api.ddp.module import DistributedDataParallel
from ._api.optim.wrapper import WrappedOptimizer
from ._pipeline.collect.inventory import Scope
from ._pipeline.collect.manifest import Manifest, Spec

_FORMAT_1: dict[str, list[type]] = {
    "_collect": [Scope],
    "_ddp": [DistributedDataParallel],
    "_manifest": [Manifest, Spec],
    "_optim": [],
    "_optim.wrapper": [WrappedOptimizer],
}


def register() -> None:
    for name, classes in _FORMAT_1.items():
        module = sys.modules[f"lazyreduce.{name}"] = ModuleType(f"lazyreduce.{name}")
        vars(module).update({kind.__name__: kind for kind in classes})
