"""Embedded mode's feed: the node's journal, read in place and split by each record's hash."""

from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from pathlib import Path

import numpy as np

from evenhand_service.archive.files import EventFile
from evenhand_service.archive.parquet import Cursor
from evenhand_service.clock import now_ms
from evenhand_service.consumer.parsing import parse_text
from evenhand_service.consumer.partition import Partition
from evenhand_service.disk import claimable
from evenhand_service.journal.frames import Frame
from evenhand_service.journal.ledger import Ledger
from evenhand_service.journal.paths import journal_root
from evenhand_service.journal.reader import SourceReader
from evenhand_service.settings import Settings

ROUND_BYTES = 32 << 20
RELEASE_BYTES = 128 << 20


class JournalFeed:
    """The caller holds the lock that makes it the journal's only reader."""

    def __init__(self, settings: Settings, partitions: int, ledger: Ledger) -> None:
        self._root = journal_root(settings)
        self._count = partitions
        self._ledger = ledger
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
            self._readers[path] = SourceReader(path, self._ledger)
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
            self._ledger.count_lost_line(line)
        homes = homes[good]
        order = np.argsort(homes, kind="stable")
        for number, rows in enumerate(
            np.split(order, np.bincount(homes, minlength=self._count).cumsum()[:-1])
        ):
            set_aside = refused if number == 0 else []
            if len(rows) or set_aside:
                partitions[number].note(base=None, anchor=None)
                partitions[number].take(table.take(rows), set_aside)
