"""When the inbox is compacted, and which compacted files are merged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.measures import REPEAT_MS
from evenhand_service.pipeline.archive.horizon import SETTLING_MS
from evenhand_service.pipeline.archive.inbox import EventFile
from evenhand_service.pipeline.archive.manifest import DatedFile

DUE_RECORDS = 50_000
DUE_FILES = 32
DUE_AFTER_MS = 120_000
IDS_PER_RECORD = 32
"""A compaction reads the ids of two weeks. Where those are many, it waits for more records to share that."""
SMALL_RECORDS = 8_192
"""A file this small costs more to open than to rewrite."""
SMALL_FAN_IN, FAN_IN, MAX_FAN_IN = 4, 16, 64
DATE_OVER_MS = DAY_MS + 3_600_000


def is_overdue(waiting: Iterable[EventFile], now_ms: int) -> bool:
    return any(file.legacy or now_ms - file.written_ms >= DUE_AFTER_MS for file in waiting)


def is_full(waiting: list[EventFile], stored: Iterable[DatedFile], latest_ms: int) -> bool:
    if len(waiting) >= DUE_FILES:
        return True
    records = sum(file.end - file.start for file in waiting)
    return records >= DUE_RECORDS and records * IDS_PER_RECORD >= sum(
        file.records for file in stored if file.has_ids and file.last_ms >= latest_ms - REPEAT_MS
    )


def merges(files: Iterable[DatedFile], now_ms: int, *, backlog: bool) -> Iterator[list[DatedFile]]:
    """The merges that are due, at most one for each date and partition.

    Files of like size are merged, so a record is rewritten a logarithmic number of times. A date that is over
    becomes one file, unless a `backlog` in the inbox may add to it. A few late events wait until it settles.
    """
    dates = defaultdict(list)
    for file in files:
        if not file.damaged:
            dates[file.directory, file.partition].append(file)
    for group in dates.values():
        if len(group) > 1:
            group.sort(key=lambda file: file.records)
            chosen = group if not backlog and _is_over(group, now_ms) else _full_tiers(group)
            if chosen:
                yield chosen[:MAX_FAN_IN]


def _is_over(group: list[DatedFile], now_ms: int) -> bool:
    age_ms = now_ms - group[0].first_ms // DAY_MS * DAY_MS
    largest, others = group[-1].records, sum(file.records for file in group[:-1])
    cheap = largest < SMALL_RECORDS or 4 * others >= largest
    return age_ms >= DATE_OVER_MS and (cheap or age_ms >= DAY_MS + SETTLING_MS)


def _full_tiers(group: list[DatedFile]) -> list[DatedFile]:
    """The highest tier that is full, with the tiers below it."""
    tiers = [max(0, 1 + math.floor(math.log(file.records / SMALL_RECORDS, FAN_IN))) for file in group]
    full = [tier for tier in set(tiers) if tiers.count(tier) >= (FAN_IN if tier else SMALL_FAN_IN)]
    return [file for file, tier in zip(group, tiers, strict=True) if tier <= max(full, default=-1)]
