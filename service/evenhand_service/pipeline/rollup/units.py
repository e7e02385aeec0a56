"""The unit table: a dense number for each unit, and the flags that do not depend on any experiment."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.numbering import Numbering
from evenhand_service.pipeline.rollup.columns import Columns
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.outlier_ids import UnitIds

BLOCK_EVENTS = 1 << 15
"""How many events are worked on at once: few enough that their arrays stay in the processor's cache."""


class Units(Columns):
    def __init__(self, ids: UnitIds | None = None) -> None:
        super().__init__()
        self.ids = ids
        self._numbering = Numbering()
        self.define("unit_type")
        self.define("events")
        self.define("latest", np.int64)
        # It has an exposure record, in an experiment or not.
        self.define("assigned", bool)
        # One of its exposures names an arm that the config does not have yet.
        self.define("unknown_arm", bool)
        # The last batch that its quantile sums include, and whether a later one has more for them.
        self.define("refreshed_batch", np.uint32)
        self.define("stale", bool)
        # It has an event that names a request and is stamped just before a first exposure.
        self.define("early_request", bool)

    def numbers(self, hashes: Ints, unit_types: Ints, ids: pa.ChunkedArray) -> Ints:
        numbers = self._numbering.numbers(hashes)
        if self.ids and len(new := np.flatnonzero(numbers >= self.size)):
            rows = np.zeros(self._numbering.size - self.size, dtype=np.int64)
            rows[numbers[new] - self.size] = new
            self.ids.extend(ids.take(rows).to_numpy().tolist())
        self.extend(self._numbering.size - self.size)
        self.put("unit_type", numbers, unit_types)
        return numbers

    def record(self, events: Events) -> None:
        starts = run_starts(events.unit)
        units = events.unit[starts]
        self.put("events", units, self["events"][units] + run_lengths(starts, len(events)))
        self["latest"][units] = np.maximum(self["latest"][units], np.maximum.reduceat(events.time, starts))

    def blocks(self, units: Ints) -> Iterator[Ints]:
        """These units in groups of about BLOCK_EVENTS events."""
        return (units[part] for part in split(self["events"][units], BLOCK_EVENTS))

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_numbering": self._numbering, "ids": self.ids}


def split(sizes: Ints, limit: int) -> Iterator[slice]:
    """Consecutive stretches whose sizes total about `limit`."""
    starts = run_starts(np.cumsum(sizes, dtype=np.int64) // limit).tolist()
    return (slice(start, end) for start, end in pairwise([*starts, len(sizes)]))
