"""Sufficient statistics for off-policy estimates, accumulated in one pass over a log.

Every estimate is a ratio of two of a unit's totals, so their means and co-moments over units are all
that is needed. The sums of shards can be added, provided that no unit is in two shards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.offline.totals import Totals
from evenhand_analysis.stats.estimates import ROUNDING, Effect

DEFAULT_CLIP = 10.0
ROWS, REWARD = range(2)
"""The indices of the totals that all policies share. Each policy's own four follow them."""
WEIGHT, WEIGHTED, CLIPPED, ROBUST = range(4)
_SLICE = 1 << 16

Ratio = tuple[int, int]
"""The indices of a numerator and a denominator among the totals."""
LOGGING: Ratio = (REWARD, ROWS)


def slots(policy: int) -> range:
    return range(2 + 4 * policy, 6 + 4 * policy)


@dataclass(frozen=True)
class CentredMoments:
    """Means and co-moments of units' totals. Centring keeps precision when rewards are far from zero."""

    units: int
    means: Floats
    comoments: Floats

    @classmethod
    def of(cls, totals: Floats) -> "CentredMoments":
        """`totals` has one row for each total and one column for each unit."""
        means = totals.mean(axis=1)
        centred = totals - means[:, None]
        return cls(totals.shape[1], means, centred @ centred.T)

    def __add__(self, other: "CentredMoments") -> "CentredMoments":
        units, gap = self.units + other.units, other.means - self.means
        share = other.units / units
        between = np.outer(gap, gap) * self.units * share
        return CentredMoments(units, self.means + gap * share, self.comoments + other.comoments + between)

    def ratio(self, ratio: Ratio, minus: Ratio | None = None) -> Effect:
        """ΣY/ΣD, or the difference of two, with the delta method's standard error."""
        value, gradient = 0.0, np.zeros(len(self.means))
        for sign, (y, d) in [(1, ratio), *([(-1, minus)] if minus else [])]:
            quotient = float(self.means[y] / self.means[d])
            value += sign * quotient
            gradient[y] += sign / self.means[d]
            gradient[d] -= sign * quotient / self.means[d]
        squares = float(gradient @ self.comoments @ gradient)
        # What is left where totals cancel, or where a constant was centred, is rounding error.
        noise = gradient**2 @ (self.comoments.diagonal() + 1e-16 * self.units * self.means**2)
        if self.units < 2 or squares <= ROUNDING * noise:
            return Effect(value, 0.0)
        return Effect(value, math.sqrt(squares / (self.units - 1) / self.units))


@dataclass(frozen=True)
class Weights:
    """Statistics of the importance weights over rows, with one entry for each policy."""

    squares: Floats
    largest: Floats
    smallest: Floats
    clipped: Floats
    squares_by_reward: Floats
    """Σw²·reward. Divided by `squares`, it is the mean reward of the rows that dominate the variance."""

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.squares + other.squares,
            np.maximum(self.largest, other.largest),
            np.minimum(self.smallest, other.smallest),
            self.clipped + other.clipped,
            self.squares_by_reward + other.squares_by_reward,
        )


@dataclass(frozen=True)
class PolicySums:
    rows: int
    moments: CentredMoments
    weights: Weights
    lowest_reward: float
    highest_reward: float

    def __add__(self, other: "PolicySums") -> "PolicySums":
        return PolicySums(
            self.rows + other.rows,
            self.moments + other.moments,
            self.weights + other.weights,
            min(self.lowest_reward, other.lowest_reward),
            max(self.highest_reward, other.highest_reward),
        )


@dataclass(frozen=True)
class Rows:
    """Logged rows. `targets` and `q_targets` have one entry for each policy."""

    reward: Floats
    propensity: Floats
    targets: Sequence[Floats]
    q_logged: Floats | None = None
    q_targets: Sequence[Floats] = ()
    units: Ints | None = None
    """Numbered from 0 without gaps, across all batches. Without them each row is a unit."""


class Reduction:
    """Accumulates batches of rows. Memory is constant without units, and grows with their number."""

    def __init__(self, policies: int, clip: float = DEFAULT_CLIP) -> None:
        self._clip, self._width = clip, slots(policies).start
        self._rows = 0
        self._moments = CentredMoments(0, np.zeros(self._width), np.zeros((self._width, self._width)))
        zeros = np.zeros(policies)
        self._weights = Weights(zeros, zeros, zeros + math.inf, zeros, zeros)
        self._lowest, self._highest = math.inf, -math.inf
        self._by_unit = Totals(self._width)

    def add(self, rows: Rows) -> None:
        terms = np.zeros((self._width, len(rows.reward)))
        terms[ROWS], terms[REWARD] = 1, rows.reward
        for policy, target in enumerate(rows.targets):
            own = terms[slots(policy).start :]
            weight = np.divide(target, rows.propensity, out=own[WEIGHT])
            np.multiply(weight, rows.reward, out=own[WEIGHTED])
            np.multiply(np.minimum(weight, self._clip), rows.reward, out=own[CLIPPED])
            if rows.q_logged is not None:
                np.add(rows.q_targets[policy], weight * (rows.reward - rows.q_logged), out=own[ROBUST])
        weights = terms[slots(0)[WEIGHT] :: 4]
        clipped = np.array([np.count_nonzero(each > self._clip) for each in weights], dtype=float)
        self._weights += Weights(
            squares=np.einsum("pr,pr->p", weights, weights),
            largest=weights.max(axis=1),
            smallest=weights.min(axis=1),
            clipped=clipped,
            squares_by_reward=np.einsum("pr,pr->p", weights, terms[slots(0)[WEIGHTED] :: 4]),
        )
        self._lowest = min(self._lowest, float(rows.reward.min()))
        self._highest = max(self._highest, float(rows.reward.max()))
        self._rows += len(rows.reward)
        if rows.units is None:
            self._moments += CentredMoments.of(terms)
        else:
            self._by_unit.add(rows.units, terms)

    def sums(self) -> PolicySums:
        moments, totals = self._moments, self._by_unit.table
        for start in range(0, len(totals), _SLICE):
            moments += CentredMoments.of(np.ascontiguousarray(totals[start : start + _SLICE].T))
        return PolicySums(self._rows, moments, self._weights, self._lowest, self._highest)
