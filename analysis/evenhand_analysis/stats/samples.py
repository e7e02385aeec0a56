"""A metric's sample in each arm of a population, with its outliers set aside."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.histogram import QuantileSums
from evenhand_analysis.aggregates.moments import Moments
from evenhand_analysis.aggregates.outliers import BANDS, MomentsBySize, outlying
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.stats.difference_test import Evidence, beyond, beyond_in_small_sample, too_many
from evenhand_analysis.stats.estimates import NO_UNITS, Pair, Sample
from evenhand_analysis.stats.quantiles import NO_OBSERVATIONS, QuantilePair, QuantileSample

Arms = dict[str, ArmSummary]
"""Every arm of a phase, the control first."""
AnyPair = Pair | QuantilePair


@dataclass
class Samples:
    """Each treatment arm's sample paired with the control's, counted in several ways."""

    pairs: Mapping[str, AnyPair]
    """Capped, and without outliers."""
    capped_units: int
    """This counts outliers too."""
    with_outliers: Mapping[str, AnyPair] = field(default_factory=dict)
    """All units, with no cap if the metric is a mean. It is empty if there are no outliers."""
    uncapped: Mapping[str, AnyPair] = field(default_factory=dict)
    """The units of `pairs` with no cap. It is empty if none is over the cap."""
    outliers_alone: Mapping[str, AnyPair] = field(default_factory=dict)
    outlier_ids: list[str] = field(default_factory=list)
    """Some of the outliers, the largest first."""
    automatic_cap: float | None = None
    """It is None unless it cuts a unit of `pairs`."""
    tail: float = 0.0
    """The automatic cap's `tail`, whether or not it cuts a unit."""

    @property
    def raw(self) -> "Samples":
        """Without an automatic cap."""
        if not self.automatic_cap:
            return self
        return replace(self, pairs=self.uncapped, capped_units=0, uncapped={}, automatic_cap=None)

    def outliers(self, arm: str) -> tuple[int, int]:
        """How many were set aside in the control, and in this arm."""
        kept = self.pairs[arm]
        whole = self.with_outliers.get(arm, kept)
        return whole.control.units - kept.control.units, whole.treatment.units - kept.treatment.units

    def uneven_outliers(self, arm: str, alpha: float) -> Evidence:
        """Evidence that this arm or the control has more than its share of the outliers."""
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
    return _mean_pairs(arms, key, _pooled(arms, key).outlying_bands(uncapped=bool(_automatic_cap(arms, key))))


def _mean_samples(arms: Arms, key: str) -> Samples:
    pooled = _pooled(arms, key)
    capped_units = sum(arm.moments.get(key, NO_UNITS).capped_units for arm in arms.values())
    # An automatic cap leaves the choice of units as it is.
    outliers = pooled.outlying_bands(uncapped=bool(cap := _automatic_cap(arms, key)))
    samples = Samples(_mean_pairs(arms, key, outliers), capped_units)
    samples.tail = max(arm.moments.get(key, NO_UNITS).tail for arm in arms.values())
    # A cap can hide an outlier, which would then swamp the metric without its cap.
    any_outliers = outliers + pooled.outlying_bands(uncapped=True) if capped_units else outliers
    if capped_units and any(_moments(arm, key, any_outliers).capped_units for arm in arms.values()):
        samples.uncapped = _mean_pairs(arms, key, any_outliers, uncapped=True)
        samples.automatic_cap = cap or None
    elif cap:
        samples.capped_units = 0
    if any_outliers:
        ordinary = sorted(set(pooled.bands.tolist()) - set(any_outliers))
        samples.with_outliers = _mean_pairs(arms, key, [], uncapped=True)
        samples.outliers_alone = _mean_pairs(arms, key, ordinary, uncapped=True)
        largest_first = sorted((-band, unit) for unit, band in pooled.examples.items() if band in outliers)
        samples.outlier_ids = [unit for _, unit in largest_first]
    return samples


def _automatic_cap(arms: Arms, key: str) -> float:
    return max(arm.moments.get(key, NO_UNITS).cap for arm in arms.values())


def _pooled(arms: Arms, key: str) -> MomentsBySize:
    return sum(
        (arm.moments_by_size[key] for arm in arms.values() if key in arm.moments_by_size), MomentsBySize()
    )


def _moments(arm: ArmSummary, key: str, excluded_bands: list[int]) -> Moments:
    if excluded_bands and key in arm.moments_by_size:
        return Moments(arm.moments_by_size[key].without(excluded_bands))
    return arm.moments.get(key, NO_UNITS)


def _mean_pairs(
    arms: Arms, key: str, excluded_bands: list[int], *, uncapped: bool = False
) -> dict[str, Pair]:
    moments = (_moments(arm, key, excluded_bands) for arm in arms.values())
    control, *treatments = (Sample(each.uncapped() if uncapped else each) for each in moments)
    return {name: Pair(control, each) for name, each in zip(list(arms)[1:], treatments, strict=True)}


def _quantile_samples(arms: Arms, key: str, p: float) -> Samples:
    def pairs(bands: range, *, uncapped: bool = False) -> dict[str, QuantilePair]:
        by_arm = []
        for arm in arms.values():
            kept = (sums for band, sums in arm.quantiles.get(key, {}).items() if int(band) in bands)
            total = sum((sums.uncapped() if uncapped else sums for sums in kept), NO_OBSERVATIONS)
            by_arm.append(QuantileSample(total, p))
        return {
            name: QuantilePair(by_arm[0], each) for name, each in zip(list(arms)[1:], by_arm[1:], strict=True)
        }

    rows = [(int(band), sums) for arm in arms.values() for band, sums in arm.quantiles.get(key, {}).items()]
    first = _first_outlying_band(rows)
    samples = Samples(pairs(range(first)), capped_units=sum(sums.capped_units for _, sums in rows))
    if samples.capped_units:
        end = min(first, _first_outlying_band([(band, sums.uncapped()) for band, sums in rows]))
        if any(sums.capped_units for band, sums in rows if band < end):
            samples.uncapped = pairs(range(end), uncapped=True)
    if first < BANDS:
        samples.with_outliers, samples.outliers_alone = pairs(range(BANDS)), pairs(range(first, BANDS))
    return samples


def _first_outlying_band(rows: list[tuple[int, QuantileSums]]) -> int:
    """For a quantile, a unit's size is its number of observations. With no outliers this is BANDS."""
    if not (bands := np.array([band for band, _ in rows], dtype=np.int64)).any():
        return BANDS
    units, squares = np.array([(sums.maxima.total, sums.squares.total) for _, sums in rows]).T
    return int(bands[outlying(bands, units, squares)].min(initial=BANDS))
