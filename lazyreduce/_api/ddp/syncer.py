"""The class's sync at the end of a backward pass."""

import weakref
from dataclasses import replace

from torch import nn

from ..._errors import abridge
from ..._options import Options
from ..._pipeline.call import call
from ..._pipeline.collect.inventory import Inventory, collect, scope_of
from ..._pipeline.collect.names import named_tensors, walk
from ..._pipeline.ledger.ledger import Occasion
from ..._pipeline.ledger.reader import Reader
from ..._pipeline.state import state_of
from ..._pipeline.steps import agree_on_sync, finish_sync
from .end_of_backward import Request
from .trigger import Trigger


class Syncer:
    """It holds no module, since graphs hold it, and a model may keep its last output."""

    def __init__(self) -> None:
        self.trigger = Trigger(self._sync)
        self._module: weakref.ref[nn.Module] | None = None
        self._options = Options()
        self._reader: Reader | None = None

    def after_forward(
        self, module: nn.Module, options: Options, output: object, syncs: bool
    ) -> None:
        """For a forward with gradients enabled."""
        parameters = walk([("", module)], buffers=False)[1]
        if not any(p.requires_grad or p.grad is not None for p in parameters):
            return  # A frozen teacher, though gradients may pass through it.
        self._module, self._options = weakref.ref(module), _without_modules(options)
        if self._reader is None and not options.takes_mean:
            self._reader = Reader.of_module(module, may_sum=True)
        self.trigger.follow([parameter for parameter in parameters if parameter.is_leaf])
        if syncs:
            self.trigger.arm(output)
        else:
            self.trigger.doubt()
        if options.verify and not self.trigger.has_seen_backward:
            state = state_of(options.group)
            if state.group.size > 1:
                state.replicas.pin(collect(state.manifests, scope_of(module), options))

    def _sync(self, request: Request) -> None:
        module = self._module and self._module()
        if module is None:
            return
        with call("sync", {}, self._options) as state:

            def check(inventory: Inventory) -> None:
                self.trigger.prune(inventory.parameters + inventory.excluded)
                if state.group.size > 1:
                    _refuse_steps_in_backward(request, inventory)

            scope, options, optional = scope_of(module), self._options, request.is_optional
            agreement = agree_on_sync(
                state, scope, options, Occasion.BACKWARD, optional=optional, check=check
            )
            if not (optional and agreement.notice.is_wanted):
                finish_sync(state, agreement)


def _without_modules(options: Options) -> Options:
    modules = [item for item in options.exclude if isinstance(item, nn.Module)]
    if not modules:
        return options
    others = [item for item in options.exclude if not isinstance(item, nn.Module)]
    tensors = [tensor for module in modules for _, tensor in named_tensors(module)]
    return replace(options, exclude=(*others, *tensors))


def _refuse_steps_in_backward(request: Request, inventory: Inventory) -> None:
    used_up = {id(p) for p in request.written if p.grad is None}.union(map(id, request.stepped))
    if used_up and (found := [i for i, p in enumerate(inventory.parameters) if id(p) in used_up]):
        raise RuntimeError(
            "an optimizer or a hook used up gradients inside backward, before the sync. Step after "
            "backward; to save memory, use wrap_optimizer(shard=True). It concerns "
            f"{', '.join(abridge(inventory.manifest.names(found), 2))}."
        )
