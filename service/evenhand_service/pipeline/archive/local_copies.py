"""Verified local copies of the archive's files, which outlast the removal of the originals.

A copy is a hard link if the archive is on the data directory's disk. Otherwise it is a link to a download,
which a cache of bounded size keeps for as long as the manifest lists its file.
"""

import errno
import os
import secrets
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from pathlib import Path

import pyarrow as pa

from evenhand_service.pipeline.archive import dated
from evenhand_service.pipeline.archive.manifest import DatedFile, Manifest
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.disk import Claim, remove_abandoned

CACHE_BYTES = 4 << 30
_NO_LINK = (errno.EXDEV, errno.EPERM, errno.EACCES, errno.EROFS, errno.ENOTSUP)


class Held:
    """A scratch directory, which is deleted by `release` or when this object is collected."""

    def __init__(self, copies: "LocalCopies", directory: Path) -> None:
        self._copies, self.directory = copies, directory
        self.paths: dict[str, str] = {}
        """By the name in the archive."""
        self.release = weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)

    def add(self, file: DatedFile) -> str:
        """Raises FileNotFoundError or DamagedFile."""
        if file.name not in self.paths:
            self.paths[file.name] = self._copies.fetch_verified(file, self.path_for(file.name))
        return self.paths[file.name]

    def drop(self, name: str) -> None:
        if path := self.paths.pop(name, None):
            Path(path).unlink(missing_ok=True)

    def path_for(self, name: str) -> Path:
        # Query engines take `=` in a path for a partition's key.
        return self.directory / name.replace("/", "-").replace("=", "-")


class LocalCopies:
    """Safe to use from several threads."""

    def __init__(self, storage: Storage, data_dir: Path) -> None:
        self._storage, self._data_dir = storage, data_dir
        self._lock = threading.RLock()
        self._directory: Path | None = None
        self._manifest: Manifest | None = None
        self._offered: set[str] = set()
        self._verified: dict[str, tuple[int, int, int]] = {}
        self._downloads: OrderedDict[str, tuple[Path, int]] = OrderedDict()
        self._downloaded_bytes = 0
        self.damaged: set[str] = set()
        """The files that this process has found damaged, and that the manifest does not yet mark."""

    def hold(self) -> Held:
        return Held(self, Path(tempfile.mkdtemp(dir=self._scratch())))

    def follow(self, manifest: Manifest) -> None:
        """Forget the files that the manifest no longer offers, which may hold erased units."""
        with self._lock:
            if manifest is not self._manifest:
                self._manifest = manifest
                self._offered = {f.name for f in (*manifest.files, *manifest.repeats) if not f.damaged}
                self.damaged &= self._offered
                for name in {*self._verified, *self._downloads} - self._offered:
                    self.forget(name)

    def distrust(self) -> None:
        """Verify each file again when it is next used."""
        with self._lock:
            self._verified.clear()

    def forget(self, name: str) -> None:
        with self._lock:
            self._verified.pop(name, None)
            if download := self._downloads.pop(name, None):
                download[0].unlink(missing_ok=True)
                self._downloaded_bytes -= download[1]

    def fetch(self, name: str, path: Path) -> bool:
        """Without a check. Says whether it had to download the file."""
        if self._storage.is_local:
            try:
                os.link(self._storage.uri(name), path)
                return False
            except OSError as error:
                if error.errno not in _NO_LINK:
                    raise
        self._storage.download(name, path)
        return True

    def fetch_verified(self, file: DatedFile, path: Path) -> str:
        with self._lock:
            if file.name in self._downloads:
                self._downloads.move_to_end(file.name)
                os.link(self._downloads[file.name][0], path)
                downloaded = False
            else:
                downloaded = True
        downloaded = downloaded and dated.at_either_name(file.name, lambda name: self.fetch(name, path))
        identity = _identity(path)
        if self._verified.get(file.name) != identity:
            self.verify(file, path)
            with self._lock:
                self._verified[file.name] = identity
                if downloaded and file.name in self._offered and file.name not in self._downloads:
                    self._cache(file, path)
        return str(path)

    def verify(self, file: DatedFile, path: Path) -> None:
        try:
            with pa.OSFile(str(path)) as source:
                dated.verify(source, file, self._storage.uri(file.name))
        except DamagedFile:
            path.unlink()
            self.forget(file.name)
            self.damaged.add(file.name)
            raise
        self.damaged.discard(file.name)

    def verify_original(self, file: DatedFile) -> None:
        """A hard link to it then needs no check of its own. Raises FileNotFoundError or DamagedFile."""
        uri = self._storage.uri(file.name)
        identity = _identity(Path(uri)) if self._storage.is_local else None
        with self._storage.open(file.name) as source:
            dated.verify(source, file, uri)
        if identity:
            with self._lock:
                self._verified.setdefault(file.name, identity)

    def _cache(self, file: DatedFile, path: Path) -> None:
        os.link(path, kept := self._scratch() / path.name)
        self._downloads[file.name] = kept, file.size_bytes
        self._downloaded_bytes += file.size_bytes
        while self._downloaded_bytes > CACHE_BYTES:
            self.forget(next(iter(self._downloads)))

    def clear_abandoned(self) -> None:
        """Delete the scratch directories of processes that were killed."""
        remove_abandoned(self._data_dir / "scratch")

    def _scratch(self) -> Path:
        with self._lock:
            if self._directory is None:
                if os.access(self._data_dir, os.W_OK):
                    self.clear_abandoned()
                    claim = Claim.fresh(self._data_dir / "scratch", secrets.token_hex(8))
                else:
                    # A command that reads a cluster's archive has no data directory.
                    claim = Claim(Path(tempfile.mkdtemp(prefix="evenhand-")))
                weakref.finalize(self, claim.remove)
                self._directory = claim.path
            return self._directory


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
