"""The materialized view: sums by arm. Each is a sum over units, so a `sign` of -1 retracts a unit."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.histogram import BUCKETS, QUANTILE_STEPS, bucket_of, quantile_steps
from evenhand_analysis.aggregates.measures import OTHER_ARMS, Measure, Total
from evenhand_analysis.aggregates.moments import NEGLIGIBLE, WIDTH, AutomaticCap, Y, sum_moments
from evenhand_analysis.aggregates.outliers import BANDS, size_band, unit_band
from evenhand_analysis.aggregates.preference import PREFERENCE_WIDTH, sum_preferences
from evenhand_analysis.aggregates.unit_variables import Cap, Variables, early_variables, unit_variables
from evenhand_service.pipeline.rollup.accumulator import Accumulator
from evenhand_service.pipeline.rollup.attribution import Attribution, observations
from evenhand_service.pipeline.rollup.click_credit import credit
from evenhand_service.pipeline.rollup.events import EXPOSURE, LATENCY, Events
from evenhand_service.pipeline.rollup.layout import Layout, PhaseCells, Scope
from evenhand_service.pipeline.rollup.members import Members
from evenhand_service.pipeline.rollup.outlier_examples import Examples
from evenhand_service.pipeline.rollup.unit_history import History
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import LISTED_TYPES

UNLISTED_TYPES = LISTED_TYPES


class _Measured(NamedTuple):
    """Some rows of members, in the order of `Members.grouped`, with a measure's variables for each."""

    rows: Ints
    variables: Variables
    bands: Ints

    @classmethod
    def of(cls, measure: Measure, rows: Ints, totals: dict[Total, Floats], cap: Cap) -> "_Measured":
        """Few members have early events, so only those that do are in an early measure's sums."""
        now = [totals[total] for total in measure.totals]
        if measure.early:
            some = np.flatnonzero(np.any([np.abs(each) > NEGLIGIBLE for each in now], axis=0))
            rows, variables = rows[some], early_variables(measure.metric, [each[some] for each in now])
        else:
            variables = unit_variables(measure.metric, now, [totals[each] for each in measure.published], cap)
        y, d = variables.uncapped
        return cls(rows, variables, unit_band(y, d, counts=not measure.metric.sums_values))

    def take(self, chosen: Ints) -> "_Measured":
        return _Measured(self.rows[chosen], self.variables.take(chosen), self.bands[chosen])


