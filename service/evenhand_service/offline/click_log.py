"""Reducing a click log to counts, in memory that grows with its distinct rows alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.arrays import Ints, run_starts
from evenhand_analysis.offline.click_counts import ClickCounts, numbered, one_of_each
from evenhand_service.offline import Progress
from evenhand_service.offline.click_events import MAX_POSITION
from evenhand_service.tables.ids import normal_form
from evenhand_service.tables.reader import Batch, Table

SCHEMA = pa.schema(
    dict.fromkeys(("query", "item", "test", "ranker"), pa.string())
    | dict.fromkeys(("day", "position", "impressions", "clicks"), pa.int64())
)
"""Rankers are compared only within one `test` and `day`."""
COLUMNS = {
    "query": ("query", "query_id", "qid", "topic"),
    "item": ("item", "item_id", "document", "doc_id"),
    "position": ("position", "rank"),
    "clicked": ("clicked", "click", "clicks"),
    "ranker": ("ranker", "arm"),
    "time": ("time", "timestamp", "date"),
    "impressions": ("impressions",),
}
"""The names that a table's columns are looked for under. The first four are required."""

_NAMES, _KEYS, _SUMS = SCHEMA.names[:4], SCHEMA.names[:-2], SCHEMA.names[-2:]
_NUMBERED = pa.schema(dict.fromkeys(_KEYS, pa.int32()) | dict.fromkeys(_SUMS, pa.int64()))
_PENDING_ROWS = 1 << 20
_MAX_IMPRESSIONS = 10**12


@dataclass(frozen=True)
class ClickLog:
    counts: ClickCounts
    queries: pa.Array
    items: pa.Array
    """The names of each pair, sorted."""

    @classmethod
    def of(cls, parts: Iterable[pa.Table]) -> "ClickLog":
        """From tables of `SCHEMA`. The order of their rows changes nothing."""
        totals, pending, rows = _Totals(), [SCHEMA.empty_table()], 0
        for part in parts:
            if rows >= max(_PENDING_ROWS, len(totals.table)):
                totals.add(pa.concat_tables(pending))
                pending, rows = [], 0
            pending.append(part)
            rows += len(part)
        totals.add(pa.concat_tables(pending))
        summed = totals.table.filter(pc.greater(totals.table["impressions"], 0))
        query, item, test, ranker = (
            pc.rank(totals.names[name]).to_numpy().astype(np.int32)[summed[name].to_numpy()] - 1
            for name in _NAMES
        )
        day, position, impressions, clicks = (summed[name].to_numpy() for name in SCHEMA.names[4:])
        pair, block = numbered(query, item), numbered(test, day - day.min(initial=0))
        counts = ClickCounts(query, pair, block, ranker, position, impressions * 1.0, clicks * 1.0)
        first = one_of_each(pair)
        return cls(counts, *(totals.names[name].take(summed[name].to_numpy()[first]) for name in _NAMES[:2]))

    def by_query(self, pairs: Ints, grades: list[float]) -> dict[str, dict[str, float]]:
        """For pairs in ascending order."""
        queries, items = self.queries.take(pairs), self.items.take(pairs).to_pylist()
        starts = run_starts(queries.dictionary_encode().indices.to_numpy())
        spans = zip(queries.take(starts).to_pylist(), starts, [*starts[1:], len(pairs)], strict=True)
        return {query: dict(zip(items[a:b], grades[a:b], strict=True)) for query, a, b in spans}


class _Totals:
    """Sums by key. Names are numbered first, since grouping by their text takes twice the time and memory."""

    def __init__(self) -> None:
        self.names = {name: pa.array([], pa.string()) for name in _NAMES}
        self.table = _NUMBERED.empty_table()

    def add(self, part: pa.Table) -> None:
        columns = []
        for name, known in self.names.items():
            encoded = pa.chunked_array([known, *part[name].chunks]).dictionary_encode().combine_chunks()
            self.names[name] = encoded.dictionary
            columns.append(encoded.indices[len(known) :])
        part = pa.table([*columns, *part.columns[len(_NAMES) :]], schema=_NUMBERED)
        grouped = pa.concat_tables([self.table, part]).group_by(_KEYS, use_threads=False)
        summed = grouped.aggregate([(name, "sum") for name in _SUMS])
        self.table = summed.select([*_KEYS, *(f"{name}_sum" for name in _SUMS)]).rename_columns(SCHEMA.names)


def table_rows(table: Table, columns: dict[str, str], progress: Progress) -> Iterator[pa.Table]:
    """`columns` has the table's name for each key of `COLUMNS` that it is to be read for."""

    def named(*roles: str) -> list[str]:
        return [columns[role] for role in roles if role in columns]

    rows = 0
    for batch in table.batches(
        names=named("query", "item", "ranker"),
        numbers=named("position", "clicked", "impressions"),
        times=named("time"),
        may_be_empty=set(named("ranker")) - set(named("query", "item")),
    ):
        advice = f"Give the item's place in the list, as a whole number up to {MAX_POSITION:,}."
        position = _whole(batch, columns["position"], MAX_POSITION, advice)
        if "impressions" in columns:
            shown = _whole(batch, columns["impressions"], _MAX_IMPRESSIONS, "Give how often it was shown.")
            advice = "Give how many of the row's impressions were clicked."
        else:
            shown = np.ones(batch.rows, dtype=np.int64)
            advice = "Give 1 or 0. If a row is several impressions, name their count with --impressions."
        ranker = batch.ids[columns["ranker"]] if "ranker" in columns else pa.nulls(batch.rows, pa.string())
        yield pa.table(
            [
                batch.ids[columns["query"]],
                batch.ids[columns["item"]],
                pc.if_else(ranker.is_valid(), "test", ""),
                ranker.fill_null(""),
                batch.times[columns["time"]] // DAY_MS if "time" in columns else np.zeros_like(shown),
                position,
                shown,
                _whole(batch, columns["clicked"], shown, advice),
            ],
            schema=SCHEMA,
        )
        rows += batch.rows
        progress(f"Reading the log: {rows:,} rows", None)


def _whole(batch: Batch, column: str, most: int | Ints, advice: str) -> Ints:
    values = batch.numbers[column]
    batch.reject((values < 0) | (values > most) | (values != np.floor(values)), column, advice)
    return values.astype(np.int64)


def archive_rows(batch: pa.RecordBatch, pool_days: bool) -> pa.Table:
    """A ranker is a request's combination of arms, and its test the phases that they belong to."""
    arms = batch["arms"].cast(pa.string()).fill_null("")
    query, item = (normal_form(batch[name]) for name in ("query", "item"))
    test = pc.replace_substring_regex(arms, r":[^: ]*( |$)", r"\1")
    day = np.zeros(len(batch), dtype=np.int64) if pool_days else batch["day"]
    return pa.table([query, item, test, arms, day, *batch.select(SCHEMA.names[5:]).columns], schema=SCHEMA)
