"""Compaction: merging small event files into larger ones.

A file is deleted only when a larger one that holds its whole range exists, so a compaction can be killed at
any point, or race with another, and leave at worst files that overlap.
"""

import logging
from collections.abc import Iterator

import pyarrow as pa

from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile, chain
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks

log = logging.getLogger(__name__)

MIN_FILES = 8
MAX_BYTES = 128 << 20


def choose(files: list[EventFile]) -> list[EventFile]:
    """The first run of consecutive files that is worth merging, or none.

    A run never crosses a gap, which must stay visible. Its first file is at most half of it, so a record is
    rewritten only a logarithmic number of times.
    """
    for first, head in enumerate(files):
        run, total = [head], head.size_bytes
        for file in files[first + 1 :]:
            if file.start > run[-1].end or total + file.size_bytes > MAX_BYTES:
                break
            run.append(file)
            total += file.size_bytes
        if len(run) >= MIN_FILES and 2 * head.size_bytes <= total:
            return run
    return []


def compact(archive: Archive, partition: int) -> None:
    archive.sweep(partition)
    while True:
        files = archive.files(partition)
        needed = chain(files)
        run = choose(needed)
        if not run:
            break
        _merge(archive, run)
    for file in set(files) - set(needed):
        archive.delete(file)


def _merge(archive: Archive, run: list[EventFile]) -> None:
    def tables() -> Iterator[pa.Table]:
        high_water_marks = HighWaterMarks()
        for file in run:
            with archive.reading(file) as contents:
                yield from map(high_water_marks.admit, contents.tables())

    def cursor_of(file: EventFile) -> parquet.Cursor:
        with archive.reading(file) as contents:
            return contents.cursor

    cursor = cursor_of(run[-1]).model_copy(update={"opened_ms": cursor_of(run[0]).opened_ms})
    merged = EventFile(run[0].partition, run[0].start, run[-1].end)
    archive.write(merged, parquet.encode(tables(), cursor))
    log.debug("Merged %d archive files into %s", len(run), merged.stem)
