import time
from datetime import datetime, timedelta, timezone

import pytest

from evenhand.config.loading import load_config
from evenhand.protocol.records import unit_hash
from evenhand.versions import edits
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.loss_log import read_missing
from tests.service.api.harness import CONFIG, problem, running_worker, scrape
from tests.support.waiting import eventually

CLICK = {"type": "click", "unit": "u1"}
EXPOSURE = {"type": "exposure", "unit": "u1", "experiment": "two-tower", "phase": 1, "arm": "control"}


def test_an_event_is_journalled_for_each_of_its_units_before_it_is_acknowledged(worker):
    now_ms = int(time.time() * 1000)
    fields = {"type": "purchase", "value": 19.9, "id": "o-5", "request": "r", "time": now_ms}
    reply = worker.post_events(fields | {"units": {"user": "u1", "device": 4}, "item": 12})
    assert (reply.status_code, reply.json()) == (202, {"accepted": 1})
    assert worker.new_records() == [
        fields
        | {"item": "12", "unit_type": unit_type, "unit": unit, "hash": unit_hash(unit)}
        | {"other_unit_types": [other]}
        for unit_type, unit, other in (("user", "u1", "device"), ("device", "4", "user"))
    ]


def test_a_time_with_an_offset_becomes_epoch_milliseconds(worker):
    moment = datetime.now(timezone(timedelta(hours=-9.5))).replace(microsecond=123_999) - timedelta(days=6)
    worker.post_events(CLICK | {"time": moment.isoformat()})
    assert worker.new_records()[0]["time"] == int(moment.timestamp()) * 1000 + 123


def test_an_exposure_is_believed_as_sent_and_logged_for_the_unit_type_of_its_phase(worker):
    worker.post_events(
        EXPOSURE
        | {"experiment": "grid", "arm": "wide", "units": {"device": "d"}, "attributes": {"country": "FR"}}
    )
    (record,) = worker.new_records()
    assert (record["unit"], record["arms"], record["dimensions"]) == ("d", ["grid:1:wide"], ["country=FR"])


def test_an_exposure_to_no_experiment_is_logged_without_arms(worker):
    worker.post_events(EXPOSURE | dict.fromkeys(("experiment", "phase", "arm")))
    assert set(worker.new_records()[0]) == {"type", "unit_type", "unit", "time", "hash"}


@pytest.mark.parametrize(
    ("event", "field", "words"),
    [
        ({"unit": "u1"}, "type", "required"),
        ({"type": "click"}, "unit", "required"),
        (CLICK | {"type": "a click"}, "type", "a name"),
        (CLICK | {"type": "click\n"}, "type", "a name"),
        (CLICK | {"type": "latency"}, "value", "required"),
        (CLICK | {"type": "purchase"}, "value", "required"),
        (CLICK | {"value": "1"}, "value", "number"),
        (CLICK | {"value": True}, "value", "number"),
        (CLICK | {"value": 1e16}, "value", "1000000000000000"),
        (CLICK | {"value": -(10**400)}, "value", "number"),
        (CLICK | {"time": "2027-01-02T10:00:00"}, "time", "offset"),
        (CLICK | {"time": "2027-13-02T10:00:00Z"}, "time", "month"),
        (CLICK | {"time": "0001-01-01T00:00:00+23:00"}, "time", "7 days"),
        (CLICK | {"time": int(time.time())}, "time", "milliseconds"),
        (CLICK | {"time": 10**400}, "time", "5 minutes"),
        (CLICK | {"lengths": [1, 2]}, "lengths", "pairs"),
        (CLICK | {"arm": "control"}, "type", "exposure"),
        (CLICK | {"type": "exposure"}, "experiment", "required"),
        (EXPOSURE | {"arm": None}, "experiment", "null"),
        (EXPOSURE | {"arm": "treatmnt"}, "arm", "control, treatment"),
        (EXPOSURE | {"phase": 2}, "phase", "latest is 1"),
        (EXPOSURE | {"experiment": "other"}, "experiment", "has run"),
        (EXPOSURE | {"experiment": "grid", "arm": "wide"}, "units", "device"),
    ],
)
def test_one_bad_event_refuses_the_whole_batch(worker, event, field, words):
    (error,) = problem(worker.post_events(CLICK, event), 422)["errors"]
    assert (error["index"], error["field"]) == (1, f"events[1].{field}") and words in error["detail"]
    assert worker.new_records() == []


