"""A ZeroRedundancyOptimizer's part in a join: a joined rank goes on stepping its shard."""

import copy
from numbers import Integral, Real
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .... import _torch
from ...._options import Options
from ...._pipeline.call import call
from ...._pipeline.collect.inventory import scope_of
from ...._pipeline.ledger.ledger import Occasion
from ...._pipeline.report import Reports
from ...._pipeline.steps import agree_on_sync, finish_sync
from .announcer import Announcer, News


def follow_steps(zero: Any, announcer: Announcer, options: Options) -> RemovableHandle:
    position = len(announcer.followers)

    @_torch.never_compiled
    def after_local_step(*_: Any) -> None:
        """That is after a closure's backward, and before the shards are broadcast."""
        news = None if announcer.has_joined else announcer.announce("step", position)
        if news and news.some_have_joined:
            _share_gradients(zero, options, news)

    def follow(_: str, news: News) -> None:
        own_settings = [dict(group) for group in zero.param_groups]
        zero.zero_grad()
        _apply(zero, _share_gradients(zero, options, news))
        zero.step()
        _apply(zero, own_settings)

    announcer.followers.append(follow)
    handle: RemovableHandle = zero.optim.register_step_post_hook(after_local_step)
    return handle


def _share_gradients(zero: Any, given: Options, news: News) -> list[dict[str, Any]]:
    """Only the active ranks have unscaled and clipped them, and run a scheduler.

    Returns their settings, such as the learning rate.
    """
    with call("join", {}, given) as state:
        source = int(news.first_active_rank)
        weight = float(state.group.rank == source)
        options = Options(weight=weight, buffers=None, verify=False, transport=given.transport)
        agreement = agree_on_sync(state, scope_of(zero), options, Occasion.TOLD)
        unreported = copy.copy(state)
        unreported.reports = Reports()  # `last_report` stays that of the model's sync.
        finish_sync(unreported, agreement, record=False)
        return list(state.group.exchange(_settings_of(zero) if weight else None)[source])


def _settings_of(zero: Any) -> list[dict[str, Any]]:
    plain = [
        {k: _plain(v) for k, v in group.items() if k != "params"} for group in zero.param_groups
    ]
    return [{k: v for k, v in group.items() if v is not None} for group in plain]


def _plain(value: Any) -> Any:
    """A schedule may give numpy's numbers, or tensors. None for what is not made of numbers."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, (tuple, list)):
        return None if None in (numbers := tuple(map(_plain, value))) else numbers
    return None


def _apply(zero: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(zero.param_groups, settings):
        group.update(values)