class Aggregates:
    def __init__(self) -> None:
        self.units = Accumulator(2)
        """Units, and units in several arms."""
        self.events = Accumulator(2)
        """Count and sum, by type."""
        self.early_events = Accumulator(1)
        self.latency = Accumulator(1)
        self.traffic = Accumulator(2)
        """By view rather than cell: all events in the phase's time, and the unmatched ones."""
        self.shared = Accumulator(2)
        """The same, for other units' records of events that name the view's unit type too."""
        self.lacking = Accumulator(2)
        """The same, by type, for events that lack the view's unit type."""
        self.moments: dict[str, Accumulator] = defaultdict(partial(Accumulator, WIDTH))
        """By measure. Each band of size has its own slot, so an outlier costs the others no precision."""
        self.caps: dict[str, Floats] = {}
        """Each `AutomaticCap` as a row, by measure and view. The last, no cap, stands for all later views."""
        self.examples: dict[str, Examples] = defaultdict(Examples)
        self.quantiles: dict[str, Accumulator] = defaultdict(partial(Accumulator, QUANTILE_STEPS))
        """By measure, with a slot for each band of size and bucket."""
        self.preferences = Accumulator(PREFERENCE_WIDTH)
        """By view."""
        self.changed_views: set[int] = set()

    def accumulators(self) -> list[Accumulator]:
        """Those that hold users' values, which may be of any size."""
        return [self.events, *self.moments.values()]

    def apply_events(
        self, history: History, members: Members, sign: int, *, whole: bool
    ) -> dict[Total, Floats]:
        """Count events for the members that they belong to. Returns what they add to each member's totals."""
        attribution, layout = Attribution(history, members, whole=whole), members.layout
        for part, row, event in attribution.credited():
            cell, types = members.cell[row], _listed(part.type, layout)[event]
            signs = np.full(len(row), float(sign))
            self.events.add(cell, types, [signs, sign * part.value[event]])
            if len(timed := np.flatnonzero(types == LATENCY)):
                self.latency.add(cell[timed], bucket_of(part.value)[event[timed]], [signs[: len(timed)]])
        for row, types in attribution.early:
            self.early_events.add(members.cell[row], _listed(types, layout), [np.full(len(row), sign)])
        self.changed_views.update(np.flatnonzero(np.bincount(members.view)).tolist())
        return attribution.totals

    def apply_traffic(self, events: Events, units: Units, layout: Layout, sign: int) -> None:
        others = events.type != EXPOSURE
        unit_types, last_exposed = units["unit_type"][events.unit], units["last_exposed"][events.unit]

        def count(accumulator: Accumulator, views: Ints, slot: int, chosen: Flags) -> None:
            start, assigned_since = layout.start[views], layout.assigned_since[views]
            counts = np.count_nonzero(chosen) - np.sort(events.time[chosen]).searchsorted(start)
            rare = np.flatnonzero(chosen & (last_exposed < assigned_since.max()))[:, np.newaxis]
            unmatched = ((events.time[rare] >= start) & (last_exposed[rare] < assigned_since)).sum(axis=0)
            accumulator.add(views, slot, (sign * counts, sign * unmatched))
            self.changed_views.update(views[counts > 0].tolist())

        for unit_type in np.unique(layout.unit_type[layout.is_exposed]).tolist():
            views = np.flatnonzero(layout.is_exposed & (layout.unit_type == unit_type))
            count(self.traffic, views, 0, others & (unit_types == unit_type))
            if (foreign := others & (unit_types != unit_type)).any():
                shared = events.other_unit_types & layout.unit_type_bit[views[0]] != 0
                count(self.shared, views, 0, foreign & shared)
                foreign &= ~shared
                types = _listed(events.type, layout)
                for code in np.unique(types[foreign]).tolist():
                    count(self.lacking, views, code, foreign & (types == code))

    def apply_members(self, members: Members, totals: dict[Total, Floats], scope: Scope, sign: int) -> None:
        """Add or retract members, with all of their totals."""

        def read(total: Total, rows: Ints) -> Floats:
            return totals[total][rows] if total in totals else np.zeros(len(rows))

        everyone = _Groups.of(members, members.grouped)
        mixed = np.minimum(read(OTHER_ARMS, everyone.rows), 1)
        counts = np.column_stack([np.bincount(everyone.group, each) for each in (None, mixed)]).astype(float)
        everyone.add_to(self.units, sign * counts)
        for measure in scope.layout.means:
            if not measure.early or any(total in totals for total in measure.totals):
                self._apply_measure(everyone, measure, read, scope, sign)

    def start_over(self, cells: PhaseCells, measure: Measure, cap: AutomaticCap | None) -> None:
        """Empty a measure's sums for a phase's own units, for `add_moments` to fill again."""
        own = np.array([*cells.exposed, *cells.triggered, *cells.untriggered])
        self.moments[measure.key].clear(own)
        self.examples[measure.key].clear(own)
        self.changed_views.add(cells.view)
        if cap or measure.key in self.caps:
            caps, none = self.caps.get(measure.key, np.zeros((0, 2))), (np.inf, 0)
            caps = np.vstack([caps, np.full((max(0, cells.views.stop - len(caps)), 2), none)])
            caps[cells.views[:-1]] = cap or none
            self.caps[measure.key] = caps

    def add_moments(
        self, members: Members, measure: Measure, read: Callable[[Total, Ints], Floats], scope: Scope
    ) -> None:
        self._apply_measure(_Groups.of(members, members.grouped), measure, read, scope, 1)

    def caps_of(self, key: str, views: Ints) -> Floats | None:
        caps = self.caps.get(key)
        return None if caps is None else caps.take(views, axis=0, mode="clip")

    def _limits(self, key: str, views: Ints) -> Floats | None:
        return None if (caps := self.caps_of(key, views)) is None else caps[:, 0]

    def _apply_measure(
        self,
        groups: "_Groups",
        measure: Measure,
        read: Callable[[Total, Ints], Floats],
        scope: Scope,
        sign: int,
    ) -> None:
        members = groups.members
        rows = _covered(members, groups.rows, measure, scope)
        totals = {total: read(total, rows) for total in (*measure.totals, *measure.published)}
        found = _Measured.of(measure, rows, totals, self._limits(measure.key, members.view[rows]))
        self._apply_moments(members, measure, found, sign, groups if found.rows is groups.rows else None)

    def grow_members(
        self,
        members: Members,
        before: Callable[[Total, Ints], Floats],
        added: dict[Total, Floats],
        scope: Scope,
    ) -> None:
        """Update the sums for members whose totals grow by `added`. `before` reads some rows' old total."""
        if OTHER_ARMS in added:
            rows = members.grouped[added[OTHER_ARMS][members.grouped] > 0]
            groups = _Groups.of(members, rows[before(OTHER_ARMS, rows) == 0])
            groups.add_to(self.units, np.outer(np.bincount(groups.group), [0.0, 1.0]))
        for measure in scope.layout.means:
            if changes := [added[total] != 0 for total in measure.totals if total in added]:
                rows = members.grouped[np.logical_or.reduce(changes)[members.grouped]]
                rows = _covered(members, rows, measure, scope)
                old = {total: before(total, rows) for total in (*measure.totals, *measure.published)}
                new = old | {total: old[total] + added[total][rows] for total in old.keys() & added}
                cap = self._limits(measure.key, members.view[rows])
                self._replace(
                    members, measure, *(_Measured.of(measure, rows, each, cap) for each in (old, new))
                )

    def apply_refreshed(
        self, history: History, included: Callable[[Events], Flags], members: Members, scope: Scope, sign: int
    ) -> None:
        """Add or retract the sums that need all of a member's `included` events: quantiles and credits."""
        layout = scope.layout
        if layout.interleaves.any() and (merged := layout.interleaves[members.view]).any():
            rows = members.grouped[merged[members.grouped]]
            credits = (credit(events, included(events), members) for events in history.by_request())
            clicks, pages = (np.sum(parts, axis=0) for parts in zip(*credits, strict=True))
            views, groups = np.unique(members.view[rows], return_inverse=True)
            sums = sum_preferences(groups, len(views), clicks[rows], pages[rows])
            self.preferences.add(views, 0, sign * sums.T)
            self.changed_views.update(views.tolist())
        for measures in layout.quantiles.values():
            for measure, row, slots, counts in observations(history, included, members, scope, measures):
                starts = run_starts(row)
                if (bands := size_band(np.add.reduceat(counts, starts), counts=True)).any():
                    slots += np.repeat(bands * BUCKETS, run_lengths(starts, len(row)))
                steps = quantile_steps(row, counts, measure.metric.limit or np.inf)
                steps *= sign
                self.quantiles[measure.key].add(members.cell[row], slots, steps)
                self.changed_views.update(np.flatnonzero(np.bincount(members.view[row[starts]])).tolist())

    def _replace(self, members: Members, measure: Measure, old: _Measured, new: _Measured) -> None:
        if not measure.early:
            if (order := _by_band(np.where(old.bands == new.bands, old.bands, BANDS))) is None:
                self._adjust(members, measure, old, new)
                return
            staying, leaving = np.split(order, [np.count_nonzero(old.bands == new.bands)])
            self._adjust(members, measure, old.take(staying), new.take(staying))
            old, new = old.take(leaving), new.take(leaving)
        self._apply_moments(members, measure, old, -1)
        self._apply_moments(members, measure, new, 1)

    def _adjust(self, members: Members, measure: Measure, old: _Measured, new: _Measured) -> None:
        """For members that stay in their bands, and are sorted by them. It saves up to 15% of the rollup."""
        groups = _Groups.of(members, new.rows, new.bands)
        # Products of the variables that stay as they were would only cancel.
        pairs = enumerate(zip(old.variables.columns, new.variables.columns, strict=True), Y)
        changed = {index for index, (a, b) in pairs if not np.array_equal(a, b)}
        before, after = (
            sum_moments(groups.group, len(groups.starts), *each.variables, changed) for each in (old, new)
        )
        groups.add_to(self.moments[measure.key], after - before, new.bands)

    def _apply_moments(
        self, members: Members, measure: Measure, found: _Measured, sign: int, groups: "_Groups | None" = None
    ) -> None:
        """`groups` are those of the rows as they stand, if the caller has them."""
        if not len(found.rows):
            return
        if (order := _by_band(found.bands)) is not None:
            found, groups = found.take(order), None
            examples = self.examples[measure.key]
            change = examples.add if sign > 0 else examples.remove
            change(members.cell[found.rows], found.bands, members.unit[found.rows])
        groups = groups or _Groups.of(members, found.rows, found.bands)
        sums = sum_moments(groups.group, len(groups.starts), *found.variables)
        groups.add_to(self.moments[measure.key], sign * sums, found.bands)


