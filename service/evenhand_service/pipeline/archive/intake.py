"""Compacts one partition's inbox files into a draft."""

from collections.abc import Iterator

import pyarrow as pa

from evenhand_service.pipeline.archive import backlog
from evenhand_service.pipeline.archive.dated import times_ms
from evenhand_service.pipeline.archive.draft import Draft, chunks
from evenhand_service.pipeline.archive.inbox import EventFile
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.manifest import Compacted, Gap
from evenhand_service.pipeline.archive.parquet import DamagedFile, as_coded
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks
from evenhand_service.pipeline.archive.repeats import as_dated
from evenhand_service.pipeline.archive.tombstones import Tombstones


class SetAside(Exception):
    """An inbox file proved damaged. The draft may hold a part of it, and must be given up."""

    def __init__(self, file: EventFile, error: DamagedFile) -> None:
        super().__init__(f"{error}. It has been set aside")
        self.file = file


class Intake:
    def __init__(self, draft: Draft, partition: int, tombstones: Tombstones) -> None:
        self._draft, self._partition, self._tombstones = draft, partition, tombstones
        compacted = draft.base.compacted(partition)
        self._position, self._cursor, self._gaps = compacted.position, compacted.cursor, compacted.gaps
        self._marks = HighWaterMarks(compacted.high_water_marks)

    def take(self, file_gaps: list[tuple[EventFile, list[Gap]]], put_back: list[EventFile]) -> None:
        """Takes the next files, each with the gaps before it, and then those that fill earlier gaps."""
        for chunk in chunks(self._in_order(file_gaps)):
            self._add(self._marks.admit(chunk))
        for file in put_back:
            self._recover(file)
        self._draft.partitions[self._partition] = Compacted(
            position=self._position,
            cursor=self._cursor,
            high_water_marks=self._marks.highest,
            gaps=self._gaps,
        )

    def _in_order(self, file_gaps: list[tuple[EventFile, list[Gap]]]) -> Iterator[pa.Table]:
        for file, gaps in file_gaps:
            self._position, self._gaps = file.end, (*self._gaps, *gaps)
            yield from self._read(file)

    def _recover(self, file: EventFile) -> None:
        own_marks = HighWaterMarks()
        for chunk in map(own_marks.admit, chunks(self._read(file))):
            if len(chunk):
                times = times_ms(chunk)
                stored = self._draft.events(self._partition, int(times.min()), int(times.max()))
                self._marks.admit(chunk)
                self._add(backlog.not_among(chunk, self._draft.read(stored, ["source", "seq"])))
        self._gaps = backlog.without(self._gaps, file)

    def _read(self, file: EventFile) -> Iterator[pa.Table]:
        try:
            with self._draft.archive.reading(file) as contents:
                if file.end >= self._position:
                    self._cursor = contents.cursor
                yield from map(as_coded, contents.tables(coded=True))
        except DamagedFile as error:
            raise SetAside(file, error) from error

    def _add(self, records: pa.Table) -> None:
        rows = backlog.allowed(with_keys(records), self._tombstones, self._draft.base.trimmed_before_ms)
        self._draft.add(self._partition, as_dated(rows), self._position)
