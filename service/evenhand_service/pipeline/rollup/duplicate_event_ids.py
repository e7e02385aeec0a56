"""Deduplication: events with the same unit, type and id count once, and the earliest wins.

An exposure's id is claimed separately in each phase that it names. At the same instant the smaller value
wins, or the arm whose name sorts first, so that the winner never depends on which arrived first.
"""

from dataclasses import replace

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Ints, run_starts
from evenhand_analysis.aggregates.measures import REPEAT_MS
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.events import ID_MASK, Events
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary


def deduplicate(events: Events, vocabulary: Vocabulary) -> Events:
    """The winners among sorted events."""
    same_as_next = (events.key[1:] == events.key[:-1]) & (events.key[1:] & ID_MASK != 0)
    if not same_as_next.any():
        return events
    duplicates = np.flatnonzero(np.append(same_as_next, False) | np.append(False, same_as_next))
    identity = (events.check[duplicates], events.key[duplicates])
    # An exact copy loses to its original.
    time, arrival, counts = events.time[duplicates], events.arrival[duplicates], events.counts.copy()
    tie_breaks = (arrival, events.request[duplicates], events.value[duplicates], ~counts[duplicates])
    counts[duplicates] &= _firsts(tie_breaks, time, identity)

    lengths, positions = events.labels.locate(duplicates)
    owner, label = np.repeat(np.arange(len(duplicates)), lengths), events.labels.items[positions]
    kept = np.ones(len(events.labels.items), dtype=bool)
    kept[positions] = _firsts(
        (arrival[owner], vocabulary.labels.ranks[label]),
        time[owner],
        (vocabulary.phase_of_label[label], *(part[owner] for part in identity)),
    )
    labels = events.labels.keep(kept)
    return replace(events, counts=counts, labels=labels).where(counts | (np.diff(labels.offsets) > 0))


def admit(batch: Events, history: EventIndex, vocabulary: Vocabulary) -> tuple[Events, Ints]:
    """Deduplicate a sorted batch against the history too. Also returns units whose old winner may lose."""
    keys = batch.key[batch.key & ID_MASK != 0]
    old = history.with_keys(keys[run_starts(keys)])
    if not len(old):
        return deduplicate(batch, vocabulary), old.unit
    winners = deduplicate(Events.concatenate([old, batch]).sorted(), vocabulary)
    new = winners.where(winners.arrival == batch.arrival[0])
    starts = run_starts(old.key)
    keys, latest = old.key[starts], np.maximum.reduceat(old.time, starts)
    match = np.minimum(np.searchsorted(keys, new.key), len(keys) - 1)
    return new, new.unit[(keys[match] == new.key) & (new.time <= latest[match])]


def _firsts(tie_breaks: tuple[np.ndarray, ...], time: Ints, identity: tuple[Ints, ...]) -> Flags:
    """Flag the rows that repeat no earlier one. As in `np.lexsort`, the last tie-break is tried first."""
    order = np.lexsort((*tie_breaks, time, *identity))
    first = np.zeros(len(order), dtype=bool)
    first[order[run_starts(*(part[order] for part in identity))]] = True
    first[order[1:][np.diff(time[order]) > REPEAT_MS]] = True
    return first
