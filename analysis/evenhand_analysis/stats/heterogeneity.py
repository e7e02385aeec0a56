"""Whether several estimates of an effect differ by more than chance, at one look and at any number."""

import math
import sys
from typing import NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats

SCALES = (0.01, 0.03, 0.1, 0.3)
"""The sequential test is a mixture over effects that are spread by about this much."""
_NO_VARIANCE = 1e-9
"""As a share of the largest. Segments that hold the same events have contrasts with none."""


class Spread(NamedTuple):
    statistic: float
    """Wald's, which for independent estimates is Cochran's Q."""
    freedom: int
    p_value: float
    """Valid for one look."""
    log_e: float
    """The log e-value: Robbins' normal mixture, in several dimensions."""

    def exceeds(self, alpha: float) -> bool:
        """Whether the estimates differ at this level, however often one looks."""
        return self.log_e > -math.log(alpha)


def spread(estimates: Floats, covariance: Floats, groups: float = math.inf) -> Spread | None:
    """None if nothing can be compared. `groups` is the number that the correlations were estimated from."""
    if (count := len(estimates)) < 2:
        return None
    # Orthonormal contrasts, so that the test does not depend on the estimates' order.
    contrasts = np.linalg.eigh(np.eye(count) - 1 / count)[1][:, 1:]
    variances, axes = np.linalg.eigh(contrasts.T @ covariance @ contrasts)
    kept = variances > _NO_VARIANCE * np.diag(covariance).min()
    if not 0 < (freedom := int(kept.sum())) < groups / 2:
        return None
    # The inverse of an estimated covariance is too large by this factor, on average.
    variances = variances[kept] / (1 - (freedom + 1) / groups)
    squares = (estimates @ contrasts @ axes)[kept] ** 2 / variances
    ratios = np.square(SCALES)[:, None] / variances
    log_es = (squares * ratios / (1 + ratios) - np.log1p(ratios)).sum(axis=1) / 2
    statistic, log_e = float(squares.sum()), float(np.logaddexp.reduce(log_es)) - math.log(len(SCALES))
    return Spread(statistic, freedom, chi_squared_tail(statistic, freedom), log_e)


def chi_squared_tail(statistic: float, freedom: int) -> float:
    """Abramowitz and Stegun, 26.4.4 and 26.4.5. It is never rounded to zero."""
    if (half := statistic / 2) <= 0:
        return 1.0
    powers = (freedom / 2 - 1 - step for step in range(freedom // 2))
    terms = sum(math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    return min(1.0, max(terms + freedom % 2 * math.erfc(math.sqrt(half)), sys.float_info.min))
