"""Makes torch's `Join` tell our models when it is entered and left, which it does not of itself."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.distributed.algorithms.join import Join

from .... import _torch
from ...._pipeline.collect.inventory import parameters_of
from ...._pipeline.collect.names import parameters_in
from ...._pipeline.ledger.reader import Reader
from ...optim.wrapper import WrappedOptimizer
from .announcer import Announcer, RoundAnnouncer
from .model import ModelHook
from .zero import follow_steps

_WRAPPED_OPTIMIZER = (
    "a rank that has joined takes no part in the step of a wrapped optimizer. Inside join, step a "
    "plain optimizer or ZeroRedundancyOptimizer; or iterate with lazyreduce.lockstep instead."
)
_ONLY_IN_JOIN = (
    "the result of join_hook must go straight to torch's Join. Use `with Join([model, ...]):` or "
    "`with model.join():`."
)

_entered: list[Any] = []  # The process group of each Join that this rank is inside.


def adopt_calling_join() -> None:
    if (join := _torch.calling_join()) is None:
        raise NotImplementedError(_ONLY_IN_JOIN)
    if any(isinstance(joinable, WrappedOptimizer) for joinable in _torch.joinables_of(join)):
        raise TypeError(_WRAPPED_OPTIMIZER)
    if not isinstance(join, _Adopted):
        kind: Any = type(join)
        join.__class__ = _adopted(kind)


@cache
def _adopted(kind: type) -> Any:
    return type(kind.__name__, (_Adopted, kind), {"_is_plain": kind is Join})


class _Adopted(Join):
    _is_plain: bool  # Not a subclass, which may have its own way to wait for the others.

    def __enter__(self) -> Any:
        self._own_loop: Announcer | None = None
        hooks, is_enabled, throws = _torch.join_settings(self)
        self._zeros = list(filter(None, map(_torch.optimizer_of_join_hook, hooks)))
        self._models = [hook for hook in hooks if isinstance(hook, ModelHook) and is_enabled]
        with ExitStack() as stack:
            if is_enabled:
                self._attach(stack, hooks, throws)
            entered = super().__enter__()
            self._attachments = stack.pop_all()
        return entered

    def _attach(self, stack: ExitStack, hooks: list[Any], throws: bool) -> None:
        if not self._models:
            raise NotImplementedError(_ONLY_IN_JOIN)
        first = self._models[0].wrapper
        depth = stack.enter_context(_nested(first.process_group))
        if self._is_plain and len(self._models) + len(self._zeros) == len(hooks):
            # We know all that these do. So any loop works, and joined ranks wait as in a sync.
            options = first._current_options()
            self._own_loop = announcer = Announcer(options, throws, depth)
            for zero in self._zeros:
                _torch.keep_from_notifying(zero)
                stack.enter_context(follow_steps(zero, announcer, options))
        else:
            _refuse_wrapped_optimizers([model.wrapper for model in self._models])
        for joinable, hook in zip(_torch.joinables_of(self), hooks):
            if hook not in self._models:
                continue
            _torch.keep_from_notifying(joinable)
            if self._own_loop is None:
                notify = partial(_torch.notify_join, joinable, hook is hooks[0])
                announcer = RoundAnnouncer(hook.wrapper._current_options(), depth, notify)
            stack.enter_context(hook.attached(announcer))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        parameters = parameters_in([model.wrapper for model in self._models])
        parameters = [*parameters, *(p for zero in self._zeros for p in parameters_of(zero))]
        with self._attachments, _restoring_gradients(parameters):
            if self._own_loop is None or kind is not None:
                for model in self._models if kind is None else ():
                    assert isinstance(model.announcer, RoundAnnouncer)
                    model.announcer.before_exit()
                return super().__exit__(kind, error, traceback)
            while self._own_loop.follow_next():
                pass
            for model in self._models:
                model.post_hook(self._own_loop.progress[0])
        return None


@contextmanager
def _restoring_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """Or a joined rank's next epoch might add to the last result of the others."""
    own = [(parameter, parameter.grad) for parameter in parameters if parameter.is_leaf]
    try:
        yield
    finally:
        for parameter, grad in own:
            parameter.grad = grad


@contextmanager
def _nested(group: Any) -> Iterator[int]:
    _entered.append(group)
    try:
        yield _entered.count(group)
    finally:
        _entered.remove(group)


def _refuse_wrapped_optimizers(wrappers: list[Any]) -> None:
    """Joined ranks that wait in torch's loop would not hear of their steps."""
    parameters = set(map(id, parameters_in(wrappers)))
    for reader in set(Reader.everyone) - {wrapper._syncer.reader for wrapper in wrappers}:
        if not parameters.isdisjoint(map(id, reader.parameters())):
            raise RuntimeError(_WRAPPED_OPTIMIZER)
