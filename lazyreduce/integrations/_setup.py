"""What the adapters check before training starts."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .._errors import NO_COMM_HOOKS
from .._options import Options, SyncOptions, check_choice, parse

# They work around limits of DDP's reducer, so a script may still pass them.
_UNNEEDED = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")


@contextlib.contextmanager
def needing(extra: str, *packages: str) -> Iterator[None]:
    """Around the import of a framework. An import that fails inside the framework passes as is."""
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


class Choices(NamedTuple):
    options: Options
    has_chosen_buffers: bool
    overlaps: bool


def take_choices(keywords: dict[str, Any]) -> Choices:
    """Moves ours out of a framework's keywords."""
    given = {name: keywords.pop(name) for name in SyncOptions.__annotations__ if name in keywords}
    overlaps = check_overlap(keywords.pop("overlap", False))
    return Choices(check_options(given), "buffers" in given, overlaps)


def check_options(given: Mapping[str, Any], broadcast_buffers: bool | None = None) -> Options:
    """As under DDP, buffers are broadcast unless the script says otherwise."""
    return parse({"buffers": None if broadcast_buffers is False else "broadcast", **given})


def check_overlap(overlap: Any) -> bool:
    return bool(check_choice("overlap", overlap, (True, False)))


def check_strategy_options(given: Mapping[str, Any]) -> Options:
    """For Lightning's strategies, whose spare keywords were DDP's."""
    options = {name: value for name, value in given.items() if name not in _UNNEEDED}
    if any(name.startswith("ddp_comm_") for name in options):
        raise no_comm_hooks()
    if "bucket_cap_mb" in options:
        options.setdefault("bucket_mb", options.pop("bucket_cap_mb"))
    broadcast_buffers = options.pop("broadcast_buffers", None)
    return check_options(options, broadcast_buffers)


def group_timeout(options: Options) -> timedelta:
    """In Lightning, `timeout` is the process group's as well."""
    return timedelta(seconds=options.timeout) if options.timeout else dist.default_pg_timeout


def check_precision(plugin: object) -> None:
    for kind in type(plugin).__mro__:
        for rival in ("FSDP", "DeepSpeed"):
            if kind.__name__ == f"{rival}Precision":
                raise conflict(rival, f"Pass precision= in place of the {kind.__name__} plugin.")


def no_comm_hooks() -> ValueError:
    return ValueError(NO_COMM_HOOKS)
