"""Good steps, changes to the model and disagreements in any order: the ranks always agree."""

import torch
import torch.distributed as dist
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from ranks import shared_ranks
from torch import nn

import lazyreduce

SIZE = 3
NAMES, RANKS = st.sampled_from("abcd"), st.integers(0, SIZE - 1)
SOME_RANKS = st.one_of(st.just(frozenset(range(SIZE))), st.frozensets(RANKS))
# Sizes on both sides of what travels inline, which changes the size of its frames.
KINDS = st.tuples(
    st.sampled_from([1, 5, 3000, 70000]), st.sampled_from([torch.float32, torch.float64])
)

model = nn.ParameterDict()  # Each rank's own.


def clear():
    model.clear()


def put(name, kind, values, ranks):
    if dist.get_rank() in ranks:
        model.pop(name) if name in model else None
        if kind:
            model[name] = torch.full((kind[0],), values[dist.get_rank()], dtype=kind[1])


def add_gradient(name, amount, ranks):
    if dist.get_rank() in ranks and name in model:
        (amount * model[name]).sum().backward()


def attempt(operation, options, odd_rank, odd_call):
    if dist.get_rank() == odd_rank:
        operation, options = odd_call
    try:
        getattr(lazyreduce, operation)(model, **options)
    except lazyreduce.MismatchError as error:
        return str(error)
    return None


def overlapped_backward(skipped, ranks):
    try:
        with lazyreduce.overlap(model, transport="collective", bucket_mb=0.01):
            for name, parameter in model.items():
                if name != skipped or dist.get_rank() not in ranks:
                    parameter.sum().backward()
    except lazyreduce.MismatchError as error:
        return str(error)
    return None


def step():
    torch.optim.SGD([{"params": list(model.parameters())}], lr=1).step()
    model.zero_grad()


def observe():
    def only(tensor):
        return None if tensor is None else tensor.unique().item()

    return {n: [(len(p), p.dtype), only(p), only(p.grad)] for n, p in model.items()}


class Training(RuleBasedStateMachine):
    """Follows each rank's parameters as `[kind, value, gradient]`, in exact arithmetic."""

    def __init__(self):
        super().__init__()
        self.ranks = shared_ranks(SIZE)
        self.ranks.run(clear)
        self.expected = [{} for _ in range(SIZE)]

    def agree_on(self, field):
        views = [{name: entry[field] for name, entry in own.items()} for own in self.expected]
        return all(view == views[0] for view in views)

    def check_outcome(self, succeeds, *call):
        outcomes = self.ranks.run(attempt, *call)
        assert len(set(outcomes)) == 1
        assert (outcomes[0] is None) == succeeds, outcomes[0]

    @rule(name=NAMES, kind=st.none() | KINDS, per_rank=st.booleans(), ranks=SOME_RANKS)
    def add_replace_or_remove(self, name, kind, per_rank, ranks):
        values = [float(rank * per_rank) for rank in range(SIZE)]
        self.ranks.run(put, name, kind, values, ranks)
        for rank in ranks:
            self.expected[rank].pop(name, None)
            if kind:
                self.expected[rank][name] = [kind, values[rank], None]

    @precondition(lambda self: not self.agree_on(0))
    @rule(kind=KINDS)
    def rebuild_everywhere(self, kind):
        for name in {name for own in self.expected for name in own}:
            self.add_replace_or_remove(name, kind, False, range(SIZE))

    @rule(name=NAMES, amount=st.integers(1, 9), ranks=SOME_RANKS)
    def backward(self, name, amount, ranks):
        self.ranks.run(add_gradient, name, amount, ranks)
        for entry in (self.expected[rank].get(name) for rank in ranks):
            if entry:
                entry[2] = (entry[2] or 0) + amount

    @rule()
    def broadcast(self):
        self.check_outcome(self.agree_on(0), "broadcast", {}, None, None)
        for own in self.expected if self.agree_on(0) else ():
            for name, entry in own.items():
                entry[1] = self.expected[0][name][1]

    @rule(transport=st.sampled_from(["auto", "collective", "shm"]))
    def sync_and_step(self, transport):
        succeeds = self.agree_on(0) and self.agree_on(1)
        self.check_outcome(succeeds, "sync", {"transport": transport}, None, None)
        if succeeds:
            self.check_gradients_and_step()

    @rule(steady_steps=st.integers(0, 3), skipped=NAMES, ranks=SOME_RANKS)
    def overlap_and_step(self, steady_steps, skipped, ranks):
        for left_out in [None] * steady_steps + [skipped]:
            outcomes = self.ranks.run(overlapped_backward, left_out, ranks)
            assert len(set(outcomes)) == 1
            assert (outcomes[0] is None) == (self.agree_on(0) and self.agree_on(1)), outcomes[0]
            for rank, own in enumerate(self.expected if self.agree_on(0) else ()):
                for name in own.keys() - ({left_out} if rank in ranks else set()):
                    own[name][2] = (own[name][2] or 0) + 1
            if outcomes[0] is None:
                self.check_gradients_and_step()

    def check_gradients_and_step(self):
        seen = self.ranks.run(observe)
        for name in self.expected[0]:
            terms = [own[name][2] for own in self.expected if own[name][2] is not None]
            grad = seen[0][name][2]
            assert grad is None if not terms else abs(grad - sum(terms) / SIZE) < 1e-4
        self.ranks.run(step)
        for name, (_, value, _) in self.ranks.run(observe)[0].items():
            assert abs(value - (self.expected[0][name][1] - (seen[0][name][2] or 0))) < 1e-4
            for own in self.expected:
                own[name][1:] = [value, None]

    @rule(
        rank=RANKS,
        call=st.sampled_from(
            [
                ("sync", {"tag": 1}),
                ("sync", {"weight": -1}),
                ("sync", {"colour": "red"}),
                ("sync", {"comm_dtype": torch.float16}),
                ("broadcast", {}),
                ("check_replicas", {}),
            ]
        ),
    )
    def one_rank_makes_another_call(self, rank, call):
        self.check_outcome(False, "sync", {}, rank, call)

    @invariant()
    def nothing_is_lost(self):
        assert self.ranks.run(observe) == self.expected


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=settings().max_examples // 3, stateful_step_count=30)
