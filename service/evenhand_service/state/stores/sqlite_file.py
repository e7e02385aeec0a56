"""Transactions on a SQLite file that any of its processes may find corrupt, and replace."""

import fcntl
import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from evenhand_service.state.stores.base import StoreUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")
Transaction = Callable[[sqlite3.Connection], T]
BUSY_S = 20
"""A halt waits for longer than the supervisor takes to kill a process that froze with the write lock."""
# NORMAL can lose the last writes to a power cut. Summaries are rebuilt, and versions have a synced copy.
_PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
_CORRUPT = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
_writing: set[sqlite3.Connection] = set()


class Corrupt(sqlite3.DatabaseError):
    """Damage that SQLite does not raise an error for."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def write_progress() -> list[tuple[int, int]]:
    """Empty unless this process holds a write lock. Then it changes with each row that is written."""
    with suppress(sqlite3.ProgrammingError):  # The write has ended, and its connection is closed.
        return [(id(db), db.total_changes) for db in _writing.copy()]
    return []


class SqliteFile:
    """Safe from any thread. A transaction that meets corruption runs once more, on the empty replacement."""

    def __init__(self, path: Path, set_up: Transaction[None]) -> None:
        self.inode: int | None = None
        """Of the file that is open."""
        self._path = path
        self._set_up = set_up
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None

    def read(self, transaction: Transaction[T]) -> T:
        return self._run("BEGIN", transaction, _CORRUPT)

    def write(self, transaction: Transaction[T]) -> T:
        def watched(db: sqlite3.Connection) -> T:
            _writing.add(db)
            try:
                return transaction(db)
            finally:
                _writing.discard(db)

        return self._run("BEGIN IMMEDIATE", watched, _CORRUPT)

    def check(self, transaction: Transaction[None]) -> None:
        """As `read`, but a header or a schema that does not fit also counts as corruption."""
        self._run("BEGIN", transaction, _CORRUPT | {sqlite3.SQLITE_ERROR})

    def close(self) -> None:
        with self._lock:
            if self._db:
                with suppress(OSError), self._file_lock():
                    self._db.close()
                self._disconnect()

    def _run(self, begin: str, transaction: Transaction[T], corrupt: set[int]) -> T:
        try:
            with self._lock:
                try:
                    return self._transact(begin, transaction)
                except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                    if _code(error) not in corrupt:
                        raise
                    self._set_aside(error)
                return self._transact(begin, transaction)
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"Cannot use {self._path}: {error}") from error

    def _transact(self, begin: str, transaction: Transaction[T]) -> T:
        with self._connection() as db:
            db.execute(begin)
            return transaction(db)

    def _connection(self) -> sqlite3.Connection:
        if self._db and self.inode == self._current_inode():
            return self._db
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._file_lock():
            self._disconnect()
            if self._current_inode() is None:
                # They belong to the file that has gone, and other processes may still have them open.
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            db = sqlite3.connect(self._path, BUSY_S, isolation_level=None, check_same_thread=False)
            try:
                self.inode = self._current_inode()
                db.executescript(_PRAGMAS)
                self._set_up(db)
            except Exception:
                db.close()
                raise
            self._db = db
            return db

    def _set_aside(self, error: Exception) -> None:
        with self._file_lock():
            # Another process may have come first.
            if self.inode == self._current_inode():
                aside = self._path.replace(f"{self._path}.corrupt")
                Path(f"{aside}-wal").unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    Path(f"{self._path}-wal").replace(f"{aside}-wal")
                log.error("The store is corrupt (%s). It is set aside as %s, and restored.", error, aside)
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _current_inode(self) -> int | None:
        with suppress(FileNotFoundError):
            return self._path.stat().st_ino
        return None

    @contextmanager
    def _file_lock(self) -> Iterator[None]:
        """Processes take turns to open, close and replace the file.

        SQLite does not wait for the lock that switching a new file to WAL needs. And its last connection
        deletes the WAL by name, which must not by then be the replacement's.
        """
        descriptor = os.open(self._path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _code(error: Exception) -> int:
    """SQLite's primary result code. Python's own errors have none, as for stored text that is not UTF-8."""
    undecodable = isinstance(error, sqlite3.OperationalError | UnicodeDecodeError)
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT if undecodable else 0) & 0xFF
