"""The agreement on an early plan, with which an overlap begins."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._comm.nccl import current_stream
from .._options import Options
from .agreement import Agreement, Proposal, agree, try_to_agree
from .buckets import BucketRunner
from .early_hold import claim, is_overlapping
from .early_overlap import Overlap
from .early_sender import Sender
from .inventory import Inventory, Scope, collect
from .ledger import Occasion
from .plan import Weights, early_bucket_mb
from .records import DIFFERENT, Holders, indices_in, intersection, mask_of, same
from .state import GroupState, call, state_of
from .steps import agreed_scaling
from .verify import Unverified


def _first_given(orders: Sequence[Any]) -> Any:
    return next(filter(None, orders), [])


class _Message(NamedTuple):
    weights: Weights
    steady: Annotated[int, intersection]
    order: Annotated[list[int], _first_given]
    last_sync: Annotated[int, same]  # Tells apart two models of one architecture.
    unverified: Unverified


def begin_overlap(state: GroupState, scope: Scope, options: Options) -> Overlap | None:
    """All ranks come for it, or it raises."""
    if state.group.link is None:
        return None

    def propose(ignored: frozenset[str]) -> Proposal[_Message, Inventory]:
        return _propose(state, collect(state.manifests, scope, options, ignored), options, "block")

    agreement = agree(state.group, "overlap", propose)
    stream = current_stream(agreement.local.manifest.accelerator)
    sender = _start_sending(state, agreement, options, stream)
    return Overlap(state, agreement.local, options, _known(sender))


def try_overlap(scope: Scope, options: Options, kind: str) -> Overlap | None:
    """Sends early only if all ranks come for an overlap of this `kind`.

    It waits for no rank: one of them may be in a collective of the user's that this one has yet
    to reach. So the agreement runs in the background, and only one at a time.
    """
    group = state_of(options.group).group
    if options.comm_hook or not group.may_have_private_channel or is_overlapping(group):
        return None
    with call("overlap", {}, options) as state:
        try:
            proposal = _propose(state, collect(state.manifests, scope, options), options, kind)
        except Exception:  # The sync will meet it again, and tell all ranks.
            return None
    inventory = proposal.local
    if not state.transports.separate(inventory.manifest.main_devices, options.transport):
        return Overlap(state, inventory, options, _known(None))
    stream = current_stream(inventory.manifest.accelerator)

    def agree_and_start() -> Sender | None:
        with contextlib.suppress(ValueError):  # A bad option, likewise.
            if agreement := try_to_agree(group, "overlap", lambda _: proposal):
                return _start_sending(state, agreement, options, stream)
        return None

    return Overlap(state, inventory, options, group.talk_in_background(agree_and_start))


def _known(sender: Sender | None) -> "Future[Sender | None]":
    future: Future[Sender | None] = Future()
    future.set_result(sender)
    return future


def _propose(
    state: GroupState, inventory: Inventory, options: Options, kind: str
) -> Proposal[_Message, Inventory]:
    forecast, parameters = state.forecasts.of(inventory.keys), inventory.parameters
    rank = state.group.rank
    claim(parameters)
    # What holds an earlier result is left to the sync, which knows what to do with it.
    facts = state.ledger.facts(parameters, Occasion.BACKWARD, options.takes_mean, rank)[0]
    steady = forecast.steady() if options.weight else inventory.manifest.all_parameters
    steady &= mask_of([parameter.requires_grad for parameter in parameters])
    steady &= ~(facts.carried | facts.spoiled | facts.synced | _sharing_memory(parameters))
    notice = _Message(
        Weights.of(rank, options.weight),
        0 if is_overlapping(state.group) else steady,
        forecast.order if options.weight else [],
        forecast.last_sync,
        state.replicas.message(inventory) if options.verify else Unverified(),
    )
    return Proposal(f"overlap {kind}", options.terms(), inventory, notice, inventory)


def _sharing_memory(parameters: list[Tensor]) -> int:
    """Such as views of a flat buffer, which the program zeroes: they must stay where they are."""
    grads = [parameter.grad for parameter in parameters]
    uses = Counter(map(id, grads))
    return mask_of(
        type(grad) is Tensor
        and grad.layout is torch.strided
        and (uses[id(grad)] > 1 or not _torch.has_own_memory(grad))
        for grad in grads
    )


def _start_sending(
    state: GroupState, agreement: Agreement[_Message, Inventory], options: Options, stream: Any
) -> Sender | None:
    notice, inventory, manifest = agreement.merged, agreement.local, agreement.local.manifest
    scaling = agreed_scaling(state, notice.weights, options, manifest)
    # Values that the sync may yet refuse must reach it unchanged.
    if notice.unverified.new or DIFFERENT in (notice.unverified.fingerprint, notice.last_sync):
        return None
    transports = state.transports.separate(manifest.main_devices, options.transport)
    steady = set(indices_in(notice.steady))
    devices = [device for device in manifest.main_devices if device.type in transports]
    order = tuple(i for i in notice.order if i in steady and manifest.specs[i].device in devices)
    if not order:
        return None
    if (last := state.last_sender()) is not None:
        last.wait_for_thread()  # It may be left from a backward that raised.
    bucket_mb = options.bucket_mb or early_bucket_mb(manifest, options.comm_dtype)
    everyone = Holders(notice.steady, notice.steady, notice.steady, ())
    plan = state.plan_gradients(manifest, everyone, (), None, options.comm_dtype, bucket_mb, order)
    runner = BucketRunner(
        state.group, transports, state.early_staging, options.bucket_mb, agreement.same_strides
    )
    before = scaling.before(options.weight) if options.weight else 1.0
    sender = Sender(inventory, plan, runner, before, scaling.after, stream)
    state.last_sender = weakref.ref(sender)  # Its thread keeps it alive.
    return sender
