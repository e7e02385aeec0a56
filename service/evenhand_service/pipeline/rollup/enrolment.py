"""Enrolment: which arm each unit is in, and since when. Its earliest exposure decides."""

import numpy as np

from evenhand_analysis.aggregates.arrays import Ints, run_lengths, run_starts
from evenhand_service.pipeline.rollup import clock_skew
from evenhand_service.pipeline.rollup.events import NO_EVENTS, Events
from evenhand_service.pipeline.rollup.layout import NEVER, VIEW_BITS, Layout
from evenhand_service.pipeline.rollup.members import Members
from evenhand_service.pipeline.rollup.unit_history import History


def enrol(history: History, layout: Layout) -> Members:
    """The members among these units."""
    candidates = [_first_exposures(*_exposures(events, layout), layout) for events in history]
    if len(candidates) != 1:
        columns = zip(_exposures(NO_EVENTS, layout), *candidates, strict=True)
        key, cell, time = map(np.concatenate, columns)
        candidates = [_first_exposures(key, cell, time, layout)]
    key, cell, time = candidates[0]
    members = clock_skew.with_first_requests(history, Members(layout, key >> VIEW_BITS, cell, time))
    if not (doubled := layout.has_triggered[members.view]).any():
        return members
    members = members.take(np.repeat(np.arange(len(members)), 1 + doubled))
    second = np.cumsum(1 + doubled)[doubled] - 1
    arm_count = layout.arm_count[layout.view_of_cell[members.cell[second]]]
    members.cell[second] += arm_count
    fired = np.full(len(members), NEVER)
    for events in history:
        np.minimum.at(fired, *_triggers(events, members))
    members.cell[second] += arm_count * (fired[second] == NEVER)
    members.since[fired != NEVER] = fired[fired != NEVER]
    return members


def enrolled_sooner(batch: Events, members: Members) -> Ints:
    """The units for which these new events start a membership, or may start one sooner."""
    layout = members.layout
    key, cell, time = _exposures(batch, layout)
    # Row -1, no membership yet, reads the last entry.
    row = members.find(key)
    since = np.append(members.since, NEVER)[row]
    sooner = (time < since) | (time == since) & (cell != np.append(members.cell, -1)[row])
    if layout.is_triggered.any():
        # An exposure at the instant of a trigger takes the place of the earlier one that led to it.
        at_trigger = time == np.append(members.triggered_at, NEVER)[members.find(key + 1)]
        sooner |= at_trigger & layout.has_triggered[layout.view_of_cell[cell]]
    row, time = _triggers(batch, members)
    return np.concatenate([key[sooner] >> VIEW_BITS, members.unit[row[time < members.triggered_at[row]]]])


def _exposures(events: Events, layout: Layout) -> tuple[Ints, Ints, Ints]:
    event, cell, key = layout.exposures(events)
    return key, cell, events.time[event]


def _first_exposures(key: Ints, cell: Ints, time: Ints, layout: Layout) -> tuple[Ints, Ints, Ints]:
    """The earliest of each member's exposures, in the members' order."""
    order = np.argsort(key)
    starts = run_starts(key[order])
    if len(starts) < len(order):
        times = time[order]
        order = order[times == np.repeat(np.minimum.reduceat(times, starts), run_lengths(starts, len(order)))]
    if len(starts) < len(order):
        ranks = np.zeros(len(layout.view_of_cell), dtype=np.int64)
        known = np.flatnonzero(layout.cell_of_label >= 0)
        ranks[layout.cell_of_label[known]] = layout.vocabulary.labels.ranks[known]
        order = order[np.lexsort((ranks[cell[order]], key[order]))]
        order = order[run_starts(key[order])]
    return key[order], cell[order], time[order]


def _triggers(events: Events, members: Members) -> tuple[Ints, Ints]:
    """The row and time of each trigger that fired from its unit's first exposure on."""
    layout = members.layout
    rows, times = [np.zeros(0, dtype=np.int64)], [np.zeros(0, dtype=np.int64)]
    if layout.is_triggered.any():
        chosen = np.flatnonzero(np.isin(events.type, layout.trigger[layout.running]) & events.counts)
        for row, event in members.pairs(events, chosen):
            view, time = members.view[row], clock_skew.times(events, row, event, members)
            fired = events.type[event] == layout.trigger[view]
            fired &= time >= members.exposed_at[row]
            rows.append(row[fired])
            times.append(time[fired])
    return np.concatenate(rows), np.concatenate(times)
