import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
import training_cases as cases
from torch.utils.checkpoint import checkpoint
from training import assert_equal_on_all_ranks, data, mean_over_ranks, mlp
from training_cases import on_two_ranks

import lazyreduce

accelerate = pytest.importorskip("accelerate")

from accelerate.state import AcceleratorState, GradientState  # noqa: E402
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs  # noqa: E402

from lazyreduce.integrations.accelerate import LazyReduceAccelerator  # noqa: E402


def fresh(kind=LazyReduceAccelerator, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return kind(cpu=True, **settings)


def train(
    model,
    ddp=False,
    precision=None,
    epochs=cases.EPOCHS,
    batch_size=cases.BATCH,
    save=None,
    resume=None,
    clip=cases.CLIP,
    **options,
):
    accelerator = fresh(
        accelerate.Accelerator if ddp else LazyReduceAccelerator,
        mixed_precision=precision,
        gradient_accumulation_steps=cases.ACCUMULATE,
        **options,
    )
    if precision == "fp16":  # Accelerate sets these up on GPUs alone.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", cases.SCALE)
    model, optimizer, batches = accelerator.prepare(
        model, cases.sgd(model), cases.loader(batch_size)
    )
    if resume:
        accelerator.load_state(resume)
    for _ in range(1 if resume else 0, epochs):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
    return accelerator.scaler and accelerator.scaler.get_scale()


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
    handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    cases.check_passes_hooks_on(train, kwargs_handlers=[handler])


@pytest.mark.parametrize("through_data", [False, True])
@on_two_ranks
def test_gradients_that_are_written_in_place_are_synced(through_data):
    accelerator, model = fresh(), torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    clip = functools.partial(accelerator.clip_grad_value_, list(model.parameters()), 2.5)
    cases.check_syncs_gradients_written_in_place(model, clip, optimizer.step, through_data)


@on_two_ranks
def test_options_reach_sync():
    cases.check_passes_options_on(train)


@cases.EXCLUDED
@on_two_ranks
def test_clipping_and_the_scaler_cover_all_ranks_excluded_parameters(precision, clip):
    cases.check_treats_excluded_gradients_as_one_process(train, precision, clip)


@on_two_ranks
def test_ddp_kwargs_can_turn_the_broadcast_of_buffers_off():
    model = cases.Static()
    train(model, kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)])
    lazyreduce.check_replicas(model)
    assert not torch.equal(*cases.from_all_ranks(model.net[1].running_mean))


def prepared(model, kind=LazyReduceAccelerator, **settings):
    """Returns the model as prepared, and a function that takes a step on a loss, or on none."""
    accelerator = fresh(kind, **settings)
    net, optimizer = accelerator.prepare(model, cases.sgd(model))

    def step(*losses):
        for loss in losses:
            accelerator.backward(loss())
        optimizer.step()
        optimizer.zero_grad()

    return net, step


def my_rows():
    return cases.rows()[cases.rank() :: 2]


@pytest.mark.parametrize("how", ["two forwards", "evaluation mode", "compiled", "wrapped later"])
@on_two_ranks
def test_each_forward_finds_the_buffers_that_it_would_under_ddp(how):
    ours, theirs = cases.Router(), cases.Router()
    for model, kind in ((ours, LazyReduceAccelerator), (theirs, accelerate.Accelerator)):
        net, step = prepared(model.train(how != "evaluation mode"), kind)
        if how == "compiled" and model is ours:
            net = torch.compile(net, backend="eager")
        if how == "wrapped later":
            net, step = prepared(model, accelerate.Accelerator)
            with net.no_sync():
                net(my_rows()).backward()
        for _ in range(3):
            step(lambda net=net: sum(net(my_rows()) for _ in range(1 + (how == "two forwards"))))
    assert ours.found == theirs.found


