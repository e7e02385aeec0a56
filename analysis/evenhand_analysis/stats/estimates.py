"""An arm's mean or ratio with its unit-level variance, and the effect between two arms."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.moments import ONE, WIDTH, D, Moments, Y

MIN_UNITS = 100
NO_UNITS = Moments(np.zeros(WIDTH))
ROUNDING = 1e-12
"""A variance below this share of the squares that it came from is rounding error."""
_TINY = 1e-60


@dataclass(frozen=True)
class Effect:
    estimate: float
    se: float

    def interval(self, multiplier: float) -> tuple[float, float]:
        return self.estimate - multiplier * self.se, self.estimate + multiplier * self.se

    @property
    def z(self) -> float:
        return self.estimate / self.se


def to_lift(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, 100))


class Sample:
    """Some units' ratio R = ΣY/ΣD and its delta-method variance. A mean is the ratio with D = 1."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments
        self.units = moments.units
        self.products = moments.products
        self.denominator = float(self.products[ONE, D])
        self.has_value = self.units > 0 and self.denominator > _TINY
        self.centred = float(self.products[ONE, Y]) / self.denominator if self.has_value else 0.0
        """R less the moments' origin."""
        self.value = moments.origin + self.centred if self.has_value else 0.0

    @cached_property
    def squares(self) -> float:
        """Σ(Y − R·D)²."""
        ratio = self.centred
        size = self.products[Y, Y] + ratio**2 * self.products[D, D]
        squares = float(size - 2 * ratio * self.products[Y, D])
        return squares if squares > max(ROUNDING * size, _TINY) else 0.0

    @cached_property
    def unit_variance(self) -> float:
        if self.units < 2 or not self.has_value:
            return 0.0
        return self.squares / (self.units - 1) / (self.denominator / self.units) ** 2

    @property
    def variance(self) -> float:
        return self.unit_variance / max(self.units, 1)

    @cached_property
    def means(self) -> Floats:
        return np.asarray(self.products[ONE] / self.units)

    @cached_property
    def covariance(self) -> Floats:
        return (self.products - self.units * np.outer(self.means, self.means)) / (self.units - 1)

    @property
    def skew(self) -> float:
        """Of Y − R·D."""
        squares, r = self.squares, self.centred
        if not squares:
            return 0.0
        yyy, yyd, ydd, ddd = self.moments.cubes.tolist()
        cubes = yyy - 3 * r * yyd + 3 * r**2 * ydd - r**3 * ddd
        # Far from zero, the cubes cancel and leave only their rounding error.
        if abs(cubes) < ROUNDING * abs(yyy):
            return 0.0
        return float(math.sqrt(self.units) * cubes / squares**1.5)

    @property
    def units_needed(self) -> int:
        """How many units each arm needs before its mean is near enough to normal: the normality gate."""
        return max(MIN_UNITS, math.ceil(25 * self.skew**2))


@dataclass(frozen=True)
class Pair:
    control: Sample
    treatment: Sample

    @cached_property
    def pooled(self) -> Sample:
        return Sample(self.control.moments + self.treatment.moments)

    def per_unit(self, variable: int, units: tuple[int, int] = (0, 0)) -> "Pair":
        """Of Y or D alone: see `Moments.per_unit`."""
        arms = zip((self.control, self.treatment), units, strict=True)
        return Pair(*(Sample(arm.moments.per_unit(variable, count)) for arm, count in arms))

    @cached_property
    def gate_open(self) -> bool:
        """Whether both arms have `units_needed`, by the pooled skew, since one arm may lack rare events."""
        enough = min(self.control.units, self.treatment.units) >= self.pooled.units_needed
        return enough and self.control.has_value and self.treatment.has_value

    @property
    def absolute(self) -> Effect:
        variance = self.control.variance + self.treatment.variance
        return Effect(self.treatment.value - self.control.value, math.sqrt(variance))

    @property
    def freedom(self) -> float:
        """The Welch–Satterthwaite degrees of freedom of `absolute`."""
        arms = (self.control, self.treatment)
        total = sum(arm.variance for arm in arms)
        return 1 / sum((arm.variance / total) ** 2 / (arm.units - 1) for arm in arms)

    @property
    def relative(self) -> Effect | None:
        """The log of the ratio, where both arms are positive."""
        c, t = self.control, self.treatment
        if min(c.value, t.value) < _TINY:
            return None
        variance = c.variance / c.value**2 + t.variance / t.value**2
        return Effect(math.log(t.value / c.value), math.sqrt(variance))

    @property
    def scale(self) -> float:
        """The size of the metric, against which absolute effects are large or small."""
        size = abs(self.pooled.value)
        if min(self.control.value, self.treatment.value) >= 0 and size:
            return size
        return max(size, math.sqrt(self.pooled.unit_variance))

    def excess_harm(self, margin: float, higher_is_better: bool) -> Effect:
        """How far the treatment is beyond its margin. Absolute, so that an arm at zero can be judged."""
        c, t = self.control, self.treatment
        worse = -1 if higher_is_better else 1
        allowed = 1 + worse * math.copysign(margin, c.value)
        variance = t.variance + allowed**2 * c.variance
        if not variance:
            variance = self.pooled.unit_variance * (1 / t.units + allowed**2 / c.units)
        return Effect(worse * (t.value - allowed * c.value), math.sqrt(variance))

    def two_proportions(self) -> tuple[float, Effect]:
        """The pooled z and the unpooled effect, for one binary outcome a unit."""
        c, t, p = self.control, self.treatment, self.pooled.value
        pooled_se = math.sqrt(p * (1 - p) * (1 / c.units + 1 / t.units))
        se = math.sqrt(sum(arm.value * (1 - arm.value) / arm.units for arm in (c, t)))
        return (t.value - c.value) / pooled_se, Effect(t.value - c.value, se)


def diluted(triggered: Pair, control: Sample, rate: float, exposed_units: int) -> Effect | None:
    """The absolute effect on all exposed units, if those that never triggered were untouched.

    `control` is the control arm's exposed units. Numerator and denominator are diluted separately.
    """
    if not control.has_value:
        return None
    weights = np.zeros(6)
    weights[[Y, D]] = 1, -control.value
    shift = triggered.treatment.means - triggered.control.means
    denominator = float(control.means[D] + rate * shift[D])
    if denominator < _TINY:
        return None
    effect = float(weights @ shift)
    arms = (triggered.control, triggered.treatment)
    noise = max(0.0, sum(float(weights @ arm.covariance @ weights) / arm.units for arm in arms))
    variance = rate**2 * noise + effect**2 * rate * (1 - rate) / exposed_units
    return Effect(rate * effect / denominator, math.sqrt(variance) / denominator)
