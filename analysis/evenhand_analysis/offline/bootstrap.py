"""The nonparametric bootstrap of a sum.

Drawing n values with replacement is the same as first drawing how many fall in each group of values, and
then drawing within the groups. A group of equal values needs no second step. In a group of 256, two random
bytes pick two values at once from a table of all their sums, which stays in the processor's cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Ints

DRAWS = 4000
_BLOCK = 256
_DRAWS_AT_ONCE = 500
_COMMON = 64
"""A value that occurs at least this often forms a group of its own."""

Values = NDArray[Any]


def resampled_totals(values: Values, seed: int, advance: Callable[[int], None] = lambda _: None) -> Values:
    """The total of each of DRAWS resamples. Complex values resample two columns with the same draws.

    The order of `values` does not matter. `advance` is called with the number of them done in each step.
    """
    rng = np.random.default_rng(seed)
    totals = np.zeros(DRAWS, values.dtype)
    to_draw, unvisited = np.full(DRAWS, len(values)), len(values)
    for group, size in _groups(values):
        counts = rng.binomial(to_draw, size / unvisited)
        to_draw, unvisited = to_draw - counts, unvisited - size
        if len(group) == 1:
            totals += counts * group[0]
        elif len(group) == _BLOCK:
            totals += _from_block(group, counts, rng)
        else:
            totals += _slice_totals(group.take(rng.integers(len(group), size=counts.sum() + 1)), counts)
        advance(size)
    return totals


def _groups(values: Values) -> Iterator[tuple[Values, int]]:
    # Counting equal values makes `offline compare` 3 times as fast on 100,000 whole-number scores.
    distinct, counts = np.unique(values, return_counts=True)
    common = counts >= _COMMON
    for index in np.flatnonzero(common):
        yield distinct[index : index + 1], int(counts[index])
    rest = np.repeat(distinct[~common], counts[~common])
    for start in range(0, len(rest), _BLOCK):
        yield (block := rest[start : start + _BLOCK]), len(block)


def _from_block(block: Values, counts: Ints, rng: np.random.Generator) -> Values:
    # Plain resampling makes `offline compare` 55% slower on 100,000 continuous scores.
    sums = np.add.outer(block, block).ravel()
    totals: Values = block.take(rng.integers(_BLOCK, size=DRAWS)) * (counts % 2)
    for start in range(0, DRAWS, _DRAWS_AT_ONCE):
        pairs = counts[start : start + _DRAWS_AT_ONCE] // 2
        picks = rng.bit_generator.random_raw(int(pairs.sum()) // 4 + 1).view(np.uint16)
        totals[start : start + _DRAWS_AT_ONCE] += _slice_totals(sums.take(picks[: pairs.sum() + 1]), pairs)
    return totals


def _slice_totals(drawn: Values, lengths: Ints) -> Values:
    """Sums consecutive slices of these lengths. `drawn` has a spare last value, for an empty last slice."""
    drawn[-1] = 0
    return np.where(lengths > 0, np.add.reduceat(drawn, np.cumsum(lengths) - lengths), 0)
