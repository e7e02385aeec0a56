"""The archive's files, on a disk or in S3. Each appears whole or not at all, and never changes."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from evenhand.errors import InvalidInput
from evenhand.versions.model import Version
from evenhand_service.pipeline.archive.parquet import FORMAT, Contents, DamagedFile
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.runtime.settings import Settings

_EVENT_FILE = re.compile(r"(\d{20})-(\d{20})\.parquet")
_VERSION_FILE = re.compile(r"(\d+)-(\d+)\.json")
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


class Archive:
    """Every method blocks, and raises OSError when the storage fails."""

    def __init__(self, settings: Settings) -> None:
        self._fs, root = _resolve(settings.archive_location)
        self._root = f"{root.rstrip('/')}/{settings.namespace}"

    def pin(self, partitions: int) -> None:
        """Record the partition count, and refuse another: a unit's records would lie in two partitions."""
        if self.partitions() is None:
            self._write("archive.json", json.dumps({"format": FORMAT, "partitions": partitions}).encode())
        if (pinned := self.partitions()) != partitions:
            raise InvalidInput(
                f"The archive {self._root} has {pinned} partitions, but the store has "
                f"{partitions}. Give --archive the archive that belongs to this store."
            )

    def partitions(self) -> int | None:
        """None until a consumer has used the archive."""
        if not any(info.base_name == "archive.json" for info in self._list("")):
            return None
        manifest = json.loads(self._read("archive.json"))
        require_format(f"The archive {self._root}", manifest["format"], FORMAT)
        return int(manifest["partitions"])

    def latest_version(self) -> Version | None:
        return next(map(self._read_version, self._version_files()), None)

    def history(self) -> Iterator[Version]:
        """The versions that led to the latest, oldest first."""
        return map(self._read_version, self._version_files()[::-1])

    def files(self, partition: int) -> list[EventFile]:
        return [
            EventFile(partition, int(match[1]), int(match[2]), info.size)
            for info in self._list_partition(partition)
            if (match := _EVENT_FILE.fullmatch(info.base_name))
        ]

    def read(self, file: EventFile) -> Contents:
        name = f"events/{file.stem}.parquet"
        try:
            return Contents(f"{self._root}/{name}", self._read(name))
        except FileNotFoundError:
            raise VanishedFile(f"{name} was merged into a larger file") from None

    def write(self, file: EventFile, data: bytes) -> None:
        self._write(f"events/{file.stem}.parquet", data)

    def write_set_aside(self, file: EventFile, lines: list[bytes]) -> None:
        self._write(f"set-aside/{file.stem}.txt", b"\n".join([*lines, b""]))

    def delete(self, file: EventFile) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(f"{self._root}/events/{file.stem}.parquet")

    @contextmanager
    def reading(self, file: EventFile) -> Iterator[Contents]:
        """As `read`, but a file that proves damaged is moved to `set-aside/` for inspection."""
        try:
            yield self.read(file)
        except DamagedFile:
            with suppress(FileNotFoundError):
                self._write(f"set-aside/{file.stem}.damaged", self._read(f"events/{file.stem}.parquet"))
            self.delete(file)
            raise

    def sweep(self, partition: int) -> None:
        """Delete the partial files that killed writers left behind."""
        for info in self._list_partition(partition):
            if info.extension == "partial" and info.mtime_ns / 1e9 < time.time() - ABANDONED_AFTER_S:
                with suppress(FileNotFoundError):
                    self._fs.delete_file(info.path)

    def write_versions(self, history: Iterable[Version]) -> None:
        kept = {info.base_name for info in self._list("config")}
        for version in history:
            # With its time, since a store that was emptied for good counts from 1 again.
            name = f"{version.version:08d}-{version.time_ms}.json"
            if name not in kept:
                self._write(f"config/{name}", version.model_dump_json().encode())

    def _version_files(self) -> list[str]:
        """The latest first. Of two with one number, take the later one that predates the next version."""
        found = (_VERSION_FILE.fullmatch(info.base_name) for info in self._list("config"))
        lineage: list[tuple[int, int, str]] = []
        for each in sorted(((int(m[1]), int(m[2]), m[0]) for m in found if m), reverse=True):
            if not lineage or (each[0] < lineage[-1][0] and each[1] <= lineage[-1][1]):
                lineage.append(each)
        return [name for _, _, name in lineage]

    def _read_version(self, name: str) -> Version:
        return Version.model_validate_json(self._read(f"config/{name}"))

    def _list_partition(self, partition: int) -> list[fs.FileInfo]:
        return self._list(f"events/partition={partition:02d}")

    def _list(self, directory: str) -> list[fs.FileInfo]:
        selector = fs.FileSelector(f"{self._root}/{directory}".rstrip("/"), allow_not_found=True)
        return [info for info in self._fs.get_file_info(selector) if info.is_file]

    def _read(self, name: str) -> bytes:
        with self._fs.open_input_file(f"{self._root}/{name}") as file:
            data: bytes = file.read()
        return data

    def _write(self, name: str, data: bytes) -> None:
        path = f"{self._root}/{name}"
        if isinstance(self._fs, fs.LocalFileSystem):
            write_atomically(Path(path), data)
        else:
            # An object appears only when its upload completes.
            with self._fs.open_output_stream(path) as file:
                file.write(data)


def _resolve(location: str) -> tuple[fs.FileSystem, str]:
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return fs.LocalFileSystem(), str(Path(location).absolute())
    expected = "archive (EVENHAND_ARCHIVE): expected a path or s3://BUCKET/PREFIX"
    if scheme not in ("s3", "file"):
        raise InvalidInput(f"{expected}, got a {scheme!r} URL.")
    try:
        filesystem, root = fs.FileSystem.from_uri(location)
    except pa.ArrowInvalid:
        # Arrow's message quotes the URL, which may hold a key.
        raise InvalidInput(
            f"{expected}, with any of the options region, endpoint_override and scheme."
        ) from None
    return filesystem, root
