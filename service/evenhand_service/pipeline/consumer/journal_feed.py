"""Embedded mode's feed: the node's journal, read in place and split by each record's hash."""

from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from pathlib import Path

import numpy as np

from evenhand_service.pipeline.archive.files import EventFile
from evenhand_service.pipeline.archive.parquet import Cursor
from evenhand_service.pipeline.consumer.parsing import parse_text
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
                partition.begin_again(None)
        return bool(behind)

    def wants_flush(self) -> bool:
        readers = self._readers.values()
        return any(reader.finished for reader in readers) or (
            sum(reader.spent_bytes for reader in readers) >= self._release_bytes
        )

    def checkpoint(self, partitions: Mapping[int, Partition]) -> Callable[[], None]:
        spent = [segment for reader in self._readers.values() for segment in reader.take_spent()]
        finished = [
            self._readers.pop(path) for path, reader in list(self._readers.items()) if reader.finished
        ]
        self._finished.update(reader.directory for reader in finished)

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
        homes = (np.frombuffer(b"".join(hashes), "<u4") % self._count).astype(np.uint16)
        text = b"\n".join(texts)
        table, good = parse_text(text, len(homes))
        refused = [] if good.all() else list(compress(text.split(b"\n"), ~good))
        for line in refused:
            self._loss_log.count_lost_line(line)
        homes = homes[good]
        order = np.argsort(homes, kind="stable")
        for number, rows in enumerate(
            np.split(order, np.bincount(homes, minlength=self._count).cumsum()[:-1])
        ):
            set_aside = refused if number == 0 else []
            if len(rows) or set_aside:
                partitions[number].note(base=None, anchor=None)
                partitions[number].take(table.take(rows), set_aside)
