"""`lockstep`, which makes all ranks iterate equally often over data of uneven length."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from ._options import GroupArgument, check_choice
from ._reducer.agreement import agree_on, sharing_errors
from ._reducer.state import call

Item = TypeVar("Item")

_END: Any = object()


def lockstep(
    iterable: Iterable[Item],
    *,
    until: Literal["longest", "shortest"] = "longest",
    group: GroupArgument = None,
) -> Iterable[tuple[Item | None, bool]]:
    """Yields `(item, True)`, then `(None, False)` until the other ranks have run out too.

    Call it on all ranks, and pass the flag to `sync` as `weight`. With `until="shortest"`, all stop
    once one rank has run out. The result can be iterated again if `iterable` can, and has a length
    if `iterable` has one on every rank.
    """
    with call("lockstep", {"group": group}) as state:
        with sharing_errors(state.group, "lockstep"):
            check_choice("until", until, ("longest", "shortest"))
            if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
                raise TypeError(f"lockstep needs an iterable, not {type(iterable).__name__}.")
            length = _length(iterable)
        lengths = _Lengths(length is not None, length or 0, length or 0)
        lengths = agree_on(state.group, "lockstep", {"until": until}, lengths)
    if not lengths.are_known:
        return _Lockstep(iterable, until, group)
    length = lengths.longest if until == "longest" else lengths.shortest
    return _SizedLockstep(iterable, until, group, length)


class _Lengths(NamedTuple):
    are_known: Annotated[bool, all]
    longest: Annotated[int, max]
    shortest: Annotated[int, min]


class _HasItem(NamedTuple):
    somewhere: Annotated[bool, any]
    everywhere: Annotated[bool, all]


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):  # A DataLoader has __len__ even if its data has none.
        return None


class _Lockstep(Generic[Item]):
    def __init__(self, iterable: Iterable[Item], until: str, group: Any) -> None:
        self._iterable, self._until, self._group = iterable, until, group

    def __iter__(self) -> Iterator[tuple[Item | None, bool]]:
        items = chain(self._iterable)  # Defers iter() to the `try` below, since it may fail too.
        while True:
            # Load outside `call`, so that the loader keeps its grad mode, and may be interrupted.
            item, failure = _END, None
            try:
                item = next(items, _END)
            except Exception as error:
                failure = error
            with call("lockstep", {"group": self._group}) as state:
                with sharing_errors(state.group, "lockstep's next item"):
                    if failure is not None:
                        raise failure
                mine, terms = _HasItem(item is not _END, item is not _END), {"until": self._until}
                has_item = agree_on(state.group, "lockstep's next item", terms, mine)
            if not (has_item.somewhere if self._until == "longest" else has_item.everywhere):
                return
            yield (None, False) if item is _END else (item, True)


class _SizedLockstep(_Lockstep[Item]):
    def __init__(self, iterable: Iterable[Item], until: str, group: Any, length: int) -> None:
        super().__init__(iterable, until, group)
        self._length = length

    def __len__(self) -> int:
        return self._length
