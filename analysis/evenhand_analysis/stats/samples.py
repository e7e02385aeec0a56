"""A metric's sample in each arm of a population, with its outliers set aside."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.moments import Moments
from evenhand_analysis.aggregates.outliers import BANDS, MomentsBySize, outlying
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.stats.difference_test import Evidence, beyond, beyond_in_small_sample, too_many
from evenhand_analysis.stats.estimates import NO_UNITS, Pair, Sample
from evenhand_analysis.stats.quantiles import NO_OBSERVATIONS, QuantilePair, QuantileSample

Arms = dict[str, ArmSummary]
"""Every arm of a phase, the control first."""
AnyPair = Pair | QuantilePair


@dataclass(frozen=True)
class Samples:
    """Each treatment arm paired with the control."""

    pairs: Mapping[str, AnyPair]
    capped_units: int
    """Outliers included."""
    with_outliers: Mapping[str, AnyPair] = field(default_factory=dict)
    """All units, and for a mean with no cap. Empty if there are no outliers."""
    uncapped: Mapping[str, AnyPair] = field(default_factory=dict)
    """Empty if no unit is over the cap."""
    outliers_alone: Mapping[str, AnyPair] = field(default_factory=dict)
    outlier_ids: list[str] = field(default_factory=list)
    """Some of them, the largest first."""

    def outliers(self, arm: str) -> tuple[int, int]:
        """How many were set aside in the control, and in this arm."""
        kept = self.pairs[arm]
        whole = self.with_outliers.get(arm, kept)
        return whole.control.units - kept.control.units, whole.treatment.units - kept.treatment.units

    def uneven_outliers(self, arm: str, alpha: float) -> Evidence:
        """That this arm or the control has more than its share of them."""
        (in_control, own), whole = self.outliers(arm), self.with_outliers[arm]
        share = whole.treatment.units / max(whole.treatment.units + whole.control.units, 1)
        return too_many(own, in_control, share, alpha) | too_many(in_control, own, 1 - share, alpha)

    def beyond_with_outliers(self, arm: str, factor: float, alpha: float, *, above: bool) -> Evidence:
        """As `beyond`, for all units. Outliers may be the best customers, and an arm may treat them badly."""
        whole, alone = self.with_outliers[arm], self.outliers_alone.get(arm)
        found = beyond(whole, factor, alpha, above=above) | self.uneven_outliers(arm, alpha)
        return found | beyond_in_small_sample(alone, factor, alpha, above=above) if alone else found


def samples_of(arms: Arms, metric: Metric, key: str | None = None) -> Samples:
    """`key` is that of the sums to read, where it is not the metric's own."""
    key = key or metric.key
    return _quantile_samples(arms, key, metric.quantile) if metric.quantile else _mean_samples(arms, key)


def mean_pairs(arms: Arms, key: str) -> dict[str, Pair]:
    """The `pairs` of a metric that is known not to be a quantile."""
    return _pairs(_without(arms, key, _pooled(arms, key).outlying_bands()))


def _mean_samples(arms: Arms, key: str) -> Samples:
    pooled, whole = _pooled(arms, key), _without(arms, key, [])
    bands, capped = pooled.outlying_bands(), sum(each.capped_units for each in whole.values())
    # A cap can hide an outlier, which would then swamp the metric without its cap.
    all_bands = bands + pooled.outlying_bands(uncapped=True) if capped else bands

    def uncapped(moments: dict[str, Moments]) -> dict[str, Pair]:
        return _pairs({name: each.uncapped() for name, each in moments.items()})

    kept, others = _without(arms, key, all_bands), sorted(set(pooled.bands.tolist()) - set(all_bands))
    named = sorted((-band, unit) for unit, band in pooled.examples.items() if band in bands)
    return Samples(
        _pairs(_without(arms, key, bands)),
        capped,
        uncapped(whole) if all_bands else {},
        uncapped(kept) if any(each.capped_units for each in kept.values()) else {},
        uncapped(_without(arms, key, others)) if all_bands else {},
        [unit for _, unit in named],
    )


def _pooled(arms: Arms, key: str) -> MomentsBySize:
    parts = [arm.moments_by_size[key] for arm in arms.values() if key in arm.moments_by_size]
    return reduce(add, parts) if parts else MomentsBySize()


def _without(arms: Arms, key: str, bands: list[int]) -> dict[str, Moments]:
    return {
        name: Moments(arm.moments_by_size[key].without(bands))
        if bands and key in arm.moments_by_size
        else arm.moments.get(key, NO_UNITS)
        for name, arm in arms.items()
    }


def _pairs(moments: dict[str, Moments]) -> dict[str, Pair]:
    (_, control), *treatments = ((name, Sample(each)) for name, each in moments.items())
    return {name: Pair(control, each) for name, each in treatments}


def _quantile_samples(arms: Arms, key: str, p: float) -> Samples:
    """For a quantile, a unit's size is its number of observations."""
    by_arm = {name: arm.quantiles.get(key, {}) for name, arm in arms.items()}
    rows = [(int(band), sums) for own in by_arm.values() for band, sums in own.items()]
    bands = np.array([band for band, _ in rows], dtype=np.int64)
    units = np.array([sums.maxima.total for _, sums in rows])

    def lowest_outlying(squares: list[float]) -> int:
        found = bands[outlying(bands, units, np.array(squares))] if bands.any() else bands[:0]
        return int(found.min(initial=BANDS))

    def pairs(bands: range, *, uncapped: bool = False) -> dict[str, QuantilePair]:
        kept = {
            name: [sums.uncapped() if uncapped else sums for band, sums in own.items() if int(band) in bands]
            for name, own in by_arm.items()
        }
        (_, control), *treatments = (
            (name, QuantileSample(sum(own, NO_OBSERVATIONS), p)) for name, own in kept.items()
        )
        return {name: QuantilePair(control, each) for name, each in treatments}

    first = lowest_outlying([sums.squares.total for _, sums in rows])
    capped, uncapped = sum(sums.capped_units for _, sums in rows), {}
    if capped:
        limit = min(first, lowest_outlying([sums.uncapped().squares.total for _, sums in rows]))
        if any(sums.capped_units for band, sums in rows if band < limit):
            uncapped = pairs(range(limit), uncapped=True)
    if first == BANDS:
        return Samples(pairs(range(BANDS)), capped, uncapped=uncapped)
    return Samples(pairs(range(first)), capped, pairs(range(BANDS)), uncapped, pairs(range(first, BANDS)))
