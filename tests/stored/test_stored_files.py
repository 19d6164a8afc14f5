"""Files that earlier releases saved with `torch.save` load, and train on."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from training import mean_over_ranks

import lazyreduce
from lazyreduce import DistributedDataParallel as DDP
from stored.write_files import Subclass, build, loss

FOLDERS = sorted(Path(__file__).parent.glob("format*"))
FORMATS = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def load(path):
    """By way of today's format, which must keep all that the older one held."""
    stream = io.BytesIO()
    torch.save(torch.load(path, weights_only=False), stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def check_that_it_syncs_all_but_the_excluded_bias(wrapper):
    def scaled(model, rank):  # Behind a BatchNorm, other data alone leave that gradient as it is.
        return (rank + 1) * loss(model, rank)

    joint, alone = build(), build()
    scaled(wrapper, dist.get_rank()).backward()
    mean_over_ranks(lambda rank: scaled(joint, rank)).backward()
    scaled(alone, dist.get_rank()).backward()
    torch.testing.assert_close(wrapper.module[0].weight.grad, joint[0].weight.grad)
    torch.testing.assert_close(wrapper.module[2].bias.grad, alone[2].bias.grad)
    assert not torch.allclose(alone[2].bias.grad, joint[2].bias.grad, rtol=0.1)


@FORMATS
@on_ranks(2)
def test_a_whole_wrapper_syncs_with_its_options(folder):
    wrapper = load(folder / "wrapper.pt")
    assert type(wrapper) is lazyreduce.DistributedDataParallel
    assert wrapper.module[1].num_batches_tracked == 1
    check_that_it_syncs_all_but_the_excluded_bias(wrapper)


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
@on_ranks(2)
def test_wrappers_that_the_switch_built_sync_without_it(folder):
    wrappers = load(folder / "switched.pt")
    assert [isinstance(wrapper, Subclass) for wrapper in wrappers] == [False, True]
    for wrapper in wrappers:
        check_that_it_syncs_all_but_the_excluded_bias(wrapper)


class OwnSubclass(DDP):
    pass


@pytest.mark.parametrize("kind", ["plain", "subclass", "switched", "switched subclass"])
@on_ranks(2)
def test_a_saved_wrapper_names_nothing_private_of_ours_and_keeps_its_options(kind):
    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    model, names = build(), set()
    options = {"exclude": [model[2].bias], "comm_dtype": torch.float32, "overlap": True}
    if kind.startswith("switched"):
        with lazyreduce.patch(**options):
            wrapper = (Subclass if "subclass" in kind else TorchDDP)(model)
    else:
        wrapper = (OwnSubclass if kind == "subclass" else DDP)(model, **options)
    wrapper(torch.ones(2, 4))  # An armed wrapper watches its module.
    loaded = Listing(io.BytesIO(pickle.dumps(wrapper))).load()
    ours = {name.removeprefix("lazyreduce.") for name in names if name.startswith("lazyreduce")}
    assert ours <= set(lazyreduce.__all__) and (ours or kind == "subclass")
    assert type(loaded) is type(wrapper) and loaded._syncer.overlaps
    check_that_it_syncs_all_but_the_excluded_bias(loaded)


@FORMATS
@on_ranks(2)
def test_a_whole_wrapped_optimizer_steps_with_its_state_and_options(folder):
    saved = load(folder / "optimizer.pt")
    model, optimizer = saved["model"], saved["optimizer"]
    twin, plain = copy.deepcopy((model, optimizer.optimizer))
    assert len(plain.state) == 6
    for step in range(2):
        model.zero_grad()
        loss(model, 2 * step + dist.get_rank()).backward()
        if step == 0:
            lazyreduce.sync(model, divisor=4)  # The loaded wrapper must not divide again.
        optimizer.step()
        plain.zero_grad()
        ((loss(twin, 2 * step) + loss(twin, 2 * step + 1)) / 4).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        plain.step()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


@FORMATS
def test_a_report_keeps_its_names(folder):
    report = load(folder / "report.pt")
    assert report.reduced == ("0.weight", "0.bias", "1.weight", "1.bias", "2.weight")
    assert (report.unused, report.total_weight) == ((), 1)
