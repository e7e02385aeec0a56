"""Members: a row for each unit in each view that it belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Ints, ranges, run_lengths, run_starts
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.layout import NEVER, VIEW_BITS, Layout
from evenhand_service.pipeline.rollup.units import BLOCK_EVENTS, split


@dataclass(frozen=True)
class Members:
    """Sorted by unit and view, so a triggered view's row directly follows its phase's plain one."""

    layout: Layout
    unit: Ints
    cell: Ints
    since: Ints
    """When its events start to count: its first exposure, or in a triggered cell its first trigger."""
    first_requests: Ints | None = None
    """Hashes of `exposure_key` and request, by which `clock_skew` moves early events."""

    def __len__(self) -> int:
        return len(self.unit)

    @cached_property
    def view(self) -> Ints:
        return self.layout.view_of_cell[self.cell]

    @cached_property
    def exposed_at(self) -> Ints:
        if not self.layout.is_triggered.any():
            return self.since
        return self.since[np.arange(len(self)) - self.layout.is_triggered[self.view]]

    @cached_property
    def exposure_key(self) -> Ints:
        """Its unit and the view that exposures name, which is the same for both rows of a triggered phase."""
        key: Ints = self.unit << VIEW_BITS | self.view - self.layout.is_triggered[self.view]
        return key

    @cached_property
    def triggered_at(self) -> Ints:
        return np.where(self.layout.untriggered[self.cell], NEVER, self.since)

    @cached_property
    def linked(self) -> Flags:
        return self.layout.is_linked[self.view]

    def last_enrolment(self, events: Events) -> Ints:
        """For each event, the latest first exposure among its unit's rows, or a later time."""
        starts = run_starts(self.unit)
        latest = np.maximum.reduceat(self.exposed_at, starts)
        return latest.take(np.searchsorted(self.unit[starts], events.unit), mode="clip")

    @cached_property
    def grouped(self) -> Ints:
        """All rows, with those of the same cell together."""
        # On keys of 16 bits or fewer, numpy sorts by radix.
        return np.argsort(self.cell.astype(np.min_scalar_type(self.cell.max(initial=0))), kind="stable")

    @cached_property
    def _keys(self) -> Ints:
        return np.append(self.unit << VIEW_BITS | self.view, np.iinfo(np.int64).max)

    def find(self, keys: Ints) -> Ints:
        """The row of each (unit, view) key, or -1."""
        rows = np.searchsorted(self._keys, keys)
        return np.where(self._keys[rows] == keys, rows, -1)

    def rows_of(self, others: "Members") -> Ints:
        return self.find(others._keys[:-1])

    def take(self, rows: Ints) -> "Members":
        return Members(self.layout, self.unit[rows], self.cell[rows], self.since[rows], self.first_requests)

    def pairs(self, events: Events, chosen: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Each row with each of its unit's chosen events, in blocks. A row's pairs share a block."""
        if not len(chosen) or not len(self):
            return
        unit = events.unit[chosen]
        starts = run_starts(unit)
        first_row = np.searchsorted(self.unit, unit[starts])
        row_counts = np.searchsorted(self.unit, unit[starts], side="right") - first_row
        rows = ranges(first_row, row_counts)
        starts, lengths = (np.repeat(each, row_counts) for each in (starts, run_lengths(starts, len(unit))))
        for part in split(lengths, 8 * BLOCK_EVENTS):
            yield np.repeat(rows[part], lengths[part]), chosen[ranges(starts[part], lengths[part])]
