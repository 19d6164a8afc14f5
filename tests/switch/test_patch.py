"""`lazyreduce.patch` within a process."""

import contextlib
import copy
import functools
import inspect
import io
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from abc import ABCMeta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import from_all_ranks, on_ranks
from switched import NO_EFFECT, TOOK_EFFECT, assert_trains_as_under_ddp, switched
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from training import assert_equal_on_all_ranks, assert_matches, data, mean_over_ranks, mlp

import lazyreduce

# No wrapper of another file's tests lives on these ranks.
on_two_ranks = on_ranks(2, TESTS="switch")


class Early(DDP):
    """Like mmengine's, with arguments and methods of its own."""

    def __init__(self, module, scale=1, **kwargs):
        super().__init__(module=module, **kwargs)
        self.scale = scale

    def forward(self, *inputs):
        return super().forward(*inputs) * self.scale


class WithoutSuper(DDP):
    def __init__(self, module):
        DDP.__init__(self, module)

    def forward(self, *inputs):
        return DDP.forward(self, *inputs)


class OwnMetaclass(DDP, metaclass=type("Meta", (ABCMeta,), {})):
    pass


class Registered(DDP):
    def __init_subclass__(cls, key):
        cls.key = key


class Slotted(Registered, key="slotted"):
    __slots__ = ("note",)

    def __new__(cls, module):
        return super().__new__(cls)


class Transparent(DDP):
    """It passes for the model in it."""

    __class__ = property(lambda self: type(vars(self).get("_modules", {}).get("module")))

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)


class SavedBare(DDP):
    def __reduce__(self):
        return copy.copy, (self.module,)


class Experts(nn.ModuleList):
    """DDP cannot train it: each rank uses its own expert."""

    def __init__(self):
        super().__init__(nn.Linear(4, 1) for _ in range(3))

    def forward(self, rank):
        return self[rank](data(rank)).square().mean()


def check_trains_experts(wrapper, scale=1):
    twin = copy.deepcopy(wrapper.module)
    for net, loss in (
        (wrapper, lambda: wrapper(dist.get_rank())),
        (twin, lambda: mean_over_ranks(twin) * scale),
    ):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    assert_matches(wrapper.module, twin)


def is_ours(wrapper):
    return isinstance(wrapper, lazyreduce.DistributedDataParallel)


@contextlib.contextmanager
def logged():
    lines = []
    with mock.patch("lazyreduce._errors.logger.warning", lines.append):
        yield lines


def with_batch_norm():
    torch.manual_seed(dist.get_rank())
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())


