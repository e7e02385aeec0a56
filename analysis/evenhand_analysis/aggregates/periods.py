"""Sums over each unit's first days and its later days, from which a fading effect is told."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.aggregates.moments import AFFECTED, PRE_Y, SLOTS, WIDTH, Moments, Y, sum_moments
from evenhand_analysis.aggregates.outliers import BANDS, MomentsBySize, y_band
from evenhand_analysis.aggregates.plain_sums import slots_of
from evenhand_analysis.aggregates.summary import Periods
from evenhand_analysis.aggregates.unit_variables import unit_variables

EARLIER_DAYS = (1, 3, 7)
"""The lengths of the earlier periods that are compared with the rest."""
_WHOLE_SHARE = 0.99
"""Of the units with a sum. Bands are wide, so far fewer than the rest are scaled down."""
_POWERS = np.zeros(WIDTH)
"""How many factors of each sum are a period's Y."""
_POWERS[list(SLOTS.values())] = [term.count(Y) + term.count(PRE_Y) for term in SLOTS]


class PeriodSums:
    def __init__(self, metric: Metric, arms: Sequence[str]) -> None:
        self._metric, self._arms = metric, arms
        self._whole = MomentsBySize()
        self._sums: dict[tuple[int, int], dict[int, Floats]] = defaultdict(dict)
        """By days, arm and band: the earlier period's sums above the later's."""

    def add(
        self, arms: Ints, last_days: Ints, whole: Sequence[Floats], earlier: Sequence[Sequence[Floats]]
    ) -> None:
        """Some units' totals so far, and those within each of EARLIER_DAYS. The later period is the rest.

        `last_days` is the last day since exposure that has begun for each. Both periods are of the units
        that have lived to the later one, so that cohorts cannot pass for time.
        """
        metric = self._metric
        variables = unit_variables(metric, whole)
        slots, order, groups = slots_of(metric, arms, variables)
        sums = sum_moments(groups[order], len(slots), *variables.take(order))
        self._whole += MomentsBySize((slots % BANDS).astype(float), sums)
        for days, totals in zip(EARLIER_DAYS, earlier, strict=True):
            rows = order[last_days[order] >= days]
            first = [each[rows] for each in totals]
            rest = [each[rows] - part for each, part in zip(whole, first, strict=True)]
            if metric.is_share:  # A unit counts once, in the period of its first event.
                rest[0] *= first[0] == 0
            before, after = (unit_variables(metric, each).columns[:2] for each in (first, rest))
            summed = partial(sum_moments, groups[rows], len(slots), capped=np.zeros(len(rows), bool))
            both = [summed([*before, 0.0, 0.0, 0.0]), summed([*after, *before, 0.0])]
            for slot, own in zip(slots.tolist(), np.stack(both, axis=1), strict=True):
                arm, band = divmod(slot, BANDS)
                self._sums[days, arm][band] = self._sums[days, arm].get(band, 0) + own

    def _last_whole_band(self) -> int:
        """A sum with no cap of its own has its largest units scaled down to this band, in place of one."""
        metric, whole = self._metric, self._whole
        if not metric.sums_values or metric.is_ratio or metric.limit or not len(whole.bands):
            return BANDS
        units = np.bincount(y_band(whole.bands.astype(np.int64)), whole.sums[:, AFFECTED]).cumsum()
        return int(np.searchsorted(units, _WHOLE_SHARE * units[-1]))

    def periods(self) -> dict[str, dict[str, Periods]]:
        """As `Trend.periods`. Lengths that no unit has outlived are left out."""
        outliers, last_whole = self._whole.outlying_bands(), self._last_whole_band()
        found: dict[str, dict[str, Periods]] = {}
        for (days, arm), by_band in sorted(self._sums.items()):
            kept = (
                sums * 0.25 ** (max(y_band(band) - last_whole, 0) * _POWERS)
                for band, sums in by_band.items()
                if band not in outliers
            )
            if (periods := Periods(*map(Moments, sum(kept, np.zeros((2, WIDTH)))))).later.units:
                found.setdefault(str(days), {})[self._arms[arm]] = periods
        return found
