"""Removing from an embedded store's files the bytes of values that were deleted or replaced."""

import sqlite3
from contextlib import closing
from pathlib import Path

from evenhand_service.state.stores import StoreUnavailable

_BUSY_S = 1.0
"""Writers, a halt among them, queue behind a checkpoint that is waiting for readers."""


def purge_sqlite(path: Path) -> bool:
    """False if a reader kept the WAL from being emptied. Then call it again.

    VACUUM rewrites every page, which `secure_delete` would not do for values deleted before it was set.
    """
    for copy in path.parent.glob(f"{path.name}.corrupt*"):
        copy.unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(path, _BUSY_S, isolation_level=None)) as db:
            db.execute("VACUUM")
            busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.Error as error:
        if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
            return False
        raise StoreUnavailable(f"Cannot purge {path}: {error}") from error
    return not busy
