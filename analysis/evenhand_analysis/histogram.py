"""Log-scale histograms with buckets 2% wide, and the per-unit sums that a quantile's interval needs."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand_analysis.arrays import Floats, Ints, run_lengths, run_starts

GROWTH = 1.02
_LOWEST = math.ceil(math.log(0.01, GROWTH)) - 1
_HIGHEST = math.ceil(math.log(600_000, GROWTH)) + 1
BUCKETS = _HIGHEST - _LOWEST + 1
UNDERFLOW, OVERFLOW = 0, BUCKETS - 1


def bucket_of(values: Floats) -> Ints:
    """Each value's bucket, from UNDERFLOW (below 0.01) to OVERFLOW (above ten minutes, in milliseconds)."""
    exponents = np.ceil(np.log(np.maximum(values, 1e-9)) / math.log(GROWTH))
    return np.clip(exponents, _LOWEST, _HIGHEST).astype(np.int64) - _LOWEST


def upper_bound(bucket: int) -> float:
    return math.inf if bucket == OVERFLOW else float(GROWTH ** (bucket + _LOWEST))


@dataclass(frozen=True)
class Histogram:
    """The stretch of buckets in use: `counts[i]` belongs to bucket `first + i`."""

    first: int
    counts: Floats

    @classmethod
    def of(cls, dense: Floats) -> Self:
        used = np.flatnonzero(dense)
        if not len(used):
            return cls(0, np.zeros(0))
        return cls(int(used[0]), dense[used[0] : used[-1] + 1].astype(float))

    def dense(self) -> Floats:
        counts = np.zeros(BUCKETS)
        counts[self.first : self.first + len(self.counts)] = self.counts
        return counts

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram.of(self.dense() + other.dense())


@dataclass(frozen=True)
class QuantileSums:
    """With N a unit's observations and S those in or below a bucket, each histogram's running total is:"""

    observations: Histogram
    """ΣS. A unit with more than the metric's cap is scaled down to weigh as the cap, here and below."""
    squares: Histogram
    """ΣS². Its grand total is ΣN²."""
    products: Histogram
    """ΣSN."""
    maxima: Histogram
    """The units with no observation above the bucket."""
    capped_units: int

    @classmethod
    def of(cls, steps: Floats) -> Self:
        """From `quantile_steps` summed by bucket."""
        observations, squares, products, maxima = (Histogram.of(row) for row in steps[:4])
        return cls(observations, squares, products, maxima, round(float(steps[4].sum())))

    def __add__(self, other: "QuantileSums") -> "QuantileSums":
        return QuantileSums(
            self.observations + other.observations,
            self.squares + other.squares,
            self.products + other.products,
            self.maxima + other.maxima,
            self.capped_units + other.capped_units,
        )


def quantile_steps(units: Ints, cap: float) -> Floats:
    """What each observation adds to its bucket: a row for each field of `QuantileSums`.

    A unit's observations must lie together, sorted by bucket.
    """
    starts = run_starts(units)
    lengths = run_lengths(starts, len(units))
    total = np.repeat(lengths, lengths)
    rank = np.arange(1, len(units) + 1) - np.repeat(starts, lengths)
    weight = np.minimum(1.0, cap / total)
    last = rank == total
    # A unit's k-th observation raises its S² by k² − (k − 1)² and its SN by N.
    return np.stack([weight, (2 * rank - 1) * weight**2, total * weight**2, last, last & (total > cap)])
