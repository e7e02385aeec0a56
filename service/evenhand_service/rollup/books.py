"""The sums by arm that summaries are made from. Each is linear in units, so a unit can be taken out again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from evenhand_analysis.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.heaviest import observation_rows, total_rows
from evenhand_analysis.histogram import BUCKETS, bucket_of, quantile_steps
from evenhand_analysis.measures import unit_variables
from evenhand_analysis.moments import WIDTH, Y, sum_moments
from evenhand_analysis.preference import PREFERENCE_WIDTH, sum_preferences
from evenhand_service.rollup.account import Account
from evenhand_service.rollup.attribution import Attribution, observations
from evenhand_service.rollup.credit import credit
from evenhand_service.rollup.events import EXPOSURE, LATENCY, Events
from evenhand_service.rollup.layout import ANY_EARLIER, OTHER_ARMS, Measure, Scope, Total
from evenhand_service.rollup.leaders import Leaders
from evenhand_service.rollup.members import Members
from evenhand_service.rollup.vocabulary import LISTED_TYPES

WHOLE_ARM = 0
"""The slot for all of a cell's units. Other slots hold those with one value of a dimension."""
UNLISTED_TYPES = LISTED_TYPES
_TIER_SPAN = 1e4

Reader = Callable[[Total, Ints], Floats]
"""Gives a total for some rows."""


class _Variables(NamedTuple):
    columns: list[Floats]
    capped: Flags

    @property
    def small(self) -> bool:
        """Are all in the lowest `tier`?"""
        return bool(np.abs(self.columns[0]).max(initial=0) < _TIER_SPAN)


