"""Log-scale histograms with buckets 2% wide, and the per-unit sums that a quantile's interval needs."""

import math
from dataclasses import dataclass
from operator import add
from typing import Self

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints, run_lengths, run_starts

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
        # A consumer makes thousands in each round. Searching bytes is four times as quick as `flatnonzero`.
        used = dense.astype(bool).tobytes()
        if (first := used.find(1)) < 0:
            return cls(0, np.zeros(0))
        return cls(first, dense[first : used.rfind(1) + 1].astype(float))

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def dense(self) -> Floats:
        counts = np.zeros(BUCKETS)
        counts[self.first : self.first + len(self.counts)] = self.counts
        return counts

    def __add__(self, other: "Histogram") -> "Histogram":
        if not (len(self.counts) and len(other.counts)):
            return self if len(self.counts) else other
        low, high = (self, other) if self.first <= other.first else (other, self)
        offset = high.first - low.first
        counts = np.zeros(max(len(low.counts), offset + len(high.counts)))
        counts[: len(low.counts)] = low.counts
        counts[offset : offset + len(high.counts)] += high.counts
        return Histogram(low.first, counts)


EMPTY = Histogram(0, np.zeros(0))
QUANTILE_STEPS = 6


@dataclass(frozen=True)
class QuantileSums:
    """Histograms whose running totals are sums over units. A unit has N observations, S up to the bucket."""

    observations: Histogram = EMPTY
    """ΣS. A unit with more than the metric's cap is scaled down to weigh as the cap, here and below."""
    squares: Histogram = EMPTY
    """ΣS². Its grand total is ΣN²."""
    products: Histogram = EMPTY
    """ΣSN."""
    maxima: Histogram = EMPTY
    """The units with no observation above the bucket."""
    over_cap: Histogram = EMPTY
    """What the cap took from ΣS."""
    capped_units: int = 0

    @classmethod
    def of(cls, steps: Floats) -> Self:
        """From `quantile_steps` summed by bucket."""
        observations, squares, products, maxima, over_cap = (Histogram.of(row) for row in steps[:5])
        return cls(observations, squares, products, maxima, over_cap, round(float(steps[5].sum())))

    def uncapped(self) -> "QuantileSums":
        """As with no cap, for units of about one size: the sums of squares are only scaled up."""
        scale = 1 + self.over_cap.total / self.observations.total if self.capped_units else 1
        squares, products = (
            Histogram(each.first, scale**2 * each.counts) for each in (self.squares, self.products)
        )
        return QuantileSums(self.observations + self.over_cap, squares, products, self.maxima)

    def __add__(self, other: "QuantileSums") -> "QuantileSums":
        return QuantileSums(*map(add, vars(self).values(), vars(other).values()))


def quantile_steps(units: Ints, counts: Ints | Floats, cap: float) -> Floats:
    """What some observations of one unit add to their bucket: a row for each field of `QuantileSums`.

    A unit's entries must lie together, sorted by bucket. Each stands for `counts` observations.
    """
    starts = run_starts(units)
    lengths, running = run_lengths(starts, len(units)), np.cumsum(counts)
    rank = running - np.repeat(running[starts] - counts[starts], lengths)
    total = np.repeat(rank[starts + lengths - 1], lengths)
    weight = np.minimum(1.0, cap / total)
    last = rank == total
    # A unit's c observations up to the k-th raise its S² by k² − (k − c)² and its SN by cN.
    kept, squared = counts * weight, counts * weight**2
    return np.stack(
        [kept, (2 * rank - counts) * squared, total * squared, last, counts - kept, last & (total > cap)]
    )
