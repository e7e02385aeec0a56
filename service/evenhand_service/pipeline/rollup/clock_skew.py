"""Corrects clock skew: an outcome that names its request cannot have happened before that request.

So an event stamped up to an hour before a unit's first exposure counts from that exposure, if its `request`
is the `id` or the `request` of one of the unit's exposures to the phase in the hour from then on.
"""

from dataclasses import replace

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Ints
from evenhand_analysis.aggregates.measures import MAX_SKEW_MS
from evenhand_service.pipeline.rollup.encoding import exposure_ids
from evenhand_service.pipeline.rollup.events import EXPOSURE, NO_EVENTS, SPREAD, Events
from evenhand_service.pipeline.rollup.members import Members
from evenhand_service.pipeline.rollup.unit_history import History


def is_early(lead_ms: Ints) -> Flags:
    """Whether events this long before a first exposure may be outcomes with a wrong time."""
    return (lead_ms > 0) & (lead_ms <= MAX_SKEW_MS)


def early_with_request(events: Events, members: Members) -> Ints:
    """The events that the rule may move."""
    found: list[Ints] = [np.zeros(0, dtype=np.int64)]
    if events.request.any():
        outcomes = np.flatnonzero((events.request != 0) & (events.type != EXPOSURE))
        for row, event in members.pairs(events, outcomes):
            lead_ms = members.exposed_at[row] - events.time[event]
            found.append(event[is_early(lead_ms)])
    return np.concatenate(found)


def with_first_requests(history: History, members: Members) -> Members:
    """The members with `first_requests` filled in."""
    units, early_requests = [NO_EVENTS.unit], [NO_EVENTS.request]
    for events in history:
        early = early_with_request(events, members)
        units.append(events.unit[early])
        early_requests.append(events.request[early])
    if not len(wanted := np.concatenate(early_requests)):
        return members
    found = []
    for events in history:
        exposures = events.where(np.isin(events.unit, np.concatenate(units)) & (events.type == EXPOSURE))
        row, event = in_first_hour(exposures, members)
        requests = np.concatenate([exposures.request[event], exposure_ids(exposures, event)])
        found.append((np.tile(members.exposure_key[row], 2) * SPREAD + requests)[np.isin(requests, wanted)])
    return replace(members, first_requests=np.concatenate(found))


def in_first_hour(events: Events, members: Members) -> tuple[Ints, Ints]:
    """The row and event of each exposure that the rule may move others to."""
    event, _, key = members.layout.exposures(events)
    row = members.find(key)
    row, event = row[row >= 0], event[row >= 0]
    soon = events.time[event] - members.exposed_at[row] <= MAX_SKEW_MS
    return row[soon], event[soon]


def times(events: Events, row: Ints, event: Ints, members: Members) -> Ints:
    """When each event counts as having happened, for the member in its row."""
    time = events.time[event]
    if members.first_requests is None:
        return time
    lead_ms = members.exposed_at[row] - time
    early = np.flatnonzero(is_early(lead_ms) & (events.type[event] != EXPOSURE))
    keys = members.exposure_key[row[early]] * SPREAD + events.request[event[early]]
    moved = early[np.isin(keys, members.first_requests)]
    time[moved] += lead_ms[moved]
    return time
