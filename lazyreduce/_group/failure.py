"""Why a group became unusable, in the form in which one rank tells the others."""

import json
from typing import NamedTuple


class Failure(NamedTuple):
    reason: str
    lost: tuple[int, ...] = ()  # Global ranks.

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Failure":
        reason, lost = json.loads(text)
        return cls(reason, tuple(lost))
