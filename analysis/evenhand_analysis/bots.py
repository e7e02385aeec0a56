"""Two arms without the unit that dominates them, so that one bot can neither prevent nor cause a halt.

A cap is not enough: a unit that weighs as a thousand still inflates the variance and shuts the gate.
"""

import numpy as np

from evenhand_analysis.arrays import Flags, Floats
from evenhand_analysis.estimates import Pair, Sample
from evenhand_analysis.heaviest import Heaviest
from evenhand_analysis.histogram import BUCKETS, Histogram, QuantileSums
from evenhand_analysis.moments import ONE, SLOTS, D, Moments, Y, sum_moments
from evenhand_analysis.quantiles import QuantileSample

DOMINANT = 0.1
"""The share of the variance above which one unit is set aside."""
_PRECISION = 1e-12
_POWERS = [SLOTS[ONE, Y], SLOTS[Y, Y], SLOTS[Y, Y, Y]]


def without_dominant_totals(pair: Pair, control: Heaviest | None, treatment: Heaviest | None) -> Pair:
    ratio = pair.pooled.value
    limit = DOMINANT * pair.pooled.squares_about(ratio)
    if not limit:
        return pair
    arms = [pair.control.moments.sums, pair.treatment.moments.sums]
    rests = [
        sums - _dominant(top, ratio, limit) for sums, top in zip(arms, (control, treatment), strict=True)
    ]
    if all(rest[0] == sums[0] for rest, sums in zip(rests, arms, strict=True)):
        return pair
    lost = [
        np.abs(rest[_POWERS]) < _PRECISION * np.abs((sums - rest)[_POWERS])
        for rest, sums in zip(rests, arms, strict=True)
    ]
    if min(rest[0] for rest in rests) < 2 or (lost[0] & lost[1])[1:].any():
        return pair
    for index in (0, 1):
        _restore_powers(rests[index], rests[1 - index], lost[index])
    return Pair(Sample(Moments(rests[0])), Sample(Moments(rests[1])))


def _dominant(heaviest: Heaviest | None, ratio: float, limit: float) -> Floats | float:
    if heaviest is None:
        return 0.0
    y, d = heaviest.rows[(heaviest.rows[:, 0] - ratio * heaviest.rows[:, 1]) ** 2 > limit].T
    zeros = np.zeros(len(y))
    return np.asarray(sum_moments(zeros.astype(int), 1, [y, d, zeros, zeros, zeros], zeros > 0)[0])


def _restore_powers(rest: Floats, other: Floats, lost: Flags) -> None:
    """Taking away a huge uncapped unit leaves only rounding error in ΣY³, or even ΣY².

    Use the larger of the other arm's, scaled up to this arm's mean, and the least that the lower powers allow.
    """
    mean, other_mean = rest[_POWERS[0]] / rest[0], other[_POWERS[0]] / other[0]
    growth = max(1.0, abs(mean / other_mean)) if other_mean else 1.0
    powers = [rest[0], *rest[_POWERS]]
    for k in (2, 3):
        if lost[k - 1]:
            least = powers[k - 1] ** 2 / powers[k - 2] if powers[k - 2] else 0.0
            powers[k] = max(other[_POWERS[k - 1]] / other[0] * rest[0] * growth**k, least, key=abs)
    rest[_POWERS] = powers[1:]
    if lost[1]:
        rest[SLOTS[Y, Y, D]] = powers[2] * rest[SLOTS[ONE, D]] / rest[0]


def without_dominant_observations(sample: QuantileSample, heaviest: Heaviest | None) -> QuantileSample:
    """For a quantile, a unit's say in the variance is its squared weight."""
    if heaviest is None or not len(heaviest.rows) or sample.units < 2:
        return sample
    own = heaviest.rows[0, 2:]
    running = np.cumsum(own)
    if running[-1] ** 2 <= DOMINANT * sample.squared_weights:
        return sample

    def less(total: Histogram, part: Floats) -> Histogram:
        rest = total.dense() - part
        return Histogram.of(np.where(rest > 1e-9 * part, rest, 0.0))

    sums = sample.sums
    trimmed = QuantileSums(
        less(sums.observations, own),
        less(sums.squares, np.diff(running**2, prepend=0)),
        less(sums.products, own * running[-1]),
        less(sums.maxima, 1.0 * (np.arange(BUCKETS) == np.flatnonzero(own)[-1])),
        sums.capped_units,
    )
    return QuantileSample(trimmed, sample.p)
