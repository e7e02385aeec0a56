"""From a request for an export to its tables."""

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
    """Units need one."""
    triggered: bool = False
    since_ms: int = 0
    reward: str = "click"
    unit_type: str = DEFAULT_UNIT_TYPE
    """Of choices, where no phase decides it: an event is logged once for each of its units."""


def tables(shards: Iterable[pa.Table], version: Version, asked: Request, now_ms: int) -> Iterator[pa.Table]:
    """At least one, so that an export with no rows still has its columns."""
    yield _rows(SCHEMA.empty_table(), version, asked, now_ms)
    for records in shards:
        yield _rows(records, version, asked, now_ms)


def _rows(records: pa.Table, version: Version, asked: Request, now_ms: int) -> pa.Table:
    shard = Shard(records, version)
    view = View(shard, asked.phase, asked.triggered, now_ms) if asked.phase else None
    rows = unit_rows(shard, view) if view and asked.shape == "units" else event_rows(shard, view)
    if asked.shape == "choices":
        rows = choice_rows(rows, asked.phase.unit_type if asked.phase else asked.unit_type, asked.reward)
    # Last of all: an earlier event may be the one that a later repeats, or the exposure that it counts for.
    return rows.filter(pc.greater_equal(rows["time"].cast(pa.int64()), asked.since_ms))
