"""Deduplication: events with the same unit, type and id count once, and the earliest wins.

An exposure's id is claimed separately in each phase that it names. At the same instant the smaller value
wins, or the arm whose name sorts first, so that the winner never depends on which arrived first.

A repeat is one that comes within REPEAT_MS of the previous, even if that one lost. So the index keeps the
losing outcomes too, and an id that is sent again every day goes on counting once.
"""

from dataclasses import replace

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Ints, run_starts
from evenhand_analysis.aggregates.measures import REPEAT_MS
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.events import EXPOSURE, ID_MASK, Events
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary


def deduplicate(events: Events, vocabulary: Vocabulary) -> Events:
    """The winners among sorted events."""
    return _marked(events, vocabulary).winners()


def _marked(events: Events, vocabulary: Vocabulary) -> Events:
    """Sorted events, with the losers' `counts` and labels cleared."""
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
    return replace(events, counts=counts, labels=events.labels.keep(kept))


def admit(batch: Events, index: EventIndex, vocabulary: Vocabulary) -> tuple[Events, Ints]:
    """What the index needs of a sorted batch. Also returns the units whose old winner may lose."""
    keys = batch.key[batch.key & ID_MASK != 0]
    old = index.with_keys(keys[run_starts(keys)])
    both = _marked(Events.concatenate([old, batch]).sorted() if len(old) else batch, vocabulary)
    if both is batch:
        return batch, old.unit
    # A losing outcome matters only if it is the first of its copies at its instant.
    rows = np.flatnonzero(np.isin(both.key, both.key[~both.counts]))
    sort_keys = (~both.counts, both.arrival, both.time, both.check, both.key)
    order = rows[np.lexsort([each[rows] for each in sort_keys])]
    first = np.zeros(len(both), dtype=bool)
    first[order[run_starts(both.key[order], both.check[order], both.time[order])]] = True
    new = both.where((both.arrival == batch.arrival[0]) & (both.wins | first & (both.type != EXPOSURE)))
    if not len(old):
        return new, old.unit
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