@pytest.mark.parametrize("how", ["explicit", "forward is not called", "checkpointed"])
@on_two_ranks
def test_buffers_are_broadcast_after_backward_if_asked_or_if_no_forward_is_seen(how):
    options = {"buffers": "broadcast"} if how == "explicit" else {}
    model, step = prepared(cases.Router(), **options)
    step(lambda: model(my_rows()))
    run = {
        "explicit": model,
        "forward is not called": model.forward,
        "checkpointed": functools.partial(checkpoint, model, use_reentrant=True),
    }[how]
    step(lambda: run(my_rows().requires_grad_()))
    lazyreduce.check_replicas(model, include_buffers=True)


@pytest.mark.parametrize("set_to_none", [True, False])
@on_two_ranks
def test_the_backward_of_a_second_model_leaves_the_counts_of_one_that_has_stepped(set_to_none):
    accelerator, models = fresh(), [cases.Router(), cases.Regression()]
    *_, first, second = accelerator.prepare(*models, *map(cases.sgd, models))
    for _ in range(2):
        for model, optimizer in zip(models, (first, second)):
            optimizer.zero_grad(set_to_none)
            accelerator.backward(model(my_rows()[: 2 + cases.rank()]))
            optimizer.step()
        assert models[0].counts.sum() == 2 + cases.rank()
        models[0].counts.zero_()


@pytest.mark.parametrize("passes", [(2, 0), (0, 2), (1, 2), (2, 1)], ids=str)
@on_two_ranks
def test_counts_stay_right_when_ranks_differ_in_how_often_they_run_forward(passes):
    model, step = prepared(cases.Router())
    for _ in range(2):
        step(*[lambda: model(my_rows())] * passes[cases.rank()])
        assert model.counts.sum() == len(my_rows()) * passes[cases.rank()]
        model.counts.zero_()
    model.bias += 1 + cases.rank()
    step(lambda: model(my_rows()))
    assert model.bias.tolist() == [1, 1]


@pytest.mark.parametrize("lone_rank", [0, 1])
@on_two_ranks
def test_one_rank_may_validate_trace_or_train_a_copy_alone(lone_rank):
    model, step = prepared(cases.Static())
    step(lambda: model(my_rows()))
    expected = cases.from_all_ranks(model.net[1].running_mean)[0]
    if cases.rank() == lone_rank:
        assert b"lazyreduce" not in pickle.dumps(model)
        copy.deepcopy(model)(my_rows()).backward()
        model.eval()(my_rows())
        assert torch.equal(model.net[1].running_mean, expected)
        with torch.no_grad():
            model.train()(my_rows())
        torch.export.export(model, (my_rows(),), strict=False)
    torch.distributed.barrier()
    if cases.rank() == lone_rank:
        model(my_rows())
    lazyreduce.check_replicas(model)  # The forward goes ahead, since this is no event of a step.


@on_two_ranks
def test_validation_keeps_statistics_that_the_program_has_set_since_the_step():
    model, step = prepared(cases.Static())
    step(lambda: model(my_rows()))
    model.net[1].running_mean.data.fill_(7)
    model.eval()(my_rows())
    assert model.net[1].running_mean.eq(7).all()


@on_two_ranks
def test_a_buffer_that_was_none_at_the_set_up_stays_local():
    model = cases.Regression()
    model.register_buffer("cache", None)
    model, step = prepared(model)
    model.cache = torch.ones(1 + cases.rank())
    for _ in range(2):
        step(lambda: model(my_rows()))
    lazyreduce.check_replicas(model)


@on_two_ranks
def test_two_models_and_a_gradient_penalty_match_one_process():
    accelerator, game = fresh(), cases.Game()
    players = game.generator, game.critic
    *parts, batches = accelerator.prepare(*players, *map(cases.sgd, players), cases.loader())
    for batch in batches:
        cases.play(batch, *parts[:2], parts[2:], accelerator.backward)
    cases.assert_same(game, cases.game_in_one_process())


