"""Embedded mode's feed: the node's journal, read in place and split by each record's hash."""

from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from pathlib import Path

import numpy as np

from evenhand_service.pipeline.archive.files import EventFile
from evenhand_service.pipeline.archive.parquet import Cursor
from evenhand_service.pipeline.consumer.parsing import parse_lines
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.pipeline.journal.frames import Frame
from evenhand_service.pipeline.journal.reader import SourceReader
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.disk import claimable
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.loss_log import LossLog

ROUND_BYTES = 32 << 20
RELEASE_BYTES = 128 << 20


class JournalFeed:
    """The caller holds the lock that makes it the journal's only reader."""

    def __init__(self, settings: Settings, partitions: int, loss_log: LossLog) -> None:
        self._root = settings.journal_root
        self._count = partitions
        self._loss_log = loss_log
        self._release_bytes = max(1, min(RELEASE_BYTES, settings.journal_quota_bytes // 4))
        self._readers: dict[Path, SourceReader] = {}
        self._finished: set[Path] = set()

    def owned(self) -> frozenset[int]:
        return frozenset(range(self._count))

    def refill(self, partition: Partition, after: EventFile, cursor: Cursor) -> Iterator[None]:
        return iter(())

    def deliver(self, partitions: Mapping[int, Partition]) -> bool:
        if len(partitions) < self._count:
            return False
        started_ms = now_ms()
        sources = set(claimable(self._root))
        self._finished &= sources
        for path in sources - self._finished - self._readers.keys():
            self._readers[path] = SourceReader(path, self._loss_log)
        unfinished = [reader for reader in self._readers.values() if not reader.finished]
        frames = []
        for reader in unfinished:
            reader.adopt()
            frames += reader.read(ROUND_BYTES // len(unfinished))
        if frames:
            self._split(frames, partitions)
        behind = [reader for reader in unfinished if not reader.at_end]
        lag = sum(max(1, reader.unread_records()) for reader in behind)
        for partition in partitions.values():
            partition.measure(-(-lag // self._count), started_ms)
            # The whole journal is read, so what was published beyond it can never come back.
            if not behind and partition.position < partition.fence:
                partition.switch_log(None)
        return bool(behind)

    def wants_flush(self) -> bool:
        readers = self._readers.values()
        return any(reader.finished for reader in readers) or (
            sum(reader.spent_bytes for reader in readers) >= self._release_bytes
        )

    def prepare_release(self, partitions: Mapping[int, Partition]) -> Callable[[], None]:
        spent = [segment for reader in self._readers.values() for segment in reader.take_spent()]
        paths = [path for path, reader in self._readers.items() if reader.finished]
        finished = [self._readers.pop(path) for path in paths]
        self._finished.update(paths)

        def release() -> None:
            for segment in spent:
                segment.unlink(missing_ok=True)
            for reader in finished:
                reader.remove()

        return release

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _split(self, frames: list[Frame], partitions: Mapping[int, Partition]) -> None:
        _, _, hashes, texts = zip(*frames, strict=True)
        lines = b"\n".join(texts).split(b"\n")
        table, good = parse_lines(lines)
        # Otherwise each `take` would join the chunks again.
        table = table.combine_chunks()
        invalid = [] if good.all() else list(compress(lines, ~good))
        for line in invalid:
            self._loss_log.count_lost_line(line)
        numbers = np.frombuffer(b"".join(hashes), "<u4")[good] % self._count
        for number, partition in partitions.items():
            rows, set_aside = np.flatnonzero(numbers == number), invalid if number == 0 else []
            if len(rows) or set_aside:
                partition.update_cursor(base=None, anchor=None)
                partition.ingest(table.take(rows), set_aside)