def _by_band(bands: Ints) -> Ints | None:
    """An order that keeps the rows of each band as they are. None if all are in the first."""
    return np.argsort(bands.astype(np.uint16), kind="stable") if bands.any() else None


def _listed(types: Ints, layout: Layout) -> Ints:
    if types.max(initial=0) <= UNLISTED_TYPES:
        return types
    named = [code for code in layout.type_names if code > UNLISTED_TYPES]
    return np.where((types < UNLISTED_TYPES) | np.isin(types, named), types, UNLISTED_TYPES)


@dataclass(frozen=True)
class _Groups:
    """Rows that lie together by band and cell, so that each group is summed once."""

    members: Members
    rows: Ints
    starts: Ints
    group: Ints

    @classmethod
    def of(cls, members: Members, rows: Ints, *bands: Ints) -> "_Groups":
        starts = run_starts(members.cell[rows], *bands)
        return cls(members, rows, starts, np.repeat(np.arange(len(starts)), run_lengths(starts, len(rows))))

    def add_to(self, accumulator: Accumulator, sums: Floats, bands: Ints | None = None) -> None:
        """Add each group's row of sums to its arm."""
        cells = self.members.cell[self.rows[self.starts]]
        accumulator.add(cells, 0 if bands is None else bands[self.starts], sums.T)


def _covered(members: Members, rows: Ints, measure: Measure, scope: Scope) -> Ints:
    kept = scope.measured(measure, members.since, members.view, rows)
    return rows if kept is None else rows[kept]
