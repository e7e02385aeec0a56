"""Sums of products over units. They add across partitions, and every mean and ratio test reads them.

A unit has six variables: the constant 1, a metric's numerator Y and denominator D, the same two from
before its first exposure, and whether it has any such history.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement

import numpy as np

from evenhand_analysis.arrays import Flags, Floats, Ints, run_starts

ONE, Y, D, PRE_Y, PRE_D, HAS_HISTORY = range(6)
_PAIRS: list[tuple[int, ...]] = list(combinations_with_replacement(range(6), 2))
_TRIPLES: list[tuple[int, ...]] = list(combinations_with_replacement((Y, D), 3))
SLOTS = {term: slot for slot, term in enumerate(_PAIRS + _TRIPLES)}
"""Where the sum of each product of variables stands in `Moments.sums`."""
_MATRIX = np.array([[SLOTS[min(a, b), max(a, b)] for b in range(6)] for a in range(6)])
WIDTH = len(_PAIRS) + len(_TRIPLES) + 1


@dataclass(frozen=True)
class Moments:
    sums: Floats
    """Σab for each pair of variables; ΣY³, ΣY²D, ΣYD² and ΣD³; the number of capped units."""

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums)

    @property
    def units(self) -> int:
        return round(float(self.sums[0]))

    @property
    def capped_units(self) -> int:
        return round(float(self.sums[-1]))

    @property
    def products(self) -> Floats:
        """The symmetric matrix of Σab, indexed by ONE, Y, D, PRE_Y, PRE_D and HAS_HISTORY."""
        return self.sums.take(_MATRIX)

    @property
    def cubes(self) -> Floats:
        """ΣY³, ΣY²D, ΣYD² and ΣD³."""
        return self.sums[len(_PAIRS) : -1]


def sum_moments(
    groups: Ints,
    group_count: int,
    variables: Sequence[Floats],
    capped: Flags,
    involving: Container[int] = range(6),
) -> Floats:
    """A row of `Moments.sums` for each group.

    `variables` are Y, D, PRE_Y, PRE_D and HAS_HISTORY, a value a unit, and `groups` must be sorted.
    Only the products `involving` one of those variables are summed.
    """
    sums = np.zeros((group_count, WIDTH))
    if not len(groups):
        return sums
    starts = run_starts(groups)
    columns = [np.ones(len(groups)), *variables]
    # Most units have no history, and most metrics no cap: a variable that is all zeros is skipped.
    used = {index for index, column in enumerate(columns) if column.any()}
    present = groups[starts]
    for term, slot in SLOTS.items():
        if used.issuperset(term) and any(index in involving for index in term):
            factors = [columns[index] for index in term if index != ONE] or [columns[ONE]]
            sums[present, slot] = np.add.reduceat(reduce(np.multiply, factors), starts)
    sums[:, -1] = np.bincount(groups[capped], minlength=group_count)
    return sums
