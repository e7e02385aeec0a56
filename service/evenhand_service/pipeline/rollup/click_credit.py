"""Interleaving: which ranker each of a unit's clicks is credited to."""

import numpy as np
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.measures import RECENT_MS
from evenhand_service.pipeline.rollup.events import EXPOSURE, SPREAD, Events
from evenhand_service.pipeline.rollup.layout import NEVER
from evenhand_service.pipeline.rollup.members import Members


def credit(events: Events, included: Flags, members: Members) -> tuple[Floats, Floats]:
    """Each member's `clicks` and `pages`, as `sum_preferences` takes them.

    A click counts once for its request and item, even if its time is before the list's, unless it is
    older than the unit's history.
    """
    layout = members.layout
    event, cell, key = layout.exposures(events)
    view = layout.view_of_cell[cell]
    merged = np.flatnonzero(layout.interleaves[view] & included[event] & (events.request[event] != 0))
    event, view, row = event[merged], view[merged], members.find(key[merged])
    first = cell[merged] - layout.view_of_cell.searchsorted(view)
    coins = _count(row, events.request[event], first, len(members))
    # For each page, the control's shortfall and then the treatment's.
    shortfalls = events.shortfall[event, np.newaxis] >> 2 * (first[:, np.newaxis] ^ [0, 1]) & 3
    flags = np.hstack([shortfalls == 2, shortfalls > 0])
    pages = np.column_stack([coins, *(np.bincount(row, each, len(members)) for each in flags.T)])

    lengths, positions = events.items.locate(event)
    owner = np.repeat(np.arange(len(event)), lengths)
    item = _of_unit(events.items.items[positions], events.unit[event[owner]])
    wanted = _of_type(item, layout.credited[view[owner]])
    clicked = np.flatnonzero(_last_click(events, included, wanted) >= members.since[row[owner]] - RECENT_MS)
    owner = owner[clicked]
    # Competitive pairs are listed in served order, so the coin's winner has the even places.
    side = (first[owner] + positions[clicked] - events.items.offsets[event[owner]]) % 2
    return _count(row[owner], item[clicked], side, len(members)), pages


def _last_click(events: Events, included: Flags, items: Ints) -> Ints:
    clicks = np.flatnonzero((events.type != EXPOSURE) & included & (np.diff(events.items.offsets) > 0))
    clicked = _of_unit(events.items.items[events.items.offsets[clicks]], events.unit[clicks])
    clicked = _of_type(clicked, events.type[clicks])
    order = np.lexsort((-events.time[clicks], clicked))
    found = np.searchsorted(clicked[order], items)
    times = np.append(events.time[clicks[order]], -NEVER)
    return np.where(np.append(clicked[order], 0)[found] == items, times[found], -NEVER)


def _of_unit(hashes: Ints, units: Ints) -> Ints:
    return hashes.astype(np.int64) + units * SPREAD


def _of_type(hashes: Ints, types: Ints) -> Ints:
    return hashes * SPREAD + types


def _count(rows: Ints, keys: Ints, sides: NDArray[np.integer], size: int) -> Floats:
    """Each row's distinct keys on each side. One that retries have put on both sides counts for neither."""
    order = np.lexsort((keys, rows))
    rows, sides = rows[order], sides[order]
    starts = run_starts(rows, keys[order])
    ones = np.add.reduceat(sides, starts) if len(starts) else starts
    agreed = starts[(ones == 0) | (ones == run_lengths(starts, len(rows)))]
    return np.bincount(2 * rows[agreed] + sides[agreed], minlength=2 * size).reshape(-1, 2).astype(float)
