"""Reads a phase's `Summary` out of the aggregates."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.histogram import BUCKETS, Histogram, QuantileSums
from evenhand_analysis.aggregates.measures import early_key
from evenhand_analysis.aggregates.moments import NO_CAP, AutomaticCap, Moments
from evenhand_analysis.aggregates.outliers import NAMING_FENCE, MomentsBySize
from evenhand_analysis.aggregates.preference import Preference
from evenhand_analysis.aggregates.summary import (
    OTHER,
    ArmSummary,
    EventTotals,
    Population,
    Summary,
)
from evenhand_service.pipeline.rollup.accumulator import Accumulator
from evenhand_service.pipeline.rollup.aggregates import UNLISTED_TYPES, Aggregates
from evenhand_service.pipeline.rollup.layout import Layout, PhaseCells
from evenhand_service.pipeline.rollup.units import Units

_MAXIMA = 3
"""The quantile step that counts each unit once."""
_NO_UNITS = ArmSummary()


class Summaries:
    """The two parts of a summary, which add up to the whole and are published at their own pace."""

    def __init__(self, aggregates: Aggregates, layout: Layout, cells: PhaseCells, units: Units) -> None:
        self._aggregates, self._layout, self._cells, self._units = aggregates, layout, cells, units

    def counts(self) -> Summary:
        aggregates, view = self._aggregates, self._cells.view
        events, unmatched = _whole(aggregates.traffic, view).tolist()
        lacking = self._by_type(aggregates.lacking, view)
        summary = self._summary(self._counts)(
            events=round(events),
            unmatched_events=round(unmatched),
            shared_events=round(_whole(aggregates.shared, view)[0]),
            lacking={name: round(every) for name, (every, _) in lacking.items()},
            lacking_unassigned={name: round(some) for name, (_, some) in lacking.items()},
        )
        self._name_outliers(summary.exposed, self._cells.exposed)
        self._name_outliers(summary.triggered, self._cells.triggered)
        return summary

    def refreshed(self) -> Summary:
        preference = Preference(_whole(self._aggregates.preferences, self._cells.view))
        return self._summary(self._quantile_sums)(preference=preference)

    def _arms(self, cells: range) -> dict[str, int]:
        return dict(zip(self._cells.phase.labels, cells, strict=False))

    @cached_property
    def _mean_keys(self) -> list[str]:
        return [key for key, each in self._cells.measures.items() if not (each.early or each.metric.quantile)]

    @cached_property
    def _quantile_keys(self) -> list[str]:
        return [key for key, each in self._cells.measures.items() if each.metric.quantile and not each.early]

    def _summary(self, read: Callable[[int, bool], ArmSummary]) -> Callable[..., Summary]:
        """The `Summary` constructor, with every population filled in by `read`."""

        def population(cells: range, *, early: bool = False) -> Population:
            units, arms = self._aggregates.units, self._arms(cells).items()
            return Population({arm: read(c, early) if _whole(units, c)[0] else _NO_UNITS for arm, c in arms})

        cells = self._cells
        return partial(
            Summary,
            population(cells.exposed),
            population(cells.triggered),
            untriggered=population(cells.untriggered),
            early=population(cells.exposed, early=True),
            linked=population(cells.linked),
        )

    def _counts(self, cell: int, early: bool) -> ArmSummary:
        aggregates, by_size = self._aggregates, {}
        for key in self._mean_keys:
            if accumulator := aggregates.moments.get(early_key(key) if early else key):
                slots, sums = accumulator.of_cell(cell)
                if len(used := sums[:, 0].nonzero()[0]):
                    by_size[key] = MomentsBySize(slots[used].astype(float), sums.take(used, axis=0))
        moments = {
            key: Moments(np.add.reduce(each.sums), 0.0, *(NO_CAP if early else self._cap(key, cell)))
            for key, each in by_size.items()
        }
        if early:
            counts = self._by_type(aggregates.early_events, cell)
            totals = {name: EventTotals(round(count), 0.0) for name, (count,) in counts.items()}
            return ArmSummary(events=self._keep_listed(totals), moments=moments, moments_by_size=by_size)
        units, mixed = _whole(aggregates.units, cell).tolist()
        sums_by_type = self._by_type(aggregates.events, cell)
        totals = {name: EventTotals(round(count), total) for name, (count, total) in sums_by_type.items()}
        buckets, counted = aggregates.latency.of_cell(cell)
        latency = Histogram.of(np.bincount(buckets, counted[:, 0]).astype(float))
        return ArmSummary(round(units), round(mixed), self._keep_listed(totals), latency, moments, by_size)

    def _cap(self, key: str, cell: int) -> AutomaticCap:
        caps = self._aggregates.caps_of(key, self._layout.view_of_cell[cell : cell + 1])
        return AutomaticCap(*caps[0].tolist()) if caps is not None and np.isfinite(caps[0, 0]) else NO_CAP

    def _name_outliers(self, population: Population, cells: range) -> None:
        for key in self._mean_keys if cells else ():
            if not (examples := self._aggregates.examples.get(key)):
                continue
            arms = population.arms.items()
            parts = {name: own for name, arm in arms if (own := arm.moments_by_size.get(key))}
            bands = sum(parts.values(), MomentsBySize()).outlying_bands(uncapped=True, fence=NAMING_FENCE)
            for name, own in parts.items() if bands else ():
                found, units = examples.of(self._arms(cells)[name], bands)
                own.examples.update(zip(map(str, self._units["key"][units].tolist()), found, strict=True))

    def _by_type(self, accumulator: Accumulator, cell: int) -> dict[str, list[float]]:
        types, sums = accumulator.of_cell(cell)
        rows = zip(types.tolist(), sums.tolist(), strict=True)
        return {self._type_name(code): row for code, row in rows if row[0]}

    def _keep_listed(self, totals: dict[str, EventTotals]) -> dict[str, EventTotals]:
        if OTHER not in totals:
            return totals
        # A type that a metric reads never hides in OTHER. Its zero keeps it listed when partitions add up.
        return dict.fromkeys(self._layout.type_names.values(), EventTotals(0, 0.0)) | totals

    def _quantile_sums(self, cell: int, early: bool) -> ArmSummary:
        summary = ArmSummary()
        for key in self._quantile_keys:
            slots, sums = self._aggregates.quantiles[early_key(key) if early else key].of_cell(cell)
            summary.quantiles[key] = {}
            bands = int(slots[-1]) // BUCKETS + 1 if len(slots) else 0
            dense = np.zeros((sums.shape[1], bands * BUCKETS))
            dense[:, slots] = sums.T
            for band in range(bands):
                if np.count_nonzero((steps := dense[:, band * BUCKETS : (band + 1) * BUCKETS])[_MAXIMA]):
                    summary.quantiles[key][str(band)] = QuantileSums.of(steps)
        return summary

    def _type_name(self, code: int) -> str:
        if code < UNLISTED_TYPES:
            return self._layout.vocabulary.types.names[code]
        return self._layout.type_names.get(code, OTHER)


def _whole(accumulator: Accumulator, cell: int) -> Floats:
    _, sums = accumulator.of_cell(cell)
    return sums[0] if len(sums) else np.zeros(sums.shape[1])
