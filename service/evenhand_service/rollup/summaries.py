"""A phase's `Summary`, read out of the books."""

from collections import defaultdict
from functools import reduce
from operator import add

import numpy as np

from evenhand_analysis.arrays import Floats
from evenhand_analysis.heaviest import Heaviest
from evenhand_analysis.histogram import BUCKETS, Histogram, QuantileSums
from evenhand_analysis.moments import WIDTH, Moments
from evenhand_analysis.preference import Preference
from evenhand_analysis.summary import NO_VALUE, OTHER, ArmSummary, Breakdown, Population, Summary, Tally
from evenhand_service.rollup.account import Account
from evenhand_service.rollup.books import UNLISTED_TYPES, WHOLE_ARM, Books, dimension_slots, tier
from evenhand_service.rollup.layout import Layout, PhaseCells


class Summaries:
    """The three parts of a summary, which add up to the whole and are published at their own pace."""

    def __init__(self, books: Books, layout: Layout, cells: PhaseCells) -> None:
        self._books, self._layout, self._cells = books, layout, cells
        self._arms = [arm.name for arm in cells.phase.definition.arms]
        kinds = {key: measure.metric.kind for key, measure in cells.measures.items()}
        self._means = [key for key, kind in kinds.items() if kind != "quantile"]
        self._quantiles = [key for key, kind in kinds.items() if kind == "quantile"]

    def counts(self) -> Summary:
        exposed, triggered = (
            Population({arm: self._counts(cell) for arm, cell in zip(self._arms, cells, strict=False)})
            for cells in (self._cells.exposed, self._cells.triggered)
        )
        events, unmatched = _whole(self._books.traffic, self._cells.view).tolist()
        return Summary(exposed, triggered, events=round(events), unmatched_events=round(unmatched))

    def surveyed(self) -> Summary:
        exposed, triggered = (
            Population({arm: self._quantile_sums(cell) for arm, cell in zip(self._arms, cells, strict=False)})
            for cells in (self._cells.exposed, self._cells.triggered)
        )
        return Summary(
            exposed, triggered, preference=Preference(_whole(self._books.preferences, self._cells.view))
        )

    def breakdown(self, dimension: str) -> Summary:
        index, count = self._layout.dimensions.index(dimension), len(self._layout.dimensions)
        names = [NO_VALUE, *(pair.partition("=")[2] for pair in self._layout.vocabulary.values.names)]
        values: dict[str, dict[str, ArmSummary]] = defaultdict(dict)
        for arm, cell in zip(self._arms, self._cells.triggered or self._cells.exposed, strict=True):
            slots, units = self._books.units.of_cell(cell)
            own, codes = dimension_slots(slots, index, count)
            moments = {
                key: sum(
                    (account.read(cell, slots[own]) for account in tiers.values()),
                    np.zeros((len(own), WIDTH)),
                )
                for key in self._means
                for tiers in [self._books.moments[key]]
            }
            for row, (code, unit_count) in enumerate(
                zip(codes.tolist(), units[own, 0].tolist(), strict=True)
            ):
                if unit_count:
                    sums = {key: Moments(rows[row]) for key, rows in moments.items()}
                    summary, arms = ArmSummary(round(unit_count), moments=sums), values[names[code]]
                    arms[arm] = arms[arm] + summary if arm in arms else summary
        breakdown = Breakdown({value: Population(arms) for value, arms in values.items()})
        return Summary(breakdowns={dimension: breakdown})

    def _counts(self, cell: int) -> ArmSummary:
        books = self._books
        units, mixed = _whole(books.units, cell).tolist()
        if not units:
            return ArmSummary()
        tiers = {
            key: {level: _whole(account, cell) for level, account in books.moments[key].items()}
            for key in self._means
        }
        return ArmSummary(
            units=round(units),
            mixed_units=round(mixed),
            events=self._tallies(cell),
            latency=Histogram.of(_dense(books.latency, cell)[0]),
            moments={key: Moments(reduce(add, own.values())) for key, own in tiers.items() if own},
            heaviest={
                key: self._heaviest(key, cell, own)
                for key, own in tiers.items()
                if own and key in self._cells.guarded
            },
        )

    def _tallies(self, cell: int) -> dict[str, Tally]:
        types, sums = self._books.events.of_cell(cell)
        tallies = {
            self._type_name(code): Tally(round(count), total)
            for code, (count, total) in zip(types.tolist(), sums.tolist(), strict=True)
            if count
        }
        if OTHER not in tallies:
            return tallies
        # A type that a metric reads never hides in OTHER. Its zero keeps it listed when partitions add up.
        return dict.fromkeys(self._layout.type_names.values(), Tally(0, 0.0)) | tallies

    def _heaviest(self, key: str, cell: int, tiers: dict[int, Floats]) -> Heaviest:
        leaders = self._books.most_y[key].of_cell(cell) | self._books.most_d[key].of_cell(cell)
        rows = np.reshape(list(leaders.values()), (-1, 2 + WIDTH))
        rest = dict(tiers)
        for level, row in zip(tier(rows[:, 0]).tolist(), rows, strict=True):
            rest[level] = rest[level] - row[2:]
        return Heaviest(rows, sum((sums for sums in rest.values() if Moments(sums).units), np.zeros(WIDTH)))

    def _quantile_sums(self, cell: int) -> ArmSummary:
        summary = ArmSummary()
        for key in self._quantiles:
            steps = _dense(self._books.quantiles[key], cell)
            summary.quantiles[key] = QuantileSums.of(steps)
            if key in self._cells.guarded:
                leaders = self._books.most_observations[key].of_cell(cell)
                rows = np.reshape(list(leaders.values()), (-1, 2 + BUCKETS))
                rest = steps[0] - rows[:, 2:].sum(axis=0)
                summary.heaviest[key] = Heaviest(rows, np.where(rest > 1e-9 * steps[0], rest, 0.0))
        return summary

    def _type_name(self, code: int) -> str:
        if code < UNLISTED_TYPES:
            return self._layout.vocabulary.types.names[code]
        return self._layout.type_names.get(code, OTHER)


def _whole(account: Account, cell: int) -> Floats:
    slots, sums = account.of_cell(cell)
    return sums[0] if len(slots) and slots[0] == WHOLE_ARM else np.zeros(sums.shape[1])


def _dense(account: Account, cell: int) -> Floats:
    buckets, sums = account.of_cell(cell)
    dense = np.zeros((sums.shape[1], BUCKETS))
    dense[:, buckets] = sums.T
    return dense
