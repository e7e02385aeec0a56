"""Attribution: which events count for which member, by exposure time, window and warm-up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.histogram import bucket_of
from evenhand_analysis.aggregates.measures import OTHER_ARMS, Measure, Span, Total
from evenhand_service.pipeline.rollup import clock_skew
from evenhand_service.pipeline.rollup.events import EXPOSURE, Events
from evenhand_service.pipeline.rollup.layout import Scope
from evenhand_service.pipeline.rollup.members import Members
from evenhand_service.pipeline.rollup.unit_history import History

_BUCKET_BITS = 16


class Attribution:
    """Iterating over `credited` fills `totals`, which have one value for each member."""

    def __init__(self, history: History, members: Members, *, whole: bool) -> None:
        """`whole` says that these are all of the members' events, and not an addition to them."""
        self._history, self._members, self._whole = history, members, whole
        self.totals: dict[Total, Floats] = {}
        """Those that no event touches are absent."""
        self.early: list[tuple[Ints, Ints]] = []
        """Blocks of the row and the type of each early event."""

    def credited(self) -> Iterator[tuple[Events, Ints, Ints]]:
        """Blocks of (events, row, event): each event with each member that it counts for."""
        members, layout = self._members, self._members.layout
        if not len(members):
            return
        # A trigger's own request counts too. Otherwise a click rate would have its clicks without it.
        lacks_request = layout.is_triggered[members.view] & self._whole
        for events in self._history:
            self._add_early(events)
            row, event = exposures = self._exposures(events)
            if lacks_request.any():
                lacks_request[row[events.time[event] == members.since[row]]] = False
            others = members.pairs(events, np.flatnonzero(events.type != EXPOSURE))
            for row, event in chain([exposures], others):
                row, event = _counted(events, row, event, members)
                self._add(events, row, event, "counted")
                yield events, row, event
        if len(row := np.flatnonzero(lacks_request)):
            event, blank = np.arange(len(row)), events.take(np.zeros_like(row))
            events = replace(blank, time=members.since[row], type=np.full(len(row), EXPOSURE))
            events.value[:] = 1.0
            self._add(events, row, event, "counted")
            yield events, row, event

    def _exposures(self, events: Events) -> tuple[Ints, Ints]:
        members, layout = self._members, self._members.layout
        event, cell, key = layout.exposures(events)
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

    def _add_early(self, events: Events) -> None:
        """Before a first exposure, every request counts as an exposure, whichever phases it named."""
        members = self._members
        chosen = np.flatnonzero(events.counts & (events.time < members.last_enrolment(events)))
        for row, event in members.pairs(events, chosen):
            lead_ms = members.exposed_at[row] - clock_skew.times(events, row, event, members)
            if len(early := np.flatnonzero(_is_early(lead_ms, row, members))):
                self._add(events, row[early], event[early], "early")
                self.early.append((row[early], events.type[event[early]]))

    def _add(self, events: Events, row: Ints, event: Ints, span: Span) -> None:
        if not len(row):
            return
        layout, types = self._members.layout, events.type[event]
        for total in layout.totals:
            if total.span != span or total == OTHER_ARMS:
                continue
            hit = np.flatnonzero(layout.is_of(total, types))
            rows, counted = _in_total(events, row[hit], event[hit], self._members, total)
            self._accumulate(total, rows, events.value[counted] if total.of_values else None)

    def _accumulate(self, total: Total, rows: Ints, values: Floats | None) -> None:
        if len(rows):
            added = np.bincount(rows, values, len(self._members)).astype(float, copy=False)
            self.totals[total] = self.totals[total] + added if total in self.totals else added


def _counted(events: Events, row: Ints, event: Ints, members: Members) -> tuple[Ints, Ints]:
    """The pairs whose event is no earlier than the member's start."""
    layout, counted = members.layout, clock_skew.times(events, row, event, members) >= members.since[row]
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
    history: History,
    included: Callable[[Events], Flags],
    members: Members,
    scope: Scope,
    measures: Sequence[Measure],
) -> Iterator[tuple[Measure, Ints, Ints, Ints]]:
    """For quantile metrics of one event type: (measure, row, bucket, count), sorted by row and bucket."""
    found: dict[str, list[tuple[Ints, Ints]]] = defaultdict(list)
    for events in history:
        chosen = np.flatnonzero(scope.layout.is_of(measures[0].totals[0], events.type))
        chosen = chosen[included(events)[chosen]]
        buckets = np.zeros(len(events), dtype=np.int64)
        buckets[chosen] = bucket_of(events.value[chosen])
        chosen = chosen[np.argsort(events.unit[chosen] << _BUCKET_BITS | buckets[chosen])]
        for rows, paired in members.pairs(events, chosen):
            for measure, row, event in _observed(events, rows, paired, members, scope, measures):
                keys = row << _BUCKET_BITS | buckets[event]
                starts = run_starts(keys)
                found[measure.key].append((keys[starts], run_lengths(starts, len(keys))))
    for measure in (each for each in measures if each.key in found):
        keys, counts = map(np.concatenate, zip(*found[measure.key], strict=True))
        if (keys[1:] <= keys[:-1]).any():
            keys, inverse = np.unique(keys, return_inverse=True)
            counts = np.bincount(inverse, counts).astype(np.int64)
        yield measure, keys >> _BUCKET_BITS, keys & (1 << _BUCKET_BITS) - 1, counts


def _observed(
    events: Events, rows: Ints, paired: Ints, members: Members, scope: Scope, measures: Sequence[Measure]
) -> Iterator[tuple[Measure, Ints, Ints]]:
    """Of these pairs, those that each measure counts."""
    spans = {"counted": _counted(events, rows, paired, members)}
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
            yield measure, row, event
