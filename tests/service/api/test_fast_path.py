"""The fast path must give the same replies and records as stock uvicorn does, one request at a time."""

import json
import socket
import time
from contextlib import suppress
from itertools import accumulate, pairwise
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from evenhand_service.api.connection import Connection
from evenhand_service.api.head_cache import HeadCache
from evenhand_service.api.ofrep import BULK_PATH
from tests.service.api.harness import KEY, raw_request, read_reply, running_worker, scrape
from tests.support.waiting import eventually

NOW_MS = int(time.time() * 1000)
units = st.one_of(st.sampled_from(["u1", "qa-1", "Zoë", ""]), st.integers(0, 10**6))
assigns = st.fixed_dictionaries(
    {"unit": units, "time": st.just(NOW_MS)},
    optional={
        "units": st.just({"device": "d1"}),
        "attributes": st.just({"country": "DE"}),
        "layers": st.sampled_from([["ranking"], [], ["nope"]]),
        "expose": st.booleans(),
    },
)
events = st.fixed_dictionaries(
    {"type": st.sampled_from(["click", "latency"]), "unit": units, "time": st.just(NOW_MS)},
    optional={"value": st.floats(-5, 5)},
)
calls = st.one_of(
    st.tuples(st.just("/v1/assign"), assigns),
    st.tuples(
        st.just("/v1/assign/batch"), st.fixed_dictionaries({"requests": st.lists(assigns, max_size=3)})
    ),
    st.tuples(st.just("/v1/events"), st.fixed_dictionaries({"events": st.lists(events, max_size=3)})),
    st.tuples(
        st.sampled_from([BULK_PATH, f"{BULK_PATH}/nope"]),
        st.fixed_dictionaries({"context": st.fixed_dictionaries({"targetingKey": units})}),
    ),
)


def chunked(path, body, *extra):
    head = raw_request(path, b"", "Transfer-Encoding: chunked", *extra).replace(b"Content-Length: 0\r\n", b"")
    return head + b"5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (body[:5], len(body) - 5, body[5:])


def one_chunk(path, body, *extra, key=KEY, trailer=""):
    head = raw_request(path, b"", "Transfer-Encoding: chunked", *extra, key=key)
    chunks = b"%x\r\n%b\r\n0\r\n%b\r\n" % (len(body), body, trailer.encode())
    return head.replace(b"Content-Length: 0\r\n", b"") + chunks


def traced(path, body, *extra, **options):
    return raw_request(path, body, f"X-Request-Id: {uuid4()}", *extra, **options)


UNUSUAL_REQUESTS = [
    traced,
    lambda path, body: traced(path, body, key=KEY[::-1]),
    lambda path, body: traced(path, body, "Connection: keep-alive"),
    lambda path, body: b"\r" + traced(path, body),
    one_chunk,
    chunked,
    lambda path, body: chunked(path, body + b" " * 70_000),
    lambda path, body: chunked(path, body[:-1]),
    lambda path, body: chunked(path, body).removesuffix(b"\r\n") + b"X-Trailer: 1\r\n\r\n",
    lambda path, body: raw_request(path, body, "If-None-Match: *"),
    lambda path, body: raw_request(path, body).replace(b"Bearer", b"bearer"),
    lambda path, body: raw_request(path, body, key=None),
    lambda path, body: raw_request(path, body, key=KEY[:-1]),
    lambda path, body: raw_request(path, body, key=f"{KEY} \t"),
    lambda path, body: raw_request(path, body, "Authorization: Bearer other"),
    lambda path, body: raw_request(path, body, "Origin: http://other.example"),
    lambda path, body: raw_request(path, body, "Origin: http://localhost"),
    lambda path, body: raw_request(path, body, "Expect: 100-continue"),
    lambda path, body: raw_request(path, body, "Content-Encoding: gzip"),
    lambda path, body: raw_request(path, body, method="PUT"),
    lambda path, body: raw_request(f"{path}?x=1", body),
    lambda path, body: raw_request(path, body[:-1]),
    lambda path, body: raw_request(path, b""),
    lambda path, body: raw_request(path, body + b" " * 70_000),
    lambda path, body: raw_request(path, body).replace(b"Content-Length", b"CONTENT-LENGTH"),
    lambda path, body: raw_request("/healthz", b"", method="GET"),
    lambda path, body: raw_request("/v1/snapshot", b"", "If-None-Match: *", method="GET"),
]
CLOSING_REQUESTS = [
    lambda path, body: traced(path, body, "Connection: close"),
    lambda path, body: traced(path, body, "Connection: keep-alive", "Connection: close"),
    lambda path, body: raw_request(path, body, "Connection: close"),
    lambda path, body: raw_request(path, body).replace(b"HTTP/1.1", b"HTTP/1.0"),
    lambda path, body: raw_request(path, body, "Connection: keep-alive").replace(b"HTTP/1.1", b"HTTP/1.0"),
    lambda path, body: raw_request(path, body[:-1], "Connection: close"),
    lambda path, body: raw_request(path, body, "Connection: close") + raw_request(path, body),
    lambda path, body: chunked(path, body, "Connection: close"),
    lambda path, body: raw_request(path, body, "Content-Length: 1"),
    lambda path, body: raw_request(path, body, "Transfer-Encoding: chunked"),
    lambda path, body: raw_request(path, body, "no colon"),
    lambda path, body: chunked(path, body).replace(b"\r\n5\r\n", b"\r\nzz\r\n"),
    lambda path, body: b"\x16\x03\x01 not HTTP",
]


