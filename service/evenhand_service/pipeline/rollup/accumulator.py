"""A sparse table of running sums by arm. A retraction adds the negative amount."""

from collections.abc import Iterable

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints, run_starts

_SLOT_BITS = 32
_SLOT_MASK = (1 << _SLOT_BITS) - 1


class Accumulator:
    """A few sums for each (cell, slot) in use. A slot is a bucket, an event type or a band of size."""

    def __init__(self, width: int) -> None:
        self._keys: Ints = np.zeros(0, dtype=np.int64)
        self._slots: Ints = self._keys
        self._rows_of_cell: dict[int, slice] = {}
        self._sums = np.zeros((0, width))
        # A retraction leaves rounding error in proportion to the largest that the sum has been.
        self._peaks = np.zeros((0, width))

    def add(self, cells: Ints, slots: Ints | int, columns: Iterable[Floats]) -> None:
        if not len(cells):
            return
        keys, inverse = _group(cells.astype(np.int64), np.asarray(slots, dtype=np.int64))
        amounts = np.column_stack([np.bincount(inverse, column, len(keys)) for column in columns])
        rows = np.searchsorted(self._keys, keys)
        new = np.append(self._keys, -1)[rows] != keys
        if new.any():
            self._insert(rows[new], keys[new])
            rows = np.searchsorted(self._keys, keys)
        sums = self._sums[rows] + amounts
        peaks = np.maximum(self._peaks[rows], np.abs(sums))
        sums[np.abs(sums) < peaks * 1e-12] = 0.0
        self._sums[rows], self._peaks[rows] = sums, peaks

    def clear(self, cells: Ints) -> None:
        rows = np.isin(self._keys >> _SLOT_BITS, cells)
        self._sums[rows] = self._peaks[rows] = 0.0

    def of_cell(self, cell: int) -> tuple[Ints, Floats]:
        """The cell's slots in order, and a row of sums for each."""
        rows = self._rows_of_cell.get(cell, slice(0))
        return self._slots[rows], self._sums[rows]

    def eroded(self) -> bool:
        """Whether retracting a huge amount has cost a sum its precision (catastrophic cancellation).

        The first sum must be a count. A row whose count is zero is reset.
        """
        empty = self._sums[:, 0] == 0
        self._sums[empty] = self._peaks[empty] = 0.0
        giant = self._peaks > 1e9
        return bool((np.abs(self._sums[giant]) < self._peaks[giant] * 1e-6).any())

    def forget_peaks(self) -> None:
        self._peaks = np.abs(self._sums)

    def _insert(self, rows: Ints, keys: Ints) -> None:
        self._keys = np.insert(self._keys, rows, keys)
        self._sums = np.insert(self._sums, rows, 0.0, axis=0)
        self._peaks = np.insert(self._peaks, rows, 0.0, axis=0)
        cells, self._slots = self._keys >> _SLOT_BITS, self._keys & _SLOT_MASK
        starts = run_starts(cells).tolist()
        spans = map(slice, starts, [*starts[1:], None])
        self._rows_of_cell = dict(zip(cells[starts].tolist(), spans, strict=True))


def _group(cells: Ints, slots: Ints) -> tuple[Ints, Ints]:
    """The distinct keys in order, and the index of each row's key among them."""
    span = int(slots.max()) + 1
    if (int(cells.max()) + 1) * span > 8 * len(cells) + 1024:
        return np.unique(cells << _SLOT_BITS | slots, return_inverse=True)
    # With few possible keys, a counting sort saves 8 to 12% of the rollup's time on large batches.
    dense = cells * span + slots
    used = np.bincount(dense) > 0
    present = np.flatnonzero(used)
    return present // span << _SLOT_BITS | present % span, (np.cumsum(used) - 1)[dense]
