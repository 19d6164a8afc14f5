"""Kinds of training that take paths of their own on a GPU, against one process or torch's DDP."""

import contextlib
import copy
import importlib.util
import shutil

import pytest
import torch
import torch.distributed as dist
from device_training import STEADY, WARM_UP, Routed, batches, on_cpu
from torch import nn
from training import assert_equal_on_all_ranks, data, mlp

import lazyreduce
from gpu.device import DEVICE, GPU_OR_CPU, ON_GPU, SIZE, SMALL_BUCKETS, on_device, on_gpu_or_cpu
from gpu.watching import after_each_separate_all_reduce, sending_early

STEPS = WARM_UP + STEADY // 2
OVERLAP = pytest.mark.parametrize("overlap", [False, True], ids=["after backward", "overlap"])


def sgd(model, momentum=0.5):
    """Adam would hide a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=momentum)


def train(optimizer, loss_of_step, overlapped=None, scaler=None):
    """An `overlapped` model must send gradients early once it has warmed up."""
    scaler = scaler or torch.amp.GradScaler(DEVICE, enabled=False)
    with contextlib.ExitStack() as stack:
        for step in range(STEPS):
            if overlapped and step == WARM_UP:
                stack.enter_context(sending_early(overlapped))
            optimizer.zero_grad()
            scaler.scale(loss_of_step(step)).backward()
            scaler.step(optimizer)
            scaler.update()


def train_with_the_class(model, loss, overlap, around=lambda net: net, scaler=None):
    net = around(lazyreduce.DistributedDataParallel(model, overlap=overlap, **SMALL_BUCKETS))
    rank = dist.get_rank()
    train(sgd(model), lambda step: loss(net, rank, step), model if overlap else None, scaler)


def train_alone(twin, loss, scaler=None):
    def mean(step):
        return sum(loss(twin, rank, step) for rank in range(SIZE)) / SIZE

    train(sgd(twin), mean, scaler=scaler)


def state_on_cpu(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_changed_alike(model, twin, start, share=1e-3):
    """The error may be a `share` of the largest change that training has made to a tensor."""
    ours, theirs = on_cpu(model), on_cpu(twin)
    for name, first in start.items():
        change = float((theirs[name] - first).abs().max())
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=share * change)
    assert_equal_on_all_ranks(ours)


def with_twin(model, device=DEVICE):
    """Returns the model and a copy, both on the device, and the weights that they start from."""
    start = copy.deepcopy(on_cpu(model))
    return model.to(device), copy.deepcopy(model), start


def squared(net, rank, step, device=DEVICE):
    return net(data(rank, step).to(device)).float().square().mean()


@pytest.mark.skipif(not ON_GPU and torch.__version__ < "2.7", reason="DDP hangs on the stand-in")
@OVERLAP
@on_gpu_or_cpu
def test_the_class_trains_as_torchs_does_and_beside_it(overlap):
    """The two take turns on one process group. Some parameters are unused in each step."""
    model, twin, start = with_twin(Routed(), GPU_OR_CPU)
    mine = batches(STEPS, device=GPU_OR_CPU)
    theirs = nn.parallel.DistributedDataParallel(twin, find_unused_parameters=True)
    ours = lazyreduce.DistributedDataParallel(model, overlap=overlap, **SMALL_BUCKETS)
    their_optimizer = sgd(twin)

    def step_theirs_and_begin_ours(step):
        their_optimizer.zero_grad()
        theirs(*mine[step]).backward()
        their_optimizer.step()
        return ours(*mine[step])

    train(sgd(model), step_theirs_and_begin_ours, model if overlap else None)
    assert_changed_alike(model, twin, start)
    assert model.calls.item() == twin.calls.item() == STEPS


@pytest.mark.parametrize("way", ["class", "overlap", "optimizer", "sharded"])
@on_device
def test_float16_with_a_scaler_skips_on_all_ranks_the_step_in_which_one_overflows(way):
    def loss(net, rank, step):
        with torch.autocast(DEVICE, torch.float16):
            outputs = net(data(rank, step).to(DEVICE))
        assert outputs.dtype is torch.float16
        return outputs.float().square().mean() * (1e9 if (rank, step) == (1, WARM_UP + 1) else 1)

    model, twin, start = with_twin(mlp(4, 8, 8, 4))
    scaler, twins_scaler = (torch.amp.GradScaler(DEVICE, 1024.0) for _ in range(2))
    if way in ("class", "overlap"):
        train_with_the_class(model, loss, way == "overlap", scaler=scaler)
    else:
        optimizer = lazyreduce.wrap_optimizer(sgd(model), model, shard=way == "sharded")
        train(optimizer, lambda step: loss(model, dist.get_rank(), step), scaler=scaler)
    train_alone(twin, loss, twins_scaler)
    assert_changed_alike(model, twin, start, share=0.02)
    assert scaler.get_scale() == twins_scaler.get_scale() == 512


@OVERLAP
@on_device
def test_bfloat16_under_autocast_trains_as_one_process(overlap):
    def loss(net, rank, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = net(data(rank, step).to(DEVICE))
        assert outputs.dtype is torch.bfloat16
        return outputs.float().square().mean()

    model, twin, start = with_twin(mlp(4, 8, 8, 4))
    train_with_the_class(model, loss, overlap)
    train_alone(twin, loss)
    assert_changed_alike(model, twin, start, share=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("only_on_the_wire", [False, True])
@on_device
def test_gradients_that_travel_in_half_precision_give_the_mean(dtype, only_on_the_wire):
    """The sum of these would overflow in float16."""
    values = [40_000 + 20_000 * data(rank).tanh() for rank in range(SIZE)]
    own_dtype = torch.float32 if only_on_the_wire else dtype
    weight = nn.Parameter(torch.zeros(values[0].shape, dtype=own_dtype, device=DEVICE))
    weight.grad = values[dist.get_rank()].to(DEVICE, own_dtype)
    lazyreduce.sync(weight, comm_dtype=dtype if only_on_the_wire else None)
    mean, rounding = weight.grad.cpu().float(), SIZE * torch.finfo(dtype).eps
    torch.testing.assert_close(mean, sum(values) / SIZE, rtol=rounding, atol=0)
    assert_equal_on_all_ranks(mean)


@pytest.mark.parametrize("rows", [3, 400], ids=["few rows", "all rows"])
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@on_gpu_or_cpu
def test_sparse_gradients_train_as_one_process_though_nccl_has_no_sparse_tensors(rows, shard):
    def loss(net, rank, step):
        indices = (data(rank, step, shape=(rows,)).abs() * 1000).long() % 20
        return net(indices.to(GPU_OR_CPU)).square().mean()

    layers = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2)).double()
    model, twin, start = with_twin(layers, GPU_OR_CPU)
    optimizer = lazyreduce.wrap_optimizer(sgd(model, momentum=0), model, shard=shard)
    train(optimizer, lambda step: loss(model, dist.get_rank(), step))
    train(sgd(twin, momentum=0), lambda step: sum(loss(twin, r, step) for r in range(SIZE)) / SIZE)
    assert_changed_alike(model, twin, start)
    assert shard or model[0].weight.grad.is_sparse


@OVERLAP
@on_device
def test_sync_batch_norm_trains_as_one_process_on_the_whole_batch(overlap):
    """It has collectives in backward, so overlap must start none of its own meanwhile."""

    def block(inputs):
        # Without `bias=False` a gradient would be nothing but rounding errors.
        return nn.Linear(inputs, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()

    def loss_of_whole_batch(step):
        return twin(torch.cat([data(r, step) for r in range(SIZE)]).to(DEVICE)).square().mean()

    model, twin, start = with_twin(nn.Sequential(*block(4), *block(8), nn.Linear(8, 2)))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    net, early = lazyreduce.DistributedDataParallel(model, overlap=overlap, **SMALL_BUCKETS), []
    with after_each_separate_all_reduce(lambda: early.append(True)):
        train(sgd(model), lambda step: squared(net, dist.get_rank(), step))
    assert not early
    train(sgd(twin), loss_of_whole_batch)
    assert_changed_alike(model, twin, start)
    torch.testing.assert_close(state_on_cpu(model), state_on_cpu(twin), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("outside", "overlap"), [(False, False), (True, True)], ids=["inside", "outside with overlap"]
)
@on_gpu_or_cpu
def test_a_compiled_model_trains_as_one_process(outside, overlap):
    def loss(net, rank, step):
        return squared(net, rank, step, GPU_OR_CPU)

    def compile_and_note(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(_compiler())(graph, inputs)

    def compiled(module):
        return torch.compile(module, backend=compile_and_note)

    torch.compiler.reset()
    graphs, (model, twin, start) = [], with_twin(mlp(4, 8, 8, 4), GPU_OR_CPU)
    if outside:
        train_with_the_class(model, loss, overlap, around=compiled)
    else:
        train_with_the_class(compiled(model), loss, overlap)
    train_alone(twin, loss)
    assert_changed_alike(model, twin, start)
    assert graphs


def _compiler():
    """Inductor needs Triton, and Triton a C compiler, which a machine may lack."""
    has_tools = importlib.util.find_spec("triton") and any(map(shutil.which, ("gcc", "clang")))
    return "inductor" if ON_GPU and has_tools else "aot_eager"


@pytest.mark.skipif(not ON_GPU, reason="only CUDA captures graphs")
@on_device
def test_capture_in_a_cuda_graph_is_refused():
    parameter = nn.Parameter(torch.zeros(3, device=DEVICE))
    lazyreduce.sync(parameter)
    torch.accelerator.synchronize()
    # In the default mode, a capture forbids NCCL's watchdog thread to poll its events.
    capture = torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local")
    with pytest.raises(RuntimeError, match="CUDA graph"), capture:
        lazyreduce.sync(parameter)
