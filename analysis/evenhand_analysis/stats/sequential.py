"""Sequential testing: boundaries and e-values that stay valid however often the data is looked at."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from evenhand_analysis import formatting

ALPHA = 0.05
POWER = 0.8
DEFAULT_SCALE = 0.1
"""The relative effect that the mixture is tuned to where nothing was planned."""
BALANCE_ALPHA = 0.001
"""The α of each check that the arms were measured alike."""
SRM_ALARM = -math.log(BALANCE_ALPHA)

normal_quantile = NormalDist().inv_cdf

# The boundary's height at the plan's end, for each two-sided α. tests/analysis/stats/boundary_constants.py
# derives these constants.
_HEIGHTS = {0.1: 2.31, 0.05: 2.56, 0.025: 2.80, 0.01: 3.08, 0.005: 3.28, 0.001: 3.72}
_EARLY_CROSSINGS = 0.29
"""The standard errors of drift that are saved by being allowed to cross before the plan's end."""
_SRM_PRIOR = 1000


def critical_z(alpha: float) -> float:
    """The multiplier for a single two-sided look."""
    return normal_quantile(1 - alpha / 2)


UNEVEN_Z = critical_z(0.01)
"""Arms that are further apart than this, where they should agree, may not be alike."""


def _squared_ratio(effect: float, se: float) -> float:
    return min(max(effect / se, 1e-9), 1e9) ** 2


def mixture(se: float, scale: float, alpha: float) -> float:
    """The multiplier of Robbins' normal mixture, with effects of about `scale` as its prior."""
    x = _squared_ratio(scale, se)
    return math.sqrt((1 + 1 / x) * (math.log1p(x) - 2 * math.log(alpha)))


@lru_cache(maxsize=256)
def _height(alpha: float) -> float:
    return float(np.interp(critical_z(alpha), [critical_z(a) for a in _HEIGHTS], list(_HEIGHTS.values())))


@dataclass(frozen=True)
class Boundary:
    """The planned boundary where there is an effect to plan for and α is in its table; else the mixture."""

    alpha: float = ALPHA
    effect: float | None = None
    """What the plan is to detect, on the scale of the standard error."""
    scale: float = DEFAULT_SCALE

    @property
    def planned(self) -> bool:
        return bool(self.effect) and min(_HEIGHTS) <= self.alpha <= max(_HEIGHTS)

    @property
    def description(self) -> str:
        kind = "planned" if self.planned else "mixture"
        return f"{formatting.percent(1 - self.alpha)} {kind} sequential interval"

    def detectable(self, se: float) -> float:
        """The effect that a plan ending at this standard error finds with 80% power."""
        height = _height(self.alpha) if self.planned else self.multiplier(se)
        return se * (height + normal_quantile(POWER) - _EARLY_CROSSINGS)

    def progress(self, se: float) -> float | None:
        """Precision as a share of the plan's. Not a count of units: returning units add precision too."""
        return _squared_ratio(self.effect, self.detectable(se)) if self.effect else None

    def multiplier(self, se: float) -> float:
        if not (self.effect and self.planned):
            return mixture(se, self.effect or self.scale, self.alpha)
        progress = _squared_ratio(self.effect, self.detectable(se))
        shape: float = progress**-0.15 if progress <= 1 else math.sqrt(1 + math.log(progress))
        return _height(self.alpha) * shape

    def se_for(self, effect: float, power: float = POWER, *, at_the_end: bool = False) -> float:
        """The standard error by which a true `effect` has crossed the boundary with this probability.

        With `at_the_end` it must lie beyond the boundary then, and earlier crossings do not count.
        """
        needed = normal_quantile(power) - (0 if at_the_end else _EARLY_CROSSINGS)
        low, high = 1.0, 100.0
        for _ in range(50):
            drift = (low + high) / 2
            low, high = (drift, high) if drift - self.multiplier(effect / drift) < needed else (low, drift)
        return effect / high


def srm_evidence(counts: Sequence[int], shares: Sequence[float]) -> float:
    return dirichlet_evidence(counts, shares, _SRM_PRIOR)


def dirichlet_evidence(counts: Sequence[float], shares: Sequence[float], concentration: float) -> float:
    """The log e-value against the expected shares: Lindon and Malek's Dirichlet-multinomial test.

    The higher the prior's `concentration`, the smaller the differences that the test is tuned to.
    """
    evidence = math.lgamma(concentration) - math.lgamma(concentration + sum(counts))
    for count, share in zip(counts, shares, strict=True):
        if share:
            prior = concentration * share
            evidence += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(share)
        elif count:
            return math.inf
    return evidence
