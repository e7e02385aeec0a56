"""All the events of some units, without duplicates, in parts of bounded size."""

from collections.abc import Iterator

import numpy as np

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.rollup.duplicate_event_ids import deduplicate
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.units import BLOCK_EVENTS, Units, split
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary

_PARTS_AT_ONCE = 8


class History:
    """One part in memory. It can be iterated over again and again."""

    def __init__(self, events: Events) -> None:
        self._events = events

    def __iter__(self) -> Iterator[Events]:
        yield self._events

    def by_request(self) -> Iterator[Events]:
        """Parts that each hold all of their requests' events. Those that name no request may be left out."""
        return iter(self)


class _LongHistory(History):
    """One unit with too many events for memory, such as a bot. Each pass reads the index again."""

    def __init__(self, index: EventIndex, unit: int, parts: int, vocabulary: Vocabulary) -> None:
        self._index, self._unit, self._parts, self._vocabulary = index, unit, parts, vocabulary

    def __iter__(self) -> Iterator[Events]:
        for part in self._index.parts_of(self._unit, BLOCK_EVENTS):
            yield deduplicate(part, self._vocabulary)

    def by_request(self) -> Iterator[Events]:
        groups = 1 + self._parts // _PARTS_AT_ONCE
        for group in range(groups):
            own = (part.where((part.request != 0) & ((part.request >> 1) % groups == group)) for part in self)
            yield Events.concatenate(list(own))


def histories(
    chosen: Ints, index: EventIndex, units: Units, vocabulary: Vocabulary, batch: Events | None = None
) -> Iterator[tuple[Ints, History | None, History]]:
    """Blocks of these sorted units, with their history before a batch, if they have any, and after it."""
    sizes = units["events"][chosen]
    long = sizes > 2 * BLOCK_EVENTS
    short = chosen[~long]
    for block in (short[part] for part in split(sizes[~long], BLOCK_EVENTS)):
        events = index.of_units(block)
        after = History(deduplicate(events, vocabulary))
        before = after if len(events) else None
        if batch is not None:
            new = batch.where(np.isin(batch.unit, block))
            events = Events.concatenate([events, new]).sorted() if before else new
            after = History(deduplicate(events, vocabulary))
        yield block, before, after
    for unit, size in zip(chosen[long].tolist(), sizes[long].tolist(), strict=True):
        indexes = (index, index if batch is None else index.including(batch))
        old, now = (_LongHistory(each, unit, size // BLOCK_EVENTS, vocabulary) for each in indexes)
        yield np.array([unit]), old, now
