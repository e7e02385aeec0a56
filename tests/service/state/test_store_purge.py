"""Deleted values leave the SQLite store's files."""

import sqlite3
from contextlib import closing

from evenhand_service.state import store_purge
from evenhand_service.state.stores.sqlite import SqliteStore
from tests.support.traces import traces

UNIT = "forget-me-please"


def test_free_pages_the_wal_and_a_corrupt_copy_are_cleared_once_no_reader_holds_them(tmp_path, monkeypatch):
    monkeypatch.setattr(store_purge, "_BUSY_S", 0.01)
    path = tmp_path / "store.sqlite"
    (tmp_path / "store.sqlite.corrupt").write_text(UNIT)
    with closing(SqliteStore(path)) as store, closing(sqlite3.connect(path, isolation_level=None)) as other:
        store.put_note("kind", "kept", b"value")
        store.put_note("kind", "report", UNIT.encode() * 1000)
        # Whether SQLite zeroes what it deletes depends on how it was built.
        other.executescript("PRAGMA secure_delete = 0; DELETE FROM notes WHERE key = 'report'")
        other.execute("PRAGMA wal_checkpoint")
        assert len(traces(UNIT, tmp_path)) == 3
        epoch = store.head().epoch

        other.executescript("BEGIN; SELECT * FROM notes")
        assert not store_purge.purge_sqlite(path)
        other.execute("COMMIT")
        assert store_purge.purge_sqlite(path)
        assert traces(UNIT, tmp_path) == []
        assert (store.notes("kind"), store.head().epoch) == ({"kept": b"value"}, epoch)
