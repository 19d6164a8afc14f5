"""Models on which people have reported that data-parallel training fails."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import inline_and_in_buckets
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import (
    adamw,
    assert_equal_on_all_ranks,
    assert_matches,
    data,
    mean_over_ranks,
    mlp,
    train_beside_twin,
    with_grad,
)

import lazyreduce


def plain_loss(model, rank, step):
    return model(data(rank, step)).square().mean()


def linears(count):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


@inline_and_in_buckets(2)
def test_a_layer_frozen_at_first_is_unfrozen_later_and_use_depends_on_the_rank():
    def loss(model, rank, step):
        hidden = model[0](data(rank, step))
        return model[1 + (rank + step) % 3](hidden).square().mean()

    train_beside_twin(linears(4), loss, before_step=lambda m, step: m[0].requires_grad_(step >= 2))


@inline_and_in_buckets(2)
def test_two_halves_are_frozen_in_turn_and_one_pyramid_level_has_no_loss():
    def alternate(model, step):
        model[0].requires_grad_(step % 2 == 0)
        model[1].requires_grad_(step % 2 == 1)

    def loss(model, rank, step):
        fine = model[1](model[0](data(rank, step)))
        levels = [fine, model[2](fine)]
        return levels[0].square().mean()

    train_beside_twin(linears(3), loss, before_step=alternate)


class WeightDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6)
        self.raw = nn.Parameter(self.lstm.weight_hh_l0.detach().clone())

    def forward(self, inputs):
        self.lstm._parameters["weight_hh_l0"] = F.dropout(self.raw, 0.5, self.training)
        return self.lstm(inputs)[0]


@pytest.mark.parametrize("idle_at_first", [False, True])
@inline_and_in_buckets(2)
def test_weight_drop_registers_a_non_leaf_weight_in_an_lstm(idle_at_first):
    def loss(model, rank, step):
        torch.manual_seed(10 * step + rank)
        if idle_at_first and rank == 1 and step < 2:
            return None  # So this rank still has the leaf that the other has replaced.
        return plain_loss(model, rank, step)

    train_beside_twin(WeightDrop(), loss)


@pytest.mark.parametrize("training", [True, False])
@inline_and_in_buckets(2)
def test_weight_drop_survives_an_evaluation_on_one_rank_before_the_sync(training):
    model = WeightDrop()
    model(data(dist.get_rank())).sum().backward()
    if dist.get_rank() == 0:
        with torch.no_grad():
            model.train(training)(data(9))
    assert "raw" in lazyreduce.sync(model).reduced
    assert_equal_on_all_ranks(model.raw.grad)


@inline_and_in_buckets(3)
def test_radiance_field_with_per_image_poses_regularisers_and_a_shared_checkpointed_block():
    model = nn.ModuleDict(
        {
            "poses": nn.ParameterList(torch.randn(4) for _ in range(9)),
            "exposures": nn.ParameterList(torch.randn(()) for _ in range(9)),
            "block": mlp(4, 4),
            "prior": nn.Linear(4, 1),
        }
    )

    def loss(model, rank, step):
        image = (2 * rank + step) % 9
        hidden = data(rank, step) + model["poses"][image]
        for _ in range(2):
            hidden = checkpoint(model["block"], hidden, use_reentrant=True)
        regulariser = model["prior"].weight.square().sum() + model["block"][0].weight.abs().sum()
        return (hidden * model["exposures"][image]).square().mean() + 0.1 * regulariser

    train_beside_twin(model, loss, optimizers=lambda m: [adamw(p.parameters()) for p in m.values()])


@inline_and_in_buckets(2)
def test_frozen_parameters_lie_between_trainable_ones():
    model = mlp(4, 4, 4, 4)
    model[2].requires_grad_(False)
    model[0].bias.requires_grad_(False)
    train_beside_twin(model, plain_loss, bucket_mb=1e-3)


@inline_and_in_buckets(3)
def test_layers_are_skipped_per_rank_under_reentrant_checkpointing():
    def loss(model, rank, step):
        hidden = data(rank, step).requires_grad_()
        for depth, layer in enumerate(model):
            if (depth + rank + step) % 3:
                hidden = checkpoint(layer, hidden, use_reentrant=True)
        return hidden.square().mean()

    train_beside_twin(linears(4), loss)


@inline_and_in_buckets(2)
def test_a_head_used_in_the_first_step_only_stops_moving():
    model, seen = linears(2), []

    def loss(net, rank, step):
        if net is model:
            seen.append(net[1].weight.detach().clone())
        return plain_loss(net[0], rank, step) + (plain_loss(net[1], rank, 0) if step == 0 else 0)

    train_beside_twin(model, loss)
    assert not torch.equal(seen[0], seen[1])
    assert torch.equal(seen[1], model[1].weight)


@inline_and_in_buckets(2)
def test_the_loss_is_a_gradient_penalty_alone():
    def loss(model, rank, step):
        inputs = data(rank, step).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    train_beside_twin(nn.Sequential(mlp(4, 8), nn.Linear(8, 1)), loss)


@inline_and_in_buckets(2)
def test_several_forwards_through_different_heads_share_one_backward():
    def loss(model, rank, step):
        return sum(model[head](model[0](data(rank, step, head))).square().mean() for head in (1, 2))

    train_beside_twin(linears(4), loss)


@inline_and_in_buckets(2)
def test_each_optimizer_of_a_gan_reduces_only_its_own_parameters():
    generator, critic = mlp(4, 4), mlp(4, 1)
    optimizer = lazyreduce.wrap_optimizer(adamw(generator.parameters()))
    twin = copy.deepcopy(generator)
    critic(generator(data(dist.get_rank()))).mean().backward()
    local = critic[0].weight.grad.clone()
    optimizer.step()
    assert torch.equal(critic[0].weight.grad, local)
    mean_over_ranks(lambda rank: critic(twin(data(rank))).mean()).backward()
    adamw(twin.parameters()).step()
    assert_matches(generator, twin)


@pytest.mark.parametrize("buffers", ["forward", "broadcast", "statistics"])
@inline_and_in_buckets(2)
def test_two_forwards_through_batch_norm_share_one_backward(buffers):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    twin, wrapped = copy.deepcopy(model), lazyreduce.DistributedDataParallel(model, buffers=buffers)

    def loss(net, rank):
        return (net(data(rank, 0)) - net(data(rank, 1))).square().mean()

    local = loss(wrapped, dist.get_rank())
    local.backward(retain_graph=True)
    local.backward()  # The buffers that the graph saved have been broadcast by now.
    (2 * mean_over_ranks(lambda rank: loss(twin, rank))).backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    wrapped.eval()(data(0))
    assert_equal_on_all_ranks(model.state_dict())


@inline_and_in_buckets(2)
def test_a_sparse_embedding_that_one_rank_skips_stays_sparse():
    model = nn.Embedding(50, 4, sparse=True)

    def loss(model, rank, step):
        return model(torch.tensor([step, 7, 7])).square().sum() if rank == step % 2 else None

    train_beside_twin(model, loss, optimizers=lambda m: [torch.optim.SparseAdam(m.parameters())])
    assert model.weight.grad.is_sparse


@pytest.mark.parametrize("bucket_mb", [None, 1e-4])
@inline_and_in_buckets(2)
def test_channels_last_convolutions_train_with_fused_adamw(bucket_mb):
    model = nn.ModuleList([nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 2)])

    def loss(model, rank, step):
        images = data(rank, step, shape=(2, 3, 6, 6)).to(memory_format=torch.channels_last)
        hidden = model[1](model[0](images))
        return (model[2](hidden) if rank == step % 2 else hidden).square().mean()

    train_beside_twin(
        model.to(memory_format=torch.channels_last),
        loss,
        optimizers=lambda m: [adamw(m.parameters(), fused=True)],
        bucket_mb=bucket_mb,
    )


@inline_and_in_buckets(2)
def test_a_parameter_is_replaced_by_a_longer_one_mid_run():
    model = nn.ParameterDict({"points": torch.randn(3, 4)})
    optimizers = {}

    def densify(net, step):
        net["points"] = nn.Parameter(torch.cat([net["points"], net["points"][:step] / 2]))
        optimizers[net].param_groups[0]["params"] = [net["points"]]

    train_beside_twin(
        model,
        lambda net, rank, step: (net["points"] @ data(rank, step).T).square().mean(),
        before_step=densify,
        optimizers=lambda net: [optimizers.setdefault(net, adamw(net.parameters()))],
    )
    assert len(model["points"]) == 9


@inline_and_in_buckets(2)
def test_an_adapter_seeded_per_rank_is_caught_and_right_after_a_broadcast():
    model = mlp(4, 4)
    lazyreduce.sync(model)
    torch.manual_seed(dist.get_rank())
    model.add_module("adapter", nn.Linear(4, 4))
    with pytest.raises(lazyreduce.MismatchError, match=r"(?s)adapter\.weight.*broadcast") as error:
        lazyreduce.sync(model)
    assert "0.weight" not in str(error.value)
    lazyreduce.broadcast(model)
    train_beside_twin(model, plain_loss)


@inline_and_in_buckets(2)
def test_one_rank_skips_backward():
    train_beside_twin(mlp(4, 2), lambda m, rank, step: plain_loss(m, 0, step) if rank else None)


@inline_and_in_buckets(2)
def test_one_rank_drops_a_nan_batch_with_weight_zero():
    bad = dist.get_rank() == 0
    parameter = with_grad(torch.nan if bad else 3.0)
    lazyreduce.sync(parameter, weight=not bad)
    assert parameter.grad.tolist() == [3.0] * 3


@inline_and_in_buckets(2)
def test_three_batches_on_one_rank_and_five_on_the_other_are_all_trained_on():
    batches = [[data(rank, i) for i in range(count)] for rank, count in enumerate((3, 5))]
    model = mlp(4, 2)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = adamw(model.parameters()), adamw(twin.parameters())
    for batch, active in lazyreduce.lockstep(batches[dist.get_rank()]):
        optimizer.zero_grad()
        if active:
            model(batch).square().mean().backward()
        lazyreduce.sync(model, weight=active)
        optimizer.step()
    for i in range(5):
        twin_optimizer.zero_grad()
        twin(torch.cat([own[i] for own in batches if i < len(own)])).square().mean().backward()
        twin_optimizer.step()
    assert_matches(model, twin)


@inline_and_in_buckets(2)
def test_ten_tokens_against_a_thousand_give_the_mean_over_all_tokens():
    tokens = [data(rank, shape=(count, 4)) for rank, count in enumerate((10, 1000))]
    model = mlp(4, 1)
    twin, mine = copy.deepcopy(model), tokens[dist.get_rank()]
    for micro_batch in mine.split(7):
        model(micro_batch).square().sum().backward()
    report = lazyreduce.sync(model, weight=torch.tensor(len(mine)), loss_reduction="sum")
    twin(torch.cat(tokens)).square().mean().backward()
    assert report.total_weight == 1010
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


@inline_and_in_buckets(2)
def test_lbfgs_with_line_search_takes_the_same_branches_on_all_ranks():
    def lbfgs(net):
        return torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def fit(optimizer, loss):
        def closure():
            optimizer.zero_grad()
            value = loss()
            value.backward()
            return value

        return [optimizer.step(closure).item() for _ in range(2)]

    def loss(net, rank):
        return (net(data(rank).double()) - rank).square().mean()

    model = mlp(4, 3, 1).double()
    twin = copy.deepcopy(model)
    losses = fit(lazyreduce.wrap_optimizer(lbfgs(model)), lambda: loss(model, dist.get_rank()))
    wanted = fit(lbfgs(twin), lambda: mean_over_ranks(lambda rank: loss(twin, rank)))
    assert losses == pytest.approx(wanted)
    assert_matches(model, twin)


@pytest.mark.parametrize("transport", ["collective", "shm"])
@pytest.mark.parametrize("loss_reduction", ["mean", "sum"])
@inline_and_in_buckets(4)
def test_half_precision_gradients_of_40000_do_not_overflow(transport, loss_reduction):
    parameter = with_grad(40000.0, dtype=torch.float16)
    lazyreduce.sync(parameter, transport=transport, loss_reduction=loss_reduction)
    assert parameter.grad.tolist() == [40000.0] * 3


@pytest.mark.parametrize(
    "options", [{"transport": "collective"}, {"transport": "shm"}, {"comm_dtype": torch.bfloat16}]
)
@inline_and_in_buckets(2)
def test_a_model_that_nearly_fills_memory_needs_no_second_copy_of_its_gradients(options):
    sizes = [2**22] + [2**14] * 256  # 32 MiB, half of it in small tensors.
    parameters = [with_grad(1.0, (size,)) for size in sizes]
    addresses = [parameter.grad.data_ptr() for parameter in parameters]
    with torch.profiler.profile(profile_memory=True) as profile:
        lazyreduce.sync(parameters, bucket_mb=1, verify=False, **options)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert 0 < max(torch.tensor(changes).cumsum(0)) <= 8 * 2**20
    assert addresses == [parameter.grad.data_ptr() for parameter in parameters]


@inline_and_in_buckets(4)
def test_experts_that_belong_to_a_subgroup_are_excluded_and_then_synced_there():
    rank = dist.get_rank()
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    model = nn.ParameterDict({"trunk": with_grad(rank), "expert": with_grad(rank, (2 + rank % 2,))})
    lazyreduce.sync(model, exclude="exp*")
    assert model["trunk"].grad.tolist() == [1.5] * 3
    assert model["expert"].grad[0] == rank
    lazyreduce.sync(model["expert"], group=groups[rank % 2], divisor=4)
    assert model["expert"].grad[0] == [0.5, 1.0][rank % 2]
    dist.barrier()
    dist.destroy_process_group(groups[rank % 2])


@inline_and_in_buckets(2)
def test_a_rank_that_leaves_the_epoch_early_is_caught_by_the_tag():
    parameter = with_grad(dist.get_rank())
    lazyreduce.sync(with_grad(0.0), tag="update 0, epoch 0")
    tag = "update 1, epoch 0" if dist.get_rank() else "update 0, epoch 1"
    with pytest.raises(lazyreduce.MismatchError, match="skipped or repeated a call"):
        lazyreduce.sync(parameter, tag=tag)
    assert parameter.grad[0] == dist.get_rank()
