"""Each entry point trains as one process does, and its steady steps never wait for the device."""

import itertools

import pytest
import torch
from device_training import CLIP, check_steady_training
from training import adamw

import lazyreduce
from gpu.device import DEVICE, SMALL_BUCKETS, on_device

SHARDED = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
CLIPPED = pytest.mark.parametrize("clip", [None, CLIP], ids=["unclipped", "clipped"])
OVERLAP = pytest.mark.parametrize("overlap", [False, True], ids=["after backward", "overlap"])


def class_options(overlap):
    return {"overlap": True, **SMALL_BUCKETS} if overlap else {}


def stepping(forward, optimizer, after_backward=lambda: None):
    def step(*batch):
        optimizer.zero_grad()
        forward(*batch).backward()
        after_backward()
        optimizer.step()

    return step


@pytest.mark.parametrize(
    "options", [{}, {"bucket_mb": 2**-11, "weight": 3, "buffers": "mean"}], ids=["plain", "options"]
)
@on_device
def test_sync(options):
    def set_up(model):
        lazyreduce.broadcast(model)
        optimizer = adamw(model.parameters())
        return stepping(model, optimizer, lambda: lazyreduce.sync(model, **options))

    check_steady_training(set_up)


@on_device
def test_sync_in_lockstep():
    def set_up(model):
        lazyreduce.broadcast(model)
        turns = iter(lazyreduce.lockstep(itertools.count()))
        optimizer = adamw(model.parameters())
        return stepping(model, optimizer, lambda: lazyreduce.sync(model, weight=next(turns)[1]))

    check_steady_training(set_up)


@OVERLAP
@pytest.mark.parametrize("has_device_ids", [False, True], ids=["plain", "device_ids"])
@on_device
def test_the_class(has_device_ids, overlap):
    def set_up(model):
        indices = [torch.accelerator.current_device_index()] if has_device_ids else None
        wrapper = lazyreduce.DistributedDataParallel(model, indices, **class_options(overlap))
        return stepping(wrapper, adamw(model.parameters()))

    check_steady_training(set_up, overlap=overlap)


@OVERLAP
@on_device
def test_the_switch(overlap):
    def set_up(model):
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        assert isinstance(wrapper, lazyreduce.DistributedDataParallel)
        return stepping(wrapper, adamw(model.parameters()))

    with lazyreduce.patch(**class_options(overlap)):
        check_steady_training(set_up, overlap=overlap)


@pytest.mark.parametrize("kind", ["plain optimizer", "whole", "sharded"])
@on_device
def test_the_overlap_block(kind):
    clip = None if kind == "plain optimizer" else CLIP

    def set_up(model):
        lazyreduce.broadcast(model)
        optimizer = wrap(model, clip, kind == "sharded") if clip else adamw(model.parameters())

        def step(*batch):
            optimizer.zero_grad()
            with lazyreduce.overlap(model, **SMALL_BUCKETS):
                model(*batch).backward()
            optimizer.step()

        return step

    check_steady_training(set_up, clip, overlap=True)


def wrap(model, clip=None, shard=False, **settings):
    optimizer = adamw(model.parameters(), **settings)
    return lazyreduce.wrap_optimizer(optimizer, model, max_grad_norm=clip, shard=shard)


@SHARDED
@CLIPPED
@on_device
def test_the_optimizer_wrapper(shard, clip):
    check_steady_training(lambda model: stepping(model, wrap(model, clip, shard)), clip)


@SHARDED
@on_device
def test_the_optimizer_wrapper_after_its_own_sync(shard):
    def set_up(model):
        optimizer = wrap(model, shard=shard)
        return stepping(model, optimizer, lambda: optimizer.sync(weight=5))

    check_steady_training(set_up)


@SHARDED
@on_device
def test_the_optimizer_wrapper_with_a_closure(shard):
    def set_up(model):
        optimizer = wrap(model, CLIP, shard)

        def step(*batch):
            def closure():
                optimizer.zero_grad()
                loss = model(*batch)
                loss.backward()
                return loss

            assert optimizer.step(closure).device.type == DEVICE

        return step

    check_steady_training(set_up, CLIP)


@pytest.mark.parametrize(
    ("fused", "clip", "shard"),
    [(True, None, False), (True, CLIP, True), (False, CLIP, False), (False, None, True)],
)
@on_device
def test_a_scaler_waits_only_where_it_does_in_one_process(fused, clip, shard):
    """Unless the optimizer is fused, the host must know whether to skip the step."""

    def set_up(model):
        optimizer, scaler = wrap(model, clip, shard, fused=fused), torch.amp.GradScaler(DEVICE)

        def step(*batch):
            optimizer.zero_grad()
            scaler.scale(model(*batch)).backward()
            scaler.step(optimizer)
            scaler.update()

        return step

    check_steady_training(set_up, clip, syncs_per_step=0 if fused else 1)
