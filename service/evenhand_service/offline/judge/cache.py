"""The answers that were paid for, in SQLite. It holds no text, since a reply may quote the prompt."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evenhand.errors import Unavailable
from evenhand_service.offline.judge.answers import Answer

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"EHJC")
_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS answers (
    key BLOB PRIMARY KEY, stated REAL, expected REAL, failed INTEGER NOT NULL
) WITHOUT ROWID;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Cache:
    """Each answer is committed as it arrives. Threads and processes may share the file."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self._path, self._lock = path, threading.Lock()
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        with self._using():
            self._connection = sqlite3.connect(
                path if path.exists() else ":memory:", 60, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare()
            except BaseException:
                self._connection.close()
                raise

    def _prepare(self) -> None:
        found = self._connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if found == (0, 0, 0):
            self._connection.executescript(_CREATE)
        elif found[:2] != (_APPLICATION_ID, FORMAT):
            raise sqlite3.DatabaseError(f"it is not a judge's cache of format {FORMAT}")

    def get(self, key: bytes) -> tuple[Answer, bool] | None:
        """The answer, and whether the call for it failed."""
        with self._using():
            query = "SELECT stated, expected, failed FROM answers WHERE key = ?"
            row = self._connection.execute(query, (key,)).fetchone()
        return (Answer(*row[:2]), bool(row[2])) if row else None

    def put(self, key: bytes, answer: Answer, failed: bool) -> None:
        """Never replaces an answer that could be read."""
        with self._using():
            self._connection.execute(
                "INSERT INTO answers VALUES (:key, :stated, :expected, :failed)"
                " ON CONFLICT (key) DO UPDATE SET stated = :stated, expected = :expected,"
                " failed = :failed WHERE stated IS NULL",
                {"key": key, "failed": failed, "stated": answer.stated, "expected": answer.expected},
            )

    def close(self) -> None:
        with self._using():
            self._connection.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise Unavailable(
                f"The cache {self._path} cannot be used: {error}. Give another --cache."
            ) from None
