import functools
import gc
import weakref

import pytest
import torch
import training_cases as cases
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from training_cases import on_two_ranks

import lazyreduce

lightning_fabric = pytest.importorskip("lightning.fabric")

from lightning.fabric.plugins import DeepSpeedPrecision, MixedPrecision  # noqa: E402

from lazyreduce.integrations.fabric import LazyReduceStrategy  # noqa: E402


def launch(strategy="lazyreduce", devices=2, **settings):
    fabric = lightning_fabric.Fabric(
        accelerator="cpu", strategy=strategy, devices=devices, **settings
    )
    fabric.launch()
    return fabric


def mine(batch):
    return batch[cases.rank() :: torch.distributed.get_world_size()]


def train(
    model,
    ddp=False,
    precision=None,
    epochs=cases.EPOCHS,
    save=None,
    resume=None,
    clip=cases.CLIP,
    **options,
):
    scaler = torch.amp.GradScaler("cpu", cases.SCALE) if precision == "fp16" else None
    mixed = {"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(precision)
    fabric = launch(
        "ddp" if ddp else LazyReduceStrategy(**options),
        torch.distributed.get_world_size(),
        plugins=mixed and MixedPrecision(mixed, "cpu", scaler),
    )
    model, optimizer = fabric.setup(model, cases.sgd(model))
    state = {"model": model, "optimizer": optimizer, "epochs": 0}
    if resume:
        fabric.load(resume / "last.ckpt", state)
    batches = cases.loader(2 * cases.BATCH)
    for _ in range(state["epochs"], epochs):
        for count, batch in enumerate(batches, 1):
            steps = count % cases.ACCUMULATE == 0 or count == len(batches)
            with fabric.no_backward_sync(model, enabled=not steps):
                fabric.backward(model(mine(batch)) / cases.ACCUMULATE)
            if steps and clip:
                fabric.clip_gradients(model, optimizer, max_norm=clip, error_if_nonfinite=False)
            if steps:
                optimizer.step()
                optimizer.zero_grad()
    if save:
        fabric.save(save / "last.ckpt", {**state, "epochs": epochs})
    return scaler and scaler.get_scale()


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@on_two_ranks
def test_a_static_model_trains_as_under_ddp(precision):
    cases.check_matches_ddp(train, precision)


@on_two_ranks
def test_a_dynamic_model_trains_as_in_one_process_with_one_sync_per_step():
    cases.check_matches_one_process(train)


@on_two_ranks
def test_buffers_are_broadcast_when_ddp_does_it_so_summed_counts_are_right():
    cases.check_broadcasts_buffers_when_ddp_does(train)


@on_two_ranks
def test_overlap_sends_early_and_trains_as_in_one_process():
    cases.check_overlaps(train)


@pytest.mark.parametrize("written_by_ddp", [False, True])
@on_two_ranks
def test_training_resumes_from_a_checkpoint(tmp_path, written_by_ddp):
    cases.check_resumes(train, tmp_path, written_by_ddp)


@on_two_ranks
def test_a_communication_hook_is_passed_on():
    cases.check_passes_hooks_on(train, ddp_comm_hook=default_hooks.fp16_compress_hook)


@on_two_ranks
def test_a_hook_has_buckets_of_their_own_for_two_models_with_the_same_names():
    def hook(state, bucket):
        owners.setdefault(bucket.index(), set()).update(map(id, bucket.parameters()))
        return default_hooks.allreduce_hook(state, bucket)

    fabric, owners = launch(LazyReduceStrategy(ddp_comm_hook=hook)), {}
    models = [fabric.setup_module(nn.Linear(4, 1, bias=False)) for _ in range(2)]
    for model in models * 2:
        fabric.backward(model(torch.ones(4)).sum())
        model.zero_grad()
    assert list(owners.values()) == [{id(model.weight)} for model in models]


@pytest.mark.parametrize("through_data", [False, True])
@on_two_ranks
def test_gradients_that_are_written_in_place_are_synced(through_data):
    fabric, model = launch(), nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    clip = functools.partial(fabric.clip_gradients, model, optimizer, clip_val=2.5)
    cases.check_syncs_gradients_written_in_place(model, clip, optimizer.step, through_data)


@on_two_ranks
def test_options_reach_sync():
    cases.check_passes_options_on(train)


@cases.EXCLUDED
@on_two_ranks
def test_clipping_and_the_scaler_cover_all_ranks_excluded_parameters(precision, clip):
    cases.check_treats_excluded_gradients_as_one_process(train, precision, clip)


def play(game, fabric):
    generator, first = fabric.setup(game.generator, cases.sgd(game.generator))
    critic, second = fabric.setup(game.critic, cases.sgd(game.critic))
    for batch in cases.loader(2 * cases.BATCH):
        cases.play(mine(batch), generator, critic, (first, second), fabric.backward)


@on_two_ranks
def test_two_models_and_a_gradient_penalty_match_one_process():
    game = cases.Game()
    play(game, launch())
    cases.assert_same(game, cases.game_in_one_process())


@on_two_ranks
def test_syncing_buffers_spares_a_graph_that_is_still_needed():
    fabric, model = launch(), cases.Static()
    net = fabric.setup(model)
    model.net[1].eval()  # Its graph then saves the statistics.
    first = net(cases.rows())
    model.net[1].num_batches_tracked += cases.rank()
    fabric.backward(first + net(cases.rows()))
    lazyreduce.check_replicas(model, include_buffers=True)


@on_two_ranks
def test_a_glob_must_match_in_some_model_but_not_in_each():
    game = cases.Game(norm=True)
    play(game, launch(LazyReduceStrategy(exclude="1.running_mean")))
    game.generator.eval()(torch.ones(1, 1))  # As under DDP, this gets rank 0's statistics.
    lazyreduce.check_replicas(game, exclude="*.running_mean", include_buffers=True)
    assert not torch.equal(*cases.from_all_ranks(game.generator[1].running_mean))
    with pytest.raises(ValueError, match=r"3\.weight"):
        play(cases.Game(), launch(LazyReduceStrategy(exclude="3.weight")))


def set_up_regression(fabric):
    model = cases.Regression()
    return fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))