def requests(shapes):
    return st.builds(lambda shape, call: shape(call[0], json.dumps(call[1]).encode()), shapes, calls)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("stock"), http=HttpToolsProtocol) as worker:
        yield worker


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("fast-path")) as worker:
        yield worker


def comparable(reply):
    if reply.status == 400:
        return 400  # uvicorn words this one as plain text, and the fast path as a problem.
    # The two servers' clocks differ, and so the times in their dates and their snapshots' tags.
    headers = {name: None if name in ("date", "etag") else value for name, value in reply.headers.items()}
    return reply.status, headers, reply.body


@settings(max_examples=500)
@given(
    st.lists(
        requests(
            st.booleans().flatmap(lambda odd: st.sampled_from(UNUSUAL_REQUESTS if odd else [raw_request]))
        ),
        max_size=7,
    ),
    requests(st.sampled_from(CLOSING_REQUESTS)),
    st.none() | st.lists(st.floats(0, 1), max_size=6),
)
def test_the_same_bytes_get_the_same_replies_and_records_with_and_without_the_fast_path(
    stock, fast, earlier, last, cuts
):
    expected = []
    with stock.connect() as (sock, stream):
        for request in (*earlier, last):
            sock.sendall(request)
            expected.append(comparable(read_reply(stream)))

    data = b"".join((*earlier, last))
    between_requests = accumulate(map(len, earlier))
    offsets = between_requests if cuts is None else sorted(int(cut * len(data)) for cut in cuts)
    with fast.connect() as (sock, stream):
        # The server hangs up as soon as it has seen enough of a malformed request.
        with suppress(ConnectionError):
            for start, end in pairwise([0, *offsets, len(data)]):
                sock.sendall(data[start:end])
                time.sleep(0.001)
        replies = [comparable(read_reply(stream)) for _ in expected]
        with suppress(ConnectionResetError):
            assert read_reply(stream) is None
    assert (replies, fast.new_records()) == (expected, stock.new_records())


def test_a_request_split_at_any_byte_is_answered_on_the_fast_path_without_the_app(worker, monkeypatch):
    monkeypatch.setattr(Connection, "on_headers_complete", lambda _: pytest.fail("left the fast path"))
    request = raw_request("/v1/assign", b'{"unit": "u1"}')
    with worker.connect() as (sock, stream):
        for cut in range(1, len(request)):
            sock.sendall(request[:cut])
            time.sleep(0.001)
            sock.sendall(request[cut:])
            assert read_reply(stream).status == 200
    assert len(worker.new_records()) == len(request) - 1


@pytest.mark.parametrize("path", ["/v1/assign", BULK_PATH, f"{BULK_PATH}/model"])
@pytest.mark.parametrize(
    ("shape", "closes"),
    [
        (chunked, False),
        (lambda path, body: raw_request(path, body, "Connection: Upgrade", "Upgrade: h2c"), False),
        (lambda path, body: raw_request(path, body, "Connection: close"), True),
        (lambda path, body: raw_request(path, body).replace(b"HTTP/1.1", b"HTTP/1.0"), True),
    ],
    ids=["chunked", "upgrade", "close", "http-1.0"],
)
def test_common_kinds_of_request_take_the_fast_path(worker, path, shape, closes):
    body = b'{"unit": "u1"}' if path == "/v1/assign" else b'{"context": {"targetingKey": "u1"}}'
    before = scrape(worker.client)["evenhand_fast_path_requests_total",]
    with worker.connect() as (sock, stream):
        sock.sendall(shape(path, body))
        reply = read_reply(stream)
        assert (reply.status, reply.headers.get("connection") == "close") == (200, closes)
        assert not closes or read_reply(stream) is None
    assert scrape(worker.client)["evenhand_fast_path_requests_total",] == before + 1
    assert len(worker.new_records()) == (path != BULK_PATH)


def test_a_bulk_evaluation_has_the_same_tag_on_the_fast_path_as_in_the_app(worker):
    body = {"context": {"targetingKey": "u1"}}
    tag = worker.client.post(BULK_PATH, json=body).headers["etag"]
    assert worker.client.post(BULK_PATH, json=body, headers={"If-None-Match": tag}).status_code == 304


