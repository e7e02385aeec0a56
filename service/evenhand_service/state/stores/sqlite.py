"""The store of embedded mode: one SQLite file that the machine's processes share."""

import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from zlib import crc32

from evenhand_service.state.stores.base import VERSIONS, Head, Published, Store
from evenhand_service.state.stores.sqlite_file import Corrupt, SqliteFile

_TABLES = """
CREATE TABLE IF NOT EXISTS notes (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key));
CREATE TABLE IF NOT EXISTS writers (part INTEGER PRIMARY KEY, position INTEGER, writer TEXT);
CREATE TABLE IF NOT EXISTS documents (part INTEGER, name TEXT, value BLOB, PRIMARY KEY (part, name));
"""
_CHECKSUMMED = ("notes", "documents")
"""SQLite notices damage to its own structures, but not to a value."""
_HEAD = ("store", "head")
_PARTITIONS = ("store", "partitions")


class SqliteStore(Store):
    """A corrupt file is replaced by an empty one, which the processes fill as they do an emptied Redis."""

    def __init__(self, path: Path) -> None:
        self._file = SqliteFile(path, _set_up)

    def check(self) -> None:
        def read_all(db: sqlite3.Connection) -> None:
            (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise Corrupt(verdict)
            db.execute("SELECT part, position, writer FROM writers").fetchall()
            for query in (
                "SELECT value, checksum, kind, key FROM notes",
                "SELECT value, checksum, part, name FROM documents",
            ):
                for value, checksum, *_ in db.execute(query):
                    _verified(value, checksum)

        self._file.check(read_all)

    def head(self) -> Head:
        return self._file.read(self._head)

    def move_head(self, seen: Head, digest: str, version: bytes) -> bool:
        def move(db: sqlite3.Connection) -> bool:
            if self._head(db) != seen:
                return False
            _put_note(db, VERSIONS, digest, version)
            _put_note(db, *_HEAD, digest.encode())
            return True

        return self._file.write(move)

    def pin_partitions(self, count: int) -> int:
        def pin(db: sqlite3.Connection) -> int:
            if pinned := _note(db, *_PARTITIONS):
                return int(pinned)
            _put_note(db, *_PARTITIONS, b"%d" % count)
            return count

        return self._file.write(pin)

    def publish(
        self, partition: int, position: int, writer: str, documents: Mapping[str, bytes], *, whole: bool
    ) -> Published:
        rows = [(partition, name, value, crc32(value)) for name, value in documents.items()]

        def update(db: sqlite3.Connection) -> Published:
            last = db.execute("SELECT position, writer FROM writers WHERE part = ?", (partition,)).fetchone()
            if last and last[0] > position:
                return Published.STALE
            if whole:
                db.execute("DELETE FROM documents WHERE part = ?", (partition,))
            elif not last or last[1] != writer:
                return Published.NEEDS_WHOLE
            db.execute("REPLACE INTO writers VALUES (?, ?, ?)", (partition, position, writer))
            db.executemany("REPLACE INTO documents VALUES (?, ?, ?, ?)", rows)
            return Published.OK

        return self._file.write(update)

    def documents(self, partitions: int, names: Sequence[str]) -> list[dict[str, bytes]]:
        query = "SELECT value, checksum FROM documents WHERE part = ? AND name = ?"
        return self._file.read(
            lambda db: [
                {name: _verified(*row) for name in names for row in db.execute(query, (partition, name))}
                for partition in range(partitions)
            ]
        )

    def put_note(self, kind: str, key: str, value: bytes) -> None:
        self._file.write(lambda db: _put_note(db, kind, key, value))

    def note(self, kind: str, key: str) -> bytes | None:
        return self._file.read(lambda db: _note(db, kind, key))

    def notes(self, kind: str) -> dict[str, bytes]:
        query = "SELECT key, value, checksum FROM notes WHERE kind = ?"
        return self._file.read(lambda db: {key: _verified(*row) for key, *row in db.execute(query, (kind,))})

    def note_keys(self, kind: str) -> set[str]:
        query = "SELECT key FROM notes WHERE kind = ?"
        return self._file.read(lambda db: {key for (key,) in db.execute(query, (kind,))})

    def drop_note(self, kind: str, key: str) -> None:
        query = "DELETE FROM notes WHERE kind = ? AND key = ?"
        self._file.write(lambda db: db.execute(query, (kind, key)).close())

    def close(self) -> None:
        self._file.close()

    def _head(self, db: sqlite3.Connection) -> Head:
        return Head((_note(db, *_HEAD) or b"").decode(), epoch=str(self._file.inode))


def _set_up(db: sqlite3.Connection) -> None:
    db.executescript(_TABLES)
    for table in _CHECKSUMMED:
        if "checksum" not in {name for _, name, *_ in db.execute(f"PRAGMA table_info({table})")}:
            db.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")


def _note(db: sqlite3.Connection, kind: str, key: str) -> bytes | None:
    row = db.execute("SELECT value, checksum FROM notes WHERE kind = ? AND key = ?", (kind, key)).fetchone()
    return _verified(*row) if row else None


def _put_note(db: sqlite3.Connection, kind: str, key: str, value: bytes) -> None:
    db.execute("REPLACE INTO notes VALUES (?, ?, ?, ?)", (kind, key, value, crc32(value)))


def _verified(value: object, checksum: object) -> bytes:
    """A row that is older than the checksum column has none."""
    if not isinstance(value, bytes) or checksum not in (None, crc32(value)):
        raise Corrupt("a value does not match its checksum")
    return value
