"""An arm's heaviest units, kept apart so that a halt can set aside one that swamps the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand_analysis.arrays import Floats, Ints, ranges, run_lengths, run_starts
from evenhand_analysis.histogram import BUCKETS
from evenhand_analysis.moments import sum_moments


@dataclass(frozen=True)
class Heaviest:
    rows: Floats
    """A row a unit: two measures of its size, then its part of the arm's sums."""
    rest: Floats
    """The other units' sums. Taking a huge unit from the total would leave only rounding error."""

    def __post_init__(self) -> None:
        # An array with no rows loses its width in JSON.
        object.__setattr__(self, "rows", self.rows.reshape(-1, 2 + len(self.rest)))

    @classmethod
    def of_totals(cls, y: Floats, d: Floats) -> Self:
        """From all of one arm's units. The sizes are |Y| and D, and the sums are `Moments.sums`."""
        leaders = _leaders(np.abs(y), d)
        others = np.delete(y, leaders), np.delete(d, leaders)
        return cls(total_rows(y[leaders], d[leaders]), _sums(np.zeros(len(others[0]), int), 1, *others)[0])

    @classmethod
    def of_observations(cls, units: Ints, buckets: Ints, cap: float) -> Self:
        """From one arm's observations, by unit. Both sizes are their number; the sums are by bucket."""
        starts = run_starts(units)
        lengths = run_lengths(starts, len(units))
        weights = np.repeat(np.minimum(1.0, cap / lengths), lengths)
        leaders = _leaders(lengths.astype(float), lengths.astype(float))
        weights[ranges(starts[leaders], lengths[leaders])] = 0
        rows = observation_rows(buckets, starts[leaders], lengths[leaders], cap)
        return cls(rows, np.bincount(buckets, weights, BUCKETS).astype(float))

    def __add__(self, other: "Heaviest") -> "Heaviest":
        rows = np.vstack([self.rows, other.rows])
        leaders = _leaders(rows[:, 0], rows[:, 1])
        return Heaviest(rows[leaders], self.rest + other.rest + np.delete(rows, leaders, 0)[:, 2:].sum(0))


def total_rows(y: Floats, d: Floats) -> Floats:
    return np.column_stack([np.abs(y), d, _sums(np.arange(len(y)), len(y), y, d)])


def observation_rows(buckets: Ints, starts: Ints, lengths: Ints, cap: float) -> Floats:
    """For the units whose observations are these stretches of `buckets`."""
    cells = np.repeat(np.arange(len(starts)), lengths) * BUCKETS + buckets[ranges(starts, lengths)]
    counts = np.bincount(cells, minlength=len(starts) * BUCKETS).reshape(-1, BUCKETS)
    return np.column_stack([lengths, lengths, counts * np.minimum(1.0, cap / lengths)[:, np.newaxis]])


def _sums(groups: Ints, group_count: int, y: Floats, d: Floats) -> Floats:
    zeros = np.zeros(len(y))
    return sum_moments(groups, group_count, [y, d, zeros, zeros, zeros], zeros > 0)


def _leaders(first: Floats, second: Floats) -> list[int]:
    """The index of the largest by each measure, with the other one breaking ties."""
    leaders = set()
    for measure, other in ((first, second), (second, first)) if len(first) else ():
        tied = np.flatnonzero(measure == measure.max())
        leaders.add(int(tied[other[tied].argmax()]))
    return sorted(leaders)
