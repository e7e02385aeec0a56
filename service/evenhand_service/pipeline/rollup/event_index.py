"""An index of every event of a partition, by unit and by id. All but the newest events are on disk.

It is a log-structured merge tree without deletes: each batch is a sorted run, and runs of like size merge.
Files are mapped, so memory holds only what the operating system chooses to cache.
"""

import math
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Ints, ranges
from evenhand_service.pipeline.rollup.events import ID_MASK, UNIT_SHIFT, Events

_FAN_IN = 4
_SMALL_RUN = 1 << 11
_DISK_RUN = 1 << 15
_FINAL_RUN = 1 << 19
"""Runs this long are left alone: merging them would hold up results for too long."""


@dataclass(frozen=True)
class _Run:
    events: Events
    path: Path | None = None

    @property
    def tier(self) -> int:
        return int(math.log(max(len(self.events), _SMALL_RUN) / _SMALL_RUN, _FAN_IN))

    def __reduce__(self) -> tuple[Any, ...]:
        return (_read, (self.path,)) if self.path else (_Run, (self.events,))


class EventIndex:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._final: list[_Run] = []
        self._runs: list[_Run] = []

    def append(self, events: Events) -> None:
        run, replaced = _Run(events), []
        while peers := self._peers(run):
            del self._runs[-len(peers) :]
            replaced += peers
            run = _Run(Events.concatenate([other.events for other in (*peers, run)]).sorted())
        if len(run.events) >= _DISK_RUN:
            run = _write(run.events, self._directory / f"{secrets.token_hex(8)}.run")
        (self._final if len(run.events) >= _FINAL_RUN else self._runs).append(run)
        for old in replaced:
            if old.path:
                old.path.unlink()

    def of_units(self, units: Ints) -> Events:
        """All events of these units, which are sorted and distinct."""
        return self._between(units << UNIT_SHIFT, units << UNIT_SHIFT | ID_MASK)

    def with_keys(self, keys: Ints) -> Events:
        return self._between(keys, keys)

    def _between(self, lowest: Ints, highest: Ints) -> Events:
        parts = []
        for run in self._final + self._runs:
            keys = run.events.key
            starts = np.searchsorted(keys, lowest)
            found = np.flatnonzero(keys.take(starts, mode="clip") <= highest)
            lengths = np.searchsorted(keys, highest[found], side="right") - starts[found]
            if lengths.any():
                parts.append(run.events.take(ranges(starts[found], lengths)))
        if len(parts) <= 1:
            return Events.concatenate(parts)
        events = Events.concatenate(parts)
        parts.clear()  # A bot's events may take hundreds of megabytes, and sorting copies them again.
        return events.sorted()

    def _peers(self, run: _Run) -> list[_Run]:
        """The newest runs, if there are enough no larger than this one to merge with it."""
        if len(run.events) >= _FINAL_RUN:
            return []
        peers: list[_Run] = []
        for other in reversed(self._runs):
            if other.tier > run.tier:
                break
            peers.insert(0, other)
        return peers if len(peers) >= (_FAN_IN - 1 if run.tier else 1) else []


def _write(events: Events, path: Path) -> _Run:
    """An Arrow file of one row, each array a list, because they differ in length."""
    arrays = events.arrays()
    arrays[-7:] = map(_narrowed, arrays[-7:])
    columns = {
        f"{index} {array.dtype}": pa.LargeListArray.from_arrays([0, array.nbytes], array.view(np.uint8))
        for index, array in enumerate(arrays)
    }
    batch = pa.record_batch(columns)
    with pa.ipc.new_file(str(path), batch.schema) as writer:
        writer.write(batch)
    return _read(path)


def _narrowed(array: Ints) -> Ints:
    """Lists' offsets and codes are most of the bytes, and seldom need their full width."""
    narrow = np.min_scalar_type(array.max(initial=0))
    return array.astype(narrow) if narrow.itemsize < 8 and array.min(initial=0) >= 0 else array


def _read(path: Path) -> _Run:
    with pa.memory_map(str(path)) as source:
        batch = pa.ipc.open_file(source).get_batch(0)
    arrays = [batch[name].values.to_numpy().view(name.split()[1]) for name in batch.schema.names]
    return _Run(Events.of_arrays(arrays), path)
