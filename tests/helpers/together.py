"""Lets the tests of a module wait at the same time, since a fault is mostly spent waiting."""

import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

_AT_ONCE = 5
_futures = {}


def together(test):
    """The first such test of a module starts all that are selected. They can use no fixtures."""

    @functools.wraps(test)
    def wait_for_own(request, **_):
        if request.node not in _futures:
            _start_all(request)
        _futures[request.node].result()

    signature = inspect.signature(test)
    request = inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY)
    wait_for_own.__signature__ = signature.replace(
        parameters=[*signature.parameters.values(), request]
    )
    wait_for_own.together = test
    return wait_for_own


def _start_all(request):
    module, pool = request.node.parent, ThreadPoolExecutor(_AT_ONCE)
    module.addfinalizer(lambda: pool.shutdown(cancel_futures=True))
    for item in request.session.items:
        if item.parent is module and hasattr(item.function, "together"):
            arguments = item.callspec.params if hasattr(item, "callspec") else {}
            _futures[item] = pool.submit(item.function.together, **arguments)
