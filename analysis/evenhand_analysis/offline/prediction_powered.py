"""Prediction-powered inference on a mean, with power tuning (PPI++: Angelopoulos, Duchi and Zrnic, 2023).

A model's value is known for every input, and a trusted one for a random few. The estimate is the trusted
mean, plus a weight times the model's mean on the other inputs less its mean on the trusted ones. The best
weight makes it the regression estimator of two-phase sampling. We use that estimator's variance and
Student's t, because the paper's normal interval is too narrow with a few dozen trusted inputs.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats
from evenhand_analysis.report.model import Interval
from evenhand_analysis.stats import student_t
from evenhand_analysis.stats.sequential import ALPHA

_MIN_TO_FIT = 5
_PRIOR_RESIDUALS = 1
"""The residuals are pooled with this many that the model does not predict at all. A judge that is rarely
but badly wrong may well be right on every input of a small sample."""
_FLAT = 1e-18
_critical_t = lru_cache(student_t.critical_t)


@dataclass(frozen=True)
class Mean:
    estimate: float
    se: float
    freedom: int
    weight: float = 0.0
    """PPI++'s λ. At 0 the model is not used."""

    @property
    def margin(self) -> float:
        return _critical_t(ALPHA, self.freedom) * self.se

    @property
    def interval(self) -> Interval:
        return self.estimate - self.margin, self.estimate + self.margin

    @property
    def p_value(self) -> float:
        return student_t.p_value(self.estimate / max(self.se, _FLAT), self.freedom)


def trusted_mean(trusted: Floats) -> Mean:
    """From the trusted values alone, of which there are at least two. NaN is an input without one."""
    values = trusted[~np.isnan(trusted)]
    return Mean(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)), len(values) - 1)


def powered_mean(trusted: Floats, model: Floats) -> Mean:
    """Its interval is never wider than that of `trusted_mean`, which it is where the model does not help."""
    alone, predicted = trusted_mean(trusted), ~np.isnan(model)
    both = predicted & ~np.isnan(trusted)
    n, total = int(both.sum()), int(predicted.sum())
    if not _MIN_TO_FIT <= n < total:
        return alone
    y, x = (values[both] - values[both].mean() for values in (trusted, model))
    if x @ x < _FLAT or x @ y <= 0:
        return alone
    slope, shift = x @ y / (x @ x), model[predicted].mean() - model[both].mean()
    unexplained = np.square(y - slope * x).sum() + _PRIOR_RESIDUALS * (y @ y) / (n - 1)
    # Where the model varies more than it does on the trusted inputs, nothing shows that the excess is right.
    spread = model[predicted].var(ddof=1)
    unverified = slope**2 * max(spread - x @ x / (n - 1), 0)
    variance = unexplained / (n - 2 + _PRIOR_RESIDUALS) * (1 / n + shift**2 / (x @ x))
    variance += unverified * (1 / n - 1 / total) + slope**2 * spread / total
    estimate = trusted[both].mean() + slope * shift
    powered = Mean(float(estimate), math.sqrt(variance), n - 2, float(slope * (1 - n / total)))
    return powered if powered.margin < alone.margin else alone


def rank_sum_p_value(values: Floats, chosen: Flags) -> float:
    """Wilcoxon's test, with ties, that the chosen values are a random sample of them all."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    n, total = int(chosen.sum()), len(values)
    if len(counts) < 2 or not 0 < n < total:
        return 1.0
    ranks = (np.cumsum(counts) - counts / 2)[codes]
    se = math.sqrt(ranks.var(ddof=1) * (1 / n - 1 / total))
    return student_t.p_value(float(ranks[chosen].mean() - ranks.mean()) / se)
