"""Adds imported rows to a draft, leaving out those that the archive has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive import backlog, draft, sorting, sql
from evenhand_service.pipeline.archive.dated import times_ms
from evenhand_service.pipeline.archive.draft import Draft, chunks
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.manifest import Import
from evenhand_service.pipeline.archive.parquet import coded
from evenhand_service.pipeline.archive.repeats import as_dated
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.tombstones import Tombstones

HELD_BYTES = 128 << 20

# These are what every export has. Its dimensions are only those that are declared at the time.
_CONTENT = ["unit_key", "type", "time", "value", "request", "item", "propensity", "arms", "properties"]
# The order of properties does not count, as an export does not keep it.
_HASHES = """
select (hash(unit_key, type, time, coalesce(value, 1), request, item, propensity,
             list_sort(nullif(arms, [])), list_sort(string_split(',' || properties[2:-2], ',"'))) >> 1
       )::bigint as hash
from given
"""


def import_partition(
    into: Draft, id: str, partition: int, tables: Iterable[pa.Table], tombstones: Tombstones
) -> list[Import]:
    """What each chunk changed. It works through the dates in order, so each makes few files."""
    spill = into.held.directory / f"import-{partition}.arrow"
    rows = (
        backlog.allowed(with_keys(chunk), tombstones, into.base.trimmed_before_ms)
        for chunk in chunks(table.select(SCHEMA.names).cast(coded(SCHEMA)) for table in tables)
    )
    position, changes = into.base.compacted(partition).position, []
    for first_day, last_day, parts in _runs_of_dates(_split_by_date(rows, spill)):
        stored = into.events(partition, first_day * DAY_MS, (last_day + 1) * DAY_MS - 1)
        present = _Multiset(into.read(stored, [*_CONTENT, "id_key"]))
        for chunk in filter(len, map(present.subtract, chunks(parts))):
            resolved = into.add(partition, as_dated(chunk), position, imported=True)
            if len(times := np.append(times_ms(resolved.rows), times_ms(resolved.superseded))):
                sources = chunk["source"].unique().cast(pa.string())
                added, gone = (
                    pc.sum(pc.is_in(table["source"], sources), min_count=0).as_py()
                    for table in (resolved.rows, resolved.superseded)
                )
                first_ms, last_ms = int(times.min()), int(times.max())
                changes.append(Import(id=id, first_ms=first_ms, last_ms=last_ms, records=added - gone))
    into.let_go(partition)
    return changes


def _split_by_date(tables: Iterable[pa.Table], spill: Path) -> dict[int, list[pa.Table]]:
    """Those beyond the first HELD_BYTES are mapped from a file."""
    dates, size_bytes = defaultdict(list), 0
    for table in filter(len, tables):
        if (np.diff(days := times_ms(table) // DAY_MS) < 0).any():
            table = table.take(np.argsort(days, kind="stable"))
        if (size_bytes := size_bytes + table.nbytes) > HELD_BYTES:
            with pa.OSFile(str(spill), "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            with pa.memory_map(str(spill)) as source:
                table = pa.ipc.open_stream(source).read_all()
            spill.unlink()
        for day, part in sorting.date_runs(table):
            dates[day].append(part)
    return dates


def _runs_of_dates(dates: dict[int, list[pa.Table]]) -> Iterator[tuple[int, int, list[pa.Table]]]:
    """Consecutive dates that fit in a chunk together, or one that does not."""
    days: list[int] = []
    records = 0
    for day in sorted(dates):
        own = sum(map(len, dates[day]))
        if days and (records + own > draft.CHUNK_RECORDS or day > days[-1] + 1):
            yield days[0], days[-1], [part for each in days for part in dates.pop(each)]
            days, records = [], 0
        days.append(day)
        records += own
    if days:
        yield days[0], days[-1], [part for each in days for part in dates.pop(each)]


class _Multiset:
    """The stored rows without an id, by a hash of their content. Each stands for one imported row."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        parts = [_hashes(table.filter(table["id_key"].is_null())) for table in chunks(tables)]
        self._hashes, self._left = np.unique(
            np.concatenate([np.zeros(0, np.int64), *parts]), return_counts=True
        )

    def subtract(self, rows: pa.Table) -> pa.Table:
        if not len(self._hashes):
            return rows
        without_id = rows["id_key"].is_null()
        hashes = _hashes(rows.select(_CONTENT).filter(without_id))
        order = np.argsort(hashes)
        hashes = hashes[order]
        at = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        nth = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
        matched = (self._hashes[at] == hashes) & (nth < self._left[at])
        np.subtract.at(self._left, at[matched], 1)
        new = np.ones(len(rows), bool)
        new[np.flatnonzero(without_id.to_numpy())[order[matched]]] = False
        return rows.filter(new)


def _hashes(rows: pa.Table) -> Ints:
    hashes: Ints = sql.run(_HASHES, given=rows)[0]["hash"].to_numpy()
    return hashes
