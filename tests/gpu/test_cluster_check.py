"""`lazyreduce.check` passes on the device."""

import contextlib
import io
import re

from ranks import shared_ranks

from gpu.device import BACKEND, DEVICE, ON_GPU, SIZE
from lazyreduce import check


def run_check():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = check.main(["--seconds", "0.01", "--width", "8", "--device", DEVICE])
    return status, output.getvalue()


def test_the_cluster_check_passes(request):
    (status, report), *others = shared_ranks(SIZE, BACKEND).run(run_check, deadline=180)
    # Its first part describes the versions, the GPUs and NCCL's settings.
    request.node.user_properties.append(("report", report.partition("\nTraining")[0].rstrip()))
    assert status == 0 and others == [(0, "")] * (SIZE - 1), (report, others)
    assert report.endswith("\nPASSED\n") and len(re.findall(r" ok\b", report)) == 36, report
    backend = "cuda:nccl" if ON_GPU else f"{DEVICE}:strict"
    for fact in (f"backend +{backend}", f"devices +{DEVICE}:0", "transport +collective"):
        assert re.search(rf"^  {fact}", report, re.MULTILINE), report
    assert "100% of the gradients' bytes were sent early" in report
