"""What every front door does around its work, and what it remembers of a group between calls."""

import contextlib
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ._comm.session import Session, session_of
from ._internals import profiled, set_grad_enabled, without_autocast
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


class call:
    """The context of a front door: gives the session, and turns off grad mode and autocast.

    If this rank drops out midway, the others raise PeerError rather than wait. It is a class
    because on a small model, generator-based contexts cost a tenth of a sync.
    """

    def __init__(self, name: str, given: Mapping[str, Any], base: Options = DEFAULTS) -> None:
        timeout = base.timeout
        if "timeout" in given:
            # A bad value is raised in the agreement, where the other ranks hear of it.
            with contextlib.suppress(TypeError, ValueError):
                timeout = parse({"timeout": given["timeout"]}).timeout
        self._session = session_of(given.get("group", base.group))
        self._session.begin(timeout)
        self._name = name

    def __enter__(self) -> Session:
        self._contexts = [profiled(self._name), without_autocast()]
        if torch.is_inference_mode_enabled():  # Its tensors could not be updated outside it.
            self._contexts.append(torch.inference_mode(False))
        for context in self._contexts:
            context.__enter__()
        self._had_grad = torch.is_grad_enabled()
        set_grad_enabled(False)
        return self._session

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        set_grad_enabled(self._had_grad)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)
        if error is not None:
            self._session.end_with(error)
