"""A wrong clock loses nothing and reorders nothing, and whatever is lost reaches the report."""

import json
import random
import time

import pytest

from evenhand import Client
from evenhand.client import clock_offset
from evenhand_service.runtime.clock import now_ms
from tests.assignment.client.relay import answer, forward, hang_up, lose_the_reply
from tests.service.api.harness import KEY
from tests.service.api.test_dropped import dropped
from tests.support.evenhand import Server
from tests.support.waiting import eventually

DAY_MS = 86_400_000
BOTH_MODES = pytest.mark.parametrize("local", [False, True])


@pytest.fixture
def set_clock(monkeypatch):
    """Only the client's."""
    return lambda error_ms: monkeypatch.setattr(
        clock_offset, "time_ns", lambda: time.time_ns() + error_ms * 10**6
    )


def delayed(handler):
    time.sleep(0.3)
    forward(handler)


@BOTH_MODES
@pytest.mark.parametrize("error_ms", [-30 * DAY_MS, -5000, 0, 360_000, 3 * DAY_MS])
def test_a_click_follows_its_exposure_though_the_exposure_is_delayed(
    worker, relay, connect, set_clock, local, error_ms
):
    set_clock(error_ms)
    client, before_ms = connect(local=local, poll_interval_s=600), now_ms()
    params = client.assign("u5")
    assigned_ms = now_ms()

    def click_while_it_travels(handler):
        client.track("click", "u5", request=params.id)
        delayed(handler)

    relay.script += [forward, click_while_it_travels]
    assert client.flush(30) and client.flush(30)
    exposure, click = worker.new_records()
    assert exposure["time"] <= click["time"] and click["request"] == exposure["id"]
    assert before_ms - 2000 < exposure["time"] <= assigned_ms and click["time"] < now_ms()
    assert any(label.startswith("two-tower:1:") for label in exposure["arms"])


@pytest.mark.parametrize("error_ms", [-DAY_MS, 360_000])
def test_the_order_holds_against_what_the_server_stamps(worker, relay, connect, set_clock, error_ms):
    set_clock(error_ms)
    client, relay.behaviour = connect(local=True, poll_interval_s=600), delayed
    worker.client.post("/v1/assign", json={"unit": "theirs"})
    client.track("click", "theirs")
    client.assign("ours")
    worker.post_events({"type": "click", "unit": "ours"})
    assert client.flush(30)
    times = {(record["unit"], record["type"]): record["time"] for record in worker.new_records()}
    assert all(times[unit, "exposure"] <= times[unit, "click"] for unit in ("theirs", "ours"))


def test_no_delays_let_an_exposure_move_further_than_a_later_outcome(monkeypatch):
    draw = random.Random(1)
    for _ in range(2000):
        offset, true_ms = clock_offset.ClockOffset(), draw.choice([-1, 1]) * int(10 ** draw.uniform(0, 4))
        client_ms, furthest = 0, float("-inf")
        for _ in range(8):
            there, back = (int(10 ** draw.uniform(-1, 3.7)) for _ in range(2))
            monkeypatch.setattr(
                clock_offset, "now_ms", lambda answered_ms=client_ms + there + back: answered_ms
            )
            offset.measure(client_ms, client_ms + there + true_ms)
            client_ms += there + back
            exposures, outcomes = offset.bounds
            furthest = max(furthest, exposures)
            assert furthest <= outcomes
            assert exposures - clock_offset.TOLERANCE_MS <= true_ms <= outcomes + clock_offset.TOLERANCE_MS


def test_a_clock_that_is_set_is_measured_again_and_each_attempt_reads_it(worker, relay, connect, set_clock):
    client = connect()
    for error_ms in (0, -DAY_MS, 360_000):
        set_clock(error_ms)
        relay.script += [forward, lose_the_reply, answer(503)]
        before_ms = now_ms()
        client.track("click", "u1")
        assert client.flush(30)
        first, again = worker.new_records()
        assert first == again and abs(first["time"] - before_ms) < 2000
        lost, taken = (json.loads(body)["sent_at"] - error_ms for _, body, _ in relay.seen[-2:])
        assert before_ms <= lost < taken <= now_ms()


@BOTH_MODES
def test_an_answer_has_the_id_of_its_exposure_even_after_a_fallback(worker, connect, local):
    client = connect(local=local)
    ids = [client.assign("u1").id, client.assign("u1", id=7).id]
    assert client.flush(30) and [record["id"] for record in worker.new_records()] == ids and ids[1] == "7"
    fallback = client.assign("u1", layers=["absent"])
    assert fallback.fallback and fallback.id not in ("", *ids)