def take_steps(wrapper, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(wrapper.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        wrapper(data(dist.get_rank(), step)).square().mean().backward()
        optimizer.step()
    return wrapper


@on_two_ranks
def test_every_name_of_the_class_builds_ours():
    with switched():
        from torch.nn.parallel.distributed import DistributedDataParallel as ImportedLater

        for kind in (DDP, ImportedLater, nn.parallel.DistributedDataParallel):
            wrapper = kind(Experts())
            assert is_ours(wrapper) and isinstance(wrapper, kind)
            check_trains_experts(wrapper)
    assert not is_ours(ImportedLater(mlp(4, 4)))


@on_two_ranks
def test_subclasses_keep_their_own_methods_whenever_they_were_defined():
    with switched():

        class Late(Early):
            pass

        for kind in (Early, Late):
            wrapper = kind(Experts(), scale=3)
            assert isinstance(wrapper, kind) and type(wrapper).__name__ == kind.__name__
            check_trains_experts(wrapper, scale=3)
        for kind in (WithoutSuper, OwnMetaclass, Slotted, Transparent):
            check_trains_experts(kind(Experts()))
        assert type(pickle.loads(pickle.dumps(SavedBare(Experts())))) is Experts
    assert not is_ours(Late(mlp(4, 4)))


@pytest.mark.parametrize("kind", [DDP, Early])
@on_two_ranks
def test_wrapping_anew_by_a_wrappers_type_keeps_the_options(kind):
    with lazyreduce.patch(loss_reduction="sum", divisor=1):
        wrapper = kind(Experts())
        check_trains_experts(type(wrapper)(Experts()), scale=2)
        wrapper.__init__(wrapper.module)
        check_trains_experts(wrapper, scale=2)
    assert pickle.loads(pickle.dumps(type(wrapper))) is type(wrapper)


@on_two_ranks
def test_checks_of_the_type_answer_as_without_the_switch():
    with lazyreduce.patch():
        plain, early = DDP(Experts()), Early(Experts())
    assert type(plain) in (nn.DataParallel, DDP)
    assert type(early) not in (nn.DataParallel, DDP) and not isinstance(plain, Early)
    theirs = DDP(mlp(4, 4))
    assert not is_ours(theirs) and not isinstance(theirs, type(plain))


@on_two_ranks
def test_our_own_class_is_left_alone():
    with lazyreduce.patch(unused="zeros"):
        wrapper = lazyreduce.DistributedDataParallel(Experts())
    wrapper(0).backward()
    assert type(wrapper) is lazyreduce.DistributedDataParallel
    assert wrapper.module[2].weight.grad is None


@pytest.mark.parametrize("flags", [{}, {"broadcast_buffers": False}], ids=str)
@on_two_ranks
def test_every_rank_has_the_buffers_that_it_has_under_ddp(flags):
    warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)
    assert_trains_as_under_ddp(lambda: take_steps(DDP(with_batch_norm(), **flags)))


@on_two_ranks
def test_buffers_follow_the_switch_then_the_script_then_torch():
    def means(*args, **flags):
        return from_all_ranks(take_steps(DDP(with_batch_norm(), *args, **flags)).module[1])

    def of_rank_1(*args, **flags):
        return means(*args, **flags)[1].running_mean

    with lazyreduce.patch(buffers=None):
        never = of_rank_1()
    with lazyreduce.patch():
        assert not torch.equal(of_rank_1(), never)
        assert torch.equal(of_rank_1(None, None, 0, False), never)
        assert torch.equal(of_rank_1(broadcast_buffers=True, forward_sync_buffers=False), never)
    with lazyreduce.patch(buffers="mean"):
        first, second = means(broadcast_buffers=False)
        assert torch.equal(first.running_mean, second.running_mean)


@on_two_ranks
def test_nested_switches_add_up_and_may_end_in_any_order():
    def gradients():
        wrapper = DDP(Experts())
        wrapper(dist.get_rank()).backward()
        return [expert.bias.grad for expert in wrapper.module]

    before = dict(vars(DDP)), dict(os.environ), inspect.signature(DDP)
    with lazyreduce.patch(unused="zeros") as outer:
        assert inspect.signature(DDP) == before[2]
        with lazyreduce.patch(exclude="0.*"):
            first, _, unused = gradients()
            assert (first is None) == (dist.get_rank() == 1) and unused is not None
        with lazyreduce.patch(unused="skip"):
            assert gradients()[2] is None
        assert None not in gradients()
        last = lazyreduce.patch()
    assert gradients()[2] is None
    last.undo()
    last.undo()
    assert (dict(vars(DDP)), dict(os.environ)) == before[:2]
    with pytest.raises(RuntimeError, match="was undone"), outer:
        pass


@on_two_ranks
def test_an_error_undoes_it_and_a_wrapper_outlives_it():
    with pytest.raises(KeyError), lazyreduce.patch():
        wrapper = DDP(Experts())
        raise KeyError
    assert not is_ours(DDP(mlp(4, 4)))
    check_trains_experts(wrapper)


@on_two_ranks
def test_another_librarys_patch_outlives_ours():
    original, calls = DDP.__init__, []
    with lazyreduce.patch():
        inner = DDP.__init__
        DDP.__init__ = lambda *args: calls.append(inner(*args))
        assert is_ours(DDP(mlp(4, 4)))
    try:
        assert not is_ours(DDP(mlp(4, 4))) and len(calls) == 2
    finally:
        DDP.__init__ = original


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"comm_dtyp": None}, TypeError, "Did you mean 'comm_dtype'"),
        ({"buffers": True}, ValueError, "buffers must be one of"),
        ({"overlap": "yes"}, ValueError, "overlap must be one of"),
        ({"group": [0, 1]}, TypeError, "group must be a process group"),
    ],
)
def test_bad_options_fail_at_the_call_and_patch_nothing(options, error, message):
    before = dict(vars(DDP)), dict(os.environ)
    with pytest.raises(error, match=message):
        lazyreduce.patch(**options)
    assert (dict(vars(DDP)), dict(os.environ)) == before


@on_two_ranks
def test_an_iterator_in_exclude_serves_every_wrapper():
    model = mlp(4, 4, 4)
    with lazyreduce.patch(exclude=model[0].parameters()):
        for _ in range(2):
            take_steps(DDP(model))
            assert_equal_on_all_ranks(model[2].weight.grad)
            assert not torch.equal(*from_all_ranks(model[0].weight.grad))


@on_two_ranks
def test_rank_0_logs_once_that_it_has_taken_effect():
    with logged() as lines, lazyreduce.patch(overlap=True):
        assert not lines
        Early(Experts()), DDP(Experts())
    expected = [f"lazyreduce {TOOK_EFFECT}: Early(Experts, overlap=True)"]
    assert lines == ([] if dist.get_rank() else expected)


