"""Opening a file, whatever its compression and encoding."""

import io
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_service.tables.options import ReadOptions, checked

MAX_UNZIPPED_BYTES = 2 * 10**9
MAX_ZIPPED_FILES = 1000
NOT_UTF8 = "is not UTF-8 text. Give its --encoding: Excel writes utf-16, or cp1252 in Western Europe"
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}


class LocalFile:
    """A file on disk. Messages call it `path`, which differs from `location` if it is a temporary copy."""

    def __init__(self, path: Path, *, temporary: bool = False) -> None:
        self.path = self.location = path
        self.compression = _COMPRESSIONS.get(path.suffix.lower())
        if temporary:
            folder = tempfile.mkdtemp(prefix="evenhand-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self.location = Path(folder, "copy")

    @property
    def suffix(self) -> str:
        """The suffix that names the format: `.csv` for `a.CSV.gz`."""
        return self._uncompressed.suffix.lower()

    @property
    def stem(self) -> str:
        return self._uncompressed.stem

    @property
    def _uncompressed(self) -> Path:
        return self.path.with_suffix("") if self.path.suffix.lower() in _COMPRESSIONS else self.path

    def blank_copy(self) -> "LocalFile":
        """A temporary file under the same name, for the caller to write with no compression."""
        copy = LocalFile(self.path, temporary=True)
        copy.compression = None
        return copy

    def bytes(self, buffer_bytes: int = 1 << 16) -> pa.NativeFile:
        return pa.input_stream(self.location, self.compression, buffer_bytes)

    def text(self) -> io.TextIOWrapper:
        """Bytes that are not UTF-8 become lone surrogates, so that the caller can name their line."""
        return io.TextIOWrapper(self.bytes(), "utf-8-sig", "surrogateescape", newline="")

    def in_utf8(self, encoding: str | None) -> "LocalFile":
        """A copy, since Arrow's threads must not hold a Python decoder, and DuckDB knows few encodings."""
        if encoding is None:
            return self
        copy = self.blank_copy()
        try:
            with (
                io.TextIOWrapper(self.bytes(), encoding, newline="") as text,
                copy.location.open("w", encoding="utf-8", newline="") as out,
            ):
                shutil.copyfileobj(text, out)
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise InvalidInput(f"{self.path} is not {encoding} text ({reason}). Check --encoding.") from None
        return copy


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in a library's error."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInput(f"{path} cannot be read: {str(error)[:200]}") from None


def unzipped(path: Path) -> list[LocalFile]:
    """The files in a zip archive, or else the file itself."""
    if path.suffix.lower() != ".zip":
        return [LocalFile(path)]
    with reading(path), zipfile.ZipFile(path) as archive:
        files = []
        for member in _members(archive, path):
            files.append(LocalFile(path / member.filename.lstrip("/"), temporary=True))
            try:
                with archive.open(member) as packed, files[-1].location.open("wb") as out:
                    shutil.copyfileobj(packed, out)
            except RuntimeError:
                raise InvalidInput(
                    f"{path} has a password, or is packed by an unusual method. Unzip it first."
                ) from None
        return files


def _members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    """`zipfile` reads no more than the sizes that an archive declares, so they can be trusted."""
    members = [
        member
        for member in archive.infolist()
        if not (member.is_dir() or PurePosixPath(member.filename).name.startswith("."))
    ]
    if not members:
        raise InvalidInput(f"{path} holds no file.")
    if len(members) > MAX_ZIPPED_FILES or sum(each.file_size for each in members) > MAX_UNZIPPED_BYTES:
        raise InvalidInput(
            f"{path} holds over {MAX_ZIPPED_FILES:,} files or {MAX_UNZIPPED_BYTES / 1e9:g} GB."
            " Unzip it first."
        )
    return sorted(members, key=lambda member: member.filename)


def suffix(path: Path) -> str:
    """The suffix that names the format: `.csv` for `a.CSV.gz`, and for a zip archive of CSV files."""
    if path.suffix.lower() == ".zip":
        with reading(path), zipfile.ZipFile(path) as archive:
            path = Path(_members(archive, path)[0].filename)
    return LocalFile(path).suffix


def open_bytes(path: Path, options: ReadOptions | None = None) -> pa.NativeFile:
    """The file's text as UTF-8. With no encoding its bytes are not checked, and any byte-order mark stays."""
    return _only_file(path, options).bytes()


def open_text(path: Path, options: ReadOptions | None = None) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 become lone surrogates, so that the caller can name their line."""
    return _only_file(path, options).text()


def _only_file(path: Path, options: ReadOptions | None) -> LocalFile:
    file, *others = unzipped(path)
    if others:
        names = f"{show(file.path.name)} and {show(others[0].path.name)}"
        raise InvalidInput(f"{path} holds several files, such as {names}. Unzip it, and give one.")
    with reading(path):
        return file.in_utf8(checked(options)["encoding"])
