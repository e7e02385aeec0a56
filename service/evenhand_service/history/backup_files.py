"""A backup's files, on a disk or in S3.

    DIR/evenhand-backup/index.json         what the backup holds. It is written last, and has a second copy
    DIR/evenhand-backup/files/SHA256.EXT   each file's content, under its checksum

No file changes once it is written, so a later backup can be killed at any point without harm to the earlier.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Self, TypeVar

import orjson
from pydantic import BaseModel, field_validator

from evenhand.errors import InvalidInput
from evenhand_service.history.location import without_credentials
from evenhand_service.pipeline.archive import manifest
from evenhand_service.pipeline.archive.manifest import DatedFile, Erasure, Manifest
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.sealed import read_sealed, write_sealed
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.results.lasting_notes import LastingNotes
from evenhand_service.runtime.format_versions import require_format

T = TypeVar("T")
R = TypeVar("R")
FORMAT = 1
FOLDER = "evenhand-backup"
INDEX = "index.json"
_THREADS = 4


class Content(BaseModel, frozen=True):
    checksum: str
    size_bytes: int
    suffix: str

    @classmethod
    def of(cls, name: str, data: bytes) -> Self:
        digest = hashlib.sha256(data).hexdigest()
        return cls(checksum=digest, size_bytes=len(data), suffix=PurePosixPath(name).suffix)

    @classmethod
    def listed(cls, file: DatedFile) -> Self:
        return cls(checksum=file.checksum, size_bytes=file.size_bytes, suffix=PurePosixPath(file.name).suffix)

    @property
    def name(self) -> str:
        return f"files/{self.checksum}{self.suffix}"


class Index(BaseModel, frozen=True):
    format: int = FORMAT
    namespace: str
    cluster: bool
    partitions: int
    begun_ms: int
    manifest: Manifest
    files: dict[str, Content]
    """By name in the archive, those that the manifest does not list, or marks as damaged."""
    erased_keys: dict[str, Content]
    """By erasure, a JSON array of unit keys."""
    notes: LastingNotes
    verified_ns: dict[str, int] = {}
    """By name in the backup, each file's time of modification when it was last known to be sound."""

    @field_validator("files")
    @classmethod
    def _stay_within_the_archive(cls, files: dict[str, Content]) -> dict[str, Content]:
        if any(".." in name.split("/") for name in files):
            raise ValueError("it names a file outside the archive")
        return files

    def archive_files(self) -> dict[str, Content]:
        listed = {file.name: Content.listed(file) for file in dated_files(self.manifest) if not file.damaged}
        return self.files | listed

    def contents(self) -> set[Content]:
        return {*self.archive_files().values(), *self.erased_keys.values()}

    @property
    def first_version(self) -> str | None:
        """The name of the first config version's file, which tells one service's history from another's."""
        return min((name for name in self.files if name.startswith("config/")), default=None)


class BackupFiles:
    def __init__(self, location: str) -> None:
        self.location = without_credentials(location)
        try:
            self.storage = Storage(location, FOLDER)
        except InvalidInput as error:
            raise InvalidInput(str(error).replace("archive (EVENHAND_ARCHIVE)", "A backup's place")) from None

    def index(self) -> Index | None:
        """None if no backup here is complete. Raises DamagedFile."""
        try:
            document = orjson.loads(read_sealed(self.storage, INDEX))
        except FileNotFoundError:
            return None
        require_format(f"The backup in {self.location}", document["format"], FORMAT)
        require_format(f"The backup in {self.location}", document["manifest"]["format"], manifest.FORMAT)
        return Index.model_validate(document)

    def write_index(self, index: Index) -> None:
        write_sealed(self.storage, INDEX, index.model_dump_json().encode())

    def read(self, content: Content) -> bytes:
        """Raises DamagedFile."""
        try:
            data = self.storage.read(content.name)
        except FileNotFoundError:
            raise DamagedFile(f"{self.storage.uri(content.name)} is missing") from None
        if hashlib.sha256(data).hexdigest() != content.checksum:
            raise DamagedFile(f"{self.storage.uri(content.name)} fails its checksum")
        return data

    def is_sound(self, content: Content) -> bool:
        try:
            self.read(content)
        except DamagedFile:
            return False
        return True


def dated_files(listing: Manifest) -> tuple[DatedFile, ...]:
    return (*listing.files, *listing.repeats)


def all_erasures(listing: Manifest) -> tuple[Erasure, ...]:
    return (*listing.erasures, *listing.unfinished_erasures)


def in_parallel(work: Callable[[T], R], items: Iterable[T], show: Callable[[float], None]) -> Iterator[R]:
    """The results in order. Files go a few at a time, since S3 answers slowly but to many at once."""
    items = list(items)
    with ThreadPoolExecutor(_THREADS) as threads:
        for done, result in enumerate(threads.map(work, items), 1):
            show(done / len(items))
            yield result
