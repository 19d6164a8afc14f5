"""Lets `torch.load` open whole objects that earlier releases have saved.

Pickle stores the module of each class. Files of formats 1 and 2 name private modules that have
moved since, so each old name becomes an alias of the module that has those classes now.
"""

import sys

from ._ddp import module, switch
from ._optim import wrapper
from ._reducer import inventory, manifest, report

_MOVED = {
    # Format 1.
    "lazyreduce._collect": inventory,
    "lazyreduce._manifest": manifest,
    # Format 2.
    "lazyreduce._api.ddp.module": module,
    "lazyreduce._api.optim.wrapper": wrapper,
    "lazyreduce._api.switch.classes": switch,
    "lazyreduce._pipeline.collect.inventory": inventory,
    "lazyreduce._pipeline.collect.manifest": manifest,
    "lazyreduce._pipeline.report": report,
}


def alias_moved_modules() -> None:
    sys.modules.update(_MOVED)
