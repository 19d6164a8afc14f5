"""The private channel's shape: one Gloo group for a few ranks, and a tree of them for many.

Consecutive ranks form a subgroup, as a rule on one host. The first rank of each leads it, and the
leaders form the next level in the same way, up to a single subgroup at the top.
"""

from typing import NamedTuple

FAN_OUT = 8


class Place(NamedTuple):
    """A subgroup, as one of its members sees it. All ranks are group ranks."""

    members: range
    position: int
    is_top: bool

    @property
    def name(self) -> str:
        return f"{self.members.step}-{self.members.start}"

    @property
    def peers(self) -> list[int]:
        """The positions of the other members."""
        return [other for other in range(len(self.members)) if other != self.position]


def is_large(size: int) -> bool:
    return size > FAN_OUT


def places_of(rank: int, size: int) -> list[Place]:
    """The subgroups that a rank is in, from the bottom up. It leads all but perhaps the last."""
    places, stride = [], 1
    while stride < size and rank % stride == 0:
        span = stride * FAN_OUT
        first = rank - rank % span
        members = range(first, min(first + span, size), stride)
        if len(members) > 1:
            places.append(Place(members, members.index(rank), is_top=span >= size))
        stride = span
    return places
