"""Scanning the archive's records without redeliveries. It only reads, so consumers may keep running."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand.protocol.records import unit_hash
from evenhand_service.history.catch_up import catch_up, count_partitions
from evenhand_service.pipeline.archive.files import Archive, VanishedFile, chain
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.runtime.settings import Settings

SHARD_RECORDS = 500_000
_MAX_SHARDS = 500
"""Each shard is an open file while a partition is being split."""


class Scan:
    """With a `wait_s` above zero, it first waits for every event that has been acknowledged."""

    def __init__(self, settings: Settings, wait_s: float, progress: Callable[[float], None]) -> None:
        self._archive, self._progress = Archive(settings), progress
        partitions = count_partitions(settings, self._archive, wait_s)
        if wait_s:
            catch_up(settings, self._archive, partitions, wait_s)
        if (version := self._archive.latest_version()) is None:
            raise InvalidInput("The archive has no config yet, and so no events. Apply one, and send some.")
        self.version, self._count = version, partitions
        self.gaps: dict[tuple[int, int], int] = {}
        """How many records are missing, by the partition and position that they would have had."""

    def partitions(self, since_ms: int = 0) -> Iterator[Iterator[pa.Table]]:
        """Each partition's records. Files with nothing from `since_ms` on are skipped."""
        for partition in range(self._count):
            yield self._records(partition, since_ms)
            self._progress((partition + 1) / self._count)

    def shards(self) -> Iterator[pa.Table]:
        """Tables of about SHARD_RECORDS, each with all the records of its units."""
        for partition, tables in enumerate(self.partitions()):
            records = sum(file.end - file.start for file in chain(self._archive.files(partition)))
            if records > SHARD_RECORDS:
                yield from self._split(tables, min(_MAX_SHARDS, math.ceil(records / SHARD_RECORDS)))
            elif whole := list(tables):
                yield pa.concat_tables(whole)

    def latest_ms(self) -> int:
        """The time of the latest record, or 0."""
        lasts = (chain(self._archive.files(partition))[-1:] for partition in range(self._count))
        try:
            return max(
                (self._archive.read(file).cursor.latest_ms for last in lasts for file in last), default=0
            )
        except VanishedFile:
            return self.latest_ms()
        except DamagedFile as error:
            raise _damaged(error) from None

    def _records(self, partition: int, since_ms: int) -> Iterator[pa.Table]:
        high_water, position = HighWaterMarks(), 0
        end = max((file.end for file in self._archive.files(partition)), default=0)
        while position < end and (files := chain(self._archive.files(partition), position)):
            for index, file in enumerate(files):
                # A listing made during a compaction can miss both the merged file and its parts.
                if file.start > position and (index or file != self._next_file(partition, position)):
                    break
                try:
                    contents = self._archive.read(file)
                    if contents.cursor.latest_ms >= since_ms:
                        yield from filter(len, map(high_water.admit, contents.tables()))
                except VanishedFile:
                    break
                except DamagedFile as error:
                    raise _damaged(error) from None
                if file.start > position:
                    self.gaps[partition, position] = file.start - position
                position = file.end

    def _next_file(self, partition: int, position: int) -> object:
        return next(iter(chain(self._archive.files(partition), position)), None)

    def _split(self, tables: Iterable[pa.Table], count: int) -> Iterator[pa.Table]:
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with tempfile.TemporaryDirectory(prefix="evenhand-") as scratch:
            paths = [str(Path(scratch, str(shard))) for shard in range(count)]
            with ExitStack() as stack:
                writers = [stack.enter_context(pa.ipc.new_stream(p, SCHEMA, options=options)) for p in paths]
                for table in tables:
                    units = table["unit"].combine_chunks().dictionary_encode()
                    hashes = np.fromiter(map(unit_hash, units.dictionary.to_pylist()), np.int64)
                    shards = (hashes // self._count % count)[units.indices.to_numpy()]
                    for shard in np.unique(shards).tolist():
                        writers[shard].write_table(table.take(np.flatnonzero(shards == shard)))
            for path in paths:
                with pa.ipc.open_stream(path) as reader:
                    table = reader.read_all()
                if len(table):
                    yield table


def _damaged(error: DamagedFile) -> InvalidInput:
    return InvalidInput(f"{error}. Restore it, or restart the consumer, which sets it aside.")
