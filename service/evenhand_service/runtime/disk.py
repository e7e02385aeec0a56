"""Atomic, durable file writes, and directories that one process locks with flock."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self


def sync(path: Path) -> None:
    """Flush a file or a directory to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644) -> None:
    """Readers see the old file or the whole new one, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    sync(path.parent)


class Claim:
    """An exclusive lock on a directory. The kernel releases it when the process dies, however it dies."""

    def __init__(self, path: Path) -> None:
        """Raises BlockingIOError if the directory is claimed already."""
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._descriptor)
            raise

    @classmethod
    def attempt(cls, path: Path) -> Self | None:
        try:
            return cls(path)
        except (BlockingIOError, FileNotFoundError):
            return None

    @classmethod
    def fresh(cls, parent: Path, name: str) -> Self:
        """Create and lock a directory. It is hidden until it is locked, so it never looks abandoned."""
        hidden = parent / f".{name}"
        hidden.mkdir(parents=True, exist_ok=True)
        claim = cls(hidden)
        try:
            claim.path = hidden.rename(parent / name)
        except OSError:
            claim.release()
            raise
        return claim

    def release(self) -> None:
        os.close(self._descriptor)

    def remove(self) -> None:
        """Delete the directory and all in it."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()


def remove_abandoned(parent: Path, prefix: str = "") -> None:
    """Delete the directories of `Claim.fresh` whose processes have gone, except other users'."""
    for path in claimable(parent, prefix):
        with suppress(PermissionError):
            if claim := Claim.attempt(path):
                claim.remove()


def claimable(parent: Path, prefix: str = "") -> Iterator[Path]:
    """The directories that `Claim.fresh` made here."""
    return (path for path in sorted(parent.glob(f"{prefix}[!.]*")) if path.is_dir())
