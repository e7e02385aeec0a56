"""Events as integer and float columns, the form in which the rollup stores and folds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, ranges

EXPOSURE, LATENCY = 0, 1
"""The codes of the event types that every rollup knows."""

UNIT_SHIFT = 32
ID_MASK = (1 << UNIT_SHIFT) - 1
SPREAD = 0x5851F42D4C957F2D
"""Multiplies a small number before it is added to a hash, so that the sum is a hash of both."""


@dataclass(frozen=True)
class Lists:
    """A list of codes for each event: event i has `items[offsets[i] : offsets[i + 1]]`."""

    offsets: Ints
    items: Ints

    @classmethod
    def of(cls, lengths: Ints, items: Ints) -> "Lists":
        offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, items)

    @cached_property
    def owners(self) -> Ints:
        """The event of each item."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def locate(self, events: Ints) -> tuple[Ints, Ints]:
        """How many items each of these events has, and where they all lie."""
        starts = self.offsets[events].astype(np.int64)
        lengths = self.offsets[events + 1] - starts
        return lengths, ranges(starts, lengths)

    def take(self, events: Ints) -> "Lists":
        if not len(self.items):
            return Lists(np.zeros(len(events) + 1, dtype=np.uint8), self.items[:0].copy())
        lengths, positions = self.locate(events)
        return Lists.of(lengths, self.items[positions])

    def keep(self, items: Flags) -> "Lists":
        kept_before = np.concatenate([[0], np.cumsum(items)])
        return Lists(kept_before[self.offsets], self.items[items])

    @classmethod
    def concatenate(cls, parts: Sequence["Lists"]) -> "Lists":
        if not (items := [part.items for part in parts if len(part.items)]):
            size = sum(len(part.offsets) - 1 for part in parts)
            return cls(np.zeros(size + 1, dtype=np.uint8), parts[0].items.copy())
        return cls.of(np.concatenate([np.diff(part.offsets) for part in parts]), np.concatenate(items))


@dataclass(frozen=True)
class Events:
    key: Ints
    """The unit's number, then 32 bits of the hash of (type, id): zero where there is no id.
    Sorted by it, a unit's events lie together, and so do an event's duplicates."""
    check: Ints
    """The other 32 bits of that hash."""
    time: Ints
    type: Ints
    value: Floats
    counts: Flags
    """False for a repeat. Such an exposure keeps the labels of the phases that the winner lacks."""
    arrival: Ints
    """The number of the batch that brought it."""
    other_unit_types: Ints
    """The `unit_type_bits` of the other units that the event named."""
    shortfall: Ints
    """For an interleaved page, two bits for the ranker that went first and two for the other: 1 if its
    list was the shorter, and 2 if it was empty."""
    request: Ints
    """Its hash, or zero."""
    items: Lists
    """Hashes of (request, item): an outcome's own, or the list's competitive pairs."""
    labels: Lists
    """The arms that an exposure names, and its linked arms."""

    def __len__(self) -> int:
        return len(self.key)

    @cached_property
    def unit(self) -> Ints:
        return self.key >> UNIT_SHIFT

    @property
    def wins(self) -> Flags:
        """Which events count for anything."""
        return self.counts if self.counts.all() else self.counts | (np.diff(self.labels.offsets) > 0)

    def winners(self) -> "Events":
        return self.where(self.wins)

    def take(self, events: Ints) -> "Events":
        return Events(*(getattr(self, field.name).take(events) for field in fields(self)))

    def where(self, flags: Flags) -> "Events":
        return self if flags.all() else self.take(np.flatnonzero(flags))

    def sorted(self) -> "Events":
        return self.take(np.argsort(self.key))

    def slices(self, size: int) -> Iterator["Events"]:
        if len(self) <= size:
            yield self
            return
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))

    def arrays(self) -> list[NDArray[Any]]:
        columns = [getattr(self, field.name) for field in fields(self)]
        return [*columns[:-2], *(array for each in columns[-2:] for array in (each.offsets, each.items))]

    @classmethod
    def of_arrays(cls, arrays: Sequence[NDArray[Any]]) -> "Events":
        columns: list[Any] = [*arrays[:-4], *map(Lists, arrays[-4::2], arrays[-3::2])]
        return cls(*columns)

    @classmethod
    def concatenate(cls, parts: Sequence["Events"]) -> "Events":
        filled = [part for part in parts if len(part)]
        if len(filled) <= 1:
            return filled[0] if filled else NO_EVENTS
        columns = ([getattr(part, field.name) for part in filled] for field in fields(cls))
        joined: list[Any] = [
            Lists.concatenate(column) if isinstance(column[0], Lists) else np.concatenate(column)
            for column in columns
        ]
        return cls(*joined)


_NONE, _ZERO = np.zeros(0, dtype=np.int64), np.zeros(1, dtype=np.int64)
NO_EVENTS = Events.of_arrays(
    [*[_NONE] * 4, np.zeros(0), np.zeros(0, bool), *[_NONE] * 4, *[_ZERO, _NONE] * 2]
)
