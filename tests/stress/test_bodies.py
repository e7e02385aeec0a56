"""Bodies made to cost memory are refused by a server under a memory cap, which goes on serving."""

import json
import re
import select
import socket
from contextlib import ExitStack

import pytest

from evenhand_service.api.dependencies import MAX_ARRIVING_BYTES, MAX_BODY_BYTES
from tests.assignment.config.test_loading import bomb
from tests.service.api.harness import CONFIG, problem, raw_request, read_reply
from tests.stress.capped import MIB, capped_server, send
from tests.support.waiting import eventually

JSON_ROUTES = (
    "/v1/assign",
    "/v1/assign/batch",
    "/v1/events",
    "/v1/interleave",
    "/ofrep/v1/evaluate/flags",
    "/ofrep/v1/evaluate/flags/model",
)
ADMIN_ROUTES = (
    "/v1/explain",
    "/v1/config/rollback",
    "/v1/experiments/grid/halt",
    "/v1/experiments/grid/ship",
)
LARGE_PARAMS = f"  large:\n    defaults: {{text: {'x' * 200_000}}}\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("capped") / "data", CONFIG + LARGE_PARAMS) as server:
        yield server


@pytest.fixture(autouse=True)
def _still_serving(server):
    yield
    assert send(server, "/v1/assign", unit="u1", layers=["ranking"]).json()["config_version"] == 1


def keys(count, value=1):
    return {f"_{number}": value for number in range(count)}


JUNK_JSON = {
    "nested arrays": lambda: "[" * 500_000 + "]" * 500_000,
    "nested objects": lambda: '{"context":' * 300_000 + "1" + "}" * 300_000,
    "nested, and short enough for the fast path": lambda: (
        '{"attributes":' + "[" * 30_000 + "]" * 30_000 + "}"
    ),
    "a million values": lambda: "[" + "{}," * 1_300_000 + "{}]",
    "a long number": lambda: '{"unit": %s}' % ("9" * 4_000_000),
    "a long key": lambda: json.dumps({"rankings": {"x" * MIB: [None] * 9000}, "units": {"x" * MIB: None}}),
}


@pytest.mark.parametrize("name", JUNK_JSON)
def test_junk_within_the_size_limit_gets_a_short_error_from_every_route(server, name):
    body = JUNK_JSON[name]()
    assert len(body) <= MAX_BODY_BYTES
    for client, paths in ((server.client, JSON_ROUTES), (server.admin, ADMIN_ROUTES)):
        for path in paths:
            reply = client.post(path, content=body)
            assert reply.status_code in (400, 422) and len(reply.content) < 5000, path


def test_a_batch_whose_every_entry_has_a_hundred_errors_gets_a_short_error(server):
    body = json.dumps({"events": [keys(95)] * 5000}, separators=(",", ":"))
    assert "too many to list" in problem(server.client.post("/v1/events", content=body), 422)["detail"]


def test_a_body_over_the_limit_is_refused_by_every_route_without_being_kept(server):
    for client, paths in ((server.client, JSON_ROUTES), (server.admin, (*ADMIN_ROUTES, "/v1/config/plan"))):
        for path in paths:
            problem(client.post(path, content=(b" " * MIB for _ in range(8))), 413)


def test_a_form_is_refused_before_it_is_sent_since_anyone_may_send_one(server):
    with socket.create_connection(("127.0.0.1", server.port), 30) as sock, sock.makefile("rb") as stream:
        sock.sendall(raw_request("/sign-in", b" " * MIB, key=None)[:-MIB])
        assert read_reply(stream).status == 413


JUNK_CONFIGS = {
    "an alias bomb": (lambda: bomb("x", 30), "aliases expanded"),
    "nested": (lambda: "[" * 4_000_000, "nest"),
    "errors under a long key": (lambda: json.dumps({"layers": {"x" * MIB: keys(2000)}}), "too long"),
    "errors by aliases": (
        lambda: (
            f"layers:\n  a: &a {json.dumps(keys(1000))}\n"
            + "".join(f"  {number}{'x' * 250}: *a\n" for number in range(245))
        ),
        "too many to list",
    ),
}


@pytest.mark.parametrize("name", JUNK_CONFIGS)
def test_a_config_made_to_cost_memory_is_refused(server, name):
    text, words = JUNK_CONFIGS[name]
    assert words in problem(server.admin.put("/v1/config", content=text()), 422)["detail"]


def test_a_batch_that_asks_for_a_gigabyte_is_told_how_much_fits(server):
    reply = server.client.post("/v1/assign/batch", json={"requests": [{"unit": "u1"}] * 5000})
    fitting = int(re.search(r"holds the first (\d+)", problem(reply, 422)["detail"])[1])
    assert len(send(server, "/v1/assign/batch", requests=[{"unit": "u1"}] * fitting).content) > 63 * MIB


def test_stalled_bodies_hold_a_bounded_amount_and_keep_no_small_request_waiting(server):
    request = raw_request("/v1/assign", b'{"unit": "u1"}'.ljust(MAX_BODY_BYTES))
    with ExitStack() as stack:
        stalled = []
        for _ in range(160):
            stalled.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)))
            stalled[-1].sendall(request[:-1])

        def refused():
            ready = select.select(stalled, [], [], 0)[0]
            return ready if len(stalled) - len(ready) <= MAX_ARRIVING_BYTES // MAX_BODY_BYTES else None

        replies = [read_reply(stack.enter_context(sock.makefile("rb"))) for sock in eventually(refused)]
        codes = {reply.json()["code"] for reply in replies}
        assert "busy" in codes and codes <= {"busy", "too_slow"}
        # Chunked, so that it takes the same way as they did.
        assert server.client.post("/v1/assign", content=iter([b'{"unit": "u1"}'])).status_code == 200
    large = request[-MAX_BODY_BYTES:]
    eventually(lambda: server.client.post("/v1/assign", content=large).status_code == 200)
