"""An arm's heaviest units, kept apart so that a halt can set aside one that swamps the others."""

from dataclasses import dataclass

import numpy as np

from evenhand_analysis.arrays import Floats, Ints, ranges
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

    def __add__(self, other: "Heaviest") -> "Heaviest":
        rows = np.vstack([self.rows, other.rows])
        leaders = leading(rows[:, 0], rows[:, 1])
        return Heaviest(rows[leaders], self.rest + other.rest + np.delete(rows, leaders, 0)[:, 2:].sum(0))


def total_rows(y: Floats, d: Floats) -> Floats:
    """The sizes are |Y| and D, and the sums are `Moments.sums`."""
    zeros = np.zeros(len(y))
    sums = sum_moments(np.arange(len(y)), len(y), [y, d, zeros, zeros, zeros], zeros > 0)
    return np.column_stack([np.abs(y), d, sums])


def observation_rows(buckets: Ints, starts: Ints, lengths: Ints, cap: float) -> Floats:
    """For the units whose observations are these stretches of `buckets`. Both sizes are their number."""
    cells = np.repeat(np.arange(len(starts)), lengths) * BUCKETS + buckets[ranges(starts, lengths)]
    counts = np.bincount(cells, minlength=len(starts) * BUCKETS).reshape(-1, BUCKETS)
    return np.column_stack([lengths, lengths, counts * np.minimum(1.0, cap / lengths)[:, np.newaxis]])


def leading(first: Floats, second: Floats) -> list[int]:
    """The index of the largest by each measure, with the other one breaking ties."""
    leaders = set()
    for measure, other in ((first, second), (second, first)) if len(first) else ():
        tied = np.flatnonzero(measure == measure.max())
        leaders.add(int(tied[other[tied].argmax()]))
    return sorted(leaders)
