"""What is particular to Redis: TLS, passwords, namespaces, time-outs and failover."""

from contextlib import ExitStack, closing

import pytest

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import Published, StoreUnavailable, open_store
from tests.support.redis import RedisServer

PASSWORD = "p@ss/word"


def connect(url, **options):
    return closing(open_store(Settings(redis=url, kafka="127.0.0.1:1", **options)))


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), password=PASSWORD, tls=True) as server:
        yield server


def test_tls_works_with_the_password_as_a_setting_or_in_the_url(secure):
    with connect(secure.url, redis_password=PASSWORD, redis_ca_file=secure.ca_file) as store:
        store.put_note("k", "a", b"1")
    with connect(secure.url.replace("//", "//:p%40ss%2Fword@"), redis_ca_file=secure.ca_file) as store:
        assert store.note("k", "a") == b"1"


@pytest.mark.parametrize("login", ["", ":hunter2@", "nobody:hunter2@"])
def test_a_wrong_password_is_reported_as_one(secure, login):
    url = secure.url.replace("//", f"//{login}")
    with connect(url, redis_ca_file=secure.ca_file) as store, pytest.raises(StoreUnavailable) as error:
        store.head()
    assert "password is wrong or missing" in str(error.value)
    assert "hunter2" not in str(error.value)


def test_a_certificate_from_an_unknown_authority_is_refused(secure):
    with connect(secure.url, redis_password=PASSWORD) as store, pytest.raises(StoreUnavailable) as error:
        store.head()
    assert "certificate verify failed" in str(error.value)


def test_a_user_confined_to_the_namespace_and_denied_info_is_enough(secure):
    secure.call("ACL", "SETUSER", "app", "on", ">secret", "~mine:*", "+@all", "-@dangerous")
    url = secure.url.replace("//", "//app:secret@")
    with connect(url, namespace="mine", redis_ca_file=secure.ca_file) as store:
        assert store.move_head(store.head(), "a", b"")
        assert store.head().digest == "a"


def test_namespaces_do_not_meet(redis_server, namespace):
    url = redis_server.url
    with connect(url, namespace=namespace) as one, connect(url, namespace=f"{namespace}.b") as other:
        one.move_head(one.head(), "a", b"")
        one.publish(0, 1, "w", {"a": b""}, whole=True)
        assert (other.head().digest, other.documents(1, ["a"])) == ("", [{}])


def test_a_frozen_redis_times_out_and_then_recovers(tmp_path):
    with RedisServer(tmp_path) as server, connect(server.url) as store:
        store.put_note("k", "a", b"1")
        server.freeze()
        with pytest.raises(StoreUnavailable, match="Timeout"):
            store.head()
        server.thaw()
        assert store.note("k", "a") == b"1"


@pytest.mark.parametrize("outage", [RedisServer.flush, RedisServer.restart])
def test_a_write_prepared_before_a_flush_or_a_restart_is_refused_after_it(tmp_path, outage):
    with RedisServer(tmp_path) as server, connect(server.url) as store:
        seen = store.head()
        server.save()
        outage(server)
        assert not store.move_head(seen, "a", b"")


@pytest.mark.parametrize("follow", [True, False])
def test_the_first_call_of_any_kind_after_a_failover_reaches_the_new_primary(tmp_path, follow):
    calls = {
        "put_note": lambda store: store.put_note("k", "a", b"new") is None,
        "note": lambda store: store.note("k", "a") == b"new",
        "notes": lambda store: store.notes("k") == {"a": b"new"},
        "note_keys": lambda store: store.note_keys("k") == {"a"},
        "drop_note": lambda store: store.drop_note("k", "a") is None,
        "pin_partitions": lambda store: store.pin_partitions(4) == 4,
        "publish": lambda store: store.publish(0, 1, "w", {"a": b"new"}, whole=True) is Published.OK,
        "documents": lambda store: store.documents(1, ["a"]) == [{"a": b"new"}],
        "move_head": lambda store: store.move_head(promoted, "new", b""),
        "head": lambda store: store.head().digest == "new",
    }
    with RedisServer(tmp_path) as server, ExitStack() as stack:
        stores = {name: stack.enter_context(connect(server.url)) for name in calls}
        before = [store.head() for store in stores.values()][-1]
        with server.failover(follow=follow), connect(server.url) as fresh:
            promoted = fresh.head()
            assert promoted.epoch != before.epoch
            assert [name for name, call in calls.items() if not call(stores[name])] == []


def test_an_address_that_leads_to_a_replica_is_unavailable_even_for_reading(tmp_path):
    with RedisServer(tmp_path / "a") as primary, RedisServer(tmp_path / "b") as replica:
        replica.call("REPLICAOF", "127.0.0.1", primary.port)
        with connect(replica.url) as store:
            for read in (store.head, lambda: store.notes("k")):
                with pytest.raises(StoreUnavailable, match="is a read-only replica"):
                    read()
            replica.call("REPLICAOF", "NO", "ONE")
            assert store.notes("k") == {}


def test_a_primary_that_refuses_writes_can_still_be_read(tmp_path):
    with RedisServer(tmp_path) as server, connect(server.url) as store:
        store.move_head(store.head(), "a", b"")
        store.put_note("k", "a", b"1")
        server.call("CONFIG", "SET", "min-replicas-to-write", 1)
        assert (store.head().digest, store.note("k", "a")) == ("a", b"1")


def test_a_partial_update_is_refused_where_the_new_primary_missed_the_one_before(tmp_path):
    with RedisServer(tmp_path) as server, connect(server.url) as store:
        store.publish(0, 1, "w", {"a": b"1", "b": b"1"}, whole=True)
        with server.failover(lagging=lambda: store.publish(0, 2, "w", {"a": b"2"}, whole=False)):
            assert store.publish(0, 3, "w", {"b": b"3"}, whole=False) is Published.NEEDS_WHOLE
