from hypothesis import given, settings
from ranks import shared_ranks

from parity.meshes import check, runs


@settings(max_examples=settings().max_examples // 2)
@given(run=runs())
def test_a_mesh_trains_as_one_process(run):
    check(run, shared_ranks(4))
