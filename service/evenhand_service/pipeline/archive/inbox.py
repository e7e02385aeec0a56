"""The inbox: the event files that consumers write, each for a range of one partition's positions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pydantic import ValidationError

from evenhand_service.pipeline.archive.manifest import Gap
from evenhand_service.pipeline.archive.parquet import Contents, DamagedFile
from evenhand_service.pipeline.archive.storage import Entry, Storage
from evenhand_service.state.loss_log import Missing

_EVENT_FILE = re.compile(r"\w+/partition=(\d+)/(\d{20})-(\d{20})\.parquet")


class VanishedFile(Exception):
    """The file has left the archive since it was listed."""


class EventFile(NamedTuple):
    """The new records among one partition's positions `[start, end)`."""

    partition: int
    start: int
    end: int
    size_bytes: int = 0
    written_ms: int = 0
    legacy: bool = False
    """It lies in `events/`, as in an archive of format 1 or 2."""

    @property
    def name(self) -> str:
        return f"{'events' if self.legacy else 'inbox'}/{self.stem}.parquet"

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
        folders = (f"{top}/partition={partition:02d}" for top in ("events", "inbox"))
        return [file for folder in folders for file in _event_files(self.storage.list(folder))]

    def all_files(self) -> dict[int, list[EventFile]]:
        """By partition, for those that have any."""
        found = defaultdict(list)
        legacy = [f"events/{name}" for name in self.storage.directories("events") if "partition=" in name]
        for folder in (*legacy, "inbox"):
            for file in _event_files(self.storage.list(folder, recursive=True)):
                found[file.partition].append(file)
        return dict(found)

    def read(self, file: EventFile) -> Contents:
        try:
            return Contents(self.storage.uri(file.name), self.storage.read(file.name))
        except FileNotFoundError:
            raise VanishedFile(f"{file.name} has been compacted") from None

    def write(self, file: EventFile, data: bytes) -> None:
        self.storage.write(file.name, data)

    def write_set_aside(self, file: EventFile, lines: list[bytes]) -> None:
        self.storage.write(f"set-aside/{file.stem}.txt", b"\n".join([*lines, b""]))

    def write_gap(self, file: EventFile, missing: Missing) -> None:
        """Declare the file's range lost, which lets compaction pass it."""
        gap = Gap(**missing.model_dump(exclude={"start", "end"}), start=file.start, end=file.end)
        self.storage.write(f"gaps/{file.stem}.json", gap.model_dump_json().encode())

    def declared_gaps(self, partition: int) -> list[Gap]:
        """In order. Once compaction has passed a gap, it is in the manifest instead."""
        gaps = []
        for entry in sorted(self.storage.list(f"gaps/partition={partition:02d}")):
            # One that cannot be read is declared again when the partition is repaired.
            with suppress(FileNotFoundError, ValidationError):
                if entry.name.endswith(".json"):
                    gaps.append(Gap.model_validate_json(self.storage.read(entry.name)))
        return gaps

    def delete_gap(self, partition: int, gap: Gap) -> None:
        self.storage.delete(f"gaps/{EventFile(partition, gap.start, gap.end).stem}.json")

    def delete(self, file: EventFile) -> None:
        self.storage.delete(file.name)

    @contextmanager
    def reading(self, file: EventFile) -> Iterator[Contents]:
        """As `read`, but a file that proves damaged is moved to `set-aside/` for inspection."""
        try:
            yield self.read(file)
        except DamagedFile:
            with suppress(FileNotFoundError):
                data = self.storage.read(file.name)
                self.storage.write(f"set-aside/{file.stem}.damaged", data)
            self.delete(file)
            raise


def _event_files(entries: Iterable[Entry]) -> list[EventFile]:
    return [
        EventFile(
            *(int(match[1]), int(match[2]), int(match[3])),
            size_bytes=entry.size_bytes,
            written_ms=entry.mtime_ns // 1_000_000,
            legacy=entry.name.startswith("events/"),
        )
        for entry in entries
        if (match := _EVENT_FILE.fullmatch(entry.name))
    ]
