"""Which events count for which member."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from evenhand_analysis.arrays import Flags, Floats, Ints
from evenhand_analysis.histogram import bucket_of
from evenhand_service.rollup.events import EXPOSURE, Events
from evenhand_service.rollup.layout import ANY_EARLIER, NEVER, OTHER_ARMS, Measure, Scope, Total
from evenhand_service.rollup.members import Members
from evenhand_service.rollup.units import BLOCK_EVENTS

EARLIER_FROM_MS = 14 * 86_400_000
EARLIER_UNTIL_MS = 60_000
"""A unit's history is the two weeks before its first exposure, less a minute for clocks that disagree."""


class Attribution:
    """Adds up `totals`, a value a member, as `credited` is read."""

    def __init__(self, events: Events, members: Members, scope: Scope, *, whole: bool = True) -> None:
        """`whole` says that these are all of the members' events, and not an addition to them."""
        self._events, self._members, self._scope, self._whole = events, members, scope, whole
        self.totals: dict[Total, Floats] = {}
        """Those that no event touches are absent."""

    def credited(self) -> Iterator[tuple[Events, Ints, Ints]]:
        """Blocks of (events, row, event): each event with each member that it counts for."""
        if not len(self._members):
            return
        for events in self._events.slices(4 * BLOCK_EVENTS):
            self._add_earlier(events)
            others = self._members.pairs(events, np.flatnonzero(events.type != EXPOSURE))
            for row, event in chain([self._exposures(events)], others):
                row, event = within(events, row, event, self._members, self._scope)
                self._add(events, row, event, earlier=False)
                yield events, row, event
        if self._whole and self._scope.layout.is_triggered.any():
            events, row = self._before_triggers()
            self._add(events, row, np.arange(len(row)), earlier=False)
            yield events, row, np.arange(len(row))

    def _before_triggers(self) -> tuple[Events, Ints]:
        """The exposure that led to each trigger, moved up to it, and its row.

        Without it, a click rate would have the triggering request's clicks but not the request itself.
        """
        members = self._members
        latest, leading = np.full(len(members), -NEVER), np.zeros(len(members), dtype=np.int64)
        size = 4 * BLOCK_EVENTS
        for block, events in enumerate(self._events.slices(size)):
            event, _, key = self._scope.exposures(events)
            row = members.find(key + 1)
            sooner = (row >= 0) & self._scope.layout.is_triggered[members.view[row]]
            sooner &= (events.time[event] <= members.since[row]) & (members.since[row] != NEVER)
            row, event = row[sooner], event[sooner]
            np.maximum.at(latest, row, events.time[event])
            last = events.time[event] == latest[row]
            leading[row[last]] = block * size + event[last]
        rows = np.flatnonzero((latest != -NEVER) & (latest < members.since))
        return replace(self._events.take(leading[rows]), time=members.since[rows]), rows

    def _exposures(self, events: Events) -> tuple[Ints, Ints]:
        members, layout = self._members, self._scope.layout
        event, cell, key = self._scope.exposures(events)
        row = members.find(key)
        if not (found := row >= 0).all():
            row, event, cell = row[found], event[found], cell[found]
        astray = row[cell != members.cell[row]]
        if layout.is_triggered.any():
            twice = layout.has_triggered[members.view[row]]
            row, event = np.append(row, row[twice] + 1), np.append(event, event[twice])
            astray = np.append(astray, astray[layout.has_triggered[members.view[astray]]] + 1)
        self._accumulate(OTHER_ARMS, astray, None)
        return row, event

    def _add_earlier(self, events: Events) -> None:
        """Before a first exposure, every request counts as an exposure, whichever phases it named."""
        members = self._members
        until = members.exposed_at - EARLIER_UNTIL_MS
        for row, event in members.pairs(events, np.flatnonzero(events.counts & (events.time < until.max()))):
            time = events.time[event]
            earlier = (time < until[row]) & (time >= members.exposed_at[row] - EARLIER_FROM_MS)
            self._add(events, row[earlier], event[earlier], earlier=True)

    def _add(self, events: Events, row: Ints, event: Ints, *, earlier: bool) -> None:
        if not len(row):
            return
        types = events.type[event]
        for total in self._scope.totals:
            if total.earlier != earlier or total == OTHER_ARMS:
                continue
            hit = slice(None) if total == ANY_EARLIER else np.flatnonzero(types == total.type)
            rows, counted = row[hit], event[hit]
            if total.window:
                rows, counted = within(events, rows, counted, self._members, self._scope, total.window)
            self._accumulate(total, rows, events.value[counted] if total.of_values else None)

    def _accumulate(self, total: Total, rows: Ints, values: Floats | None) -> None:
        if len(rows):
            added = np.bincount(rows, values, len(self._members)).astype(float, copy=False)
            self.totals[total] = self.totals[total] + added if total in self.totals else added


def within(
    events: Events,
    row: Ints,
    event: Ints,
    members: Members,
    scope: Scope,
    window: tuple[int, int] | None = None,
) -> tuple[Ints, Ints]:
    """The pairs whose event lies from the member's start, inclusive, to its phase's end, in any window."""
    time = events.time[event]
    age = time - members.since[row]
    counted = (age >= window[0]) & (age < window[1]) if window else age >= 0
    if not scope.live:
        counted &= time < scope.layout.end[members.view[row]]
    return (row, event) if counted.all() else (row[counted], event[counted])


def observations(
    events: Events, included: Flags, members: Members, scope: Scope, measure: Measure
) -> Iterator[tuple[Ints, Ints]]:
    """Blocks of (row, bucket) for a quantile metric, sorted, with all of a row's in one block."""
    total = measure.totals[0]
    chosen = np.flatnonzero((events.type == total.type) & included)
    buckets = np.zeros(len(events), dtype=np.int16)
    buckets[chosen] = bucket_of(events.value[chosen])
    chosen = chosen[np.argsort(events.unit[chosen] << 16 | buckets[chosen])]
    for pair in members.pairs(events, chosen):
        row, event = within(events, *pair, members, scope, total.window)
        if total.window:
            closed = scope.closed(members.since[row], members.view[row], total.window[1])
            row, event = row[closed], event[closed]
        if len(row):
            yield row, buckets[event]
