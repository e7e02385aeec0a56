"""The members of running phases and their totals, kept between batches."""

from collections.abc import Iterator

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, ranges, run_lengths, run_starts
from evenhand_analysis.aggregates.measures import PUBLISHED, Total
from evenhand_service.pipeline.rollup.columns import Columns
from evenhand_service.pipeline.rollup.layout import Layout
from evenhand_service.pipeline.rollup.members import Members

_SCAN_UNITS = 1 << 16


def _dtype(total: Total) -> type[np.number]:
    if total.span != "published":
        return np.float64 if total.of_values else np.uint8
    types = np.float32 if total.of_values else np.uint8, np.float16, np.uint8
    return types[PUBLISHED.index(total.term.argument)]


class UnitState:
    """A unit's rows are contiguous. Replaced rows are appended, and the old ones compacted away later."""

    def __init__(self, layout: Layout) -> None:
        self._units = Columns()
        self._units.define("first", np.uint32)
        self._units.define("rows")
        self._rows = Columns()
        self._rows.define("cell")
        self._rows.define("since", np.int64)
        self.define_totals(layout)
        self._abandoned = 0

    def define_totals(self, layout: Layout) -> None:
        """A new phase can bring totals of its own."""
        for total in {*layout.totals, *layout.published}.difference(self._rows):
            self._rows.define(total, _dtype(total))

    def members(self, units: Ints, layout: Layout) -> tuple[Members, Ints]:
        """The members among these sorted units, and where each is stored."""
        self._cover(units)
        counts = self._units["rows"][units].astype(np.int64)
        places = ranges(self._units["first"][units].astype(np.int64), counts)
        cell, since = self._rows["cell"][places].astype(np.int64), self._rows["since"][places]
        members = Members(layout, np.repeat(units, counts), cell, since)
        if layout.running.all() or (kept := layout.running[members.view]).all():
            return members, places
        return members.take(np.flatnonzero(kept)), places[kept]

    def everyone(self, layout: Layout) -> Iterator[tuple[Members, Ints]]:
        for start in range(0, self._units.size, _SCAN_UNITS):
            yield self.members(np.arange(start, min(start + _SCAN_UNITS, self._units.size)), layout)

    def read(self, total: Total, places: Ints) -> Floats:
        return self._rows[total][places].astype(float, copy=False)

    def published(self, units: Ints, members: Members) -> dict[Total, Floats]:
        """What history has published for those among these units' members that are stored already."""
        stored, places = self.members(units, members.layout)
        if not len(stored):
            return {}
        rows = stored.rows_of(members)
        return {total: self.read(total, places[rows]) * (rows >= 0) for total in members.layout.published}

    def write(self, total: Total, places: Ints, values: Floats) -> None:
        self._rows.put(total, places, values)

    def add(self, places: Ints, added: dict[Total, Floats]) -> None:
        for total, amounts in added.items():
            changed = np.flatnonzero(amounts != 0)
            self._rows.put(total, places[changed], self.read(total, places[changed]) + amounts[changed])

    def forget(self, units: Ints) -> None:
        self._cover(units)
        self._abandoned += int(self._units["rows"][units].sum())
        self._units["rows"][units] = 0

    def replace(self, units: Ints, members: Members, totals: dict[Total, Floats]) -> None:
        self.forget(units)
        places = self._rows.extend(len(members))
        self._point(members.unit, places.start)
        columns = [("cell", members.cell), ("since", members.since)]
        for name, column in (*columns, *totals.items()):
            self._rows.put(name, places, column)
        if self._abandoned > self._rows.size // 5 + 1024:
            self._compact(members.layout)

    def release(self, cells: Flags) -> None:
        """The rows of these cells are no longer read. They go with the next compaction."""
        self._abandoned += int(np.count_nonzero(cells[self._rows["cell"]]))

    def _compact(self, layout: Layout) -> None:
        counts = self._units["rows"].astype(np.int64)
        places = ranges(self._units["first"].astype(np.int64), counts)
        units = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        if not layout.running.all():
            kept = layout.running[layout.view_of_cell][self._rows["cell"][places]]
            places, units = places[kept], units[kept]
        self._rows.keep(places)
        self._units["rows"][:] = 0
        self._point(units, 0)
        self._abandoned = 0

    def _point(self, unit_of_row: Ints, first: int) -> None:
        starts = run_starts(unit_of_row)
        self._units.put("first", unit_of_row[starts], starts + first)
        self._units.put("rows", unit_of_row[starts], run_lengths(starts, len(unit_of_row)))

    def _cover(self, units: Ints) -> None:
        if len(units):
            self._units.extend(max(0, int(units[-1]) + 1 - self._units.size))