class Books:
    def __init__(self) -> None:
        self.units = Account(2)
        """Units, and units in several arms."""
        self.events = Account(2)
        """Count and sum, by type."""
        self.latency = Account(1)
        self.traffic = Account(2)
        """By view rather than cell: all events in the phase's time, and the unmatched ones."""
        self.moments: dict[str, dict[int, Account]] = defaultdict(
            partial(defaultdict, partial(Account, WIDTH))
        )
        """By metric and `tier`."""
        self.quantiles: dict[str, Account] = defaultdict(partial(Account, 5))
        self.preferences = Account(PREFERENCE_WIDTH)
        """By view."""
        self.most_y: dict[str, Leaders] = defaultdict(partial(Leaders, 2 + WIDTH))
        self.most_d: dict[str, Leaders] = defaultdict(partial(Leaders, 2 + WIDTH))
        self.most_observations: dict[str, Leaders] = defaultdict(partial(Leaders, 2 + BUCKETS))
        self.changed_views: set[int] = set()

    def accounts(self) -> list[Account]:
        """Those that hold users' values, which may be of any size."""
        return [self.events, *(account for tiers in self.moments.values() for account in tiers.values())]

    def enter_events(
        self, events: Events, members: Members, scope: Scope, sign: int, *, whole: bool
    ) -> dict[Total, Floats]:
        """Count events for the members that they belong to. Returns what they add to each member's totals."""
        attribution = Attribution(events, members, scope, whole=whole)
        named = [code for code in scope.layout.type_names if code > UNLISTED_TYPES]
        for part, row, event in attribution.credited():
            cell, types, values = members.cell[row], part.type[event], part.value[event]
            if types.max(initial=0) > UNLISTED_TYPES:
                types = np.where((types < UNLISTED_TYPES) | np.isin(types, named), types, UNLISTED_TYPES)
            self.events.add(cell, types, (np.full(len(row), float(sign)), sign * values))
            timed = np.flatnonzero(types == LATENCY)
            if len(timed):
                buckets = bucket_of(part.value)[event[timed]]
                self.latency.add(cell[timed], buckets, (np.full(len(timed), float(sign)),))
        self.changed_views.update(np.flatnonzero(np.bincount(members.view)).tolist())
        return attribution.totals

    def enter_traffic(
        self, events: Events, unit_types: Ints, assigned_at: Ints, scope: Scope, sign: int
    ) -> None:
        """For each event, its unit's type and the time of its first exposure record, or NEVER."""
        layout, others = scope.layout, events.type != EXPOSURE
        for unit_type in np.unique(layout.unit_type[scope.views]).tolist():
            views = np.flatnonzero(scope.views & ~layout.is_triggered & (layout.unit_type == unit_type))
            own, start, end = others & (unit_types == unit_type), layout.start[views], layout.end[views]
            counts, unmatched = _between(events.time[own], start, end), np.zeros(len(views))
            early = np.flatnonzero(own & (events.time < assigned_at))
            for each_end in np.unique(end).tolist() if len(early) else []:
                times, ending = events.time[early[assigned_at[early] >= each_end]], end == each_end
                unmatched[ending] = _between(times, start[ending], end[ending])
            self.traffic.add(views, 0, (sign * counts, sign * unmatched))
            self.changed_views.update(views[counts > 0].tolist())

    def enter_members(self, members: Members, totals: dict[Total, Floats], scope: Scope, sign: int) -> None:
        """Put members in, or take them out, whole."""

        def read(total: Total, rows: Ints) -> Floats:
            return totals[total][rows] if total in totals else np.zeros(len(rows))

        everyone = _Groups.of(members, members.counted)
        mixed = np.minimum(read(OTHER_ARMS, everyone.rows), 1)
        counts = np.column_stack([np.bincount(everyone.group, each) for each in (None, mixed)]).astype(float)
        everyone.post(self.units, sign * counts)
        for measure in scope.means:
            groups = everyone
            if measure.metric.window:
                groups = _Groups.of(members, _closed(members, everyone.rows, measure, scope))
            variables = _variables(measure, {total: read(total, groups.rows) for total in measure.inputs})
            self._tell_leaders(groups, measure, variables, present=sign > 0)
            self._post(groups, measure, variables, sign)

    def move_members(
        self, members: Members, before: Reader, added: dict[Total, Floats], scope: Scope
    ) -> None:
        """Account for members' totals growing."""
        if OTHER_ARMS in added:
            rows = members.counted[added[OTHER_ARMS][members.counted] > 0]
            groups = _Groups.of(members, rows[before(OTHER_ARMS, rows) == 0])
            groups.post(self.units, np.outer(np.bincount(groups.group), [0.0, 1.0]))
        for measure in scope.means:
            if changes := [added[total] != 0 for total in measure.inputs if total in added]:
                rows = members.counted[np.logical_or.reduce(changes)[members.counted]]
                groups = _Groups.of(members, _closed(members, rows, measure, scope))
                old = {total: before(total, groups.rows) for total in measure.inputs}
                new = old | {total: old[total] + added[total][groups.rows] for total in old.keys() & added}
                self._move(groups, measure, _variables(measure, old), _variables(measure, new))

    def enter_surveyed(
        self, events: Events, included: Flags, members: Members, scope: Scope, sign: int
    ) -> None:
        """Put in, or take out, the sums that need all of a member's events at once, from those included."""
        if scope.interleaves:
            rows = members.counted[scope.layout.interleaves[members.view[members.counted]]]
            clicks, coins = credit(events, included, members, scope)
            views, groups = np.unique(members.view[rows], return_inverse=True)
            self.preferences.add(
                views, 0, sign * sum_preferences(groups, len(views), clicks[rows], coins[rows]).T
            )
            self.changed_views.update(views.tolist())
        for measure in scope.quantiles:
            key, cap = measure.metric.key, measure.metric.limit or np.inf
            for row, buckets in observations(events, included, members, scope, measure):
                self.quantiles[key].add(members.cell[row], buckets, sign * quantile_steps(row, cap))
                starts = run_starts(row)
                rows, lengths = row[starts], run_lengths(starts, len(row))
                describe = partial(_observed, buckets, starts, lengths, cap)
                weights = lengths.astype(float) * (sign > 0)
                self.most_observations[key].update(members.cell[rows], members.unit[rows], weights, describe)
                self.changed_views.update(np.flatnonzero(np.bincount(members.view[rows])).tolist())

    def _move(self, groups: "_Groups", measure: Measure, old: _Variables, new: _Variables) -> None:
        self._tell_leaders(groups, measure, new, present=True)
        if old.small and new.small:
            # Products of the variables that stay as they were would only cancel.
            pairs = enumerate(zip(old.columns, new.columns, strict=True), Y)
            changed = {index for index, (a, b) in pairs if not np.array_equal(a, b)}
            before, after = (
                sum_moments(groups.group, len(groups.starts), *each, changed) for each in (old, new)
            )
            groups.post(self.moments[measure.metric.key][0], after - before)
        else:
            self._post(groups, measure, old, -1)
            self._post(groups, measure, new, 1)

    def _post(self, groups: "_Groups", measure: Measure, variables: _Variables, sign: int) -> None:
        levels = None if variables.small else tier(variables.columns[0])
        for level in [0] if levels is None else np.unique(levels).tolist():
            own = slice(None) if levels is None else levels == level
            columns = [column[own] for column in variables.columns]
            sums = sum_moments(groups.group[own], len(groups.starts), columns, variables.capped[own])
            groups.post(self.moments[measure.metric.key][level], sign * sums)

    def _tell_leaders(
        self, groups: "_Groups", measure: Measure, variables: _Variables, *, present: bool
    ) -> None:
        y, d = variables.columns[:2]
        cells, units = groups.members.cell[groups.rows], groups.members.unit[groups.rows]
        for leaders, sizes in [(self.most_y, y), (self.most_d, d)][: len(measure.totals)]:
            weights = np.abs(sizes) if present else np.zeros(len(sizes))
            leaders[measure.metric.key].update(
                cells, units, weights, lambda rows: total_rows(y[rows], d[rows])
            )


