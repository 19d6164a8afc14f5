"""What the adapters check before training starts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .._options import Options, SyncOptions, check_choice, parse_for_wrapper
from ._coordinator import Coordinator

# These keywords work around limits of DDP's reducer. A script may still pass them, to no effect.
_UNNEEDED = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")


class StrategyOptions(SyncOptions, total=False):
    """The options of `sync`, and DDP's. LightningCLI accepts only the keywords listed here."""

    find_unused_parameters: bool
    gradient_as_bucket_view: bool
    static_graph: bool
    broadcast_buffers: bool
    bucket_cap_mb: float | None


@contextlib.contextmanager
def needing(extra: str, *packages: str) -> Iterator[None]:
    """Wraps a framework's imports. If it is missing, the error says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in (extra, *packages):
            raise
        raise ModuleNotFoundError(
            f"this adapter needs {missing}, which is not installed. Run "
            f'`pip install {" ".join((extra, *packages))}`, or `pip install ".[{extra}]"` in a '
            "checkout of lazyreduce.",
            name=error.name,
        ) from error


def conflict(rival: str, cure: str) -> ValueError:
    return ValueError(
        f"lazyreduce cannot be combined with {rival}, which handles the gradients itself. {cure}"
    )


class ChosenOptions(NamedTuple):
    """The keywords for lazyreduce that a script has given to Accelerate or to Transformers."""

    options: Options
    has_chosen_buffers: bool
    overlaps: bool


def pop_chosen_options(keywords: dict[str, Any]) -> ChosenOptions:
    """Removes lazyreduce's keywords from a framework's, and returns them checked."""
    given = {name: keywords.pop(name) for name in SyncOptions.__annotations__ if name in keywords}
    overlaps = check_overlap(keywords.pop("overlap", False))
    return ChosenOptions(parse_for_wrapper(given), "buffers" in given, overlaps)


def check_overlap(overlap: Any) -> bool:
    return bool(check_choice("overlap", overlap, (True, False)))


def check_strategy_options(given: Mapping[str, Any]) -> Options:
    """Checks the extra keywords of a Lightning or Fabric strategy, which may include DDP's."""
    options = {name: value for name, value in given.items() if name not in _UNNEEDED}
    if "bucket_cap_mb" in options:
        options.setdefault("bucket_mb", options.pop("bucket_cap_mb"))
    broadcast_buffers = options.pop("broadcast_buffers", None)
    return parse_for_wrapper(options, None if broadcast_buffers is False else "forward")


def group_timeout(options: Options) -> timedelta:
    """Returns the timeout for the process group that Lightning makes, which follows ours."""
    return timedelta(seconds=options.timeout) if options.timeout else dist.default_pg_timeout


def check_precision(plugin: object) -> None:
    for kind in type(plugin).__mro__:
        for rival in ("FSDP", "DeepSpeed"):
            if kind.__name__ == f"{rival}Precision":
                raise conflict(rival, f"Pass precision= in place of the {kind.__name__} plugin.")


class CommHookChoice(NamedTuple):
    """A strategy's communication hook. It is wrapped late, as a closure could not be pickled."""

    state: object
    hook: Callable[..., Any] | None
    wrapper: Callable[..., Any] | None

    def register_on(self, coordinator: Coordinator) -> None:
        if self.hook is not None:
            hook = self.wrapper(self.hook) if self.wrapper else self.hook
            coordinator.register_comm_hook(self.state, hook)
