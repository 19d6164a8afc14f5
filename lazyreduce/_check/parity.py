"""Trains each model through each entry point, and compares the weights with one process's."""

import copy
import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

import lazyreduce

from .._comm.channel import to_bytes
from .._errors import name_ranks
from .models import MODELS, Model
from .ranks import count_ranks, gather, own_rank, say, summarize
from .training import ENTRY_POINTS, EntryPoint, Share, shares_of_ranks, train_alone


def compare_all(device: torch.device) -> list[str]:
    """Prints a table, and returns the problems, the same on every rank."""
    shares, problems = shares_of_ranks(count_ranks()), []
    say("", "Training against one process", "", _row("", (entry.title for entry in ENTRY_POINTS)))
    for kind in MODELS:
        found = [_compare(kind, entry, shares, device) for entry in ENTRY_POINTS]
        say(_row(kind.title, ("WRONG" if problem else "ok" for problem in found)))
        problems += [f"{kind.title}, {e.title}: {p}" for e, p in zip(ENTRY_POINTS, found) if p]
    return problems


def _row(title: str, cells: Iterable[str]) -> str:
    return f"  {title:<22}{''.join(f'{cell:<11}' for cell in cells)}".rstrip()


def _compare(
    kind: type[Model], entry: EntryPoint, shares: list[Share], device: torch.device
) -> str | None:
    # The ranks start from different weights, which the entry point must make the first rank's.
    model, start = _build(kind, own_rank()).to(device), _build(kind, 0)
    role, rows = shares[own_rank()]
    reference, refusal = copy.deepcopy(start), None
    train_alone(reference, shares, entry)
    try:
        entry.train(model, Share(role, rows.to(device)))
        lazyreduce.check_replicas(model)
    except lazyreduce.MismatchError as error:  # All ranks raise it, and can go on.
        refusal = f"MismatchError: {error}"

    got = [parameter.detach().cpu() for parameter in model.parameters()]
    triples = zip(got, reference.parameters(), start.parameters())
    errors = [error_of(mine, wanted.detach(), first.detach()) for mine, wanted, first in triples]
    worst = max(zip(errors, (name for name, _ in model.named_parameters())))
    worsts, digests = zip(*gather((worst, _digest(got))))
    if wrong := [rank for rank, (size, _) in enumerate(worsts) if size > kind.tolerance]:
        size, name = max(worsts)
        return refusal or (
            f"the weights on {name_ranks(wrong)} are not those of one process. {name} is off by "
            f"{size:.1e} of its change, where {kind.tolerance:.0e} is allowed."
        )
    if len(set(digests)) > 1:
        return f"the ranks' weights differ. Checksums: {', '.join(summarize(digests))}"
    return refusal


def _build(kind: type[Model], seed: int) -> Model:
    torch.manual_seed(seed)
    return kind()


def error_of(got: Tensor, wanted: Tensor, origin: Tensor | float = 0.0) -> float:
    """The largest difference, as a share of how far `wanted` is from `origin`. NaN gives inf."""
    difference = (got - wanted).abs().max().double()
    if difference == 0:
        return 0.0
    share = difference / (wanted - origin).abs().max()
    return float(share.nan_to_num(nan=torch.inf, posinf=torch.inf))


def _digest(tensors: list[Tensor]) -> str:
    return hashlib.sha256(b"".join(to_bytes(t.contiguous()) for t in tensors)).hexdigest()[:8]
