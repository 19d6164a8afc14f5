"""A ZeroRedundancyOptimizer's part in a join: a joined rank goes on stepping its shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .... import _torch
from ...._options import Options
from ...._pipeline.call import call
from ...._pipeline.collect.inventory import parameters_of, scope_of
from ...._pipeline.ledger.ledger import Occasion
from ...._pipeline.steps import agree_on_sync, finish_sync
from .announcer import Announcer, News


@contextmanager
def following_steps(zero: Any, announcer: Announcer, options: Options) -> Iterator[None]:
    position, own_gradients = len(announcer.followers), list[tuple[Any, Any]]()

    @_torch.never_compiled
    def after_local_step(*_: Any) -> None:
        """That is after a closure's backward, and before the shards are broadcast."""
        news = None if announcer.has_joined else announcer.announce("step", position)
        if news and news.some_have_joined:
            _share_gradients(zero, options, news)

    def follow(_: str, news: News) -> None:
        own_settings = _settings_of(zero)
        if not own_gradients:
            own_gradients.extend((p, p.grad) for p in parameters_of(zero))
        _apply(zero, _share_gradients(zero, options, news))
        zero.step()
        _apply(zero, own_settings)

    announcer.followers.append(follow)
    try:
        with zero.optim.register_step_post_hook(after_local_step):
            yield
    finally:
        for parameter, grad in own_gradients:
            parameter.grad = grad


def _share_gradients(zero: Any, given: Options, news: News) -> list[dict[str, Any]]:
    """Only the active ranks have unscaled and clipped them, and run a scheduler.

    Returns their settings, such as the learning rate.
    """
    with call("join", {}, given) as state:
        source = int(news.first_active_rank)
        weight = float(state.group.rank == source)
        options = Options(weight=weight, verify=False, transport=given.transport)
        agreement = agree_on_sync(state, scope_of(zero), options, Occasion.TOLD)
        finish_sync(state, agreement, record=False)
        return list(state.group.exchange(_settings_of(zero) if weight else None)[source])


def _settings_of(zero: Any) -> list[dict[str, Any]]:
    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if type(value) is tuple else type(value) in (int, float)

    return [{k: v for k, v in group.items() if is_plain(v)} for group in zero.param_groups]


def _apply(zero: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(zero.param_groups, settings):
        group.update(values)
