"""Subclasses of the Transformers Trainer, by the mixin and by the switch, beside their own DDP."""

import pytest
import torch
from switched import on_two_ranks, switched
from training import counting_reductions
from training_cases import assert_same

import lazyreduce

TEXTS = [f"Row {row} says:" + " and so on" * (row % 5) + " the end." for row in range(16)]


def settings(folder):
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def language_model():
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes))
    return model, tokenizer


def sft(mix, folder):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = language_model()
    rows = Dataset.from_dict({"text": TEXTS})
    arguments = SFTConfig(**settings(folder))
    return mix(SFTTrainer)(model, arguments, train_dataset=rows, processing_class=tokenizer)


def dpo(mix, folder):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    (model, tokenizer), (reference, _) = language_model(), language_model()
    rows = Dataset.from_dict({"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS})
    arguments = DPOConfig(**settings(folder))
    return mix(DPOTrainer)(
        model, reference, arguments, train_dataset=rows, processing_class=tokenizer
    )


def grpo(mix, folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def lengths(completions, **_):
        return [float(len(text)) for text in completions]

    model, tokenizer = language_model()
    rows = Dataset.from_dict({"prompt": TEXTS[:8]})
    arguments = GRPOConfig(**settings(folder), num_generations=2, max_completion_length=4)
    return mix(GRPOTrainer)(model, lengths, arguments, rows, processing_class=tokenizer)


def embeddings(mix, folder, loss="MultipleNegativesRankingLoss", **options):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    rows = Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
    arguments = st.SentenceTransformerTrainingArguments(**settings(folder))
    criterion = getattr(losses, loss)(model, **options)
    return mix(st.SentenceTransformerTrainer)(model, arguments, rows, loss=criterion)


def cached_embeddings(mix, folder):
    """This loss runs further forward and backward passes inside backward."""
    return embeddings(mix, folder, "CachedMultipleNegativesRankingLoss", mini_batch_size=1)


def with_mixin(kind):
    from lazyreduce.integrations.transformers import LazyReduceTrainer

    class Mixed(LazyReduceTrainer, kind):
        pass

    return Mixed


def train(make, folder, mix=lambda kind: kind):
    trainer = make(mix, folder)
    before = [p.detach().clone() for p in trainer.model.parameters()]
    trainer.train()
    assert max((p - q).abs().max() for p, q in zip(trainer.model.parameters(), before)) > 1e-4
    lazyreduce.check_replicas(trainer.model)
    return trainer.model


@pytest.mark.parametrize("make", [sft, dpo, grpo, embeddings, cached_embeddings])
@on_two_ranks
def test_the_mixin_and_the_switch_train_as_ddp_does(make, tmp_path):
    expected = train(make, tmp_path)
    with counting_reductions() as reductions:
        assert_same(train(make, tmp_path, with_mixin), expected, atol=1e-6, rtol=1e-5)
    assert reductions.call_count == 2
    with switched():
        assert_same(train(make, tmp_path), expected, atol=1e-6, rtol=1e-5)
