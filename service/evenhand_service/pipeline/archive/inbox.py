"""The inbox: the event files that consumers write, each for a range of one partition's positions."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from evenhand_service.pipeline.archive.parquet import Contents, DamagedFile
from evenhand_service.pipeline.archive.storage import Storage

_EVENT_FILE = re.compile(r"(\d{20})-(\d{20})\.parquet")
ABANDONED_AFTER_S = 3600


class VanishedFile(Exception):
    """A compaction has replaced the file since it was listed."""


class EventFile(NamedTuple):
    """The new records among one partition's positions `[start, end)`."""

    partition: int
    start: int
    end: int
    size_bytes: int = 0

    @property
    def stem(self) -> str:
        return f"partition={self.partition:02d}/{self.start:020d}-{self.end:020d}"


def chain(files: Iterable[EventFile], position: int = 0) -> list[EventFile]:
    """The files to read from `position` on, in order. Those that lie within another are left out."""
    needed = []
    for file in sorted(files, key=lambda file: (file.start, -file.end)):
        if file.end > position:
            needed.append(file)
            position = file.end
    return needed


class Inbox:
    """The part of `Archive` that keeps what has not been compacted."""

    storage: Storage

    def files(self, partition: int) -> list[EventFile]:
        return [
            EventFile(partition, int(match[1]), int(match[2]), entry.size_bytes)
            for entry in self.storage.list(f"events/partition={partition:02d}")
            if (match := _EVENT_FILE.fullmatch(entry.base_name))
        ]

    def read(self, file: EventFile) -> Contents:
        name = f"events/{file.stem}.parquet"
        try:
            return Contents(self.storage.uri(name), self.storage.read(name))
        except FileNotFoundError:
            raise VanishedFile(f"{name} was merged into a larger file") from None

    def write(self, file: EventFile, data: bytes) -> None:
        self.storage.write(f"events/{file.stem}.parquet", data)

    def write_set_aside(self, file: EventFile, lines: list[bytes]) -> None:
        self.storage.write(f"set-aside/{file.stem}.txt", b"\n".join([*lines, b""]))

    def delete(self, file: EventFile) -> None:
        self.storage.delete(f"events/{file.stem}.parquet")

    @contextmanager
    def reading(self, file: EventFile) -> Iterator[Contents]:
        """As `read`, but a file that proves damaged is moved to `set-aside/` for inspection."""
        try:
            yield self.read(file)
        except DamagedFile:
            with suppress(FileNotFoundError):
                data = self.storage.read(f"events/{file.stem}.parquet")
                self.storage.write(f"set-aside/{file.stem}.damaged", data)
            self.delete(file)
            raise

    def sweep(self, partition: int) -> None:
        """Delete the partial files that killed writers left behind."""
        for entry in self.storage.list(f"events/partition={partition:02d}"):
            if entry.name.endswith(".partial") and entry.mtime_ns / 1e9 < time.time() - ABANDONED_AFTER_S:
                self.storage.delete(entry.name)
