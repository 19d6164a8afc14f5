"""Planning is pure, so these need no processes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from training import with_grad

import lazyreduce
from lazyreduce._comm.communicator import Route
from lazyreduce._options import DEFAULTS
from lazyreduce._reducer.inventory import collect, scope_of
from lazyreduce._reducer.manifest import Entries, Manifests
from lazyreduce._reducer.plan import BucketKey, Item, assign_owners, plan_gradients, schedule
from lazyreduce._reducer.records import Holders, indices_in, mask_at

SIZES = st.lists(st.integers(0, 600), min_size=1, max_size=10)


def manifest_of(sizes):
    scope = scope_of([with_grad(None, (size,)) for size in sizes])
    return collect(Manifests(), scope, DEFAULTS).manifest


def holders_of(masks):
    rows = [Holders.of(rank, mask) for rank, mask in enumerate(masks)]
    return Holders(*rows[0].merged(rows))


@given(SIZES, st.lists(st.integers(0, 2**10 - 1), min_size=2, max_size=4), st.integers(1, 900))
def test_every_held_element_travels_once_in_buckets_of_bounded_size(sizes, masks, capacity):
    held = [mask % 2 ** len(sizes) for mask in masks]
    plan = plan_gradients(
        manifest_of(sizes), holders_of(held), (), None, None, 4 * capacity / 2**20
    )
    sent = []
    for transfer in plan.transfers:
        assert 0 < transfer.numel <= capacity * (1 if transfer.start is None else 2.5)
        for item in transfer.positions:
            first, source = transfer.start or 0, transfer.key.route.source
            count = sizes[item] if transfer.start is None else transfer.numel
            sent += [(item, element) for element in range(first, first + count)]
            assert source is None or [r for r, m in enumerate(held) if m >> item & 1] == [source]
    wanted = [i for i in range(len(sizes)) if any(mask >> i & 1 for mask in held)]
    assert sorted(sent) == [(i, element) for i in wanted for element in range(sizes[i])]


def test_a_large_gradient_of_one_rank_is_broadcast_and_small_ones_share_a_bucket():
    plan = plan_gradients(
        manifest_of([2**20, 8, 8, 8]), holders_of([0b0110, 0b1101]), (), None, None, None
    )
    routes = {transfer.key.route: sorted(transfer.positions) for transfer in plan.transfers}
    assert routes == {Route(source=1): [0], Route(): [1, 2, 3]}


def test_two_ranks_own_gradients_take_turns_in_short_slices():
    plan = plan_gradients(manifest_of([2**20 + 9] * 2), holders_of([1, 2]), (), None, None, None)
    assert [transfer.key.route.source for transfer in plan.transfers] == [0, 1] * 4


def test_a_sharded_step_keeps_to_slices_of_a_bucket_both_ways():
    manifest = manifest_of([2**22])
    to_owner = plan_gradients(manifest, holders_of([1, 1]), (), (0,), None, None).transfers
    back = schedule([Item(0, 2**22, to_owner[0].key._replace(route=Route(source=0)))], None)
    assert [transfer.numel for transfer in to_owner + back] == [2**21] * 4


def test_a_changing_set_of_gradients_does_not_rebuild_the_manifest():
    parameters = [with_grad(None) for _ in range(8)]
    lazyreduce.sync(parameters)
    with mock.patch("lazyreduce._reducer.manifest.Manifest") as built:
        for count, parameter in enumerate(parameters, 1):
            parameter.grad = torch.ones(3)
            assert len(lazyreduce.sync(parameters).reduced) == count
    built.assert_not_called()


@given(SIZES, st.integers(1, 5), st.randoms())
def test_owners_stay_put_and_balanced_as_parameters_come_into_use(sizes, ranks, random):
    manifest, claims, used = manifest_of(sizes), (0,) * ranks, []
    for item in random.sample(range(len(sizes)), len(sizes)):
        used.append(item)
        owners = assign_owners(manifest, ranks, holders_of(claims), mask_at([item]))
        assert all(owners[i] == rank for rank in range(ranks) for i in indices_in(claims[rank]))
        claims = tuple(mask_at(i for i in used if owners[i] == rank) for rank in range(ranks))
        assert holders_of(claims).anywhere == mask_at(used) and not holders_of(claims).repeated
        loads, in_use = (
            [sum(sizes[i] for i in indices_in(c)) for c in claims],
            [sizes[i] for i in used],
        )
        assert max(loads) <= sum(in_use) / ranks + max(in_use)


def llama_1b():
    layer = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), *[(8192, 2048)] * 3]
    return [(128256, 2048), *(layer + [(2048,)] * 2) * 16, (2048,)]


def bert_large():
    layer = [(1024, 1024), (1024,)] * 4 + [(4096, 1024), (4096,), (1024, 4096)] + [(1024,)] * 5
    return [(30522, 1024), (512, 1024), (2, 1024), *layer * 24, (1024, 1024), *[(1024,)] * 3]


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("shapes", [llama_1b(), bert_large(), [(1024, 1024)] * 1024], ids=len)
def test_on_an_accelerator_we_make_no_more_calls_than_ddp(shapes, ranks):
    tensors, count = [torch.empty(shape, device="meta") for shape in shapes], len(shapes)
    names = [f"{i:04}" for i in range(count)]
    manifest = Manifests().describe(Entries(names, names, tensors, count), remember=False)
    # DDP fills its buckets in the order of backward: 1 MiB first, and then 25.
    ddp_calls = len(dist._compute_bucket_assignment_by_size(tensors[::-1], [2**20, 25 * 2**20])[0])
    everything = holders_of([manifest.all_parameters] * ranks)
    owners = assign_owners(manifest, ranks, holders_of([0] * ranks), manifest.all_parameters)
    for destinations in (None, owners):
        transfers = plan_gradients(manifest, everything, (), destinations, None, None).transfers
        assert len(transfers) <= ddp_calls
        copied = [transfer.numel for transfer in transfers if transfer.start is None]
        assert 4 * max(copied) <= 64 * 2**20  # The rest travels from where it lies.
    keys = [BucketKey("meta", torch.float32, torch.float32, Route(owner)) for owner in owners]
    assert len(schedule(map(Item, range(count), manifest.numels, keys), None)) <= ddp_calls


@given(st.lists(st.integers(0, 255), min_size=1, max_size=20), st.integers(2, 4))
def test_holders_merge_alike_in_any_tree(masks, fan_out):
    rows = [Holders.of(rank, mask) for rank, mask in enumerate(masks)]
    while len(rows) > 1:
        parts = [rows[start : start + fan_out] for start in range(0, len(rows), fan_out)]
        rows = [Holders(*part[0].merged(part)) for part in parts]
    for i in range(8):
        holders = [rank for rank, mask in enumerate(masks) if mask >> i & 1]
        assert rows[0].first_ranks(255).get(i) == min(holders, default=None)
        assert rows[0].repeated >> i & 1 == (len(holders) > 1)
        assert rows[0].everywhere >> i & 1 == (len(holders) == len(masks))
