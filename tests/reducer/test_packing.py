"""A bucket's members come back from its views, whichever way they were packed."""

import pytest
import torch

from lazyreduce._reducer.packing import Packing


def numbered(shapes):
    sizes = [torch.Size(shape).numel() for shape in shapes]
    parts = torch.arange(float(sum(sizes))).split(sizes)
    return [part.view(shape).clone() for part, shape in zip(parts, shapes)]


SHAPES = {
    "long runs": [()] * 9 + [(3,)] * 20 + [(0, 2)] * 9 + [(2, 3)] * 9 + [(2, 3, 2, 2)] * 9 + [(5,)],
    "short runs": [(), (3,), (3,), (0, 2), (2, 3), (3,), (2, 3, 2, 2)],
}


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("permuted", [False, True])
@pytest.mark.parametrize("keep_strides", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_views_hold_what_was_packed(shapes, permuted, keep_strides, dtype):
    members = numbered(SHAPES[shapes])
    if permuted:
        members = [t.to(memory_format=torch.channels_last) if t.ndim == 4 else t for t in members]
    packing = Packing([t.shape for t in members], members if keep_strides else ())
    flat = torch.full([sum(t.numel() for t in members)], -1, dtype=dtype)
    views = packing.views(flat)
    packing.pack(flat, views, members)
    torch.testing.assert_close(views, members, check_dtype=False, rtol=0, atol=0)
    # Ranks whose strides differ must still agree on the place of each value.
    assert (flat.tolist() == list(range(len(flat)))) == (not (permuted and keep_strides))


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("permuted", [False, True])
def test_aligned_members_leave_gaps_between_them(shapes, permuted):
    members = numbered(SHAPES[shapes])
    if permuted:
        members = [t.to(memory_format=torch.channels_last) if t.ndim == 4 else t for t in members]
    packing = Packing([t.shape for t in members], members, alignment=4)
    flat = torch.full([packing.numel], -1.0)
    views = packing.views(flat)
    packing.pack(flat, views, members)
    torch.testing.assert_close(views, members, rtol=0, atol=0)
    assert all(view.storage_offset() % 4 == 0 for view in views if view.numel())
    assert [v.stride() for v in views if v.numel()] == [t.stride() for t in members if t.numel()]
    assert packing.has_gaps and (flat == -1).sum() == sum(-t.numel() % 4 for t in members)


def test_each_view_has_a_version_of_its_own():
    views = Packing([torch.Size([2])] * 3).views(torch.zeros(6))
    views[1].detach_().add_(1)
    assert [view._version for view in views] == [0, 1, 0]
