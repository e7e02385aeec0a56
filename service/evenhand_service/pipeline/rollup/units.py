"""The unit table: a dense number for each unit, and the flags that do not depend on any experiment."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from evenhand_analysis.aggregates.arrays import Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.numbering import Numbering
from evenhand_service.pipeline.rollup.columns import Columns
from evenhand_service.pipeline.rollup.events import EXPOSURE, Events

BLOCK_EVENTS = 1 << 15
"""How many events are worked on at once: few enough that their arrays stay in the processor's cache."""


class Units(Columns):
    """It holds each unit's key, and never its id."""

    def __init__(self) -> None:
        super().__init__()
        self._numbering = Numbering()
        self.define("key", np.int64)
        self.define("unit_type")
        self.define("events")
        self.define("latest", np.int64)
        # The time of its latest exposure record, in an experiment or not. Zero if it has none.
        self.define("last_exposed", np.int64)
        # The last batch that its quantile sums include, and whether a later one has more for them.
        self.define("refreshed_batch", np.uint32)
        self.define("stale", bool)
        # It has an event that names a request and is stamped just before a first exposure.
        self.define("early_request", bool)

    def numbers(self, keys: Ints) -> Ints:
        numbers = self._numbering.numbers(keys)
        new = np.flatnonzero(numbers >= self.size)
        self.extend(self._numbering.size - self.size)
        self.put("key", numbers[new], keys[new])
        return numbers

    def record(self, events: Events) -> None:
        starts = run_starts(events.unit)
        units = events.unit[starts]
        self.put("events", units, self["events"][units] + run_lengths(starts, len(events)))
        self["latest"][units] = np.maximum(self["latest"][units], np.maximum.reduceat(events.time, starts))
        self.note_exposures(events)

    def note_exposures(self, events: Events) -> None:
        exposures = np.flatnonzero(events.type == EXPOSURE)
        np.maximum.at(self["last_exposed"], events.unit[exposures], events.time[exposures])

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_numbering": self._numbering}


def split(sizes: Ints, limit: int) -> Iterator[slice]:
    """Consecutive stretches whose sizes total about `limit`."""
    starts = run_starts(np.cumsum(sizes, dtype=np.int64) // limit).tolist()
    return (slice(start, end) for start, end in pairwise([*starts, len(sizes)]))