@pytest.mark.parametrize(("minutes", "status"), [(4, 202), (6, 422), (-10_079, 202), (-10_081, 422)])
def test_time_may_lie_from_seven_days_before_arrival_to_five_minutes_after(worker, minutes, status):
    assert worker.post_events(CLICK | {"time": (time.time() + 60 * minutes) * 1000}).status_code == status


@pytest.mark.parametrize("value", [b"NaN", b"Infinity", b"1e999"])
def test_a_value_must_be_finite(worker, value):
    body = b'{"events": [{"type": "x", "unit": "u", "value": %b}]}' % value
    assert "finite" in problem(worker.client.post("/v1/events", content=body), 422)["detail"]


def test_every_bad_index_of_a_full_batch_is_named(worker):
    events = [[CLICK, {"type": "latency", "unit": "u"}, {"colour": 1}][n % 3] for n in range(5000)]
    errors = problem(worker.post_events(*events), 422)["errors"]
    assert {error["index"] for error in errors} == {n for n in range(5000) if n % 3}


def test_a_batch_holds_up_to_five_thousand(worker):
    assert worker.post_events(*[CLICK] * 5000).json() == {"accepted": 5000}
    assert "at most 5000" in problem(worker.post_events(*[CLICK] * 5001), 422)["detail"]
    requests = {"requests": [{"unit": "u"}] * 5001}
    assert "at most 5000" in problem(worker.client.post("/v1/assign/batch", json=requests), 422)["detail"]
    assert len(worker.new_records()) == 5000


@pytest.mark.parametrize(
    "body",
    [
        b'{"events": [' + b"0," * 2_000_000 + b"0]}",
        b'{"events": [{' + b"".join(b'"%x":0,' % n for n in range(100_000)) + b'"type": "x"}]}',
    ],
    ids=["values", "unknown fields"],
)
def test_a_flood_of_errors_gets_a_short_answer(worker, body):
    assert len(problem(worker.client.post("/v1/events", content=body), 422)["errors"]) == 1


def test_an_exposure_to_a_phase_that_another_worker_just_started_is_accepted(own_worker):
    elsewhere = ConfigSync(own_worker.runtime.settings, own_worker.runtime.store)
    for phase in (2, 3, 4):
        config = load_config(CONFIG.replace("overrides:", f"phase: {phase}\n        overrides:"))
        elsewhere.commit(lambda now, config=config: edits.apply(now, config, author="a", now_ms=0))
        assert own_worker.post_events(EXPOSURE | {"phase": phase}, EXPOSURE).status_code == 202


@pytest.mark.parametrize("route_to_app", [{}, {"Connection": "close"}], ids=["fast-path", "app"])
def test_a_full_journal_refuses_events_and_counts_the_exposures_that_it_misses(tmp_path, route_to_app):
    with running_worker(tmp_path, journal_quota_bytes=1) as worker:
        worker.client.headers.update(route_to_app)
        reply = worker.post_events(CLICK, CLICK)
        assert problem(reply, 503)["code"] == "journal_full" and reply.headers["retry-after"] == "1"
        for expose in (True, True, True, False):
            reply = worker.client.post("/v1/assign", json={"unit": "u1", "expose": expose})
            assert reply.json()["layers"]["ranking"]["reason"] == "assigned"

        samples = scrape(worker.anonymous)
        assert samples["evenhand_events_refused_total",] == 2
        assert samples["evenhand_events_accepted_total",] == 0
        assert samples["evenhand_exposures_unlogged_total",] == 3
        assert samples["evenhand_assignments_total",] == 4
        assert worker.new_records() == []
        eventually(lambda: sum(each.records for each in read_missing(worker.runtime.store).values()) == 3)
