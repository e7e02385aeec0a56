"""Enrolment: which arm each unit is in, and since when. Its earliest exposure decides."""

import numpy as np

from evenhand_analysis.aggregates.arrays import Ints, run_lengths, run_starts
from evenhand_service.pipeline.rollup import clock_skew
from evenhand_service.pipeline.rollup.duplicate_event_ids import fingerprints
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.layout import NEVER, Layout, Scope
from evenhand_service.pipeline.rollup.members import Members
from evenhand_service.pipeline.rollup.units import BLOCK_EVENTS


def enrol(events: Events, scope: Scope) -> Members:
    """The members among these events' units. `events` must be their whole history."""
    layout, candidates = scope.layout, events
    if len(events) > 4 * BLOCK_EVENTS:
        parts = events.slices(BLOCK_EVENTS)
        candidates = Events.concatenate([p.take(np.unique(_first_exposures(p, scope)[0])) for p in parts])
    event, cell = _first_exposures(candidates, scope)
    values = [column[event] for column in dimension_values(candidates, layout)]
    members = Members(layout, candidates.unit[event], cell, candidates.time[event], values)
    members = clock_skew.with_first_requests(events, members, scope)
    if not (doubled := layout.has_triggered[members.view]).any():
        return members
    members = members.take(np.repeat(np.arange(len(members)), 1 + doubled))
    second = np.cumsum(1 + doubled)[doubled] - 1
    arm_count = layout.arm_count[layout.view_of_cell[members.cell[second]]]
    members.cell[second] += arm_count
    fired = np.full(len(members), NEVER)
    np.minimum.at(fired, *_triggers(events, members))
    members.cell[second] += arm_count * (fired[second] == NEVER)
    members.since[fired != NEVER] = fired[fired != NEVER]
    return members


def enrolled_sooner(batch: Events, members: Members, scope: Scope) -> Ints:
    """The units for which these new events start a membership, or may start one sooner."""
    event, cell, key = scope.exposures(batch)
    # Row -1, no membership yet, reads the NEVER.
    row = members.find(key)
    later_ms = batch.time[event] - np.append(members.since, NEVER)[row]
    sooner = later_ms < 0
    if len(tied := np.flatnonzero(later_ms == 0)):
        # Which of two wins matters only if they differ.
        new = (cell[tied], *dimension_values(batch.take(event[tied]), scope.layout))
        old = (column[row[tied]] for column in (members.cell, *members.values))
        sooner[tied] = np.any([a != b for a, b in zip(new, old, strict=True)], axis=0)
    if scope.layout.is_triggered.any():
        # An exposure at the instant of a trigger takes the place of the earlier one that led to it.
        at_trigger = batch.time[event] == np.append(members.triggered_at, NEVER)[members.find(key + 1)]
        sooner |= at_trigger & scope.layout.has_triggered[scope.layout.view_of_cell[cell]]
    row, time = _triggers(batch, members)
    return np.concatenate([batch.unit[event[sooner]], members.unit[row[time < members.triggered_at[row]]]])


def _first_exposures(events: Events, scope: Scope) -> tuple[Ints, Ints]:
    """The event and cell of each member's first exposure, in the members' order."""
    event, cell, key = scope.exposures(events)
    order = np.argsort(key)
    time = events.time[event[order]]
    starts = run_starts(key[order])
    if len(starts) < len(order):
        order = order[time == np.repeat(np.minimum.reduceat(time, starts), run_lengths(starts, len(order)))]
    if len(starts) < len(order):
        layout = scope.layout
        ranks = np.zeros(len(layout.view_of_cell), dtype=np.int64)
        known = np.flatnonzero(layout.cell_of_label >= 0)
        ranks[layout.cell_of_label[known]] = layout.vocabulary.labels.ranks[known]
        tie_break = fingerprints(events, event[order], layout.vocabulary)
        order = order[np.lexsort((tie_break, ranks[cell[order]], key[order]))]
        order = order[run_starts(key[order])]
    return event[order], cell[order]


def _triggers(events: Events, members: Members) -> tuple[Ints, Ints]:
    """The row and time of each trigger that fired between its unit's first exposure and the phase's end."""
    layout = members.layout
    rows, times = [np.zeros(0, dtype=np.int64)], [np.zeros(0, dtype=np.int64)]
    if layout.is_triggered.any():
        chosen = np.flatnonzero(np.isin(events.type, layout.trigger) & events.counts)
        for row, event in members.pairs(events, chosen):
            view, time = members.view[row], clock_skew.times(events, row, event, members)
            fired = events.type[event] == layout.trigger[view]
            fired &= (time >= members.exposed_at[row]) & (time < layout.end[view])
            rows.append(row[fired])
            times.append(time[fired])
    return np.concatenate(rows), np.concatenate(times)


def dimension_values(events: Events, layout: Layout) -> list[Ints]:
    columns: list[Ints] = []
    owners, codes = events.dimensions.owners, events.dimensions.items
    for dimension in layout.dimensions:
        own = np.array([name.startswith(f"{dimension}=") for name in layout.vocabulary.values.names], bool)
        column = np.zeros(len(events), dtype=np.int64)
        column[owners[own[codes]]] = codes[own[codes]].astype(np.int64) + 1
        columns.append(column)
    return columns
