"""`evenhand export`: building the requested tables from shards of the archive."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.versions.model import Phase, Version
from evenhand_service.history.export_rows import choice_rows, event_rows, unit_rows
from evenhand_service.history.shard import Shard, View
from evenhand_service.pipeline.archive.schema import SCHEMA


@dataclass(frozen=True)
class Request:
    shape: Literal["events", "units", "choices"] = "events"
    phase: Phase | None = None
    """Required for an export of units."""
    triggered: bool = False
    since_ms: int = 0
    reward: str = "click"
    unit_type: str = DEFAULT_UNIT_TYPE
    """Selects the choices if there is no phase, since an event is logged once for each of its units."""


def tables(shards: Iterable[pa.Table], version: Version, request: Request, now_ms: int) -> Iterator[pa.Table]:
    """Yields at least one table, so that an export with no rows still has its columns."""
    yield _rows(SCHEMA.empty_table(), version, request, now_ms)
    for records in shards:
        yield _rows(records, version, request, now_ms)


def _rows(records: pa.Table, version: Version, request: Request, now_ms: int) -> pa.Table:
    shard = Shard(records, version)
    view = View(shard, request.phase, request.triggered, now_ms) if request.phase else None
    rows = unit_rows(shard, view) if view and request.shape == "units" else event_rows(shard, view)
    if request.shape == "choices":
        rows = choice_rows(
            rows, request.phase.unit_type if request.phase else request.unit_type, request.reward
        )
    # Filter by time last, because deduplication and attribution need the earlier events.
    return rows.filter(pc.greater_equal(rows["time"].cast(pa.int64()), request.since_ms))
