"""Which rank steps which parameter. A pure function of the agreement."""

from functools import lru_cache

from ..._pipeline.collect.manifest import Manifest
from ..._pipeline.masks import held_alone, indices_in, union


@lru_cache(maxsize=8)
def assign_owners(manifest: Manifest, claims: tuple[int, ...], wanted: int) -> tuple[int, ...]:
    """`claims` says, by rank, for which parameters it holds state; state never moves.

    A parameter gets an owner only once it is `wanted`, so frozen ones do not upset the balance.
    Each goes to the rank with the least so far, which thus never holds more than its share plus
    one parameter. The rest are given to rank 0, and nothing is done with them.
    """
    owners = [0] * manifest.parameter_count
    sizes = [numel * spec.dtype.itemsize for numel, spec in zip(manifest.numels, manifest.specs)]
    loads = [0] * len(claims)
    alone, claimed = held_alone(claims), union(claims)
    for rank, mask in enumerate(claims):
        for i in indices_in(mask & alone):
            owners[i] = rank
            loads[rank] += sizes[i]
    for i in sorted(indices_in((claimed | wanted) & ~alone), key=lambda i: -sizes[i]):
        if claimed >> i & 1:
            holders = (rank for rank, mask in enumerate(claims) if mask >> i & 1)
            owners[i] = min(holders, key=loads.__getitem__)
        else:
            owners[i] = loads.index(min(loads))
        loads[owners[i]] += sizes[i]
    return tuple(owners)
