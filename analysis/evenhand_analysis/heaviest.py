"""An arm's heaviest units, kept so that a halt can set aside one that swamps the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand_analysis.arrays import Floats, Ints, run_lengths, run_starts
from evenhand_analysis.histogram import BUCKETS


@dataclass(frozen=True)
class Heaviest:
    rows: Floats
    """A row a unit, for the largest by the size of each of the first two columns."""

    @classmethod
    def of_totals(cls, y: Floats, d: Floats) -> Self:
        """Rows of Y and D, from any of an arm's units that include the largest by each."""
        return cls(_largest(np.column_stack([y, d]).astype(float)))

    @classmethod
    def of_observations(cls, units: Ints, buckets: Ints, cap: float) -> Self:
        """A row of the number of observations, their capped weight, then the weight in each bucket."""
        if not len(units):
            return cls(np.zeros((0, 2 + BUCKETS)))
        starts = run_starts(units)
        lengths = run_lengths(starts, len(units))
        start, length = int(starts[lengths.argmax()]), int(lengths.max())
        weights = np.bincount(buckets[start : start + length], minlength=BUCKETS) * min(1.0, cap / length)
        return cls(np.concatenate([[length, min(length, cap)], weights])[np.newaxis])

    def __add__(self, other: "Heaviest") -> "Heaviest":
        return Heaviest(_largest(np.vstack([self.rows, other.rows])))


def _largest(rows: Floats) -> Floats:
    """Ties go by the rows' own values, so that the order of adding does not matter."""
    chosen = set()
    for sizes in np.abs(rows[:, :2]).T if len(rows) else ():
        tied = np.flatnonzero(sizes == sizes.max())
        chosen.add(int(tied[np.lexsort((*rows[tied].T[::-1], np.abs(rows[tied, 0])))[-1]]))
    return rows[sorted(chosen)]
