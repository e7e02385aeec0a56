"""Significance tests on paired differences: the sign-flip (permutation) test and the sign test."""

import math
import sys

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.offline.bootstrap import DRAWS

_ENUMERATED = 19
_FLIPPED = 256
"""This many of the largest magnitudes are flipped. The sum of the rest is approximated as normal."""


def sign_test(wins: int, losses: int) -> float:
    """The exact two-sided binomial p-value."""
    n, k = wins + losses, min(wins, losses)
    log_last = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)
    steps = np.arange(k)
    tail = math.exp(log_last) * (1 + float(np.cumprod((k - steps) / (n - k + 1 + steps)).sum()))
    return min(1.0, max(2 * tail, sys.float_info.min))


def sign_flip_test(differences: Floats, seed: int) -> float:
    """The two-sided p-value of Fisher's randomisation test of the mean. `differences` holds no ties.

    It is exact for up to 19 differences, or for any number of one magnitude, and otherwise from DRAWS draws.
    """
    magnitudes, counts = np.unique(np.abs(differences), return_counts=True)
    if len(magnitudes) <= 1:
        return sign_test(int((differences > 0).sum()), int((differences < 0).sum()))
    # A total that equals the observed one but for rounding is as extreme.
    observed = abs(differences.sum()) - 1e-12 * (magnitudes @ counts)
    if len(differences) <= _ENUMERATED:
        totals = np.zeros(1)
        for difference in differences:
            totals = np.concatenate([totals + difference, totals - difference])
        return float(np.mean(np.abs(totals) >= observed))
    rng = np.random.default_rng(seed)
    totals = rng.normal(0, math.sqrt(magnitudes[:-_FLIPPED] ** 2 @ counts[:-_FLIPPED]), DRAWS)
    for magnitude, count in zip(magnitudes[-_FLIPPED:], counts[-_FLIPPED:], strict=True):
        totals += magnitude * (2 * rng.binomial(count, 0.5, DRAWS) - count)
    return (1 + int(np.count_nonzero(np.abs(totals) >= observed))) / (1 + DRAWS)
