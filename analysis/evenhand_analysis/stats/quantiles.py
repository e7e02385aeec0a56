"""Quantiles from histograms, with standard errors that respect clustering by unit."""

import math
from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.histogram import GROWTH, OVERFLOW, UNDERFLOW, QuantileSums, upper_bound
from evenhand_analysis.stats.estimates import Effect
from evenhand_analysis.stats.sequential import mixture

MIN_UNITS_ABOVE = 50
NO_OBSERVATIONS = QuantileSums()
_Z = 1.96


def _bucket_at(running: Floats, share: float) -> int:
    return int(np.searchsorted(running, share * running[-1]))


def quantile_of(running: Floats, share: float) -> float:
    """From a histogram's running totals, interpolated on the log scale. Infinite past the last bucket."""
    bucket = _bucket_at(running, share) if 0 < share < 1 else OVERFLOW if share > 0 else UNDERFLOW
    if bucket == UNDERFLOW:
        return 0.0
    if bucket == OVERFLOW:
        return math.inf
    unused = (running[bucket] - share * running[-1]) / (running[bucket] - running[bucket - 1])
    return float(upper_bound(bucket) / GROWTH**unused)


class QuantileSample:
    """One arm's observations, and their `p` quantile."""

    def __init__(self, sums: QuantileSums, p: float) -> None:
        self.sums, self.p = sums, p
        parts = (sums.observations, sums.squares, sums.products, sums.maxima)
        self._below, self._squares, self._products, self._maxima = (np.cumsum(h.dense()) for h in parts)
        self.units = round(self._maxima[-1])
        self.observations = float(self._below[-1])
        self.bucket = _bucket_at(self._below, p)
        self.value = self.at(p)
        self.has_value = self.units > 0 and math.isfinite(self.value)

    def at(self, share: float) -> float:
        return quantile_of(self._below, share)

    @property
    def squared_weights(self) -> float:
        """ΣN²."""
        return float(self._squares[-1])

    @property
    def units_above(self) -> int:
        return round(float(self._maxima[-1] - self._maxima[self.bucket]))

    def share_above(self, bucket: int) -> Effect:
        below = float(self._below[bucket]) / self.observations
        squares = self._squares[bucket] - 2 * below * self._products[bucket] + below**2 * self._squares[-1]
        squares = squares if squares > 1e-12 * self._squares[-1] else 0.0
        return Effect(1 - below, math.sqrt(squares) / self.observations)

    @property
    def share_se(self) -> float:
        return self.share_above(self.bucket).se

    @property
    def log_se(self) -> float | None:
        """None where the tail is too thin, too flat or off the histogram's end."""
        if self.units_above < MIN_UNITS_ABOVE:
            return None
        low, high = self.at(self.p - _Z * self.share_se), self.at(self.p + _Z * self.share_se)
        return math.log(high / low) / (2 * _Z) if 0 < low < high < math.inf else None

    def conservative_bounds(self, alpha: float) -> tuple[float, float]:
        """Bounds that need no density and hold under any clustering, from the share above each threshold.

        The variance is the largest possible: as if each unit's observations were all alike.
        """
        if self.units < MIN_UNITS_ABOVE:
            return 0.0, math.inf
        se = math.sqrt(self.p * (1 - self.p) * self.squared_weights) / self.observations
        width = se * mixture(se, min(self.p, 1 - self.p), alpha)
        return self.at(self.p - width), self.at(self.p + width)


@dataclass(frozen=True)
class QuantilePair:
    control: QuantileSample
    treatment: QuantileSample

    @property
    def relative(self) -> Effect | None:
        control_se, treatment_se = self.control.log_se, self.treatment.log_se
        if control_se is None or treatment_se is None:
            return None
        return Effect(
            math.log(self.treatment.value / self.control.value), math.hypot(control_se, treatment_se)
        )

    def surely_beyond(self, factor: float, alpha: float, *, above: bool) -> bool:
        """By `conservative_bounds`, whether the treatment is above, or below, `factor` times the control."""
        (control_low, control_high), (low, high) = (
            arm.conservative_bounds(alpha / 2) for arm in (self.control, self.treatment)
        )
        return low > factor * control_high if above else high < factor * control_low

    def excess_share(self, factor: float, *, above: bool) -> Effect:
        """The treatment's share beyond `factor` times the control's quantile, less the control's own."""
        shift = math.log(factor, GROWTH)
        bucket = self.control.bucket + (math.ceil(shift) if above else math.floor(shift))
        control = self.control.share_above(self.control.bucket)
        treatment = self.treatment.share_above(min(max(bucket, UNDERFLOW), OVERFLOW))
        gap = treatment.estimate - control.estimate
        return Effect(gap if above else -gap, math.hypot(control.se, treatment.se))

    def shares_above(self, bucket: int) -> tuple[float, float, Effect]:
        """Each arm's share of observations above a bucket, and the difference."""
        c, t = self.control.share_above(bucket), self.treatment.share_above(bucket)
        se = math.hypot(c.se, t.se)
        if not se and c.estimate != t.estimate:
            arms = (self.control, self.treatment)
            pooled = (c.estimate + t.estimate) / 2
            se = math.sqrt(pooled * (1 - pooled) * sum(a.squared_weights / a.observations**2 for a in arms))
        return c.estimate, t.estimate, Effect(t.estimate - c.estimate, se)
