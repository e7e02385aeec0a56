"""The order of a compacted file's rows: by type, unit key and time."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive.dated import times_ms


def by_date(rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Each date's rows in order, with the date as days since the epoch."""
    if len(rows):
        rows = rows.take(_order(rows))
        yield from date_runs(rows)


def date_runs(rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Slices rows that are grouped by date."""
    days = times_ms(rows) // DAY_MS
    for start, end in pairwise([*np.flatnonzero(np.diff(days, prepend=-1)).tolist(), len(rows)]):
        yield int(days[start]), rows[start:end]


def merge(sources: Iterable[Iterator[pa.Table]], batch_records: int) -> Iterator[pa.Table]:
    """Merges sorted streams of one date, holding about two batches of each, however large a unit is."""
    held: dict[Iterator[pa.Table], list[pa.Table]] = {source: [] for source in sources}
    while held:
        unfinished = [source for source, tables in held.items() if _fill(tables, source, batch_records)]
        bound = min((_key(held[source][-1], -1) for source in unfinished), default=None)
        ready = []
        for source, tables in list(held.items()):
            if tables:
                rows = pa.concat_tables(tables)
                end = bisect_right(range(len(rows)), bound, key=partial(_key, rows)) if bound else len(rows)
                ready.append(rows[:end])
                tables[:] = [rows[end:]] if end < len(rows) else []
            if not tables and source not in unfinished:
                del held[source]
        if ready:
            rows = pa.concat_tables(ready)
            yield rows.take(_order(rows))


def _fill(tables: list[pa.Table], source: Iterator[pa.Table], records: int) -> bool:
    """False once the source has ended."""
    while sum(map(len, tables)) < records:
        if (table := next(source, None)) is None:
            return False
        tables += [table] if len(table) else []
    return True


def _key(rows: pa.Table, row: int) -> tuple[str, int, int]:
    return rows["type"][row].as_py(), rows["unit_key"][row].as_py(), rows["time"][row].value


def _order(rows: pa.Table) -> Ints:
    """By date first."""
    types = rows["type"].combine_chunks().dictionary_encode()
    ranks = pc.rank(types.dictionary).to_numpy().astype(np.int64)[types.indices.to_numpy()]
    times, keys = times_ms(rows), rows["unit_key"].to_numpy()
    # Three sorts by one integer each are much faster than one sort by four keys.
    order = np.argsort(keys)
    ordered = keys[order]
    units = np.cumsum(np.append(False, ordered[1:] != ordered[:-1]))
    order = order[np.argsort(units * DAY_MS + times[order] % DAY_MS)]
    groups = (times // DAY_MS * (len(types.dictionary) + 1) + ranks)[order]
    groups -= groups.min()
    result: Ints = order[np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")]
    return result
