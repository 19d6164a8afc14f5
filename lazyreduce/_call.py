"""What every front door does around its work, and what it remembers of a group between calls."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ._comm.session import Session, session_of
from ._internals import profiled, without_autocast
from ._options import DEFAULTS, Options, parse
from ._receipts import Receipts
from ._staging import Staging
from ._verify import Verified


@dataclass
class Memory:
    verified: Verified = field(default_factory=Verified)
    receipts: Receipts = field(default_factory=Receipts)
    staging: Staging = field(default_factory=Staging)


_memories: "weakref.WeakKeyDictionary[Session, Memory]" = weakref.WeakKeyDictionary()


def memory_of(session: Session) -> Memory:
    return _memories.get(session) or _memories.setdefault(session, Memory())


@contextlib.contextmanager
def call(name: str, given: Mapping[str, Any], base: Options = DEFAULTS) -> Iterator[Session]:
    """If this rank drops out midway, the others raise PeerError rather than wait."""
    session = session_of(given.get("group", base.group))
    timeout = base.timeout
    if "timeout" in given:
        # A bad value is raised in the agreement, where the other ranks hear of it.
        with contextlib.suppress(TypeError, ValueError):
            timeout = parse({"timeout": given["timeout"]}).timeout
    # Tensors made in inference mode could not be updated outside it.
    leave_inference = torch.is_inference_mode_enabled()
    with (
        profiled(name),
        session.call(timeout),
        torch.inference_mode(False) if leave_inference else contextlib.nullcontext(),
        torch.no_grad(),
        without_autocast(),
    ):
        yield session
