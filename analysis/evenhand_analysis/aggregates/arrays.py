"""Array types, and the grouping steps that every reduction here starts with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]


def run_starts(*columns: NDArray[Any]) -> Ints:
    """Where each run of equal rows begins, in columns that are already sorted."""
    first = np.zeros(len(columns[0]), dtype=bool)
    first[:1] = True
    for column in columns:
        first[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(first)


def run_lengths(starts: Ints, total: int) -> Ints:
    return np.diff(starts, append=total)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`start, start + 1, ...` for each start and length, one after the other."""
    before = np.cumsum(lengths, dtype=np.int64) - lengths
    indices: Ints = np.repeat(starts - before, lengths) + np.arange(lengths.sum())
    return indices
