import pickle
from datetime import timedelta

import pytest
import torch
import training_cases as cases
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from training_cases import on_two_ranks

pl = pytest.importorskip("lightning.pytorch")

from lightning.pytorch.plugins import FSDPPrecision, MixedPrecision  # noqa: E402

from lazyreduce.integrations.lightning import LazyReduceStrategy  # noqa: E402


class Task(pl.LightningModule):
    def __init__(self, model, skipped=(), optimizer=cases.sgd):
        super().__init__()
        self.model, self.skipped, self.make_optimizer = model, skipped, optimizer

    def training_step(self, batch):
        return None if int(batch[0, 0]) in self.skipped else self.model(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self)


def make_trainer(strategy, **settings):
    return pl.Trainer(
        accelerator="cpu",
        devices=2 if torch.distributed.is_initialized() else 1,
        strategy=strategy,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **{"max_epochs": 1, **settings},
    )


def shard(batch_size=cases.BATCH):
    """Rank 0 has the even rows, and rank 1 the odd ones."""
    return torch.utils.data.DataLoader(cases.rows()[cases.rank() :: 2], batch_size=batch_size)


def train(
    model,
    ddp=False,
    precision=None,
    epochs=cases.EPOCHS,
    save=None,
    resume=None,
    clip=cases.CLIP,
    skipped=(),
    **options,
):
    scaler = torch.amp.GradScaler("cpu", cases.SCALE) if precision == "fp16" else None
    mixed = {"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(precision)
    trainer = make_trainer(
        "ddp" if ddp else LazyReduceStrategy(**options),
        max_epochs=epochs,
        accumulate_grad_batches=cases.ACCUMULATE,
        gradient_clip_val=clip,
        plugins=mixed and MixedPrecision(mixed, "cpu", scaler),
    )
    trainer.fit(Task(model, skipped), shard(), ckpt_path=resume and resume / "last.ckpt")
    if save:
        trainer.save_checkpoint(save / "last.ckpt")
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
    hook, wrapper = default_hooks.allreduce_hook, default_hooks.fp16_compress_wrapper
    cases.check_passes_hooks_on(train, ddp_comm_hook=hook, ddp_comm_wrapper=wrapper)


@pytest.mark.parametrize("period", [1, 100])
@on_two_ranks
def test_post_local_sgd_averages_the_models_in_its_period(period):
    model, state = cases.Static(), post_localSGD_hook.PostLocalSGDState(None, None, 2, False)
    hook = post_localSGD_hook.post_localSGD_hook
    train(model, ddp_comm_state=state, ddp_comm_hook=hook, model_averaging_period=period)
    assert torch.equal(*cases.from_all_ranks(model.net[0].weight)) == (period == 1)


@on_two_ranks
def test_options_reach_sync():
    cases.check_passes_options_on(train)


@cases.EXCLUDED
@on_two_ranks
def test_clipping_and_the_scaler_cover_all_ranks_excluded_parameters(precision, clip):
    cases.check_treats_excluded_gradients_as_one_process(train, precision, clip)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("skipped", [(1,), (5,), (1, 5, 16), (16, 17)], ids=str)
@on_two_ranks
def test_a_training_step_that_returns_none_counts_as_zeros(skipped, precision):
    """Skipped are a group's first batch, its last, whole groups, and a step on both ranks."""

    def loss_of(model, batch):
        kept = [half for half in (batch[0::2], batch[1::2]) if int(half[0, 0]) not in skipped]
        return sum((model(half) / 2 for half in kept), torch.zeros((), requires_grad=True))

    model = cases.Dynamic()
    train(model, skipped=skipped, precision=precision)
    tolerance = {"atol": 2e-3, "rtol": 0} if precision else {}
    cases.assert_same(model, cases.in_one_process(loss_of=loss_of), **tolerance)


@on_two_ranks
def test_on_after_backward_sees_synced_gradients():
    seen = []

    class Watched(Task):
        def on_after_backward(self):
            seen.append(torch.equal(*cases.from_all_ranks(self.model.weight.grad)))

    trainer = make_trainer("lazyreduce", accumulate_grad_batches=2)
    trainer.fit(Watched(cases.Regression()), shard())
    assert seen == [False, True, False, True, True]


@on_two_ranks
def test_manual_optimization_with_two_optimizers_matches_one_process():
    class Playing(Task):
        def training_step(self, batch):
            game = self.model
            cases.play(batch, game.generator, game.critic, self.optimizers(), self.manual_backward)

        def configure_optimizers(self):
            return cases.sgd(self.model.generator), cases.sgd(self.model.critic)

    task = Playing(cases.Game())
    task.automatic_optimization = False
    with cases.counting_reductions() as spy:
        make_trainer("lazyreduce").fit(task, shard())
    assert spy.call_count == 2 * len(shard())
    cases.assert_same(task.model, cases.game_in_one_process())


@on_two_ranks
def test_a_line_search_takes_the_steps_of_one_process():
    task = Task(cases.Regression(), optimizer=cases.lbfgs)
    make_trainer("lazyreduce").fit(task, shard(cases.ROWS // 2))
    cases.check_lbfgs(task.model)


@on_two_ranks
def test_the_fsdp_plugin_is_refused():
    trainer = make_trainer("lazyreduce", plugins=FSDPPrecision("32-true"))
    with pytest.raises(ValueError, match="cannot be combined with FSDP"):
        trainer.fit(Task(cases.Static()), shard())


def test_it_works_in_a_single_process(tmp_path):
    model = cases.Dynamic()
    trainer = make_trainer(
        "lazyreduce",
        max_epochs=cases.EPOCHS,
        accumulate_grad_batches=cases.ACCUMULATE,
        gradient_clip_val=cases.CLIP,
    )
    with cases.alone_in_a_group(tmp_path):
        trainer.fit(Task(model), cases.loader(2 * cases.BATCH))
    cases.assert_same(model, cases.in_one_process())


def test_bad_options_fail_at_construction():
    with pytest.raises(TypeError, match="Did you mean 'unused'"):
        LazyReduceStrategy(unusd="error")
    with pytest.raises(ValueError, match="buffers must be one of"):
        LazyReduceStrategy(buffers="sum")


def test_lightning_cli_takes_ddps_arguments_and_ours(monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    monkeypatch.setattr("sys.argv", ["train.py"])
    given = {"find_unused_parameters": True, "broadcast_buffers": False, "unused": "zeros"}
    strategy = {"class_path": f"{LazyReduceStrategy.__module__}.LazyReduceStrategy"}
    trainer = {"strategy": {**strategy, "init_args": given}, "accelerator": "cpu", "logger": False}
    arguments = {"trainer": trainer, "seed_everything": False}
    cli = LightningCLI(BoringModel, run=False, args=arguments)
    options = cli.trainer.strategy._options
    assert (options.buffers, options.unused) == (None, "zeros")
    assert "find_unused_parameters: true" in cli.parser.dump(cli.config)


def test_ddp_arguments_carry_over_and_survive_the_pickling_that_spawn_needs():
    strategy = LazyReduceStrategy(find_unused_parameters=True, broadcast_buffers=False, timeout=7)
    strategy = pickle.loads(pickle.dumps(strategy))
    assert strategy._options.buffers is None
    assert strategy._timeout == timedelta(seconds=7)


class Evaluated(Task):
    def validation_step(self, batch):
        self.model(batch)

    test_step = predict_step = validation_step


class Unsized(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([] if cases.rank() else cases.rows().split(4))


class Manual(Evaluated):
    def __init__(self, model):
        super().__init__(model)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.model(batch))
        self.optimizers().step()


@pytest.mark.parametrize("kind", [Evaluated, Manual])
@on_two_ranks
def test_validation_within_fit_finds_the_buffers_that_it_would_under_ddp(kind):
    ours, theirs = cases.Router(), cases.Router()
    for model, strategy in ((ours, "lazyreduce"), (theirs, "ddp")):
        trainer = make_trainer(strategy, val_check_interval=2, limit_val_batches=2)
        trainer.fit(kind(model), shard(), shard())
    assert ours.found == theirs.found


@pytest.mark.parametrize("has_length", [False, True])
@on_two_ranks
def test_a_rank_may_have_no_batch_to_validate(has_length):
    class Barrier(Evaluated):
        def on_train_epoch_end(self):
            torch.distributed.barrier()

    task, batches = Barrier(cases.Router()), list(Unsized()) if has_length else Unsized()
    task.allow_zero_length_dataloader_with_multiple_devices = has_length
    trainer = make_trainer(LazyReduceStrategy(), num_sanity_val_steps=0)
    trainer.fit(task, shard(), torch.utils.data.DataLoader(batches, batch_size=None))
    assert len(task.model.found) == (10, 5)[cases.rank()]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@on_two_ranks
def test_evaluation_broadcasts_all_but_the_excluded_parameters(stage):
    task = Evaluated(cases.Static())
    getattr(make_trainer(LazyReduceStrategy(exclude="*net.3.*")), stage)(task, shard())
    assert torch.equal(*cases.from_all_ranks(task.model.net[0].weight))
    assert not torch.equal(*cases.from_all_ranks(task.model.net[3].weight))
    assert not hasattr(task, "_ddp_params_and_buffers_to_ignore")


@on_two_ranks
def test_a_sum_is_clipped_after_unscaling_beside_excluded_parameters():
    model = cases.WithOwnExpert(False)
    train(model, precision="fp16", exclude="*own", divisor=2)
    expected = cases.WithOwnExpert(False)
    train(expected, exclude="*own")
    cases.assert_same(model, expected)
