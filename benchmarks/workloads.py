"""The models that are timed. Each builder returns a model whose forward gives the loss."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class Task(nn.Module):
    """`loss(net, inputs, step)` on inputs that differ between ranks."""

    def __init__(self, net: nn.Module, inputs: Tensor, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.inputs, self.loss = net, inputs, loss

    def forward(self, step: int) -> Tensor:
        return self.loss(self.net, self.inputs, step)


@dataclass(frozen=True)
class Workload:
    build: Callable[[], Task]
    has_unused_parameters: bool = False
    has_sparse_gradients: bool = False


def _own() -> torch.Generator:
    return torch.Generator().manual_seed(1 + dist.get_rank())


class _Residual(nn.Linear):
    """Without the skip, gradients of a deep stack vanish into slow denormal numbers."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, super().forward(x), alpha=0.05)


def _stack(layers: int, width: int, batch: int) -> Task:
    net = nn.Sequential(
        *((_Residual if layers > 10 else nn.Linear)(width, width) for _ in range(layers))
    )
    inputs = torch.randn(batch, width, generator=_own())
    return Task(net, inputs, lambda net, x, step: net(x).square().mean())


def _gpt() -> Task:
    def loss(net: nn.ModuleList, tokens: Tensor, step: int) -> Tensor:
        embedding, *layers = net
        x = embedding(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(128, device=x.device)
        for layer in layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(F.linear(x[0], embedding.weight), tokens[0, 1:])

    embedding = nn.Embedding(8192, 384)
    nn.init.normal_(embedding.weight, std=0.02)
    layers = [nn.TransformerEncoderLayer(384, 6, 1536, 0.0, batch_first=True) for _ in range(6)]
    tokens = torch.randint(8192, (1, 129), generator=_own())
    return Task(nn.ModuleList([embedding, *layers]), tokens, loss)


def _experts() -> Task:
    def loss(net: nn.ModuleList, x: Tensor, step: int) -> Tensor:
        first, second = random.Random(step * 4096 + dist.get_rank()).sample(list(net), 2)
        return (first(x) + second(x)).square().mean()

    net = nn.ModuleList(nn.Linear(896, 896) for _ in range(32))
    return Task(net, torch.randn(16, 896, generator=_own()), loss)


def _mixed() -> Task:
    def loss(net: nn.ModuleList, x: Tensor, step: int) -> Tensor:
        trunk, experts = net
        first, second = random.Random(step * 4096 + dist.get_rank()).sample(list(experts), 2)
        return second(first(trunk(x))).square().mean()

    trunk = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    net = nn.ModuleList([trunk, nn.ModuleList(nn.Linear(1024, 1024) for _ in range(16))])
    return Task(net, torch.randn(512, 1024, generator=_own()), loss)


def _resnet18() -> Task:
    try:
        from torchvision.models import resnet18

        net = resnet18()
    except ImportError:
        from transformers import ResNetConfig, ResNetForImageClassification

        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
        net = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))

    def loss(net: nn.Module, images: Tensor, step: int) -> Tensor:
        output = net(images)
        labels = torch.arange(len(images), device=images.device)
        return F.cross_entropy(getattr(output, "logits", output), labels)

    return Task(net, torch.randn(4, 3, 128, 128, generator=_own()), loss)


def _distilgpt2(lora: bool = False) -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    net.loss_type = "ForCausalLM"
    if lora:
        from peft import LoraConfig, get_peft_model

        net = get_peft_model(net, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    tokens = torch.randint(50257, (1, 64), generator=_own())
    return Task(net, tokens, lambda net, tokens, step: net(input_ids=tokens, labels=tokens).loss)


def _embedding() -> Task:
    net = nn.Sequential(nn.EmbeddingBag(1_000_000, 64, sparse=True), nn.Linear(64, 1))
    rows = torch.randint(1_000_000, (256, 16), generator=_own())
    return Task(net, rows, lambda net, rows, step: net(rows).square().mean())


WORKLOADS = {
    "wide": Workload(lambda: _stack(6, 2048, 16)),
    "gpt": Workload(_gpt),
    "tiny": Workload(lambda: _stack(500, 32, 8)),
    "rl": Workload(lambda: _stack(3, 64, 64)),
    "experts": Workload(_experts, has_unused_parameters=True),
    "even": Workload(lambda: _stack(12, 1024, 512)),
    "mixed": Workload(_mixed, has_unused_parameters=True),
    "resnet18": Workload(_resnet18),
    "distilgpt2": Workload(_distilgpt2),
    "lora": Workload(lambda: _distilgpt2(lora=True)),
    "embedding": Workload(_embedding, has_sparse_gradients=True),
}
