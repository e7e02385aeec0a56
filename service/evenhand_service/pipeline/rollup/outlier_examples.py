"""A few units from each band of size, so that a report can name its outliers."""

import numpy as np

from evenhand_analysis.aggregates.arrays import Ints, ranges, run_lengths, run_starts

_PER_BAND = 5


class Examples:
    """A unit that leaves its band is not replaced until another enters, so a band may have fewer."""

    def __init__(self) -> None:
        self._rows = np.zeros((0, 3), dtype=np.int64)
        """Cell, band and unit, sorted by the first two."""

    def add(self, cells: Ints, bands: Ints, units: Ints) -> None:
        large = np.flatnonzero(bands)
        rows = np.concatenate([self._rows, np.column_stack([cells[large], bands[large], units[large]])])
        rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        starts = run_starts(rows[:, 0], rows[:, 1])
        self._rows = rows[ranges(starts, np.minimum(run_lengths(starts, len(rows)), _PER_BAND))]

    def remove(self, cells: Ints, bands: Ints, units: Ints) -> None:
        leaving = (cells.astype(np.int64) << 32 | units)[bands > 0]
        self._rows = self._rows[~np.isin(self._rows[:, 0] << 32 | self._rows[:, 2], leaving)]

    def clear(self, cells: Ints) -> None:
        self._rows = self._rows[~np.isin(self._rows[:, 0], cells)]

    def of(self, cell: int, bands: list[int]) -> tuple[list[int], list[int]]:
        """The bands and the units of the cell's examples in these bands."""
        start, end = self._rows[:, 0].searchsorted([cell, cell + 1])
        rows = [row for row in self._rows[start:end].tolist() if row[1] in bands]
        return [row[1] for row in rows], [row[2] for row in rows]
