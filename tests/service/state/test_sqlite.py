"""What is particular to SQLite: a file that is corrupt, or deleted."""

import random
import sqlite3
from contextlib import closing

import pytest

from evenhand_service.state.stores import StoreUnavailable
from evenhand_service.state.stores.sqlite import SqliteStore

PAGE = 4096
NOTES = {f"key-{n}": random.Random(n).randbytes(size) for n, size in enumerate([5, 300, 9000, 20_000])}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "store.sqlite"
    with closing(SqliteStore(path)) as store:
        for key, value in NOTES.items():
            store.put_note("k", key, value)
        store.publish(0, 1, "w", NOTES, whole=True)
    return path


def contents(store):
    return store.notes("k"), *store.documents(1, list(NOTES))


def test_whatever_is_damaged_the_store_is_either_intact_or_empty_and_set_aside(path):
    sound, rng, aside = path.read_bytes(), random.Random(1), path.with_name("store.sqlite.corrupt")
    offsets = range(0, len(sound), PAGE)
    damaged = [sound[:at] + bytes(PAGE) + sound[at + PAGE :] for at in offsets]
    damaged += [sound[:at] for at in offsets[1:]]
    damaged += [sound.replace(b"writer TEXT", b"wrater TEXT"), sound.replace(b"value BLOB", b"v\xfflue BLOB")]
    for at in rng.sample(range(len(sound)), 50):
        damaged.append(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
    for data in damaged:
        aside.unlink(missing_ok=True)
        path.write_bytes(data)
        with closing(SqliteStore(path)) as store:
            store.check()
            assert contents(store) == (({}, {}) if aside.exists() else (NOTES, NOTES))
            assert store.publish(0, 2, "w", {}, whole=True).value == "ok"
        assert not aside.exists() or aside.read_bytes() == data


def test_a_sound_file_is_kept(path):
    with closing(SqliteStore(path)) as store:
        store.check()
        assert contents(store) == (NOTES, NOTES)


def test_the_call_that_meets_corruption_succeeds_and_other_connections_follow(path, caplog):
    with closing(SqliteStore(path)) as finder, closing(SqliteStore(path)) as other:
        before = other.head()
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE notes SET value = x'00' WHERE key = 'key-0'")
        assert finder.note("k", "key-0") is None
        finder.put_note("k", "a", b"1")
        assert other.notes("k") == {"a": b"1"}
        assert not other.move_head(before, "a", b"")
        other.close()
        finder.put_note("k", "b", b"2")
        assert other.notes("k") == {"a": b"1", "b": b"2"}
    assert caplog.text.count("set aside as") == 1


def test_connections_meet_again_in_a_new_file_when_theirs_is_deleted(path):
    with closing(SqliteStore(path)) as one, closing(SqliteStore(path)) as other:
        one.put_note("k", "a", b"1")
        assert other.note("k", "a") == b"1"
        path.unlink()
        one.put_note("k", "b", b"2")
        assert other.notes("k") == {"b": b"2"}


def test_a_file_that_cannot_be_opened_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "store.sqlite").mkdir()
    with pytest.raises(StoreUnavailable, match=r"store\.sqlite"):
        SqliteStore(path).check()
    assert path.is_dir()
