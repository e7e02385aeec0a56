"""What every store promises, on SQLite and on Redis alike."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import Published, open_store
from evenhand_service.state.stores.base import VERSIONS


@pytest.fixture(params=["sqlite", "redis"])
def connect(request, tmp_path, namespace):
    """Opens one more connection to the same store."""
    options = {}
    if request.param == "redis":
        options = {"redis": request.getfixturevalue("redis_server").url, "kafka": "127.0.0.1:1"}
    settings = Settings(data_dir=tmp_path, namespace=namespace, **options)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(open_store(settings)))


@pytest.fixture
def store(connect):
    return connect()


def test_the_head_moves_only_from_where_it_was_seen(store):
    empty = store.head()
    assert empty.digest == ""
    assert store.move_head(empty, "a", b"first")
    assert not store.move_head(empty, "b", b"second")
    assert store.head().digest == "a"
    assert store.notes(VERSIONS) == {"a": b"first"}


def test_one_of_many_racing_writers_moves_the_head(connect):
    stores = [connect() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        heads = list(pool.map(lambda store: store.head(), stores))
        won = list(pool.map(lambda n: stores[n].move_head(heads[n], str(n), b""), range(8)))
    assert won.count(True) == 1
    assert stores[0].head().digest == str(won.index(True))


def test_the_first_partition_count_stays(connect):
    assert connect().pin_partitions(4) == 4
    assert connect().pin_partitions(12) == 4


def test_a_partial_update_keeps_other_documents_and_a_whole_one_drops_them(store):
    assert store.publish(1, 5, "w", {"a": b"1", "b": b"2"}, whole=True) is Published.OK
    assert store.publish(1, 5, "w", {"b": b"3"}, whole=False) is Published.OK
    assert store.documents(2, ["a", "b", "c"]) == [{}, {"a": b"1", "b": b"3"}]
    assert store.publish(1, 6, "w", {"c": b"4"}, whole=True) is Published.OK
    assert store.documents(2, ["a", "b", "c"]) == [{}, {"c": b"4"}]
    assert store.documents(2, []) == [{}, {}]


@pytest.mark.parametrize(("stored", "lower"), [(10, 9), (0, -1), (2**63 - 1, 2**63 - 2)])
def test_a_lower_position_is_fenced(store, stored, lower):
    store.publish(0, stored, "new", {"a": b"new"}, whole=True)
    assert store.publish(0, lower, "zombie", {"a": b"old"}, whole=True) is Published.STALE
    assert store.documents(1, ["a"]) == [{"a": b"new"}]


def test_a_partial_update_needs_its_own_writers_whole_beneath_it(store):
    assert store.publish(0, 1, "w", {"a": b"1"}, whole=False) is Published.NEEDS_WHOLE
    store.publish(0, 1, "other", {"a": b"2"}, whole=True)
    assert store.publish(0, 2, "w", {"a": b"3"}, whole=False) is Published.NEEDS_WHOLE
    assert store.documents(1, ["a"]) == [{"a": b"2"}]


def test_any_name_and_any_bytes_come_back(store):
    documents = dict.fromkeys(["position", "writer", "'; DROP TABLE --", "é:1"], bytes(range(256))) | {
        "": b""
    }
    store.publish(0, 1, "w", documents, whole=True)
    assert store.documents(1, list(documents)) == [documents]


def test_a_reader_never_sees_half_a_publication(connect):
    writer, reader = connect(), connect()

    def write():
        for n in range(300):
            writer.publish(0, n, "w", dict.fromkeys("ab", b"%d" % n), whole=True)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            [found] = reader.documents(1, ["a", "b"])
            assert found.get("a") == found.get("b")
        writing.result()


def test_notes_are_kept_by_kind_and_key(store):
    store.put_note("k", "a", b"1")
    store.put_note("k", "a", b"2")
    store.put_note("k", "b", b"3")
    store.put_note("other", "c", b"4")
    store.drop_note("k", "b")
    assert (store.notes("k"), store.note_keys("k")) == ({"a": b"2"}, {"a"})
    assert (store.note("k", "a"), store.note("k", "b")) == (b"2", None)
