"""Ways to take a training step. A label's part before the colon is its family."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import lazyreduce

from .workloads import Workload

Step = Callable[[int], None]
Contender = Callable[[nn.Module], Step]


@dataclass
class _Loop:
    """Zeroing, forward and backward; then whatever is left to do."""

    model: nn.Module
    finish: Callable[[], Any] = lambda: None
    set_to_none: bool = True
    around_backward: Callable[[], Any] = nullcontext

    def __post_init__(self) -> None:
        self._parameters = [p for p in self.model.parameters() if p.requires_grad]

    def __call__(self, step: int) -> None:
        for parameter in self._parameters:
            if self.set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()
        loss = self.model(step)
        with self.around_backward():
            loss.backward()
        self.finish()


def _ddp(model: nn.Module, set_to_none: bool = True, bf16: bool = False, **flags: Any) -> _Loop:
    wrapped = DistributedDataParallel(model, **flags)
    if bf16:
        # DDP refuses this hook by its name without NCCL, though it works on Gloo too.
        wrapped.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
    return _Loop(wrapped, set_to_none=set_to_none)


def _ddp_configurations(workload: Workload) -> dict[str, dict[str, Any]]:
    """All that are valid for the workload. The best of them is what we compare with."""
    default = {"find_unused_parameters": workload.has_unused_parameters}
    view = {**default, "gradient_as_bucket_view": True}
    tuned = {**view, "static_graph": not workload.has_unused_parameters}
    configurations = {"default": default, "bucket view": view}
    if not workload.has_unused_parameters:
        configurations["view, static"] = tuned
    if "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters:
        configurations["tuned, batched copy"] = {**tuned, "batched_grad_copy": True}
    configurations["tuned, zeroed in place"] = {**tuned, "set_to_none": False}
    configurations["tuned, 4 MiB buckets"] = {**tuned, "bucket_cap_mb": 4}
    return configurations


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return [parameter.grad for parameter in parameters]


def _reduce_each(parameters: list[nn.Parameter]) -> None:
    grads = _gradients(parameters)
    for work in [dist.all_reduce(grad, async_op=True) for grad in grads]:
        work.wait()
    torch._foreach_div_(grads, dist.get_world_size())


def _reduce_flat(parameters: list[nn.Parameter]) -> None:
    if sparse := [p for p in parameters if p.grad is not None and p.grad.is_sparse]:
        _reduce_each(sparse)
    dense = [p for p in parameters if p.grad is None or not p.grad.is_sparse]
    flat = torch.cat([grad.reshape(-1) for grad in _gradients(dense)])
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    for parameter, part in zip(dense, flat.split([p.numel() for p in dense])):
        parameter.grad = part.view_as(parameter)


def _by_hand(reducer: Callable[[list[nn.Parameter]], None], model: nn.Module) -> Step:
    return _Loop(model, partial(reducer, [p for p in model.parameters() if p.requires_grad]))


@cache
def as_between_hosts(user: str = "") -> dict[str, Any]:
    """Returns the options for collectives alone, with one process group for each `user`.

    Once a group has opened shared memory, its agreements go there. And a group overlaps only the
    model that it expects next, which it cannot foresee among contenders in a shuffled order.
    """
    return {"transport": "collective", "group": dist.new_group()}


def _options(model: nn.Module, **options: Any) -> dict[str, Any]:
    # DDP broadcasts buffers in every step, so we do too.
    return {"buffers": "broadcast" if next(model.buffers(), None) is not None else None, **options}


def _lazy(model: nn.Module, set_to_none: bool = True, **options: Any) -> Step:
    return _Loop(model, partial(lazyreduce.sync, model, **_options(model, **options)), set_to_none)


def _block(model: nn.Module, **options: Any) -> Step:
    options = _options(model, **as_between_hosts(f"block {options}"), **options)
    return _Loop(model, around_backward=partial(lazyreduce.overlap, model, **options))


def _class(model: nn.Module, overlap: bool = True, **options: Any) -> Step:
    options.update(as_between_hosts(f"class {overlap} {options}"))
    return _Loop(lazyreduce.DistributedDataParallel(model, overlap=overlap, **options))


def reducers(workload: Workload, device: torch.device) -> dict[str, Contender]:
    configurations = _ddp_configurations(workload)
    contenders: dict[str, Contender] = {
        "no sync": _Loop,
        **{f"DDP: {name}": partial(_ddp, **flags) for name, flags in configurations.items()},
        "per tensor": partial(_by_hand, _reduce_each),
        "flat buffer": partial(_by_hand, _reduce_flat),
        "lazyreduce": _lazy,
        "collective": partial(_lazy, **as_between_hosts()),
        "lazyreduce bf16": partial(_lazy, comm_dtype=torch.bfloat16),
        "overlap": _block,
        "overlap class": _class,
        "overlap bf16": partial(_block, comm_dtype=torch.bfloat16),
    }
    if not workload.has_unused_parameters:  # There, zeros would count as gradients.
        for name in ("no sync", "lazyreduce", "collective"):
            contenders[f"{name}: zeroed in place"] = partial(contenders[name], set_to_none=False)
    if not workload.has_sparse_gradients:
        small_buckets = configurations["tuned, 4 MiB buckets"]
        for size in (4, None):
            flags = {**small_buckets, "bucket_cap_mb": size, "bf16": True}
            contenders[f"DDP bf16: {size or 25} MiB buckets"] = partial(_ddp, **flags)
    elif device.type != "cpu":  # NCCL has no sparse all-reduce.
        return {
            name: c
            for name, c in contenders.items()
            if name.startswith(("no", "lazy", "coll", "over"))
        }
    return contenders


def on_the_host(workload: Workload) -> dict[str, Contender]:
    """The contenders whose host time matters on a GPU, where shared memory plays no part."""
    chosen = reducers(workload, torch.device("cpu"))
    return {
        **{name: make for name, make in chosen.items() if name.startswith("DDP:")},
        "no sync": _Loop,
        "sync": chosen["collective"],
        "class": partial(_class, overlap=False),
        "overlap": _block,
        "overlap class": _class,
        # By default, overlap leaves tensors as small as these to the sync.
        "sending early": partial(_class, bucket_mb=1),
    }


def on_a_mesh(device: torch.device) -> dict[str, Contender]:
    """Replicas that are each sharded over two ranks, by HSDP or by `fully_shard` and a sync."""
    from torch.distributed.fsdp import fully_shard

    shape, names = (dist.get_world_size() // 2, 2), ("replicas", "shards")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)

    def sharded(model: Any, over: Any, reshard: bool, **options: Any) -> Step:
        for layer in model.net:
            if not isinstance(layer, nn.Embedding):  # Its weight is also used outside its forward.
                fully_shard(layer, mesh=over, reshard_after_forward=reshard)
        fully_shard(model, mesh=over, reshard_after_forward=reshard)
        return _Loop(model, partial(lazyreduce.sync, model, **options)) if options else _Loop(model)

    contenders: dict[str, Contender] = {}
    for label, reshard in (("resharding", True), ("keeping whole tensors", False)):
        make = partial(sharded, reshard=reshard)
        contenders[f"HSDP: {label}"] = partial(make, over=mesh)
        contenders[f"lazyreduce: {label}"] = partial(make, over=mesh["shards"], group=mesh)
        contenders[f"collective: {label}"] = partial(
            make, over=mesh["shards"], group=mesh, transport="collective"
        )
    return contenders


def optimizers(workload: Workload, fused: bool) -> dict[str, Contender]:
    """Whole steps with AdamW. Each loop's `finish.__self__` is its optimizer."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    adamw = partial(torch.optim.AdamW, lr=1e-5, fused=fused or None)

    def with_ddp(model: nn.Module, zero: bool, **flags: Any) -> Step:
        loop = _ddp(model, **flags)
        if zero:
            optimizer = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.AdamW, **adamw.keywords
            )
        else:
            optimizer = adamw(model.parameters())
        loop.finish = optimizer.step
        return loop

    def wrapped(model: nn.Module, **options: Any) -> Step:
        return _Loop(model, lazyreduce.wrap_optimizer(adamw(model.parameters()), **options).step)

    contenders: dict[str, Contender] = {}
    for name, flags in _ddp_configurations(workload).items():
        # Zeroing in place would step unused experts, which is another computation.
        if name.startswith("tuned") and not ("zeroed" in name and workload.has_unused_parameters):
            contenders[f"DDP: {name}"] = partial(with_ddp, zero=False, **flags)
            contenders[f"DDP+ZeRO: {name}"] = partial(with_ddp, zero=True, **flags)
    contenders["lazyreduce"] = wrapped
    contenders["sharded"] = partial(wrapped, shard=True)
    contenders["sharded collective"] = partial(wrapped, shard=True, **as_between_hosts())
    return contenders
