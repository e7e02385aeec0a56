"""Brings a partition up to date with the archive: first the compacted files, then the inbox."""

import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.protocol.records import EXPOSURE
from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile, chain
from evenhand_service.pipeline.archive.manifest import Manifest
from evenhand_service.pipeline.archive.parquet import Cursor, DamagedFile
from evenhand_service.pipeline.archive.schema import DATED
from evenhand_service.pipeline.consumer.coverage import files_since
from evenhand_service.pipeline.consumer.feed import Feed
from evenhand_service.pipeline.consumer.manifest_watch import Archived
from evenhand_service.pipeline.consumer.partition import FOLD_RECORDS, Partition
from evenhand_service.pipeline.rollup.encoding import COLUMNS

log = logging.getLogger(__name__)


class Replay:
    """`pace` runs between steps. After a VanishedFile the partition is of no further use."""

    def __init__(self, partition: Partition, archive: Archive, feed: Feed, pace: Callable[[], None]) -> None:
        self._partition, self._archive, self._feed, self._pace = partition, archive, feed, pace

    def run(self, archived: Archived) -> None:
        partition = self._partition
        while True:
            partition.erase(archived)
            if archived.manifest.compacted(partition.number).position > partition.position:
                self.read_compacted(archived.manifest)
            files = chain(self._archive.files(partition.number), partition.position)
            # Compaction commits before it deletes, so this manifest explains any file that the listing lacks.
            archived = Archived.read(self._archive, archived)
            if archived.manifest.compacted(partition.number).position <= partition.position:
                if not files:
                    return
                self._read_inbox(files)

    def read_compacted(self, manifest: Manifest, *, everything: bool = False) -> None:
        """By default, only the events that came through the log after the partition's position."""
        partition = self._partition
        compacted = manifest.compacted(partition.number)
        files = files_since(manifest, partition.number, partition.coverage.horizon_ms)
        counted = {name: partition.redeliveries.highest.get(name, -1) for name in compacted.high_water_marks}
        # The latest come first, since compaction is soonest to replace them.
        for file in sorted(files, key=lambda file: -file.last_ms):
            if not everything and file.position <= partition.position:
                continue
            try:
                if file.damaged:
                    raise DamagedFile(f"The archive file {file.name} is damaged")
                columns = [*COLUMNS, *([] if everything else _ORIGIN)]
                for table in self._archive.read_dated(file, columns, coded=True):
                    new = table if everything else _after(counted, table)
                    for start in range(0, len(new), FOLD_RECORDS):
                        self._pace()
                        partition.rollup.fold(new.slice(start, FOLD_RECORDS))
            except DamagedFile as error:
                log.error("%s. Put it back with `evenhand restore --repair`", error)
                partition.coverage = partition.coverage._replace(unread=(*partition.coverage.unread, file))
        for file in manifest.repeats:
            wanted = file.partition == partition.number and file.last_ms >= partition.coverage.horizon_ms
            if wanted and not file.damaged and (everything or file.position > partition.position):
                with suppress(DamagedFile):
                    for table in self._archive.read_dated(file):
                        partition.rollup.fold(_lost_outcomes(table))
        partition.pass_compacted(compacted)

    def refill(self, after: EventFile, cursor: Cursor) -> None:
        """Ask the feed for the gap before `after`, whose cursor is given. What it no longer has is lost."""
        for _ in self._feed.refill(self._partition, after, cursor):
            self._pace()
        self._partition.flush()
        self._partition.skip_to(after.start, cursor.opened_ms)

    def _read_inbox(self, files: list[EventFile]) -> None:
        for index, file in enumerate(files):
            self._pace()
            # A listing may be out of date by the time that it shows a gap.
            if index and file.start > self._partition.position:
                return
            marks = dict(self._partition.redeliveries.highest)
            try:
                with self._archive.reading(file) as contents:
                    if file.start > self._partition.position:
                        self.refill(file, contents.cursor)
                    self._partition.replay(file, contents)
            except VanishedFile:
                return
            except DamagedFile as error:
                log.error("%s. It has been set aside", error)
                # A refill would drop the records that were counted as redeliveries, and never archive them.
                if self._partition.redeliveries.highest != marks:
                    raise VanishedFile(f"{file.name} was set aside after a part of it was counted") from error
                return


_ORIGIN = ["source", "seq"]


def _lost_outcomes(repeats: pa.Table) -> pa.Table:
    """As records that count for nothing, but that a later copy loses to."""
    outcomes = repeats.filter(pc.field("type") != EXPOSURE)
    known = dict(zip(outcomes.column_names, outcomes.columns, strict=True))
    known["repeat"] = pa.repeat(True, len(outcomes))
    blank = {field.name: pa.nulls(len(outcomes), field.type) for field in DATED}
    return pa.table(blank | known)


def _after(counted: dict[str, int], table: pa.Table) -> pa.Table:
    """The rows above their source's mark. An import's source has no mark, so none of its rows are."""
    sources = table["source"].dictionary_encode().combine_chunks()
    marks = np.array([counted.get(name, 1 << 62) for name in sources.dictionary.to_pylist()], dtype=np.int64)
    return table.filter(table["seq"].to_numpy() > marks[sources.indices.to_numpy()])
