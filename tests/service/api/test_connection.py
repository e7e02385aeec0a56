"""Clients that are slow, greedy or caught by a shutdown."""

import threading
from contextlib import suppress

import pytest

from evenhand_service.api.fast_path import FastPath
from tests.service.api.harness import problem, raw_request, read_reply, running_worker
from tests.support.waiting import eventually

ASSIGN = raw_request("/v1/assign", b'{"unit": "u1"}')
ASSIGN_BY_APP = raw_request("/v1/assign?", b'{"unit": "u1"}')
MIB = 2**20


class ShortTimeout(FastPath):
    timeout_s = 0.25


@pytest.fixture(scope="module")
def short_timeout(tmp_path_factory):
    options = {"timeout_keep_alive": 0.5}
    with running_worker(
        tmp_path_factory.mktemp("short_timeout"), http=ShortTimeout, options=options
    ) as worker:
        yield worker


@pytest.mark.parametrize(
    "part", [ASSIGN[:20], ASSIGN[:-3], ASSIGN_BY_APP[:-3]], ids=["head", "fast-path", "app"]
)
def test_a_request_that_stalls_gets_408_after_those_before_it(short_timeout, part):
    with short_timeout.connect() as (sock, stream):
        sock.sendall(ASSIGN + part)
        assert read_reply(stream).status == 200
        assert read_reply(stream).json()["code"] == "too_slow"
        assert read_reply(stream) is None


def test_trickling_bytes_does_not_buy_time(short_timeout):
    with short_timeout.connect() as (sock, _), pytest.raises(ConnectionError):
        sock.sendall(b"POST /v1/assign HTTP/1.1\r\nX-Slow: ")
        eventually(lambda: sock.sendall(b"a"), timeout_s=20)


@pytest.mark.parametrize("sent", [b"", ASSIGN, ASSIGN_BY_APP], ids=["unused", "fast-path", "app"])
def test_an_idle_connection_is_closed(short_timeout, sent):
    with short_timeout.connect() as (sock, stream):
        sock.sendall(sent)
        assert stream.read().count(b"HTTP/1.1 ") == bool(sent)


def test_a_client_that_never_reads_is_no_longer_read_from_and_then_dropped(short_timeout):
    batch = raw_request("/v1/assign/batch", b'{"requests": [%b{"unit": 1}]}' % (b'{"unit": 1},' * 499))
    short_timeout.new_records()
    with short_timeout.connect() as (sock, _), pytest.raises(ConnectionError):
        sock.sendall(batch * 10_000)
    # What the kernel's buffers hold, of over a gigabyte of replies that were asked for.
    assert len(short_timeout.new_records()) < 500 * 200


def test_a_client_that_reads_late_gets_every_reply_in_order(worker):
    sizes = [1 + number % 400 for number in range(400)]
    bodies = (b'{"requests": [%b]}' % b",".join([b'{"unit": 1, "expose": false}'] * size) for size in sizes)
    data = b"".join(raw_request("/v1/assign/batch", body) for body in bodies)
    connections = worker.server.server_state.connections
    with worker.connect() as (sock, stream):
        sender = threading.Thread(target=sock.sendall, args=(data,))
        sender.start()
        eventually(
            lambda: any(hasattr(each, "flow") and each.flow.write_paused for each in list(connections))
        )
        assert [read_reply(stream).body.count(b"config_version") for _ in sizes] == sizes
        sender.join()


def test_endless_headers_are_refused(worker):
    with worker.connect() as (sock, stream):
        with suppress(ConnectionError):
            sock.sendall(b"POST /v1/assign HTTP/1.1\r\nX-Long: " + b"a" * MIB)
        assert read_reply(stream).status == 431


def test_an_oversized_body_is_refused_before_it_is_sent(worker):
    with worker.connect() as (sock, stream):
        sock.sendall(raw_request("/v1/events", b"").replace(b"Length: 0", b"Length: %d" % (4 * MIB + 1)))
        assert read_reply(stream).json()["code"] == "body_too_large"


def test_a_chunked_body_has_the_same_limit(worker):
    def chunks(size):
        yield b'{"unit": "u1"}'
        yield b" " * (size - 14)

    assert worker.client.post("/v1/assign", content=chunks(4 * MIB)).status_code == 200
    assert "4 MiB" in problem(worker.client.post("/v1/assign", content=chunks(4 * MIB + 1)), 413)["detail"]


def test_an_offer_to_upgrade_is_declined_and_the_request_is_served(worker):
    offer = raw_request(
        "/v1/assign", b'{"unit": "u1"}', "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"
    )
    with worker.connect() as (sock, stream):
        sock.sendall(offer + offer[:-5])
        assert read_reply(stream).status == 200
        sock.sendall(offer[-5:] + b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % worker.port)
        assert [read_reply(stream).status, read_reply(stream).status] == [200, 400]


@pytest.mark.parametrize(("request_", "cut"), [(ASSIGN, 20), (ASSIGN, -3), (ASSIGN_BY_APP, -3)], ids=range(3))
def test_a_drain_closes_idle_connections_and_finishes_a_request_that_has_begun(own_worker, request_, cut):
    with own_worker.connect() as (idle, idle_stream), own_worker.connect() as (busy, busy_stream):
        idle.sendall(ASSIGN)
        busy.sendall(ASSIGN + request_[:cut])
        assert read_reply(idle_stream).status == read_reply(busy_stream).status == 200
        own_worker.server.should_exit = True
        assert read_reply(idle_stream) is None
        busy.sendall(request_[cut:])
        reply = read_reply(busy_stream)
        assert (reply.status, reply.headers["connection"]) == (200, "close")
    assert len(own_worker.new_records()) == 3
