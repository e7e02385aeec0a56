"""Simulated traffic, watched look by look.

The product's code takes every decision. To save time it is asked only at the looks where a plain z-score
is large enough for some boundary to be in reach.
"""

import numpy as np

from evenhand_analysis.aggregates.moments import AFFECTED, ONE, PRE_Y, SLOTS, Moments, Y
from evenhand_analysis.report.comparisons import compare_means
from evenhand_analysis.report.halting import evidence_of_harm
from evenhand_analysis.stats.estimates import Pair, Sample
from tests.analysis.builders import METRICS, running_sums

NEVER = np.inf
_BINARY = np.array([running_sums([y])[0] for y in (0, 1)])


def binary_sums(rng, rate, step, looks):
    """An arm's `Moments.sums` at each look, with `step` more units every time."""
    successes = rng.binomial(step, rate, looks).cumsum()
    return np.column_stack([step * np.arange(1, looks + 1) - successes, successes]) @ _BINARY


def _mean_and_variance(sums, theta=0.0):
    n = sums[:, SLOTS[ONE, ONE]]
    mean = (sums[:, SLOTS[ONE, Y]] - theta * sums[:, SLOTS[ONE, PRE_Y]]) / n
    squares = (
        sums[:, SLOTS[Y, Y]] - 2 * theta * sums[:, SLOTS[Y, PRE_Y]] + theta**2 * sums[:, SLOTS[PRE_Y, PRE_Y]]
    )
    return mean, np.maximum(squares / n - mean**2, 1e-12) / n


def rough_z(control, treatment, factor=1.0, theta=0.0):
    (c, vc), (t, vt) = _mean_and_variance(control, theta), _mean_and_variance(treatment, theta)
    return (t - factor * c) / np.sqrt(vt + factor**2 * vc)


def pair_at(control, treatment, look):
    return Pair(Sample(Moments(control[look])), Sample(Moments(treatment[look])))


def first(candidates, happens):
    """How many looks it took."""
    return next((look + 1 for look in np.flatnonzero(candidates) if happens(look)), NEVER)


def first_decision(control, treatment, boundary, *, two_sided=True, theta=0.0):
    z = rough_z(control, treatment, theta=theta)
    outcomes = ("better", "worse") if two_sided else ("better",)
    return first(
        (abs(z) if two_sided else z) > (2.45 if boundary.planned else 2.9),
        lambda look: (
            compare_means(pair_at(control, treatment, look), METRICS["bought"], boundary)[0].outcome
            in outcomes
        ),
    )


def first_halt(control, treatment, limit):
    z = rough_z(control, treatment, 1 + limit.tolerated_lift)
    harm = -z if limit.higher_is_better else z
    # While the gate is shut, the test is binomial and the z-score says little of it.
    rare = np.minimum(control[:, AFFECTED], treatment[:, AFFECTED]) < 30
    return first(
        (harm > 3) | (rare & (harm > 1)),
        lambda look: evidence_of_harm(pair_at(control, treatment, look), limit).decisive,
    )


def share(looks, by=1e300):
    return float(np.mean(np.asarray(looks) <= by))
