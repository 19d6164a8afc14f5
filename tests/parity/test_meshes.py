from hypothesis import given, settings
from on_meshes import FULLY_SHARD_RUNS_ON_CPU, LAYOUTS
from ranks import shared_ranks

from parity.meshes import check, runs


@settings(max_examples=settings().max_examples // 3)
@given(run=runs([name for name in LAYOUTS if name != "fully_shard" or FULLY_SHARD_RUNS_ON_CPU]))
def test_a_mesh_trains_as_one_process(run):
    check(run, shared_ranks(4))
