"""The store of embedded mode: one SQLite file that the machine's processes share."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from evenhand_service.stores.base import VERSIONS, Head, Published, Store, StoreUnavailable

_TIMEOUT_S = 5
# NORMAL can lose the last writes to a power cut. Summaries are rebuilt, and versions have a synced copy.
_SET_UP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS notes (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key));
CREATE TABLE IF NOT EXISTS writers (part INTEGER PRIMARY KEY, position INTEGER, writer TEXT);
CREATE TABLE IF NOT EXISTS documents (part INTEGER, name TEXT, value BLOB, PRIMARY KEY (part, name));
"""
_PUT_NOTE = "REPLACE INTO notes VALUES (?, ?, ?)"
_HEAD = ("store", "head")
_PARTITIONS = ("store", "partitions")


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def head(self) -> Head:
        return Head((self.note(*_HEAD) or b"").decode())

    def move_head(self, seen: Head, digest: str, version: bytes) -> bool:
        with self._transaction(write=True) as db:
            if (_note(db, *_HEAD) or b"").decode() != seen.digest:
                return False
            db.executemany(_PUT_NOTE, [(VERSIONS, digest, version), (*_HEAD, digest.encode())])
            return True

    def pin_partitions(self, count: int) -> int:
        with self._transaction(write=True) as db:
            db.execute("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", (*_PARTITIONS, b"%d" % count))
            return int(_note(db, *_PARTITIONS) or count)

    def publish(
        self, partition: int, position: int, writer: str, documents: Mapping[str, bytes], *, whole: bool
    ) -> Published:
        with self._transaction(write=True) as db:
            last = db.execute("SELECT position, writer FROM writers WHERE part = ?", (partition,)).fetchone()
            if last and last[0] > position:
                return Published.STALE
            if whole:
                db.execute("DELETE FROM documents WHERE part = ?", (partition,))
            elif not last or last[1] != writer:
                return Published.NEEDS_WHOLE
            db.execute("REPLACE INTO writers VALUES (?, ?, ?)", (partition, position, writer))
            rows = [(partition, name, value) for name, value in documents.items()]
            db.executemany("REPLACE INTO documents VALUES (?, ?, ?)", rows)
            return Published.OK

    def documents(self, partitions: int, names: Sequence[str]) -> list[dict[str, bytes]]:
        query = "SELECT name, value FROM documents WHERE part = ? AND name = ?"
        with self._transaction() as db:
            return [
                dict(row for name in names for row in db.execute(query, (partition, name)))
                for partition in range(partitions)
            ]

    def put_note(self, kind: str, key: str, value: bytes) -> None:
        with self._transaction(write=True) as db:
            db.execute(_PUT_NOTE, (kind, key, value))

    def note(self, kind: str, key: str) -> bytes | None:
        with self._transaction() as db:
            return _note(db, kind, key)

    def notes(self, kind: str) -> dict[str, bytes]:
        with self._transaction() as db:
            return dict(db.execute("SELECT key, value FROM notes WHERE kind = ?", (kind,)))

    def note_keys(self, kind: str) -> set[str]:
        with self._transaction() as db:
            return {key for (key,) in db.execute("SELECT key FROM notes WHERE kind = ?", (kind,))}

    def drop_note(self, kind: str, key: str) -> None:
        with self._transaction(write=True) as db:
            db.execute("DELETE FROM notes WHERE kind = ? AND key = ?", (kind, key))

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                db = self._connection = self._connection or self._connect()
                with db:
                    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield db
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"Cannot use {self._path}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Processes take turns: SQLite does not wait for the lock that switching a new file to WAL needs.
        turn = os.open(self._path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(turn, fcntl.LOCK_EX)
            db = sqlite3.connect(self._path, _TIMEOUT_S, isolation_level=None, check_same_thread=False)
            try:
                db.executescript(_SET_UP)
            except sqlite3.Error:
                db.close()
                raise
            return db
        finally:
            os.close(turn)


def _note(db: sqlite3.Connection, kind: str, key: str) -> bytes | None:
    row = db.execute("SELECT value FROM notes WHERE kind = ? AND key = ?", (kind, key)).fetchone()
    return row[0] if row else None
