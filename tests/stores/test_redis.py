"""What is particular to Redis: TLS, passwords, namespaces and time-outs."""

from contextlib import closing

import pytest

from evenhand_service.settings import Settings
from evenhand_service.stores import StoreUnavailable, open_store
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


@pytest.mark.parametrize("fault", [RedisServer.flush, RedisServer.restart])
def test_a_write_prepared_before_a_flush_or_a_restart_is_refused_after_it(tmp_path, fault):
    with RedisServer(tmp_path) as server, connect(server.url) as store:
        seen = store.head()
        server.save()
        fault(server)
        assert not store.move_head(seen, "a", b"")
