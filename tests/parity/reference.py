"""One process that trains on all ranks' data. It shares no code with the library."""

import torch

from parity.scenarios import Model, make_optimizer, snapshot


def train_alone(scenario, sizes):
    """`sizes` has the number of ranks for each step. Returns each step's gradients and weights."""
    model, options = Model(scenario, rank=0), scenario.options
    optimizer = make_optimizer(scenario, model.weights)
    history = []
    for number, (step, size) in enumerate(zip(scenario.steps, sizes)):
        model.freeze(step.frozen)
        weights = step.weights[:size]
        optimizer.zero_grad(set_to_none=scenario.set_to_none or not any(weights))
        for rank, weight in enumerate(weights):
            items = weight if options["loss_reduction"] == "mean" else 1
            for batch, uses in enumerate(step.uses[rank] if weight else ()):
                loss = model(uses, (number, rank, batch))
                (loss * items / (options["divisor"] or sum(weights))).backward()
        if options["unused"] == "zeros" and any(weights):
            _fill_zeros(scenario, model)
        if scenario.max_grad_norm:
            _clip([w.grad for w in model.weights if w.grad is not None], scenario.max_grad_norm)
        grads = snapshot(w.grad for w in model.weights)
        optimizer.step()
        history.append((grads, snapshot(model.weights)))
    return history, optimizer.state_dict()


def _fill_zeros(scenario, model):
    for param, weight in zip(scenario.params, model.weights):
        if weight.requires_grad and weight.grad is None:
            zeros = torch.zeros(param.shape, dtype=param.dtype)
            sparse_dim = {"embedding": 1, "sparse": 2}.get(param.kind)
            weight.grad = zeros.to_sparse(sparse_dim) if sparse_dim else torch.zeros_like(weight)


def _clip(grads, most):
    norm = sum(float(grad.to_dense().abs().double().square().sum()) for grad in grads) ** 0.5
    for grad in grads:
        grad.mul_(min(1.0, most / (norm + 1e-6)))
