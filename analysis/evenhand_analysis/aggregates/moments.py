"""Sums of products over units. They add across partitions, and every mean and ratio test reads them.

A unit has six variables: the constant 1, a metric's numerator Y and denominator D, and three covariates.
PRE_Y is its Y from before its first exposure. PRE_D is a regression's prediction of Y − R·D, except in a
table and in an earlier release's stored results, where it is the earlier D. The last says whether it has any.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts

ONE, Y, D, PRE_Y, PRE_D, HAS_COVARIATES = range(6)
_PAIRS: list[tuple[int, ...]] = list(combinations_with_replacement(range(6), 2))
_TRIPLES: list[tuple[int, ...]] = list(combinations_with_replacement((Y, D), 3))
SLOTS = {term: slot for slot, term in enumerate(_PAIRS + _TRIPLES)}
"""Where the sum of each product of variables stands in `Moments.sums`."""
_MATRIX = np.array([[SLOTS[min(a, b), max(a, b)] for b in range(6)] for a in range(6)])
_UPPER_TRIANGLE = np.triu_indices(6)
_CAPPED_TERMS = [(ONE, Y), (ONE, D), (Y, Y), (Y, D), (D, D), *_TRIPLES]
CAPPED_SLOTS = [SLOTS[term] for term in _CAPPED_TERMS]
AFFECTED = len(SLOTS)
OVER_CAP = slice(AFFECTED + 1, AFFECTED + 1 + len(_CAPPED_TERMS))
WIDTH = OVER_CAP.stop + 1
NEGLIGIBLE = 1e-9
"""A smaller total is taken as zero: a purchase and its refund leave rounding error."""


class AutomaticCap(NamedTuple):
    limit: float
    tail: float
    """The mean square of what the limit would cut from a unit, going by the units' history."""


NO_CAP = AutomaticCap(0.0, 0.0)


@dataclass(frozen=True)
class Moments:
    sums: Floats
    """Σab for each pair of variables; ΣY³, ΣY²D, ΣYD² and ΣD³; the number of units whose Y is not zero;
    what the cap took from each of the sums in `CAPPED_SLOTS`; and the number of capped units."""
    origin: float = 0.0
    """The sums are of Y − origin·D, which keeps their precision where values lie far from zero."""
    cap: float = 0.0
    """The automatic cap's `limit`, if there is one."""
    tail: float = 0.0
    """Its `tail`."""

    def __add__(self, other: "Moments") -> "Moments":
        cap, tail = max((self.cap, self.tail), (other.cap, other.tail))
        return Moments(self.sums + other.sums, self.origin or other.origin, cap, tail)

    @property
    def units(self) -> int:
        return round(float(self.sums[0]))

    @property
    def affected_units(self) -> int:
        return round(float(self.sums[AFFECTED]))

    @property
    def capped_units(self) -> int:
        return round(float(self.sums[-1]))

    @property
    def products(self) -> Floats:
        """The symmetric matrix of Σab, indexed by ONE, Y, D, PRE_Y, PRE_D and HAS_COVARIATES."""
        return self.sums.take(_MATRIX)

    @property
    def cubes(self) -> Floats:
        """ΣY³, ΣY²D, ΣYD² and ΣD³."""
        return self.sums[len(_PAIRS) : AFFECTED]

    def uncapped(self) -> "Moments":
        """As they would be with no cap. The covariates are not known for that, and are zero."""
        sums = np.zeros(WIDTH)
        sums[[0, AFFECTED]] = self.sums[[0, AFFECTED]]
        sums[CAPPED_SLOTS] = self.sums[CAPPED_SLOTS] + self.sums[OVER_CAP]
        return Moments(sums, self.origin)

    def per_unit(self, variable: int, units: int | None = None) -> "Moments":
        """The moments of Y or D alone, as a mean. With `units`, those not summed here count as zeros."""
        a, b = (1.0, self.origin) if variable == Y else (0.0, 1.0)
        mix = np.eye(6)
        mix[Y, [Y, D]], mix[D] = (a, b), mix[ONE]
        products = self.products
        products[ONE, ONE] = max(self.units, units or 0)
        products = mix @ products @ mix.T
        third = self.cubes @ [a**3, 3 * a * a * b, 3 * a * b * b, b**3]
        sums = np.zeros(WIDTH)
        sums[: len(_PAIRS)] = products[_UPPER_TRIANGLE]
        sums[len(_PAIRS) : AFFECTED] = third, products[Y, Y], products[ONE, Y], products[ONE, ONE]
        sums[AFFECTED] = a * self.sums[AFFECTED]
        return Moments(sums)


def sum_moments(
    groups: Ints,
    group_count: int,
    variables: Sequence[Floats | float],
    capped: Flags,
    uncapped: Sequence[Floats] = (),
    involving: Container[int] = range(6),
) -> Floats:
    """A row of `Moments.sums` for each group.

    `groups` must be sorted. `variables` are Y, D and the three covariates. Each has a value a unit, but all
    except Y may be the constant 0 or 1 if no unit is capped. `uncapped` are Y and D before the cap.
    Only the products `involving` one of these variables are summed.
    """
    sums = np.zeros((group_count, WIDTH))
    if not len(groups):
        return sums
    starts = run_starts(groups)
    columns = {index: each for index, each in enumerate(variables, Y) if isinstance(each, np.ndarray)}
    ones = {index for index, each in enumerate((1, *variables)) if index not in columns and each}
    # Zeros are skipped and factors of 1 are left out. With arrays for its constants, `analyze` is 30% slower.
    used = ones | {index for index, column in columns.items() if column[0] or column.any()}
    present, multiply = groups[starts], partial(np.multiply, out=np.empty(len(groups)))
    totals: dict[tuple[int, ...], Floats] = {(): run_lengths(starts, len(groups)).astype(float)}
    for term, slot in SLOTS.items():
        if used.issuperset(term) and any(index in involving for index in term):
            factors = tuple(index for index in term if index in columns)
            if factors not in totals:
                product = reduce(multiply, (columns[index] for index in factors))
                totals[factors] = np.add.reduceat(product, starts)
            sums[present, slot] = totals[factors]
    if Y in used and Y in involving:
        sums[present, AFFECTED] = np.add.reduceat(np.abs(columns[Y]) > NEGLIGIBLE, starts, dtype=float)
    if len(over := np.flatnonzero(capped)):
        sums[:, -1] = np.bincount(groups[over], minlength=group_count)
        after = {index: columns[index][over] for index in (Y, D)}
        before = {index: each[over] for index, each in enumerate(uncapped, Y)}
        for slot, term in enumerate(_CAPPED_TERMS if uncapped else (), OVER_CAP.start):
            whole, left = (
                reduce(np.multiply, (each[i] for i in term if i != ONE)) for each in (before, after)
            )
            sums[:, slot] = np.bincount(groups[over], whole - left, group_count)
    return sums
