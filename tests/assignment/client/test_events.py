"""Every event is delivered, or else counted and logged."""

import time
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest

from evenhand import InvalidMessage
from evenhand.protocol.messages import MAX_AGE_MS
from tests.assignment.client.relay import answer, forward, hang_up, lose_the_reply, stall
from tests.support.waiting import eventually


def test_events_leave_by_themselves_with_the_time_of_the_call(worker, connect):
    client, then = connect(flush_interval_s=0.01), datetime.now(UTC).replace(microsecond=0)
    client.track("purchase", "u1", value=Decimal("19.5"), id="o-5", time=then)
    client.track("shown", units={"device": 4}, request="r", item=np.int64(3), propensity=np.float32(0.25))
    called_ms = time.time() * 1000
    eventually(lambda: client.stats.sent == 2)
    purchase, shown = worker.new_records()
    assert (purchase["value"], purchase["id"], purchase["time"]) == (19.5, "o-5", then.timestamp() * 1000)
    assert (shown["unit"], shown["item"], shown["propensity"]) == ("4", "3", 0.25) and shown[
        "time"
    ] <= called_ms


def test_a_burst_goes_in_batches_without_waiting_for_the_interval(worker, relay, connect):
    client = connect()
    for number in range(12_000):
        client.track("click", number)
    eventually(lambda: client.stats.sent)
    assert client.flush(30) and len(relay.seen) < 10
    assert [int(record["unit"]) for record in worker.new_records()] == list(range(12_000))


def test_a_batch_is_sent_again_unchanged_until_it_is_confirmed(worker, relay, connect):
    client = connect()
    relay.script += [forward, answer(503), lose_the_reply, answer(401), answer(200, b"<html>")]
    client.track("click", "u1")
    assert client.flush(30)
    first, again = worker.new_records()
    assert first == again and first["id"]
    assert (client.stats.sent, client.stats.dropped, client.stats.queued) == (1, 0, 0)


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ({"type": "a click"}, "type must be a name"),
        ({"unit": None}, "unit is required"),
        ({"value": float("nan")}, "value must be"),
        ({"value": "3"}, "value must be"),
        ({"type": "latency"}, "value is required"),
        ({"time": datetime.now()}, "with an offset"),
        ({"time": time.time()}, "7 days"),
        ({"item": object()}, "item must be"),
    ],
)
def test_an_invalid_event_raises_at_the_call_and_is_not_queued(connect, event, words):
    client = connect()
    with pytest.raises(InvalidMessage, match=words):
        client.track(**{"type": "click", "unit": "u1"} | event)
    assert (client.stats.queued, client.stats.dropped) == (0, 1)


def test_events_that_the_server_refuses_are_dropped_alone(worker, connect, caplog):
    client = connect()
    client.track("click", "first")
    expires_ms = int(time.time() * 1000) + 500
    client.track("click", "grows-old", time=expires_ms - MAX_AGE_MS)
    for _ in range(150):
        client.track("purchase", "lacks-a-value")
    client.track("click", "last")
    eventually(lambda: time.time() * 1000 > expires_ms + 1)
    assert client.flush(30)
    assert [record["unit"] for record in worker.new_records()] == ["first", "last"]
    assert (client.stats.sent, client.stats.dropped) == (2, 151)
    eventually(lambda: "dropped events (151 so far)" in caplog.text)
    assert "7 days" in caplog.text


def test_a_batch_too_large_for_a_proxy_is_split(worker, relay, connect):
    relay.behaviour = lambda handler: (answer(413) if len(handler.body) > 300 else forward)(handler)
    client = connect()
    for number in range(20):
        client.track("click", number, item="x" * 250 if number == 7 else None)
    assert client.flush(30)
    assert [int(record["unit"]) for record in worker.new_records()] == [*range(7), *range(8, 20)]
    assert (client.stats.sent, client.stats.dropped) == (19, 1)


def test_an_outage_fills_the_queue_and_no_more_memory_than_that(worker, relay, connect, caplog):
    client, relay.behaviour = connect(max_queue_bytes=100_000), hang_up
    tracemalloc.start()
    for number in range(4000):
        client.track("click", number)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    stats = client.stats
    assert held_bytes < 1_000_000 and stats.dropped > 2000 and stats.queued + stats.dropped == 4000
    assert not client.flush(0.01)

    relay.behaviour = forward
    client.close(30)
    assert [int(record["unit"]) for record in worker.new_records()] == list(range(stats.queued))
    assert caplog.text.count("dropped events") == 2 and f"({stats.dropped} so far)" in caplog.text


def test_closing_gives_up_in_time_and_counts_what_is_left(relay, connect, caplog):
    client, relay.behaviour = connect(), stall
    client.track("click", "u1")
    client.close(0.05)
    client.track("click", "u2")
    assert (client.stats.sent, client.stats.dropped, client.stats.queued) == (0, 2, 0)
    assert "closed before" in caplog.text


ONE_ARM = {"type": "exposure", "unit": "u9", "experiment": "two-tower", "phase": 1, "arm": "control"}
ARMS = {"type": "exposure", "unit": "u9", "arms": ["two-tower:1:control"]}


def test_every_form_of_exposure_event_enters_the_holdout(worker):
    worker.client.post("/v1/assign", json={"unit": "u9", "layers": []})
    (held,) = worker.new_records()[0]["arms"]
    on_device = ONE_ARM | {"experiment": "grid", "arm": "wide", "units": {"device": "d", "session": "s"}}
    worker.post_events(ONE_ARM, ARMS, ONE_ARM | dict.fromkeys(("experiment", "phase", "arm")), on_device)
    assert [(record["unit"], record["arms"]) for record in worker.new_records()] == [
        *[("u9", ["two-tower:1:control", held])] * 2,
        ("u9", [held]),
        ("d", ["grid:1:wide"]),
        ("u9", [held]),
    ]


def test_the_holdout_goes_by_the_exposures_time_and_not_its_arrival(editable, worker):
    worker.admin.post("/v1/experiments/kept-back/halt").raise_for_status()
    phase = worker.runtime.current.snapshot.version.phase("kept-back")
    times_ms = (phase.started_ms - 1, phase.started_ms, phase.ended_ms - 1, phase.ended_ms)
    worker.post_events(*(ARMS | {"time": time_ms} for time_ms in times_ms))
    assert [len(record["arms"]) for record in worker.new_records()] == [1, 2, 2, 1]


def test_a_holdout_arm_that_is_sent_is_believed(worker):
    sent = [["kept-back:1:holdout"], ["kept-back:1:everyone_else"]]
    worker.post_events(*(ARMS | {"arms": arms} for arms in sent))
    assert [record["arms"] for record in worker.new_records()] == sent


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"type": "click"}, "only for an exposure"),
        ({"arm": "control"}, "in place of"),
        ({"arms": ["control"]}, "experiment:phase:arm"),
        ({"arms": ["two-tower:2:control"]}, "have run"),
        ({"arms": ["blend:1:dense"]}, "A/B"),
        ({"arms": ["two-tower:1:control", "two-tower:1:treatment"]}, "only once"),
        ({"arms": ["grid:1:wide"]}, "must hold a device"),
    ],
)
def test_bad_arms_are_refused(worker, fields, words):
    reply = worker.post_events(ARMS | fields)
    assert reply.status_code == 422 and words in reply.json()["detail"]
    assert worker.new_records() == []
