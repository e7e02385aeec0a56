"""Runs in gbstats' own environment: how many looks its default sequential test needs for each run."""

import sys

import numpy as np
from gbstats.frequentist.tests import SequentialConfig, SequentialTwoSidedTTest
from gbstats.models.statistics import ProportionStatistic, RegressionAdjustedStatistic, SampleMeanStatistic


def looks_needed(step, control, treatment, two_sided):
    n = step * np.arange(1, len(control) + 1)
    c, t = np.maximum(control, 0.5) / n, np.maximum(treatment, 0.5) / n
    # Its multiplier is never below 3, so looks with a z-score under 2.9 are skipped.
    z = (t / c - 1) / np.sqrt((t * (1 - t) / c**2 + c * (1 - c) * t**2 / c**4) / n)
    for look in np.flatnonzero((abs(z) if two_sided else z) > 2.9):
        arms = (ProportionStatistic(n=int(n[look]), sum=float(arm[look])) for arm in (control, treatment))
        low, high = SequentialTwoSidedTTest(*arms, SequentialConfig()).confidence_interval
        if low > 0 or (two_sided and high < 0):
            return look + 1
    return np.inf


def looks_needed_with_cuped(step, control, treatment, two_sided):
    """Each arm has the running sums of y, y², the earlier x, x² and xy."""

    def statistic(n, y, yy, x, xx, xy):
        return RegressionAdjustedStatistic(
            n=n,
            post_statistic=SampleMeanStatistic(n=n, sum=y, sum_squares=yy),
            pre_statistic=SampleMeanStatistic(n=n, sum=x, sum_squares=xx),
            post_pre_sum_of_products=xy,
            theta=0,
        )

    for look in range(control.shape[1]):
        arms = (statistic(int(step) * (look + 1), *arm[:, look].tolist()) for arm in (control, treatment))
        low, high = SequentialTwoSidedTTest(*arms, SequentialConfig()).confidence_interval
        if low > 0 or (two_sided and high < 0):
            return look + 1
    return np.inf


if __name__ == "__main__":
    given = dict(np.load(sys.argv[1]))
    needed = looks_needed if given["runs"].ndim == 3 else looks_needed_with_cuped
    np.save(sys.argv[2], [needed(given["step"], *run, given["two_sided"]) for run in given["runs"]])
