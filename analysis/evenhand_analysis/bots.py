"""Two arms without the unit that dominates them, so that one bot can neither prevent nor cause a halt.

A cap is not enough: a unit that weighs as a thousand still inflates the variance and shuts the gate.
"""

import numpy as np

from evenhand_analysis.arrays import Floats
from evenhand_analysis.estimates import Pair, Sample
from evenhand_analysis.heaviest import Heaviest
from evenhand_analysis.histogram import BUCKETS, Histogram, QuantileSums
from evenhand_analysis.moments import Moments
from evenhand_analysis.quantiles import QuantileSample

DOMINANT = 0.1
"""The share of the variance above which one unit is set aside."""


def without_dominant_totals(pair: Pair, control: Heaviest | None, treatment: Heaviest | None) -> Pair:
    ratio = pair.pooled.value
    limit = DOMINANT * pair.pooled.squares_about(ratio)

    def trim(sample: Sample, heaviest: Heaviest | None) -> Sample:
        if heaviest is None:
            return sample
        kept = [sums for sums in heaviest.rows[:, 2:] if Sample(Moments(sums)).squares_about(ratio) <= limit]
        return sample if len(kept) == len(heaviest.rows) else Sample(Moments(sum(kept, heaviest.rest)))

    return Pair(trim(pair.control, control), trim(pair.treatment, treatment))


def without_dominant_observations(sample: QuantileSample, heaviest: Heaviest | None) -> QuantileSample:
    """For a quantile, a unit's say in the variance is its squared weight."""
    if heaviest is None or not len(heaviest.rows) or sample.units < 2:
        return sample
    own = heaviest.rows[heaviest.rows[:, 0].argmax(), 2:]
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