def regression_after(loss_of, max_norm=torch.inf):
    model = cases.like_rank_0(cases.Regression)
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


@pytest.mark.parametrize(
    "passes, clips_with", [((2, 0), "fabric"), ((1, 3), "fabric"), ((2, 0), "torch")], ids=str
)
@on_two_ranks
def test_ranks_may_differ_in_how_often_they_run_backward(passes, clips_with):
    fabric = launch()
    model, optimizer = set_up_regression(fabric)
    batches = [cases.rows()[rank::2].split(2)[:count] for rank, count in enumerate(passes)]
    for batch in batches[cases.rank()]:
        fabric.backward(model(batch))
    if clips_with == "fabric":
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    lazyreduce.check_replicas(model)
    expected = regression_after(lambda m: sum(map(m, batches[0] + batches[1])) / 2, 0.1)
    cases.assert_same(model, expected)


@pytest.mark.parametrize("deferred", [False, True])
@on_two_ranks
def test_clipping_a_partial_gradient_is_an_error_on_all_ranks(deferred):
    fabric = launch()
    model, optimizer = set_up_regression(fabric)
    with fabric.no_backward_sync(model, enabled=deferred):
        fabric.backward(model(cases.rows()))
    with pytest.raises(lazyreduce.MismatchError, match="rank 0 changed gradients"):
        if cases.rank() == 1:
            fabric.backward(model(cases.rows()))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@on_two_ranks
def test_a_rank_may_idle_through_the_first_step_of_a_scaler():
    scaler = torch.amp.GradScaler("cpu", cases.SCALE)
    fabric = launch(plugins=MixedPrecision("16-mixed", "cpu", scaler))
    model, optimizer = set_up_regression(fabric)
    if cases.rank() == 0:
        fabric.backward(model(cases.rows()))
    optimizer.step()
    expected = regression_after(lambda m: m(cases.rows()) / 2)
    cases.assert_same(model, expected, atol=2e-3, rtol=0)


@on_two_ranks
def test_a_backward_that_bypasses_fabric_is_synced_at_the_step():
    fabric = launch()
    model, optimizer = set_up_regression(fabric)
    fabric.backward(model(mine(cases.rows())))
    model(mine(cases.rows())).backward()
    optimizer.step()
    cases.assert_same(model, regression_after(lambda m: 2 * m(cases.rows())))


@on_two_ranks
def test_a_rank_that_skips_clipping_is_an_error_on_all_ranks():
    fabric = launch()
    model, optimizer = set_up_regression(fabric)
    fabric.backward(model(cases.rows()))
    with pytest.raises(lazyreduce.MismatchError, match="rank 1 about to step"):
        if cases.rank() == 0:
            fabric.clip_gradients(model, optimizer, clip_val=0.1)
        optimizer.step()


@on_two_ranks
def test_a_sum_is_taken_once_and_never_twice():
    fabric = launch(LazyReduceStrategy(divisor=1))
    model, optimizer = set_up_regression(fabric)
    for _ in range(2):
        optimizer.zero_grad()
        fabric.backward(model(mine(cases.rows())))
    optimizer.step()
    cases.assert_same(model, regression_after(lambda m: 2 * m(cases.rows())))
    with pytest.raises(RuntimeError, match="would be counted again"):
        fabric.backward(model(cases.rows()))


@on_two_ranks
def test_a_line_search_takes_the_steps_of_one_process():
    fabric, model = launch(), cases.Regression()
    model, optimizer = fabric.setup(model, cases.lbfgs(model))
    cases.step_with_closure(model, optimizer, mine(cases.rows()), fabric.backward)
    cases.check_lbfgs(model)


@on_two_ranks
def test_a_dropped_model_is_freed_and_may_linger_on_one_rank():
    fabric = launch()
    old = fabric.setup(cases.Regression())
    fabric.backward(old(cases.rows()))
    watcher = weakref.ref(old.module)
    if cases.rank() == 0:
        del old
        gc.collect()
        assert watcher() is None
    model, optimizer = set_up_regression(fabric)
    fabric.backward(model(mine(cases.rows())))
    optimizer.step()
    cases.assert_same(model, regression_after(lambda m: m(cases.rows())))


@on_two_ranks
def test_a_model_that_fsdp_has_sharded_is_refused():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    with pytest.raises(TypeError, match="shard of FSDP"):
        launch().setup(fully_shard(nn.Linear(4, 4), mesh=mesh))


@on_two_ranks
def test_the_deepspeed_plugin_is_refused():
    with pytest.raises(ValueError, match="cannot be combined with DeepSpeed"):
        launch(plugins=DeepSpeedPrecision("32-true"))


def test_it_works_in_a_single_process(tmp_path):
    model = cases.Dynamic()
    with cases.alone_in_a_group(tmp_path):
        train(model)
    cases.assert_same(model, cases.in_one_process())


def test_bad_options_fail_at_construction():
    with pytest.raises(TypeError, match="Did you mean 'exclude'"):
        LazyReduceStrategy(excluded="head.*")
