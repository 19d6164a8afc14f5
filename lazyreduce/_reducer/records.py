"""What the ranks' messages are made of: masks of tensors, and records that know how to merge.

A mask is a set of a manifest's tensors, held as the bits of an int. It is small to send, and quick
to combine.

A record is a named tuple whose fields say how to merge them, as in `Annotated[int, union]`. So a
merged message is no larger for more ranks. A field without a rule holds another record, or None on
all ranks. Records travel as plain tuples. They are not the `ParameterRecord`s of table.py.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from itertools import chain, compress
from operator import and_, or_
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_origin, get_type_hints

_TO_DIGITS = bytes.maketrans(b"\0\1", b"01")
_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


def mask_of(flags: Iterable[bool]) -> int:
    return int(bytes(flags).translate(_TO_DIGITS)[::-1] or b"0", 2)


def mask_at(indices: Iterable[int]) -> int:
    members = set(indices)
    return mask_of(map(members.__contains__, range(max(members, default=-1) + 1)))


def indices_in(mask: int) -> list[int]:
    if mask & (mask + 1) == 0:  # The usual case: the set bits have no gaps below them.
        return list(range(mask.bit_length()))
    flags = bin(mask)[:1:-1].encode().translate(_TO_FLAGS)
    return list(compress(range(len(flags)), flags))


union: Callable[[Iterable[int]], int] = partial(reduce, or_)
intersection: Callable[[Iterable[int]], int] = partial(reduce, and_)


Record = TypeVar("Record")

DIFFERENT: Any = ...  # The result of `same` for unequal values. An ellipsis can go on the wire.


def same(values: Sequence[Any]) -> Any:
    """Returns the value that all ranks have sent, or DIFFERENT."""
    return values[0] if values.count(values[0]) == len(values) else DIFFERENT


def same_unless_empty(values: Sequence[Any]) -> Any:
    """Like `same`, but ignores the ranks that have sent 0, None or an empty value."""
    return same([value for value in values if value] or values)


def joined(lists: Sequence[Sequence[Any]]) -> list[Any]:
    """Concatenates the ranks' lists. The result grows with the ranks, so they must be small."""
    return list(chain.from_iterable(lists))


def on_the_wire(record: Any) -> tuple[Any, ...]:
    """Returns a record as nested plain tuples."""
    layout = _layout(type(record))
    if record is layout.empty:
        return ()
    if not layout.nested:
        return tuple(record)
    values = list(record)
    for position in layout.nested:
        if values[position] is not None:
            values[position] = on_the_wire(values[position])
    return tuple(values)


def from_the_wire(example: Record, values: Any) -> Record:
    """Turns plain tuples back into a record. `example` gives its class, and those nested in it."""
    if not values:
        return example
    kind = type(example)
    if nested := _layout(kind).nested:
        values = list(values)
        for position in nested:
            own, merged = example[position], values[position]  # type: ignore[index]
            if merged and own is not None:
                values[position] = own if own == merged else from_the_wire(own, merged)
            elif merged is not None:  # All ranks have sent the empty record.
                values[position] = own
    return tuple.__new__(kind, values)  # type: ignore[type-var]


def merge_fields(example: Any, rows: Sequence[Any]) -> tuple[Any, ...]:
    """Merges records like `example`, field by field. They come and go as plain tuples."""
    layout = _layout(type(example))
    if () in rows:
        if not any(rows):
            return ()
        rows = [row or on_the_wire(type(example)()) for row in rows]
    return tuple(
        [
            rule(values) if rule else None if own is None else _layout(type(own)).merge(own, values)
            for rule, own, values in zip(layout.rules, example, zip(*rows))
        ]
    )


def empty(kind: type[Record]) -> Record:
    """Returns the one shared record with all defaults, which travels as `()` and needs no merge."""
    return cast(Record, _layout(kind).empty)


class _Layout(NamedTuple):
    """How one class of records is merged."""

    rules: list[Callable[[Any], Any] | None]  # One for each field.
    nested: list[int]  # The fields without a rule, which hold other records.
    merge: Callable[[Any, Any], Any]  # A record may have a `merged` method in place of rules.
    empty: Any


def _find_layout(kind: Any) -> _Layout:
    hints = get_type_hints(kind, include_extras=True).values()
    rules = [hint.__metadata__[0] if get_origin(hint) is Annotated else None for hint in hints]
    nested = [position for position, rule in enumerate(rules) if rule is None]
    defaults = kind() if len(kind._field_defaults) == len(rules) else None
    return _Layout(rules, nested, getattr(kind, "merged", merge_fields), defaults)


_layout: Callable[[type], _Layout] = cache(_find_layout)

# For a field that the record's `merged` method handles. With no rule it would pass for a record.
_ByMethod = Annotated[Record, "merged by the record's own method"]


class Holders(NamedTuple):
    """Which ranks hold which of a manifest's tensors. All fields are masks of tensors."""

    anywhere: _ByMethod[int]
    everywhere: _ByMethod[int]
    repeated: _ByMethod[int]  # Held by two ranks or more.
    # Each tensor's first holder, in binary: item b masks the tensors for which that rank has bit b.
    first_rank_bits: _ByMethod[tuple[int, ...]]

    @staticmethod
    def of(rank: int, mask: int) -> "Holders":
        bits = [mask if rank >> bit & 1 else 0 for bit in range(rank.bit_length())]
        return Holders(mask, mask, 0, tuple(bits))

    def merged(self, rows: Sequence[Any]) -> tuple[Any, ...]:
        anywhere, everywhere, repeated, bits = 0, -1, 0, [0] * max([len(row[3]) for row in rows])
        for some, every, twice, first_bits in rows:
            if new := some & ~anywhere:
                for bit, mask in enumerate(first_bits):
                    bits[bit] |= mask & new
            repeated |= twice | (anywhere & some)
            anywhere, everywhere = anywhere | some, everywhere & every
        return anywhere, everywhere, repeated, tuple(bits)

    def first_ranks(self, mask: int) -> dict[int, int]:
        """The first rank that holds each tensor in `mask`."""
        ranks = dict.fromkeys(indices_in(mask & self.anywhere), 0)
        for bit, members in enumerate(self.first_rank_bits):
            for i in indices_in(members & mask):
                ranks[i] |= 1 << bit
        return ranks

    def within(self, mask: int) -> "Holders":
        """Returns the holders of only the tensors in `mask`."""
        bits = tuple([members & mask for members in self.first_rank_bits])
        return Holders(self.anywhere & mask, self.everywhere & mask, self.repeated & mask, bits)