def test_a_cached_head_is_not_parsed_again_and_authorises_no_other_request(own_worker, monkeypatch):
    def status(data):
        sock.sendall(data)
        return read_reply(stream).status

    first, second = (raw_request("/v1/assign", b'{"unit": "u%d"}' % number) for number in (1, 2))
    with own_worker.connect() as (sock, stream):
        assert status(first) == 200
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "data_received", lambda *_: pytest.fail("parsed again"))
            assert status(second) == 200
        assert (status(first + second), read_reply(stream).status) == (200, 200)
        assert status(first.replace(KEY.encode(), KEY.upper().encode())) == 401
    with own_worker.connect() as (sock, stream):
        assert status(first.replace(b'"u1"', b"true")) == 422
    with own_worker.connect() as (sock, stream):
        # Here the known bytes are the body of a request that has begun.
        assert status(first + raw_request("/v1/events", second).removesuffix(second)) == 200
        assert status(second) == 422
    assert [record["unit"] for record in own_worker.new_records()] == ["u1", "u2", "u1", "u2", "u1"]


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
@pytest.mark.parametrize("shape", [raw_request, one_chunk])
def test_a_known_head_with_a_new_trace_needs_no_checks(own_worker, monkeypatch, shape, connection):
    for number in range(3):
        extra = f"X-Request-Id: {uuid4()}", f"Connection: {connection}"
        with own_worker.connect() as (sock, stream):
            sock.sendall(shape("/v1/assign", b'{"unit": "u%d"}' % number, *extra))
            assert read_reply(stream).status == 200
            assert connection != "close" or read_reply(stream) is None
        monkeypatch.setattr(Connection, "data_received", lambda *_: pytest.fail("parsed by the connection"))
    assert [record["unit"] for record in own_worker.new_records()] == ["u0", "u1", "u2"]


def test_a_known_head_authorises_none_that_differs_in_what_is_checked(own_worker):
    path, body, same_origin = "/v1/assign", b'{"unit": "u1"}', "Origin: http://localhost"
    good, bad = f"Authorization: Bearer {KEY}", "Authorization: Bearer other"
    shouted = f"AUTHORIZATION: Bearer {KEY}"
    pairs = [
        (traced(path, body), traced(path, body, key=KEY[::-1]), 401),
        (traced(path, body), traced(path, body, good, bad, key=None), 401),
        (traced(path, body), traced(path, body, method="PUT"), 405),
        (traced(path, body), traced("/v1/events", body), 422),
        (traced(path, body, shouted), traced(path, body, shouted, key="other"), 401),
        (traced(path, body, same_origin), traced(path, body, "Origin: http://other.example"), 403),
        (traced(path, body, same_origin), traced(path, body, same_origin).replace(b"t: local", b"t: x"), 403),
        (traced(path, body, "Sec-Fetch-Site: none"), traced(path, body, "Sec-Fetch-Site: cross-site"), 403),
        (one_chunk(path, body, good, key=None), one_chunk(path, body, key=None, trailer=f"{good}\r\n"), 401),
    ]
    for known, other, refusal in pairs:
        for request, status in ((known, 200), (known, 200), (other, refusal)):
            with own_worker.connect() as (sock, stream):
                sock.sendall(request)
                assert read_reply(stream).status == status, request
    assert len(own_worker.new_records()) == 2 * len(pairs)


def test_a_trailer_closes_the_connection_whether_or_not_its_head_is_known(own_worker):
    for trailer in ("Connection: close\r\n", "", "Connection: close\r\n"):
        with own_worker.connect() as (sock, stream):
            sock.sendall(
                one_chunk("/v1/assign", b'{"unit": "u1"}', "Connection: keep-alive", trailer=trailer)
            )
            reply = read_reply(stream)
            assert (reply.status, reply.headers.get("connection")) == (200, "close" if trailer else None)


def test_the_cache_keeps_nothing_of_other_requests_and_no_head_for_long(own_worker, monkeypatch):
    cache = HeadCache({})
    for request in (whole := raw_request("/v1/erasures", b'{"units": ["erased"]}'), whole[:-1]):
        assert cache.look_up(request) is None
        assert "erased" not in repr(vars(cache)) and KEY not in repr(vars(cache))
    access = own_worker.runtime.access
    with own_worker.connect() as (sock, stream):
        sock.sendall(raw_request("/v1/assign", b'{"unit": "u1"}'))
        assert read_reply(stream).status == 200 and access.accepted_heads
    monkeypatch.setattr("evenhand_service.api.access.monotonic", lambda: time.monotonic() + 61)
    eventually(lambda: not access.accepted_heads)


def test_requests_that_arrive_together_share_one_journal_write(worker, monkeypatch):
    journal, writes = worker.runtime.journal, []
    append = journal.append
    monkeypatch.setattr(
        journal, "append", lambda hashes, bodies: (writes.append(len(bodies)), append(hashes, bodies))
    )
    with worker.connect() as (sock, stream):
        sock.sendall(raw_request("/v1/assign", b'{"unit": "u1"}') * 20)
        sock.shutdown(socket.SHUT_WR)
        assert [read_reply(stream).status for _ in range(20)] == [200] * 20
    assert writes == [20]