@BOTH_MODES
def test_a_page_is_logged_with_the_lengths_of_a_short_list(worker, connect, local):
    client = connect(local=local)
    for unit in range(9):
        client.interleave("blend", unit, request="r", rankings={"sparse": [1, 2, 3], "dense": []}, k=2)
    assert client.flush(30)
    logged = {(*record["arms"], *record["lengths"]) for record in worker.new_records()}
    assert logged == {("blend:1:sparse", 2, 0), ("blend:1:dense", 0, 2)}


def test_every_kind_of_loss_is_reported_with_no_further_event(editable, worker, connect):
    client = connect(max_queue_bytes=200, flush_interval_s=0.01)
    client.track("click", "u1", item="too large for the queue" * 10)
    eventually(lambda: dropped(worker) == 1)
    client.track("purchase", "lacks-a-value")
    eventually(lambda: dropped(worker) == 2)
    client.track("click", "u1", time=now_ms() - 20 * DAY_MS)
    eventually(lambda: dropped(worker) == 3)
    client.close()
    client.track("click", "too-late")
    eventually(lambda: dropped(worker) == 4 == client.stats.dropped)


def test_lost_replies_do_not_inflate_the_count(editable, worker, relay, connect):
    client = connect(max_queue_bytes=1)

    def lose_another(handler):
        client.track("click", "u1")
        lose_the_reply(handler)

    relay.script += [lose_the_reply, lose_another, hang_up]
    client.track("click", "u1")
    assert client.flush(30) and dropped(worker) == 2


def test_closing_reports_what_it_could_not_deliver(editable, worker, relay, connect):
    relay.behaviour = lambda handler: (hold if json.loads(handler.body)["events"] else forward)(handler)

    def hold(handler):
        relay.released.wait()

    client = connect()
    for unit in range(3):
        client.track("click", unit)
    client.close(0.5)
    eventually(lambda: dropped(worker) == 3)


def test_closing_reports_the_events_that_its_last_batch_lost(editable, worker, connect):
    client = connect()
    client.track("purchase", "lacks-a-value")
    client.close(30)
    assert dropped(worker) == 1


def test_a_server_that_refuses_every_batch_costs_no_event(worker, relay, connect):
    client, relay.behaviour = connect(), answer(422, b'{"errors": [{"field": "sent_at", "index": null}]}')
    client.track("click", "u1")
    assert not client.flush(0.3)
    relay.behaviour = forward
    assert client.flush(30) and len(worker.new_records()) == 1


def test_a_fast_clock_loses_nothing_and_a_full_queue_fails_health(tmp_path, set_clock):
    with Server(tmp_path, api_key=KEY).start() as server:
        server.apply("layers: {ranking: {experiments: {e: {traffic: 1, arms: [{name: a}, {name: b}]}}}}")

        def report():
            return server.admin.get("/v1/experiments/e/results").json()

        def counted():
            arms = report()["arms"].values()
            return sum(arm["units"] for arm in arms), sum(arm["events"]["click"]["count"] for arm in arms)

        set_clock(360_000)
        with Client(server.url, KEY, local=True) as client:
            assert client.wait_until_ready(30)
            for unit in range(5000):
                client.assign(unit)
                client.track("click", unit)
        eventually(lambda: counted() == (5000, 5000), ignoring=(KeyError,))
        assert report()["health"]["dropped_events"]["status"] == "pass"

        with Client(server.url, KEY, max_queue_bytes=1000) as client:
            for unit in range(5000):
                client.track("click", unit)
        lost = client.stats.dropped
        eventually(lambda: report()["health"]["dropped_events"]["observed"] == {"events": lost})
        assert report()["health"]["dropped_events"]["status"] == "fail"
        eventually(lambda: counted() == (5000, 10_000 - lost))


def test_a_correct_clock_with_the_coarse_ticks_of_windows_is_not_taken_for_a_slow_one(monkeypatch):
    monkeypatch.setattr(clock_offset, "_TICK_MS", 16)
    monkeypatch.setattr(clock_offset, "now_ms", lambda: 1600)
    offset = clock_offset.ClockOffset()
    offset.measure(sent_ms=1600, received_ms=1615)
    assert offset.bounds == (0, 0)
