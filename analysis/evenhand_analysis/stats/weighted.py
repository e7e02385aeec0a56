"""Estimates from a bandit's decisions that stay valid under adaptivity, drift and repeated looks.

An arm's estimate is its mean weighted by the inverse propensities, which estimates what it would have
earned on all requests. So every arm is measured on the same mix of hours and users, whenever it was favoured.
"""

import math
from collections.abc import Sequence

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats
from evenhand_analysis.aggregates.decisions import SERVED, WeightedQuantile, WeightedSums
from evenhand_analysis.aggregates.histogram import bucket_of
from evenhand_analysis.stats.estimates import MIN_UNITS, Effect
from evenhand_analysis.stats.quantiles import QuantileSample
from evenhand_analysis.stats.sequential import DEFAULT_SCALE, mixture

Interval = tuple[float, float]
_TAIL_SCALE = 0.5
"""A quantile's mixture is tuned to this change in the share of observations beyond it."""


def multiplier(se: float, even_se: float, scale: float, alpha: float) -> float:
    """Robbins' mixture, for a weighted sum whose variance grows at an uneven pace.

    The boundary's clock must be the variance of the sum, which runs faster while an arm is seldom drawn.
    Its prior is fixed, and tuned to effects of `scale` under an even split, which would give `even_se`.
    """
    return mixture(even_se, scale * se / even_se, alpha) if se and even_se else mixture(1, 1, alpha)


class Means:
    """Each policy's value of one metric, and their covariance over units."""

    def __init__(self, sums: WeightedSums, scale: float = DEFAULT_SCALE) -> None:
        self._sums, self._scale = sums, scale
        y, d = sums.totals.T
        self.has_value = d > 0
        self._denominators = np.where(self.has_value, d, np.inf)
        self.values = y / self._denominators
        residuals = np.zeros((len(y), len(y), 2))
        diagonal = np.arange(len(y))
        residuals[diagonal, diagonal] = np.c_[np.ones(len(y)), -self.values] / self._denominators[:, None]
        flat = residuals.reshape(len(y), -1)
        self._covariance = flat @ sums.products @ flat.T

    def value(self, policy: int) -> float | None:
        return float(self.values[policy]) if self.has_value[policy] else None

    def units(self, arm: int) -> int:
        return int(self._sums.plain[arm, 0])

    def pair(self, reference: int, other: int) -> "MeanPair":
        policies = [reference, other]
        return MeanPair(self, policies, policies if min(policies) >= 0 else None)

    def may_exceed(self, alpha: float) -> Flags:
        """For all pairs at once, whether the row's lead over the column could cross a boundary."""
        own = self._covariance.diagonal()
        se = np.sqrt(np.maximum(own[:, None] + own - 2 * self._covariance, 0))
        found: Flags = self.values[:, None] - self.values > se * math.sqrt(-2 * math.log(alpha))
        return found

    def interval(self, policy: int, alpha: float) -> Interval:
        covariance, even_variance, size = self.variances([policy], None)
        effect = Effect(float(self.values[policy]), math.sqrt(covariance[0, 0]))
        return effect.interval(multiplier(effect.se, math.sqrt(even_variance), size, alpha))

    def variances(self, policies: list[int], pooled: list[int] | None) -> tuple[Floats, float, float]:
        """The policies' covariance, an arm's variance under an even split, and the effect to tune to.

        An arm that is seldom drawn, and by chance short of rare events, would understate its own variance.
        So each is at least what the decisions of the `pooled` arms imply, by default those of all arms.
        """
        sums = self._sums
        decisions, y, d, yy, yd, dd = (sums.plain if pooled is None else sums.plain[pooled]).sum(0)[1:]
        if d <= 0:
            return np.zeros((len(policies), len(policies))), 0.0, 0.0
        value = y / d
        spread = max(yy - 2 * value * yd + value**2 * dd, 0.0) / decisions
        least = spread * sums.weights[policies, 1] / self._denominators[policies] ** 2
        covariance = self._covariance[np.ix_(policies, policies)]
        np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), least))
        even_variance = spread * len(sums.plain) / sums.weights[SERVED, 0] / (d / decisions) ** 2
        return covariance, even_variance, self._scale * (abs(value) or math.sqrt(spread))


