"""Attribution: which events count for which member, by exposure time, window and warm-up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.aggregates.histogram import bucket_of
from evenhand_service.pipeline.rollup import clock_skew
from evenhand_service.pipeline.rollup.events import EXPOSURE, Events
from evenhand_service.pipeline.rollup.layout import (
    ANY_EARLIER,
    NEVER,
    OTHER_ARMS,
    Measure,
    Scope,
    Span,
    Total,
)
from evenhand_service.pipeline.rollup.members import Members
from evenhand_service.pipeline.rollup.units import BLOCK_EVENTS

HISTORY_MS = 14 * 86_400_000
HISTORY_GAP_MS = 60_000
"""A unit's history is the two weeks before its first exposure, less a minute for clocks that disagree."""


class Attribution:
    """Iterating over `credited` fills `totals`, which have one value for each member."""

    def __init__(self, events: Events, members: Members, scope: Scope, *, whole: bool = True) -> None:
        """`whole` says that these are all of the members' events, and not an addition to them."""
        self._events, self._members, self._scope, self._whole = events, members, scope, whole
        self.totals: dict[Total, Floats] = {}
        """Those that no event touches are absent."""
        self.early: list[tuple[Ints, Ints]] = []
        """Blocks of the row and the type of each early event."""

    def credited(self) -> Iterator[tuple[Events, Ints, Ints]]:
        """Blocks of (events, row, event): each event with each member that it counts for."""
        members, scope = self._members, self._scope
        if not len(members):
            return
        for events in self._events.slices(4 * BLOCK_EVENTS):
            self._add_earlier(events)
            others = members.pairs(events, np.flatnonzero(events.type != EXPOSURE))
            for row, event in chain([self._exposures(events)], others):
                row, event = _counted(events, row, event, members, scope)
                self._add(events, row, event, "counted")
                yield events, row, event
        if self._whole and scope.layout.is_triggered.any():
            events, row = self._before_triggers()
            self._add(events, row, np.arange(len(row)), "counted")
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
            sooner &= events.time[event] <= members.since[row]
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
        if not (found := (row >= 0) & ~layout.is_linked[layout.view_of_cell[cell]]).all():
            row, event, cell = row[found], event[found], cell[found]
        crossed = row[cell != members.cell[row]]
        if layout.is_triggered.any():
            twice = layout.has_triggered[members.view[row]]
            row, event = np.append(row, row[twice] + 1), np.append(event, event[twice])
            crossed = np.append(crossed, crossed[layout.has_triggered[members.view[crossed]]] + 1)
        self._accumulate(OTHER_ARMS, crossed, None)
        return row, event

    def _add_earlier(self, events: Events) -> None:
        """Before a first exposure, every request counts as an exposure, whichever phases it named."""
        members = self._members
        chosen = np.flatnonzero(events.counts & (events.time < members.last_enrolment(events)))
        for row, event in members.pairs(events, chosen):
            lead_ms = members.exposed_at[row] - clock_skew.times(events, row, event, members)
            past = (lead_ms > HISTORY_GAP_MS) & (lead_ms <= HISTORY_MS) & ~members.linked[row]
            self._add(events, row[past], event[past], "history")
            if len(early := np.flatnonzero(_is_early(lead_ms, row, members))):
                self._add(events, row[early], event[early], "early")
                self.early.append((row[early], events.type[event[early]]))

    def _add(self, events: Events, row: Ints, event: Ints, span: Span) -> None:
        if not len(row):
            return
        types = events.type[event]
        for total in self._scope.totals:
            if total.span != span or total == OTHER_ARMS:
                continue
            hit = slice(None) if total == ANY_EARLIER else np.flatnonzero(types == total.type)
            rows, counted = _in_total(events, row[hit], event[hit], self._members, total)
            self._accumulate(total, rows, events.value[counted] if total.of_values else None)

    def _accumulate(self, total: Total, rows: Ints, values: Floats | None) -> None:
        if len(rows):
            added = np.bincount(rows, values, len(self._members)).astype(float, copy=False)
            self.totals[total] = self.totals[total] + added if total in self.totals else added


def _counted(events: Events, row: Ints, event: Ints, members: Members, scope: Scope) -> tuple[Ints, Ints]:
    """The pairs whose event lies from the member's start, inclusive, to its phase's end."""
    layout, time = scope.layout, clock_skew.times(events, row, event, members)
    counted = time >= members.since[row]
    if not scope.live:
        counted &= time < layout.end[members.view[row]]
    if members.linked.any():
        named = events.other_unit_types[event] & layout.unit_type_bit[members.view[row]] != 0
        counted &= ~(members.linked[row] & named)
    return (row, event) if counted.all() else (row[counted], event[counted])


def _is_early(lead_ms: Ints, row: Ints, members: Members) -> Flags:
    early: Flags = clock_skew.is_early(lead_ms) & members.layout.is_exposed[members.view[row]]
    return early


def _in_total(events: Events, row: Ints, event: Ints, members: Members, total: Total) -> tuple[Ints, Ints]:
    """The pairs whose event lies in the total's window, and after its warm-up."""
    if not (total.window or total.warmup_ms):
        return row, event
    time, kept = clock_skew.times(events, row, event, members), np.ones(len(row), dtype=bool)
    if total.window:
        age = time - members.since[row]
        kept &= (age >= total.window[0]) & (age < total.window[1])
    if total.warmup_ms:
        kept &= time >= members.layout.start[members.view[row]] + total.warmup_ms
    return row[kept], event[kept]


def observations(
    events: Events, included: Flags, members: Members, scope: Scope, measures: Sequence[Measure]
) -> Iterator[tuple[Measure, Ints, Ints]]:
    """Blocks of (measure, row, bucket) for quantile metrics of one event type.

    Each block is sorted, and holds all the observations of each of its rows.
    """
    chosen = np.flatnonzero((events.type == measures[0].totals[0].type) & included)
    buckets = np.zeros(len(events), dtype=np.int16)
    buckets[chosen] = bucket_of(events.value[chosen])
    chosen = chosen[np.argsort(events.unit[chosen] << 16 | buckets[chosen])]
    for rows, paired in members.pairs(events, chosen):
        spans = {"counted": _counted(events, rows, paired, members, scope)}
        if len(spans["counted"][0]) < len(rows):
            lead_ms = members.exposed_at[rows] - clock_skew.times(events, rows, paired, members)
            early = _is_early(lead_ms, rows, members)
            spans["early"] = rows[early], paired[early]
        for measure in measures:
            if (total := measure.totals[0]).span not in spans:
                continue
            row, event = _in_total(events, *spans[total.span], members, total)
            if (kept := scope.measured(measure, members.since, members.view, row)) is not None:
                row, event = row[kept], event[kept]
            if len(row):
                yield measure, row, buckets[event]