@pytest.mark.parametrize("clips", [False, True])
@on_two_ranks
def test_a_rank_that_runs_out_of_data_keeps_stepping(clips):
    accelerator, model = fresh(), cases.Regression()
    expected = cases.like_rank_0(cases.Regression)
    model, optimizer = accelerator.prepare(model, cases.sgd(model))
    batches = cases.rows().split(5)
    for batch, active in lazyreduce.lockstep([batches[:3], batches[3:]][cases.rank()]):
        if active:
            accelerator.backward(model(batch))
        if clips:
            accelerator.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    reference = cases.sgd(expected)
    for group in ([0, 3], [1], [2]):
        (sum(expected(batches[i]) for i in group) / 2).backward()
        torch.nn.utils.clip_grad_value_(expected.parameters(), 0.1 if clips else torch.inf)
        reference.step()
        reference.zero_grad()
    cases.assert_same(model, expected)


@on_two_ranks
def test_a_line_search_takes_the_steps_of_one_process():
    accelerator, model = fresh(), cases.Regression()
    model, optimizer = accelerator.prepare(model, cases.lbfgs(model))
    cases.step_with_closure(model, optimizer, cases.rows()[cases.rank() :: 2], accelerator.backward)
    cases.check_lbfgs(model)


@on_two_ranks
def test_a_compiled_model_accumulates_and_syncs():
    accelerator = fresh(dynamo_backend="eager", gradient_accumulation_steps=2)
    model = accelerator.prepare(cases.Regression())
    for synced in (False, True):
        with accelerator.accumulate(model):
            accelerator.backward(model(cases.rows()[cases.rank() :: 2]))
        assert torch.equal(*cases.from_all_ranks(model.weight.grad)) == synced


@on_two_ranks
def test_a_model_for_evaluation_stays_local():
    model = fresh().prepare_model(cases.Regression(), evaluation_mode=True)
    assert not torch.equal(*cases.from_all_ranks(model.weight))


@on_two_ranks
def test_a_plain_accelerator_still_wraps_the_model_afterwards():
    model = fresh().prepare(cases.Regression())
    wrapped = fresh(accelerate.Accelerator).prepare(model)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)


@on_two_ranks
def test_join_is_refused():
    with pytest.raises(NotImplementedError, match="lockstep"):
        fresh().join_uneven_inputs([])


def test_it_works_in_a_single_process():
    cases.check_works_alone(train)


def test_a_prepared_optimizer_can_be_pickled():
    model = cases.Regression()
    model, optimizer = fresh().prepare(model, cases.sgd(model))
    assert pickle.loads(pickle.dumps(optimizer)).state_dict() == optimizer.state_dict()


@pytest.mark.parametrize("rival", ["FSDP", "DeepSpeed"])
def test_sharding_is_refused_as_an_argument_and_from_the_launcher(rival, monkeypatch):
    with pytest.raises(ValueError, match=f"cannot be combined with {rival}"):
        fresh(**{f"{rival.lower()}_plugin": object()})
    monkeypatch.setenv(f"ACCELERATE_USE_{rival.upper()}", "true")
    with pytest.raises(ValueError, match=f"cannot be combined with {rival}"):
        fresh()


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="unused must be one of"):
        fresh(unused="ignore")


@on_two_ranks
def test_clipping_after_a_bare_backward_raises_before_any_weight_changes():
    accelerator, model = fresh(), cases.Regression()
    model, optimizer = accelerator.prepare(model, cases.sgd(model))
    before = model.weight.clone()
    model(cases.rows()[cases.rank() :: 2]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match=r"(?s)clipping.*the framework's backward"):
        optimizer.step()
    assert torch.equal(model.weight, before)


@on_two_ranks
def test_excluded_parameters_alone_are_clipped_on_each_rank_even_if_one_has_frozen_them():
    accelerator, model = fresh(exclude="own"), cases.WithOwnExpert(False)
    model.own.requires_grad_(cases.rank() == 0)
    accelerator.backward(accelerator.prepare(model)(cases.rows()))
    assert accelerator.clip_grad_norm_([model.own], 1) == (3, 0)[cases.rank()]


