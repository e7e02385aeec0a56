"""Student's t distribution, for Welch's test. SciPy is too large to load for these two functions."""

import math
import sys

from evenhand_analysis.stats.sequential import critical_z

_NEARLY_NORMAL = 1e6
_TINY = sys.float_info.min


def p_value(t: float, freedom: float = math.inf) -> float:
    """Two-sided, and never rounded to zero."""
    if freedom > _NEARLY_NORMAL or not t:
        return max(math.erfc(abs(t) / math.sqrt(2)), _TINY)
    a, b = freedom / 2, 0.5
    t = min(max(abs(t), 1e-100), 1e100)
    x, rest = freedom / (freedom + t * t), t * t / (freedom + t * t)
    logs = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log(rest)
    if x < (a + 1) / (a + b + 2):
        return max(math.exp(logs) * _beta_fraction(a, b, x) / a, _TINY)
    return 1 - math.exp(logs) * _beta_fraction(b, a, rest) / b


def critical_t(alpha: float, freedom: float = math.inf) -> float:
    """The multiplier for a single two-sided look."""
    z = critical_z(alpha)
    if freedom > 100:
        # The Cornish–Fisher expansion: Abramowitz and Stegun, 26.7.5.
        terms = (
            (z**3 + z) / 4,
            (5 * z**5 + 16 * z**3 + 3 * z) / 96,
            (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        )
        return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
    low, high = z, 1 / alpha
    for _ in range(30):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if p_value(middle, freedom) > alpha else (low, middle)
    return high


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of the incomplete beta function (DLMF 8.17.22), by Lentz's method."""
    value, upper, lower = 1.0, math.inf, 1.0
    for step in range(1, 10_000):
        m = step // 2
        top = -(a + m) * (a + b + m) if step % 2 else m * (b - m)
        term = top * x / ((a + step - 1) * (a + step))
        upper, lower = 1 + term / upper or _TINY, 1 / (1 + term * lower or _TINY)
        value *= upper * lower
        if step > 1 and abs(upper * lower - 1) < 1e-14:
            break
    return value
