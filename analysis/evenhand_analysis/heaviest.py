"""An arm's heaviest units, kept apart so that a halt can set aside one that swamps the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand_analysis.arrays import Floats, Ints, run_lengths, run_starts
from evenhand_analysis.histogram import BUCKETS
from evenhand_analysis.moments import sum_moments


@dataclass(frozen=True)
class Heaviest:
    rows: Floats
    """A row a unit: two measures of its size, then its part of the arm's sums."""
    rest: Floats
    """The other units' sums. Taking a huge unit from the total would leave only rounding error."""

    @classmethod
    def of_totals(cls, y: Floats, d: Floats) -> Self:
        """From all of one arm's units. The sizes are |Y| and D, and the sums are `Moments.sums`."""

        def sums(y: Floats, d: Floats) -> Floats:
            zeros = np.zeros(len(y))
            return np.asarray(sum_moments(zeros.astype(int), 1, [y, d, zeros, zeros, zeros], zeros > 0)[0])

        leaders = _leaders(np.abs(y), d)
        rest = sums(np.delete(y, leaders), np.delete(d, leaders))
        rows = [[abs(y[i]), d[i], *sums(y[[i]], d[[i]])] for i in leaders]
        return cls(np.reshape(rows, (-1, 2 + len(rest))), rest)

    @classmethod
    def of_observations(cls, units: Ints, buckets: Ints, cap: float) -> Self:
        """From one arm's observations, by unit. Both sizes are their number; the sums are by bucket."""
        starts = run_starts(units)
        lengths = run_lengths(starts, len(units))
        weights = np.repeat(np.minimum(1.0, cap / lengths), lengths)
        rows = []
        for i in _leaders(lengths.astype(float), lengths.astype(float)):
            own = slice(starts[i], starts[i] + lengths[i])
            rows.append([lengths[i], lengths[i], *np.bincount(buckets[own], weights[own], BUCKETS)])
            weights[own] = 0
        return cls(np.reshape(rows, (-1, 2 + BUCKETS)), np.bincount(buckets, weights, BUCKETS).astype(float))

    def __add__(self, other: "Heaviest") -> "Heaviest":
        rows = np.vstack([self.rows, other.rows])
        leaders = _leaders(rows[:, 0], rows[:, 1])
        return Heaviest(rows[leaders], self.rest + other.rest + np.delete(rows, leaders, 0)[:, 2:].sum(0))


def _leaders(first: Floats, second: Floats) -> list[int]:
    """The index of the largest by each measure, with the other one breaking ties."""
    leaders = set()
    for measure, other in ((first, second), (second, first)) if len(first) else ():
        tied = np.flatnonzero(measure == measure.max())
        leaders.add(int(tied[other[tied].argmax()]))
    return sorted(leaders)
