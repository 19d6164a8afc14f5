"""Small CPU gradients ride with the agreement, which saves a round trip.

Each rank offers them before it knows the others' terms. They are used only if all offers match.
"""

from ._collect import Inventory
from ._comm.channel import from_bytes, to_bytes
from ._comm.session import Session
from ._gradients import Survey
from ._internals import copy_each, flatten, profiled, unflatten
from ._masks import indices_in, union
from ._options import Options
from ._reduce import Reduction

_MOST_BYTES_RECEIVED = 256 << 10


def offer(session: Session, inventory: Inventory, survey: Survey, options: Options) -> bytes | None:
    dtype = inventory.manifest.plain_cpu_dtype
    if dtype is None or survey.suspects or not survey.present or not session.has_fast_channel:
        return None
    if options.comm_dtype is not None or options.transport == "shm":
        return None
    limit = _MOST_BYTES_RECEIVED / (session.size - 1)
    if options.bucket_mb is not None:
        limit = min(limit, options.bucket_mb * (1 << 20))
    numels, indices = inventory.manifest.numels, indices_in(survey.present)
    if sum(map(numels.__getitem__, indices)) * dtype.itemsize > limit:
        return None
    return to_bytes(flatten([survey.grads[i] for i in indices]))


def can_land(held: list[int], offers: list[bytes | None]) -> bool:
    everything = union(held)
    return everything != 0 and all(
        mask == 0 or (mask == everything and sent) for mask, sent in zip(held, offers)
    )


def land(reduction: Reduction, offers: list[bytes | None]) -> int:
    """Sums the offers, and returns the payload in bytes."""
    dtype, scaling = reduction.inventory.manifest.plain_cpu_dtype, reduction.scaling
    assert dtype is not None
    with profiled("unpack"):
        # Separate products and sums round alike on every processor; fused ones do not.
        total, *terms = [
            from_bytes(sent, dtype).mul_(before * scaling.after)
            for sent, before in zip(offers, scaling.before)
            if sent
        ]
        for term in terms:
            total.add_(term)
        wanted = union(reduction.held)
        grads = [grad for grad in reduction.make_writable(wanted, {}, None) if grad is not None]
        copy_each(grads, unflatten(total, grads))
    return total.nbytes