@on_two_ranks
def test_it_says_so_if_nothing_was_built():
    with contextlib.redirect_stderr(io.StringIO()) as errors, lazyreduce.patch():
        pass
    assert errors.getvalue().count(NO_EFFECT) == 1


@on_two_ranks
def test_it_writes_no_file():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("tempfile.tempdir", folder),
        lazyreduce.patch(),
    ):
        assert not os.listdir(folder)


@pytest.mark.parametrize("is_rank", [False, True])
@on_two_ranks
def test_only_a_rank_says_that_nothing_was_built_after_a_child_has_run(is_rank):
    errors, child = io.StringIO(), [sys.executable, "-c", "sum(range(10**7))"]
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        if not is_rank:
            del os.environ["LOCAL_RANK"]
        with contextlib.redirect_stderr(errors), lazyreduce.patch():
            subprocess.check_call(child)
    assert errors.getvalue().count(NO_EFFECT) == is_rank


@on_two_ranks
def test_switched_class_gives_the_type_of_a_switched_wrapper():
    with lazyreduce.patch():
        for kind in (DDP, Early):
            assert type(kind(Experts())) is lazyreduce.switched_class(kind)
    with pytest.raises(TypeError, match="torch's DDP class or a subclass"):
        lazyreduce.switched_class(nn.Linear)


@on_two_ranks
def test_it_says_once_that_the_script_has_cut_off_its_children():
    with mock.patch.dict(os.environ), logged() as lines, lazyreduce.patch():
        os.environ["PYTHONPATH"] = "src"
        DDP(Experts()), DDP(Experts())
    assert sum("was overwritten" in line for line in lines) == 1


@on_two_ranks
def test_it_refuses_to_hide_an_earlier_patch():
    earlier = functools.partialmethod(DDP.__init__, broadcast_buffers=False)
    with (
        mock.patch.object(DDP, "__init__", earlier),
        pytest.raises(RuntimeError, match="replaced the __init__"),
    ):
        lazyreduce.patch()
    assert not is_ours(DDP(mlp(4, 4)))


@on_two_ranks
def test_it_refuses_to_come_after_a_wrapper_unless_that_is_garbage():
    theirs = Early(mlp(4, 4))
    with pytest.raises(RuntimeError, match="too late for the Early"):
        lazyreduce.patch()
    vars(theirs)["cycle"] = theirs
    del theirs
    with lazyreduce.patch():
        assert is_ours(DDP(mlp(4, 4)))


@on_two_ranks
def test_it_refuses_to_build_torchs_wrapper_in_another_way():
    torchs_init = DDP.__init__
    torch.save(DDP(mlp(4, 4)), file := io.BytesIO())
    file.seek(0)
    with lazyreduce.patch():
        for build in (
            lambda: torch.load(file, weights_only=False),
            lambda: torchs_init(DDP.__new__(DDP), mlp(4, 4)),
        ):
            with pytest.raises(RuntimeError, match="in spite of lazyreduce's switch"):
                build()


@pytest.mark.parametrize("kind, scale", [(DDP, {}), (Early, {"scale": 3})])
@on_two_ranks
def test_a_saved_or_copied_wrapper_works_with_and_without_the_switch(kind, scale):
    def copies():
        file.seek(0)
        return torch.load(file, weights_only=False), copy.deepcopy(wrapper)

    with lazyreduce.patch():
        torch.save(wrapper := kind(Experts(), **scale), file := io.BytesIO())
        inside = copies()
    for other in (*inside, *copies()):
        assert type(other) is type(wrapper)
        check_trains_experts(other, **scale)


@pytest.mark.parametrize("kind", [DDP, Early])
@on_two_ranks
def test_torchs_own_tools_take_the_wrapper_for_ddp(kind):
    from torch.distributed.checkpoint.state_dict import _get_fqns, get_state_dict

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from torch.distributed.optim import ZeroRedundancyOptimizer

    def train():
        wrapper = kind(with_batch_norm())
        optimizer = ZeroRedundancyOptimizer(wrapper.parameters(), torch.optim.SGD, lr=0.1)
        take_steps(torch.compile(wrapper, backend="eager"), optimizer)
        assert get_state_dict(wrapper, [])[0].keys() == wrapper.module.state_dict().keys()
        if hasattr(_get_fqns, "cache_clear"):  # In torch 2.6 this keeps torch's wrapper alive.
            _get_fqns.cache_clear()
        return wrapper

    assert_trains_as_under_ddp(train)


@on_two_ranks
def test_torchs_replicate_trains_as_before():
    from torch.distributed._composable import replicate

    assert_trains_as_under_ddp(lambda: take_steps(replicate(mlp_from_seed())))


def mlp_from_seed():
    torch.manual_seed(0)
    return mlp(4, 4)
