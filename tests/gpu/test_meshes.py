"""A 2 × 2 mesh on NCCL. The simulated device has no DTensors, so without a GPU it is on Gloo."""

import pytest
from on_meshes import FULLY_SHARD_RUNS_ON_CPU, LAYOUTS
from parity.meshes import Run, Step, check
from ranks import shared_ranks

from gpu.device import GPU_OR_CPU, ON_GPU

# A rank is idle, and each replica skips a layer once.
STEPS = Step((3, 1, 0, 2), ((), (0,))), Step((3, 1, 0, 2), ((1,), ()))


@pytest.mark.parametrize("entry_point", ["sync", "class"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mesh_trains_as_one_process(layout, entry_point):
    if layout == "fully_shard" and not (ON_GPU or FULLY_SHARD_RUNS_ON_CPU):
        pytest.skip("this torch cannot run fully_shard on the CPU")
    options = {"loss_reduction": "sum", "divisor": None}
    run = Run(layout, entry_point, STEPS, options, 0.3, set_to_none=True, shards_root=True)
    check(run, shared_ranks(4, "nccl" if ON_GPU else "gloo"), GPU_OR_CPU)