class MeanPair:
    """One policy against a reference."""

    def __init__(self, means: Means, policies: list[int], arms: list[int] | None) -> None:
        self._values = means.values[policies]
        self._covariance, self._even_variance, self._size = means.variances(policies, arms)
        self.has_value = bool(means.has_value[policies].all())
        reached = [means.units(arm) for arm in arms or range(len(means.values) - 2)]
        self.gate_open = self.has_value and (min if arms else max)(reached) >= MIN_UNITS

    def excess(self, factor: float = 1.0) -> Effect:
        """Over `factor` times the reference. A negative reference is moved by as much the other way."""
        contrast = np.array([-(factor if self._values[0] >= 0 else 2 - factor), 1.0])
        variance = max(float(contrast @ self._covariance @ contrast), 0.0)
        return Effect(float(contrast @ self._values), math.sqrt(variance))

    def _multiplier(self, se: float, alpha: float) -> float:
        return multiplier(se, math.sqrt(2 * self._even_variance), self._size, alpha)

    def difference_interval(self, alpha: float, factor: float = 1.0) -> Interval:
        excess = self.excess(factor)
        return excess.interval(self._multiplier(excess.se, alpha))

    def side(self, factor: float, alpha: float) -> int:
        """1 if it is clearly above `factor` times the reference, −1 if clearly below, and otherwise 0."""
        low, high = self.difference_interval(alpha, factor)
        return 0 if not self.gate_open or low == high else (low > 0) - (high < 0)

    def lift_interval(self, alpha: float) -> Interval | None:
        """Fieller's, which excludes zero exactly when the difference's does. None if it has no ends."""
        (reference, other), squared = self._values, self._multiplier(self.excess().se, alpha) ** 2
        a = reference**2 - squared * self._covariance[0, 0]
        b = reference * other - squared * self._covariance[0, 1]
        c = other**2 - squared * self._covariance[1, 1]
        if reference <= 0 or a <= 0:
            return None
        root = math.sqrt(max(b * b - a * c, 0.0))
        return float((b - root) / a - 1), float((b + root) / a - 1)


class Quantiles:
    """Each arm's quantile of one metric."""

    def __init__(self, arms: Sequence[WeightedQuantile], p: float) -> None:
        self._arms, self.p = arms, p
        self.samples = [QuantileSample(each.sums, p) for each in arms]
        observations = sum(each.observations for each in arms)
        self.even_se = math.sqrt(2 * len(arms) * p * (1 - p) / max(observations, 1))

    def value(self, arm: int) -> float | None:
        return self.samples[arm].value if self.samples[arm].has_value else None

    def units(self, arm: int) -> int:
        return int(self.samples[arm].units)

    def pair(self, reference: int, other: int) -> "QuantilePair":
        return QuantilePair(self, reference, other)

    def share_se(self, arm: int, share: float) -> float:
        """Of the arm's share below its quantile of `share`, and at least that of independent observations."""
        sample, p = self.samples[arm], self.p
        least = math.sqrt(p * (1 - p) * self._arms[arm].squared_weights) / sample.observations
        bucket = int(bucket_of(np.array([sample.at(share)]).clip(max=1e9))[0])
        return max(least, sample.share_se, sample.share_above(bucket).se)


class QuantilePair:
    """It needs no density, so rounded timings do no harm. A unit's part in both arms only makes it safer."""

    def __init__(self, quantiles: Quantiles, reference: int, other: int) -> None:
        self._quantiles, self._arms = quantiles, (reference, other)
        self.has_value = all(map(quantiles.units, self._arms))
        self.gate_open = min(map(quantiles.units, self._arms)) >= MIN_UNITS

    def _apart(self, sign: int, alpha: float) -> tuple[float, float]:
        """The two quantiles, the other's moved by its sampling error in the direction `sign`, and the
        reference's in the opposite one. The errors are taken again where they land, as a few heavy weights
        may lie there."""
        found, p = self._quantiles, self._quantiles.p
        shares = [p, p]
        for _ in range(2):
            errors = [found.share_se(arm, share) for arm, share in zip(self._arms, shares, strict=True)]
            se = math.hypot(*errors)
            step = sign * multiplier(se, found.even_se, _TAIL_SCALE * min(p, 1 - p), alpha) / se
            shares = [p - step * errors[0] ** 2, p + step * errors[1] ** 2]
        reference, other = (
            found.samples[arm].at(share) for arm, share in zip(self._arms, shares, strict=True)
        )
        return reference, other

    def side(self, factor: float, alpha: float) -> int:
        if not self.gate_open:
            return 0
        (high_reference, low), (low_reference, high) = (self._apart(sign, alpha) for sign in (-1, 1))
        return (low > factor * high_reference) - (high < factor * low_reference)

    def lift_interval(self, alpha: float) -> Interval | None:
        ends = [self._apart(sign, alpha) for sign in (-1, 1)]
        if not all(0 < each < math.inf for pair in ends for each in pair):
            return None
        low, high = (other / reference - 1 for reference, other in ends)
        return low, high
