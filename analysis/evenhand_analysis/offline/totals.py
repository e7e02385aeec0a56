"""Running totals by group, such as by unit, in a table that grows as new groups appear."""

from collections.abc import Iterable

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints


class Totals:
    """Each group's totals are adjacent in memory, so that adding to them costs one cache miss."""

    def __init__(self, width: int) -> None:
        self._width, self._size = width, 0
        self._cells = np.zeros(0)

    @property
    def table(self) -> Floats:
        """A view that the next `add` makes invalid."""
        return self._cells[: self._size * self._width].reshape(-1, self._width)

    def add(self, groups: Ints, columns: Iterable[Floats]) -> None:
        self._size = max(self._size, int(groups.max()) + 1)
        if self._size * self._width > len(self._cells):
            # In place: growing by a copy would double the peak.
            self._cells.resize((self._size + self._size // 16) * self._width, refcheck=False)
        starts = groups * self._width
        for offset, column in enumerate(columns):
            np.add.at(self._cells[offset:], starts, column)
