"""`clip_grad_norm_`, which clips by the norm over all ranks where each has only some gradients."""

import math
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from . import _torch
from ._errors import abridge
from ._options import GroupArgument, check_number
from ._reducer.agreement import agree_on, checking
from ._reducer.clipping import clip_by_norm, has_been_synced
from ._reducer.gradients import has_values
from ._reducer.inventory import Target, named_parameters, scope_of
from ._reducer.state import call
from ._reducer.table import records_of


class _Unsynced(NamedTuple):
    """The message by which a rank reports unsynced gradients, which would make the norm wrong."""

    names: Annotated[list[str], max]  # The replicated parameters whose gradient is not synced.
    is_all_unknown: Annotated[bool, all]  # No call has said which ranks share any parameter.


@_torch.never_compiled
def clip_grad_norm_(target: Target, max_norm: float, *, group: GroupArgument = None) -> Tensor:
    """Clips the gradients of `target` by their norm over all ranks, and returns that norm.

    Call it on every rank, after the syncs. Each value counts once, whether all ranks have it, or a
    subgroup in which it was synced, or one rank alone, as with an excluded parameter or a shard of
    a DTensor. The norm is the same on all ranks.

    Args:
        target: A module, or anything else that `sync` takes.
        max_norm: With `math.inf`, the norm is only measured.
        group: The process group or the `DeviceMesh` of the ranks that see different data.
    """
    with call("clip_grad_norm_", {"group": group}) as state:
        with checking(state.group, "clip_grad_norm_"):
            if max_norm != math.inf:
                max_norm = check_number("max_norm", max_norm)
            shards = _torch.shards_behind_whole_tensors()
            names, tensors = named_parameters(scope_of(target), shards)
            named = {id(t): (name, t) for name, t in zip(names, tensors) if t.is_leaf}
            mine = _find_unsynced(list(named.values()))
        unsynced = agree_on(state.group, "clip_grad_norm_", {"max_norm": max_norm}, mine)
        if state.group.size > 1 and (unsynced.names or unsynced.is_all_unknown):
            message = (
                "clip_grad_norm_ was given gradients that no sync has seen; none was changed: "
                f"{', '.join(unsynced.names) or 'all of them'}. Call lazyreduce.sync(model), or a "
                "wrapped optimizer's sync(), before it. Pass that call a rank's own parameters in "
                "exclude=."
            )
            raise state.group.on_all_ranks(RuntimeError(message))
        return clip_by_norm(state, [], [tensor for _, tensor in named.values()], max_norm, "auto")


def _find_unsynced(named: list[tuple[str, Any]]) -> _Unsynced:
    records = records_of([parameter for _, parameter in named])
    names = [
        name
        for (name, parameter), record in zip(named, records)
        if parameter.grad is not None
        and not has_been_synced(parameter, record)
        and record.call is not None
        and record.call.verify
        and has_values(parameter.grad)
    ]
    return _Unsynced(abridge(names), bool(named) and not any(record.call for record in records))