def _variables(measure: Measure, totals: dict[Total, Floats]) -> _Variables:
    now, earlier = ([totals[total] for total in some] for some in (measure.totals, measure.earlier_totals))
    return _Variables(*unit_variables(measure.metric, now, earlier, totals[ANY_EARLIER] > 0))


@dataclass(frozen=True)
class _Groups:
    """Rows that lie together by cell and dimension values, so that each group is summed once."""

    members: Members
    rows: Ints
    starts: Ints
    group: Ints

    @classmethod
    def of(cls, members: Members, rows: Ints) -> "_Groups":
        starts = run_starts(*(column[rows] for column in (members.cell, *members.values)))
        return cls(members, rows, starts, np.repeat(np.arange(len(starts)), run_lengths(starts, len(rows))))

    def post(self, account: Account, sums: Floats) -> None:
        """Add each group's row of sums to its arm, and to its value of each dimension."""
        first = self.rows[self.starts]
        slots = np.concatenate(list(self._slots(first)))
        copies = 1 + len(self.members.values)
        account.add(np.tile(self.members.cell[first], copies), slots, np.tile(sums.T, copies))

    def _slots(self, first: Ints) -> Iterator[Ints]:
        yield np.full(len(first), WHOLE_ARM)
        dimensions = len(self.members.values)
        for index, values in enumerate(self.members.values):
            yield 1 + values[first].astype(np.int64) * dimensions + index


def dimension_slots(slots: Ints, index: int, dimensions: int) -> tuple[Ints, Ints]:
    """Which slots belong to a dimension, and the `Members.values` entry that each stands for."""
    values, indices = np.divmod(slots - 1, dimensions)
    own = np.flatnonzero((slots != WHOLE_ARM) & (indices == index))
    return own, values[own]


def _between(times: Ints, starts: Ints, ends: Ints) -> Floats:
    times = np.sort(times)
    return (times.searchsorted(ends) - times.searchsorted(starts)).astype(float)


def _closed(members: Members, rows: Ints, measure: Measure, scope: Scope) -> Ints:
    if not measure.metric.window:
        return rows
    return rows[scope.closed(members.since[rows], members.view[rows], measure.metric.window.to_ms)]


def _observed(buckets: Ints, starts: Ints, lengths: Ints, cap: float, chosen: Ints) -> Floats:
    return observation_rows(buckets, starts[chosen], lengths[chosen], cap)


def tier(y: Floats) -> Ints:
    """Units of very different size are summed apart, so that a giant does not round the others away."""
    return np.searchsorted(_TIER_SPAN ** np.arange(1, 6), np.abs(y), side="right")
