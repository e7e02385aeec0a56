"""Sums of products over units. They add across partitions, and every mean and ratio test reads them.

A unit has six variables: the constant 1, a metric's numerator Y and denominator D, the same two from
before its first exposure, and whether it has any such history.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from evenhand_analysis.arrays import Flags, Floats, Ints, run_starts

ONE, Y, D, PRE_Y, PRE_D, HAS_HISTORY = range(6)
_PAIRS = list(combinations_with_replacement(range(6), 2))
_TRIPLES = list(combinations_with_replacement((Y, D), 3))
WIDTH = len(_PAIRS) + len(_TRIPLES) + 1


@dataclass(frozen=True)
class Moments:
    sums: Floats
    """Σab for each pair of variables; ΣY³, ΣY²D, ΣYD² and ΣD³; the number of capped units."""

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums)

    @property
    def units(self) -> int:
        return round(self.sums[0])

    @property
    def capped_units(self) -> int:
        return round(self.sums[-1])

    @property
    def products(self) -> Floats:
        """The symmetric matrix of Σab, indexed by ONE, Y, D, PRE_Y, PRE_D and HAS_HISTORY."""
        matrix = np.empty((6, 6))
        rows, columns = np.triu_indices(6)
        matrix[rows, columns] = matrix[columns, rows] = self.sums[: len(_PAIRS)]
        return matrix

    @property
    def cubes(self) -> Floats:
        """ΣY³, ΣY²D, ΣYD² and ΣD³."""
        return self.sums[len(_PAIRS) : -1]


def sum_moments(groups: Ints, group_count: int, variables: Sequence[Floats], capped: Flags) -> Floats:
    """A row of `Moments.sums` for each group.

    `variables` are Y, D, PRE_Y, PRE_D and HAS_HISTORY, a value a unit, and `groups` must be sorted.
    """
    sums = np.zeros((group_count, WIDTH))
    if not len(groups):
        return sums
    starts = run_starts(groups)
    columns = [np.ones(len(groups)), *variables]
    terms = (columns[a] * columns[b] if a != ONE else columns[b] for a, b in _PAIRS)
    cubes = (columns[a] * columns[b] * columns[c] for a, b, c in _TRIPLES)
    parts = [np.add.reduceat(term, starts) for some in (terms, cubes) for term in some]
    sums[groups[starts]] = np.column_stack([*parts, np.add.reduceat(capped, starts, dtype=float)])
    return sums
