"""Named bytes on a disk or in S3. Each file appears whole or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from evenhand.errors import InvalidInput
from evenhand_service.runtime.disk import write_atomically

CHUNK_BYTES = 8 << 20


class Entry(NamedTuple):
    name: str
    """Its path within the namespace."""
    size_bytes: int
    mtime_ns: int

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]


class Storage:
    """One namespace's files. Every method blocks, and raises OSError when the storage fails."""

    def __init__(self, location: str, namespace: str) -> None:
        self._fs, root = _resolve(location)
        self.root = f"{root.rstrip('/')}/{namespace}"
        self.is_local = isinstance(self._fs, fs.LocalFileSystem)

    def uri(self, name: str) -> str:
        """A path, or an `s3://` URL without options or keys."""
        return f"{'' if self.is_local else 's3://'}{self.root}/{name}"

    def is_full(self, error: BaseException) -> bool:
        """Whether deleting files could cure this error."""
        return self.is_local and isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)

    def list(self, directory: str = "", *, recursive: bool = False) -> list[Entry]:
        """The files, in no order. Those named `.*.partial` are being written, or their writer was killed."""
        path = f"{self.root}/{directory}".rstrip("/")
        found = self._fs.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
        return [
            Entry(info.path[len(self.root) + 1 :], info.size, info.mtime_ns) for info in found if info.is_file
        ]

    def directories(self, directory: str) -> Iterator[str]:
        """The base names of its subdirectories."""
        selector = fs.FileSelector(f"{self.root}/{directory}", allow_not_found=True)
        return (
            info.base_name for info in self._fs.get_file_info(selector) if info.type == fs.FileType.Directory
        )

    def open(self, name: str) -> pa.NativeFile:
        """For reading, even if it is deleted meanwhile. Raises FileNotFoundError."""
        if self.is_local:
            return self._fs.open_input_file(f"{self.root}/{name}")
        return pa.BufferReader(self.read(name))

    def read(self, name: str) -> bytes:
        with self._streaming(name) as file:
            data: bytes = file.read()
        return data

    @contextmanager
    def _streaming(self, name: str) -> Iterator[pa.NativeFile]:
        """An open object in S3 can still be deleted, and Arrow then raises a plain OSError."""
        path = f"{self.root}/{name}"
        with self.open(name) if self.is_local else self._fs.open_input_file(path) as file:
            try:
                yield file
            except OSError as error:
                if self.is_local or self._fs.get_file_info(path).is_file:
                    raise
                raise FileNotFoundError(self.uri(name)) from error

    def write(self, name: str, data: bytes) -> None:
        path = f"{self.root}/{name}"
        if self.is_local:
            write_atomically(Path(path), data)
        else:
            # An object appears only when its upload completes.
            with self._fs.open_output_stream(path) as file:
                file.write(data)

    def delete(self, name: str) -> None:
        """It is no error if the file is gone already."""
        with suppress(FileNotFoundError):
            self._fs.delete_file(f"{self.root}/{name}")

    def prune(self, *directories: str) -> None:
        """Remove their empty subdirectories. S3 has no way to do that which cannot also delete a new file."""
        for directory in directories if self.is_local else ():
            for name in self.directories(directory):
                with suppress(OSError):
                    Path(self.uri(f"{directory}/{name}")).rmdir()

    def move(self, name: str, to: str) -> None:
        """Its time of modification becomes the present. It is no error if the file is gone already."""
        source, target = f"{self.root}/{name}", f"{self.root}/{to}"
        with suppress(FileNotFoundError):
            if self.is_local:
                Path(target).parent.mkdir(exist_ok=True)
                os.utime(Path(source).replace(target))
            elif self._fs.get_file_info(source).is_file:
                self._fs.move(source, target)

    def upload(self, path: Path, name: str) -> None:
        """As `write`, from a local file that is mapped and not loaded."""
        with pa.memory_map(str(path)) as file:
            self.write(name, file.read_buffer())

    def download(self, name: str, path: Path) -> None:
        """To a local file, which is incomplete if this fails."""
        with self._streaming(name) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)

    def copy_to(self, name: str, other: "Storage") -> None:
        if self.is_local:
            other.upload(Path(self.uri(name)), name)
        else:
            with tempfile.NamedTemporaryFile(prefix="evenhand-") as copy:
                self.download(name, Path(copy.name))
                other.upload(Path(copy.name), name)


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
