"""Which rank steps which parameter, with `shard=True`. A pure function of the agreement."""

from .agree.records import Holders
from .collect.manifest import Manifest
from .masks import indices_in


def assign_owners(
    manifest: Manifest, ranks: int, stateful: Holders, wanted: int
) -> tuple[int, ...]:
    """Optimizer state never moves, so a parameter belongs to a rank that holds its state.

    Any other gets an owner only once it is `wanted`, so frozen ones do not upset the balance. No
    rank gets more than its share plus one parameter. The rest are given to rank 0, and nothing is
    done with them.
    """
    owners = [0] * manifest.parameter_count
    sizes = [numel * spec.dtype.itemsize for numel, spec in zip(manifest.numels, manifest.specs)]
    loads, bound = [0] * ranks, stateful.anywhere & ~stateful.everywhere
    for i, rank in stateful.first_ranks(bound).items():
        owners[i] = rank
        loads[rank] += sizes[i]
    rank, most = 0, max(loads)
    for i in sorted(indices_in((stateful.anywhere | wanted) & ~bound), key=lambda i: -sizes[i]):
        # Each owner costs transfers, so one is filled up while that makes no step longer.
        if loads[rank] + sizes[i] > most:
            rank = loads.index(min(loads))
        owners[i] = rank
        loads[rank] += sizes[i]
        most = max(most, loads[rank])
    return tuple(owners)