@pytest.mark.parametrize("passes", [(2, 2), (2, 1), (1, 0)], ids=str)
@on_two_ranks
def test_a_gradient_that_some_ranks_discard_does_not_reach_the_step(passes):
    """Adversarial training runs backward to find an input, zeroes, and then trains on that."""
    accelerator, twin, rank = fresh(), mlp(4, 4), dist.get_rank()
    model = copy.deepcopy(twin)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    def step():
        for attempt in range(passes[rank]):
            accelerator.backward(model(data(rank, attempt)).sum())
        if passes[rank]:
            optimizer.zero_grad()
            accelerator.backward(model(data(rank)).sum())
        optimizer.step()

    if passes[0] != passes[1]:
        with pytest.raises(lazyreduce.MismatchError, match=r"only rank \d zeroed.*autograd.grad"):
            step()
        return
    step()
    mean_over_ranks(lambda rank: twin(data(rank)).sum()).backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


@on_two_ranks
def test_a_finished_model_that_keeps_its_last_gradients_is_left_alone():
    accelerator, models = fresh(), [mlp(4, 4), mlp(4, 4)]
    for model in models:
        _, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in range(3):
            optimizer.zero_grad()
            accelerator.backward(model(data(dist.get_rank(), step)).sum())
            optimizer.step()
        assert lazyreduce.last_report(model).reduced == ("0.weight", "0.bias")
        assert_equal_on_all_ranks(model.state_dict())
        if accelerator.is_main_process:
            model.half()  # As for export.


@on_two_ranks
def test_weights_may_differ_within_the_first_step_as_under_sam():
    accelerator, model = fresh(), mlp(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    before, inputs = copy.deepcopy(model.state_dict()), data(dist.get_rank())
    with accelerator.no_sync(model):
        accelerator.backward(model(inputs).square().mean())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * parameter.grad
    optimizer.zero_grad()
    accelerator.backward(model(inputs).square().mean())
    model.load_state_dict(before)
    optimizer.step()
    assert_equal_on_all_ranks(model.state_dict())


@pytest.mark.parametrize("backward", ["the framework's", "bare"])
@on_two_ranks
def test_a_rank_that_skips_zeroing_along_with_backward_is_refused(backward):
    accelerator, model = fresh(), mlp(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    def step(has_batch):
        if has_batch:
            optimizer.zero_grad()
            loss = model(data(dist.get_rank())).sum()
            loss.backward() if backward == "bare" else accelerator.backward(loss)
        optimizer.step()

    step(True)
    with pytest.raises(lazyreduce.MismatchError, match=r"only rank 0 zeroed.*skips backward too"):
        step(dist.get_rank() == 0)
    step(True)
    assert_equal_on_all_ranks(model.state_dict())


@on_two_ranks
def test_an_overlap_keeps_the_accumulated_gradients_of_a_model_that_one_backward_misses():
    accelerator = fresh(overlap=True, transport="collective", bucket_mb=1e-5)
    models, grads = [mlp(4, 4, 4), mlp(4, 4, 4)], []
    optimizer = torch.optim.SGD(torch.nn.ModuleList(models).parameters(), 0.0)
    optimizer = accelerator.prepare(*models, optimizer)[-1]
    for used in [models] * 4 + [models[:1]]:
        accelerator.backward(sum(model(data(dist.get_rank())).sum() for model in used))
        optimizer.step()
        grads.append(copy.deepcopy([parameter.grad for parameter in models[1].parameters()]))
    torch.testing.assert_close(grads[-1], grads[-2])


@on_two_ranks
def test_a_model_that_trains_later_is_compared_at_its_own_first_sync():
    accelerator = fresh()
    first, second = accelerator.prepare(mlp(4, 4), mlp(4, 4))
    accelerator.backward(first(data(0)).sum())
    torch.nn.init.constant_(second[0].bias, dist.get_rank())
    with pytest.raises(lazyreduce.MismatchError, match="different values"):
        accelerator.backward(second(data(0)).sum())
