"""No network or server failure reaches the caller, and only an answer that was used is logged."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from evenhand import AsyncClient, Client, InvalidMessage
from evenhand.client import encoding, request_pool
from evenhand.protocol.messages import ASSIGN_REQUEST
from tests.assignment.client.relay import answer, answer_and_hang_up, drip, forward, hang_up, stall
from tests.assignment.client.world import DEFAULTS
from tests.service.api.harness import KEY
from tests.support.waiting import eventually

RANKINGS = {"sparse": ["a", "b", "a", "c"], "dense": ["x", "y"]}


def done(result):
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize("failure", [stall, drip])
def test_a_late_answer_gives_the_defaults_and_is_never_logged(worker, relay, connect, kind, failure):
    client, relay.behaviour = connect(kind, deadline_s=0.05), failure
    params = done(client.assign("qa-1"))
    assert params == DEFAULTS and params.layers == {} and "deadline" in params.fallback
    page = done(client.interleave("blend", "u5", request="r", rankings=RANKINGS, k=2, offset=1))
    assert (page.items, page.arms) == (["b", "c"], [None, None]) and "deadline" in page.fallback

    relay.behaviour = forward
    relay.released.set()
    eventually(lambda: not client._threads().request_pool._unfinished)
    client.expose(params)
    assert done(client.flush(30)) and worker.new_records() == []
    assert client.stats.fallbacks == 2


def test_the_deadline_covers_looking_the_name_up(relay, connect, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: relay.released.wait() and look_up(*args))
    assert "deadline" in connect(deadline_s=0.05).assign("u1").fallback


def test_a_cancelled_task_logs_nothing(worker, relay, connect):
    client, relay.behaviour = connect(AsyncClient), stall

    async def cancel():
        task = asyncio.create_task(client.assign("u1"))
        await asyncio.to_thread(eventually, lambda: relay.seen)
        task.cancel()
        relay.released.set()
        await asyncio.to_thread(eventually, lambda: not client._threads().request_pool._unfinished)
        assert await client.flush(30) and task.cancelled()

    asyncio.run(cancel())
    assert worker.new_records() == []


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    "failure",
    [hang_up, answer(502, b"<html>"), answer(304), answer(200, b"<html>"), answer(200, b'{"layers": [1]}')],
)
def test_an_outage_gives_the_defaults_until_it_ends(relay, connect, caplog, local, failure):
    relay.behaviour = failure
    client = connect(local=local, ready=False)
    assert all(client.assign("qa-1") == DEFAULTS for _ in range(5))
    assert client.interleave("blend", "u5", request="r", rankings=RANKINGS).items == ["a", "b", "c"]
    assert (client.stats.fallbacks, client.stats.queued) == (6, 0)
    assert caplog.text.count("served the caller's defaults") == 1
    relay.behaviour = forward
    assert client.wait_until_ready(30) and client.assign("qa-1")["model"] == "tower"


def test_a_wrong_key_is_explained_and_not_shown(connect, caplog):
    assert "EVENHAND_API_KEY" in connect(api_key="wrong-secret").assign("u1").fallback
    assert "401" in caplog.text and "wrong-secret" not in caplog.text


def test_https_checks_the_certificate(relay, connect, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    relay.tls, relay.url = context, relay.url.replace("http:", "https:")
    assert "CERTIFICATE_VERIFY_FAILED" in connect().assign("qa-1").fallback
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert connect().assign("qa-1")["model"] == "tower"


def test_a_connection_that_closed_while_idle_costs_no_answer(relay, connect):
    client, relay.behaviour = connect(), answer_and_hang_up
    assert [client.assign("u1").fallback for _ in range(5)] == [None] * 5


def test_calls_that_wait_are_bounded(relay, connect, monkeypatch):
    monkeypatch.setattr(request_pool, "MAX_WAITING", 2)
    client, relay.behaviour = connect(deadline_s=0.05), stall
    eventually(lambda: "already waiting" in client.assign("u1").fallback)


@pytest.mark.parametrize("local", [False, True])
def test_threads_share_a_client(worker, connect, local):
    client = connect(local=local, flush_interval_s=0.001)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda n: client.assign(n).fallback, range(200)))
    assert client.flush(30)
    records = worker.new_records()
    assert sorted(int(each["unit"]) for each in records) == list(range(200))
    assert len({each["id"] for each in records}) == 200


@pytest.mark.parametrize("local", [False, True])
def test_what_the_config_lacks_falls_back_so_that_no_edit_makes_a_caller_raise(connect, local):
    client = connect(local=local)
    assert "rankng" in client.assign("u1", layers=["rankng"]).fallback
    assert "interleaving" in client.interleave("gone", "u1", request="r", rankings=RANKINGS).fallback


@pytest.mark.parametrize("local", [False, True])
def test_an_exposure_can_wait_and_keeps_the_time_of_its_decision(worker, connect, local):
    client = connect(local=local)
    params = client.assign("u1", expose=False)
    client.track("latency", "u1", value=3)
    assert client.flush(30)
    (latency,) = worker.new_records()
    client.expose(params)
    client.expose(params)
    assert client.flush(30)
    first, again = worker.new_records()
    assert first == again and first["type"] == "exposure" and first["time"] <= latency["time"]


@pytest.mark.parametrize("local", [False, True])
def test_a_closed_client_gives_the_defaults(connect, local):
    client = connect(local=local)
    client.close()
    assert "closed" in client.assign("u1").fallback


def test_changing_an_answer_changes_no_other(connect):
    client = connect(local=True)
    first = client.assign("qa-1")
    first["weights"]["fresh"].clear()
    first.layers["ranking"].params["weights"].clear()
    assert client.assign("qa-1")["weights"] == {"fresh": [1, 2]}


def test_a_local_client_sends_no_attribute_but_the_dimensions(relay, connect):
    client = connect(local=True)
    client.assign("u1", attributes={"country": "DE", "email": "a@example.com"})
    assert client.flush(30)
    body = b"".join(body for path, body, _ in relay.seen if path == "/v1/events")
    assert b'"DE"' in body and b"example.com" not in body


def test_a_halt_reaches_a_local_client_and_nothing_undoes_it(editable, worker, relay, connect, caplog):
    client, before = connect(local=True), worker.client.get("/v1/snapshot").content
    eventually(lambda: ("/v1/snapshot", b"", 304) in relay.seen)
    assert client.assign("qa-1")["model"] == "tower"
    worker.admin.post("/v1/experiments/two-tower/halt").raise_for_status()
    eventually(lambda: client.stats.config_version == 2)

    newer = before.replace(b'"format":1', b'"format":99')
    relay.behaviour = hang_up
    relay.script += [answer(200, newer), answer(200, before), answer(200, b"{}"), answer(500), hang_up]
    eventually(lambda: not relay.script)
    assert client.stats.config_version == 2 and client.assign("qa-1")["model"] != "tower"
    assert "failed to refresh its config" in caplog.text
    eventually(lambda: client.stats.config_age_s > 0.2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({}, "unit is required"),
        ({"unit": ""}, "unit must be a string"),
        ({"unit": "é" * 129}, "256 bytes"),
        ({"unit": "\ud800"}, "unit must be fit for JSON"),
        ({"unit": "u", "layers": "ranking"}, "layers must be a list"),
        ({"unit": "u", "attributes": {"tags": [["a"]]}}, "attributes.tags"),
        ({"unit": "u", "attributes": {"who": object()}}, "attributes must be fit for JSON"),
    ],
)
def test_a_bad_call_raises_alike_in_both_modes_even_in_an_outage(relay, connect, call, words):
    relay.behaviour = hang_up
    for local in (False, True):
        with pytest.raises(InvalidMessage, match=words):
            connect(local=local, ready=False).assign(**call)


def test_uuids_and_numpy_values_mean_what_their_json_does():
    request = encoding.request(UUID(int=1), {"device": np.int64(7)}, {"score": np.float32(0.5)}, None)
    assert request["units"] == {"user": str(UUID(int=1)), "device": "7"}
    assert request["attributes"] == {"score": 0.5}


texts = st.text(st.characters(codec=None), max_size=3) | st.sampled_from(["a" * 256, "a" * 257, "\ud800"])
many = st.sampled_from([100, 101]).map(lambda size: dict.fromkeys(map(str, range(size)), "a"))


@given(texts, st.none() | many | st.dictionaries(texts | st.just(1), texts | st.just([]), max_size=2))
def test_the_fast_path_for_plain_calls_agrees_with_the_servers_rules(unit, attributes):
    def outcome(read):
        try:
            request = read()
        except InvalidMessage as error:
            return str(error)
        return request["units"], request.get("attributes")

    message = encoding.optional(unit=unit, attributes=attributes)
    in_full = outcome(lambda: ASSIGN_REQUEST.parse(encoding.encode(message)))
    assert outcome(lambda: encoding.request(unit, None, attributes, None)) == in_full


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": "localhost"}, "url must be like"),
        ({"url": "http://me:secret@localhost"}, "no credentials"),
        ({"api_key": "secret\n"}, "api_key must be"),
        ({"deadline_s": 0}, "deadline_s"),
        ({"poll_interval_s": float("nan")}, "poll_interval_s"),
        ({"max_queue_bytes": "1MB"}, "max_queue_bytes"),
    ],
)
def test_a_bad_option_is_refused_at_once(relay, options, words):
    with pytest.raises(ValueError, match=words) as raised:
        Client(**{"url": relay.url, "api_key": KEY} | options)
    assert "secret" not in str(raised.value)
