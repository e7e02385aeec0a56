"""A run of the event index: some events sorted by key, in memory or in a mapped file that never changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.rollup import serialization
from evenhand_service.pipeline.rollup.events import UNIT_SHIFT, Events

_DISK_EVENTS = 1 << 15
_SAMPLES = 256
"""How many keys are sampled for each run that a merge will make."""


@dataclass(frozen=True, eq=False)
class Run:
    events: Events
    path: Path | None = None
    erased: tuple[tuple[Ints, int], ...] = ()
    """Units whose events up to a time are still in the file, and are never read."""

    @classmethod
    def stored(cls, events: Events, directory: Path) -> "Run":
        if len(events) < _DISK_EVENTS:
            return cls(events)
        return _read(serialization.write_checksummed(directory, _encode(events), ".run"))

    def take(self, rows: Ints) -> Events:
        for units, until_ms in self.erased:
            gone = np.isin(self.events.key[rows] >> UNIT_SHIFT, units) & (self.events.time[rows] <= until_ms)
            rows = rows[~gone]
        return self.events.take(rows)

    def kept(self) -> Events:
        return self.take(np.arange(len(self.events))) if self.erased else self.events

    def delete(self) -> None:
        if self.path:
            self.path.unlink()

    def __reduce__(self) -> tuple[Any, ...]:
        return (_read, (self.path, self.erased)) if self.path else (Run, (self.events,))


def merge_cuts(runs: Sequence[Run], size: int) -> Iterator[Ints]:
    """Where to cut each run, so that about `size` events of one range of keys lie between cuts."""
    stride = max(1, size // _SAMPLES)
    rows = [np.arange(0, len(run.events), stride) for run in runs]
    keys = np.concatenate([run.events.key[own] for run, own in zip(runs, rows, strict=True)])
    owners, sampled = np.repeat(np.arange(len(runs)), [len(own) for own in rows]), np.concatenate(rows)
    yield np.zeros(len(runs), dtype=np.int64)
    for at in np.argsort(keys, kind="stable")[size // stride :: size // stride].tolist():
        # A bot's events without ids all have one key, so a cut can fall among equal keys.
        bounds = keys[at] + (np.arange(len(runs)) < owners[at])
        cut = np.array([run.events.key.searchsorted(key) for run, key in zip(runs, bounds, strict=True)])
        cut[owners[at]] = sampled[at]
        yield cut
    yield np.array([len(run.events) for run in runs])


def _encode(events: Events) -> memoryview:
    """An Arrow file of one row, each array a list, because they differ in length."""
    arrays = events.arrays()
    arrays[-5:] = map(_narrowed, arrays[-5:])
    columns = {
        f"{index} {array.dtype}": pa.LargeListArray.from_arrays([0, array.nbytes], array.view(np.uint8))
        for index, array in enumerate(arrays)
    }
    batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write(batch)
    return memoryview(sink.getvalue())


def _narrowed(array: Ints) -> Ints:
    """Lists' offsets and codes are most of the bytes, and seldom need their full width."""
    narrow = np.min_scalar_type(array.max(initial=0))
    return array.astype(narrow) if narrow.itemsize < 8 and array.min(initial=0) >= 0 else array


def _read(path: Path, erased: tuple[tuple[Ints, int], ...] = ()) -> Run:
    with pa.memory_map(str(path)) as source:
        batch = pa.ipc.open_file(source).get_batch(0)
    arrays = [batch[name].values.to_numpy().view(name.split()[1]) for name in batch.schema.names]
    return Run(Events.of_arrays(arrays), path, erased)
