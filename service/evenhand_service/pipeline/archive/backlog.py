"""What a partition's inbox adds to its compacted files. Compaction and snapshots both follow this."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand_service.pipeline.archive.dated import times_ms
from evenhand_service.pipeline.archive.inbox import EventFile, chain
from evenhand_service.pipeline.archive.manifest import Compacted, Gap
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.tombstones import Tombstones


class Step(NamedTuple):
    file: EventFile
    hole: range
    """The positions before the file that no file holds."""


def steps(compacted: Compacted, files: Iterable[EventFile]) -> Iterator[Step]:
    position = compacted.position
    for file in chain(files, position):
        yield Step(file, range(position, file.start))
        position = file.end


def put_back(compacted: Compacted, files: Iterable[EventFile]) -> list[EventFile]:
    """The files that hold positions which compaction has passed as lost."""
    gaps = compacted.gaps
    return sorted(
        file for file in files if any(gap.start < file.end and file.start < gap.end for gap in gaps)
    )


def spent(compacted: Compacted, files: list[EventFile]) -> list[EventFile]:
    """The files that add nothing."""
    needed = put_back(compacted, files)
    return [file for file in files if file.end <= compacted.position and file not in needed]


def declared(hole: range, gaps: Iterable[Gap]) -> list[Gap] | None:
    """The parts of the gaps that make up the hole, or None if they do not cover it."""
    parts, position = [], hole.start
    for gap in sorted(gaps, key=lambda gap: gap.start):
        if gap.start <= position < min(gap.end, hole.stop):
            parts.append(_part(gap, position, min(gap.end, hole.stop)))
            position = parts[-1].end
    return parts if position >= hole.stop else None


def without(gaps: Iterable[Gap], file: EventFile) -> tuple[Gap, ...]:
    """What is still lost once the file is recovered."""
    return tuple(
        _part(gap, start, end)
        for gap in gaps
        for start, end in ((gap.start, min(gap.end, file.start)), (max(gap.start, file.end), gap.end))
        if start < end
    )


def _part(gap: Gap, start: int, end: int) -> Gap:
    return gap.model_copy(update={"start": start, "end": end, "records": min(gap.records, end - start)})


def allowed(keyed: pa.Table, tombstones: Tombstones, trimmed_before_ms: int) -> pa.Table:
    """The rows that neither an erasure nor retention has removed."""
    if len(keyed) and (old := times_ms(keyed) < trimmed_before_ms).any():
        keyed = keyed.filter(~old)
    return tombstones.filter(keyed)


def not_among(rows: pa.Table, others: Iterable[pa.Table]) -> pa.Table:
    """The rows whose source and seq the others lack. High-water marks cannot tell within a gap."""
    names = ["source", "seq"]
    identity = pa.schema(map(SCHEMA.field, names))
    left = rows.select(names).cast(identity).append_column("row", pa.array(np.arange(len(rows))))
    for other in others:
        left = left.join(other.select(names).cast(identity), names, join_type="left anti", use_threads=False)
    return rows.take(np.sort(left["row"].to_numpy()))


def lower_first_exposures(firsts_ms: dict[str, int], rows: pa.Table) -> None:
    """Lowers each phase's time to that of the earliest row that names it."""
    for name in ("arms", "linked_arms"):
        if rows[name].null_count == len(rows):
            continue
        lists = rows[name].combine_chunks()
        labels = pc.list_flatten(lists).dictionary_encode()
        earliest = np.full(len(labels.dictionary), none := np.iinfo(np.int64).max)
        times = np.repeat(times_ms(rows), pc.list_value_length(lists).fill_null(0).to_numpy())
        np.minimum.at(earliest, labels.indices.to_numpy(), times)
        for label, time_ms in zip(labels.dictionary.to_pylist(), earliest.tolist(), strict=True):
            if time_ms < firsts_ms.get(phase := label.rpartition(":")[0], none):
                firsts_ms[phase] = time_ms
