import copy
import functools
import tempfile

import pytest
import torch
import training_cases as cases
from training_cases import on_two_ranks

import lazyreduce

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from lazyreduce.integrations.transformers import LazyReduceTrainer  # noqa: E402


class Task(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return {"loss": self.model(batch)}


def arguments(folder, **settings):
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": cases.BATCH,
        "gradient_accumulation_steps": cases.ACCUMULATE,
        "max_grad_norm": cases.CLIP,
        "num_train_epochs": cases.EPOCHS,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(folder), **{**defaults, **settings})


def train(
    model,
    ddp=False,
    precision=None,
    epochs=cases.EPOCHS,
    batch_size=cases.BATCH,
    save=None,
    resume=None,
    clip=cases.CLIP,
    kind=LazyReduceTrainer,
    **options,
):
    with tempfile.TemporaryDirectory() as scratch:
        args = arguments(
            save or scratch,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            num_train_epochs=epochs,
            max_grad_norm=clip,
            per_device_train_batch_size=batch_size,
            save_strategy="epoch" if save else "no",
        )
        trainer = (transformers.Trainer if ddp else kind)(
            Task(model),
            args,
            train_dataset=[{"batch": row} for row in cases.rows()],
            optimizers=(cases.sgd(model), None),
            **options,
        )
        scaler = torch.amp.GradScaler("cpu", cases.SCALE) if precision == "fp16" else None
        if scaler:  # Accelerate sets these up on GPUs alone.
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, scaler
        trainer.train(resume and str(resume / "checkpoint-3"))
    return scaler and scaler.get_scale()


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@on_two_ranks
def test_a_static_model_trains_as_under_ddp(precision):
    cases.check_matches_ddp(train, precision)


@on_two_ranks
def test_a_dynamic_model_trains_as_in_one_process_with_one_sync_per_step():
    cases.check_matches_one_process(train, short_group_counts_full=True)


@on_two_ranks
def test_buffers_are_broadcast_when_ddp_does_it_so_summed_counts_are_right():
    cases.check_broadcasts_buffers_when_ddp_does(train, short_group_counts_full=True)


@on_two_ranks
def test_overlap_sends_early_and_trains_as_in_one_process():
    cases.check_overlaps(train, short_group_counts_full=True)


@pytest.mark.parametrize("written_by_ddp", [False, True])
@on_two_ranks
def test_training_resumes_from_a_checkpoint(tmp_path, written_by_ddp):
    cases.check_resumes(train, tmp_path, written_by_ddp)


@on_two_ranks
def test_one_rank_may_look_at_gradients_of_its_own_between_clipping_and_the_step():
    class Probing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                parameters = [p for p in model.parameters() if p.grad is not None]
                torch.autograd.grad(sum(p.sum() for p in parameters), parameters)

    cases.check_matches_ddp(functools.partial(train, callbacks=[Probing()]), None)


@on_two_ranks
def test_options_reach_sync():
    cases.check_passes_options_on(train)


@on_two_ranks
def test_clipping_covers_all_ranks_excluded_parameters():
    cases.check_treats_excluded_gradients_as_one_process(train, None, cases.CLIP)


@on_two_ranks
def test_it_mixes_with_a_trainer_that_has_its_own_training_step():
    class Custom(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs)["loss"] / cases.ACCUMULATE
            self.accelerator.backward(loss)
            return loss.detach()

    class Mixed(LazyReduceTrainer, Custom):
        pass

    cases.check_matches_one_process(lambda model: train(model, kind=Mixed))


@on_two_ranks
def test_every_token_counts_alike_and_the_saved_model_loads(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=8, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    model = transformers.GPT2LMHeadModel(config)
    expected = copy.deepcopy(model)
    tokens = torch.randint(16, (8, 10))
    labels = tokens.masked_fill(torch.arange(10) > torch.arange(1, 9)[:, None], -100)
    labels[:, 0] = -100  # Nothing predicts it, yet for GPT-2 Trainer would count it.
    trainer = LazyReduceTrainer(
        model,
        arguments(tmp_path, num_train_epochs=1, max_grad_norm=0),
        train_dataset=[{"input_ids": t, "labels": label} for t, label in zip(tokens, labels)],
        optimizers=(cases.sgd(model), None),
    )
    trainer.train()
    trainer.save_model()
    torch.distributed.barrier()

    expected(input_ids=tokens, labels=labels).loss.backward()
    cases.sgd(expected).step()
    lazyreduce.check_replicas(model)
    cases.assert_same(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), expected)


def test_it_works_in_a_single_process():
    cases.check_works_alone(train, short_group_counts_full=True)


@pytest.mark.parametrize("argument, rival", [("fsdp", "FSDP"), ("deepspeed", "DeepSpeed")])
def test_sharding_is_refused(tmp_path, argument, rival):
    args = arguments(tmp_path)
    setattr(args, argument, True)  # Passing it would need a GPU, or DeepSpeed.
    with pytest.raises(ValueError, match=f"cannot be combined with {rival}.*{argument}="):
        LazyReduceTrainer(Task(cases.Static()), args)


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="comm_dtype must be one of"):
        LazyReduceTrainer(comm_dtype=torch.int8)
