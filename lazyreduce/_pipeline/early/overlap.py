"""One overlapped backward: the agreement on an early plan, and the hooks that feed it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _torch
from ..._options import Options
from ..agree.agreement import Agreement, Proposal, agree, try_to_agree
from ..agree.records import DIFFERENT, Holders
from ..agree.verify import Unverified
from ..collect.gradients import is_fit
from ..collect.inventory import Inventory, Scope, collect, parameters_of
from ..ledger.ledger import Occasion
from ..masks import indices_in, intersection, mask_of
from ..pack.buckets import BucketRunner
from ..plan import early_bucket_mb
from ..scaling import Weights
from ..state import GroupState
from ..steps import agreed_scaling
from .sender import Sender


def _first_given(orders: Sequence[Any]) -> Any:
    return next(filter(None, orders), [])


class _Notice(NamedTuple):
    weights: Weights
    steady: Annotated[int, intersection]
    order: Annotated[list[int], _first_given]
    unverified: Unverified


def begin_overlap(
    state: GroupState, scope: Scope, options: Options, *, tentative: str | None = None
) -> "Overlap | None":
    """A `tentative` one is dropped, and no error, unless all ranks come for one of that name."""
    group = state.group
    if (
        group.link is None
        or options.comm_hook
        or (tentative and not group.may_have_private_channel)
    ):
        return None

    def propose(ignored: frozenset[str]) -> Proposal[_Notice, Inventory]:
        inventory = collect(state.manifests, scope, options, ignored)
        forecast, parameters = state.forecasts.of(inventory.keys), inventory.parameters
        # What holds an earlier result is left to the sync, which knows what to do with it.
        facts = state.ledger.facts(parameters, Occasion.ASKED, options.takes_mean, group.rank)[0]
        steady = forecast.steady() if options.weight else inventory.manifest.all_parameters
        steady &= mask_of([parameter.requires_grad for parameter in parameters]) & ~facts.carried
        notice = _Notice(
            Weights.of(group.rank, options.weight),
            0 if (last := state.last_sender()) and last.is_collecting else steady,
            forecast.order if options.weight else [],
            state.replicas.notice(inventory) if options.verify else Unverified(),
        )
        return Proposal(
            f"overlap {tentative or 'block'}", options.terms(), inventory, notice, inventory
        )

    agreement = (try_to_agree if tentative else agree)(group, "overlap", propose)
    if agreement is None:
        return None
    return Overlap(state, agreement.local, _start_sending(state, agreement, options), options)


def _start_sending(
    state: GroupState, agreement: Agreement[_Notice, Inventory], options: Options
) -> Sender | None:
    notice, inventory, manifest = agreement.notice, agreement.local, agreement.local.manifest
    scaling = agreed_scaling(state, notice.weights, options, manifest)
    # Values that the sync may yet refuse must reach it unchanged.
    if not notice.steady or notice.unverified.new or notice.unverified.fingerprint is DIFFERENT:
        return None
    transports = state.transports.separate(manifest.main_devices, options.transport)
    steady = set(indices_in(notice.steady))
    devices = [device for device in manifest.main_devices if device.type in transports]
    order = tuple(i for i in notice.order if i in steady and manifest.specs[i].device in devices)
    if not order:
        return None
    if (last := state.last_sender()) is not None:
        last.wait()  # It may be left from a backward that raised. Its thread keeps it alive.
    bucket_mb = options.bucket_mb or early_bucket_mb(manifest)
    everyone = Holders(notice.steady, notice.steady, notice.steady, ())
    plan = state.plan_gradients(manifest, everyone, (), None, options.comm_dtype, bucket_mb, order)
    runner = BucketRunner(state, list(transports), options, agreement.same_strides)
    runner.transports, runner.staging = transports, state.early_staging
    before = scaling.before(options.weight) if options.weight else 1.0
    sender = Sender(inventory, plan, runner, before, scaling.after)
    state.last_sender = weakref.ref(sender)
    return sender


class Overlap:
    """It ends with `stop`, or when it is dropped, as after a backward that raised."""

    def __init__(
        self, state: GroupState, inventory: Inventory, sender: Sender | None, options: Options
    ) -> None:
        self.sender, self._inventory = sender, inventory
        self._forecast = state.forecasts.of(inventory.keys)
        self._writes: list[int] = []
        self._unfit: set[int] = set()
        # Each is taken at the write that was its last in the last step.
        planned = sender.planned if sender and options.weight else ()
        self._writes_to_come = {i: self._forecast.writes[i] for i in planned}
        written = _weakly(self._written)
        hooks: list[Any] = [register_optimizer_step_pre_hook(_weakly(self._refuse_step))]
        nodes = []  # One lives only while something holds it.
        for position, parameter in enumerate(inventory.parameters):
            if parameter.requires_grad:
                nodes.append(_torch.accumulator_of(parameter))
                hooks.append(nodes[-1].register_hook(lambda *_, i=position: written(i)))
        self._end = weakref.finalize(self, _end, hooks, nodes, sender)

    def stop(self) -> None:
        """Backward is over. What has not come travels as zeros."""
        self._end()
        self._forecast.learn(self._writes, self._unfit)

    def has_taken(self) -> set[int]:
        """The ids of the parameters whose gradients are on their way."""
        taken = indices_in(self.sender.taken) if self.sender else ()
        return {id(self._inventory.parameters[i]) for i in taken}

    def _written(self, position: int) -> None:
        parameter = self._inventory.parameters[position]
        if (grad := parameter.grad) is None:
            return
        self._writes.append(position)
        dtype = self._inventory.manifest.grad_dtypes[position]
        if type(grad) is not Tensor or not is_fit(parameter, grad, dtype):
            self._unfit.add(position)
        elif self.sender and position in self._writes_to_come:
            self._writes_to_come[position] -= 1
            if self._writes_to_come[position] <= 0:
                del self._writes_to_come[position]
                self.sender.take(position)

    def _refuse_step(self, optimizer: Optimizer, *_: Any) -> None:
        written = {id(self._inventory.parameters[i]) for i in self._writes}
        if not written.isdisjoint(map(id, parameters_of(optimizer))):
            raise RuntimeError(
                "an optimizer stepped while lazyreduce was overlapping backward, when .grad is "
                "undefined. Step after backward, and outside lazyreduce.overlap."
            )


def _end(hooks: list[Any], nodes: list[Any], sender: Sender | None) -> None:
    for hook in hooks:
        hook.remove()
    if sender is not None:
        sender.release()


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    weak_method = weakref.WeakMethod(method)

    @_torch.never_compiled
    def call(*arguments: Any) -> None:
        if (alive := weak_method()) is not None:
            alive(*arguments)

    return call
