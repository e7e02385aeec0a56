"""Requests that say what their sender's clock reads, and requests dated before a phase."""

import time
from datetime import UTC, datetime

import pytest

from evenhand_service.runtime.clock import now_ms
from tests.assignment.client.world import CONFIG
from tests.service.api.harness import problem, running_worker

DAY_MS = 86_400_000
CLICK = {"type": "click", "unit": "u1"}
EXPOSURE = {"type": "exposure", "unit": "u1", "arms": []}
RANKINGS = {"sparse": [1, 2], "dense": [3, 4]}


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        time.sleep(0.05)  # The tests date requests 20 ms back, and within the phases.
        yield worker


@pytest.fixture(params=["keep-alive", "close"], ids=["fast-path", "app"])
def post(_shared, request):
    def post(path, body):
        reply = _shared.client.post(f"/v1/{path}", json=body, headers={"Connection": request.param})
        return reply, _shared.new_records()

    return post


@pytest.fixture
def page(post):
    pages = ({"unit": n, "experiment": "blend", "request": "r", "rankings": RANKINGS} for n in range(99))
    return next(page for page in pages if post("interleave", page)[1])


@pytest.mark.parametrize("error_ms", [-30 * DAY_MS, -250, 0, 360_000, 400 * DAY_MS])
def test_every_route_moves_stated_times_to_the_servers_clock(post, page, error_ms):
    sent = {"sent_at": now_ms() + error_ms}
    dated = {"unit": "u1", "time": sent["sent_at"] - 20}
    for path, body in [
        ("events", {"events": [CLICK | dated]} | sent),
        ("events", {"events": [EXPOSURE | dated]} | sent),
        ("assign", dated | sent),
        ("assign/batch", {"requests": [dated]} | sent),
        ("assign/batch", {"requests": [dated | sent]}),
        ("interleave", dated | page | sent),
    ]:
        before_ms = now_ms()
        _, (record,) = post(path, body)
        assert before_ms <= record["time"] + 20 <= now_ms(), body


def test_an_event_with_no_time_is_stamped_at_arrival_and_the_others_keep_their_distance(post):
    sent_at = datetime(2001, 1, 1, tzinfo=UTC)
    events = [CLICK, CLICK | {"time": "2000-12-31T23:59:58Z"}]
    reply, (undated, dated) = post("events", {"events": events, "sent_at": sent_at.isoformat()})
    assert reply.json() == {"accepted": 2}
    assert undated["time"] - dated["time"] == 2000 and 0 <= now_ms() - undated["time"] < 30_000


def test_one_requests_clock_does_not_move_the_next_in_its_batch(post):
    stated_ms = now_ms()
    requests = [{"unit": "a", "time": 5, "sent_at": 5}, {"unit": "b", "time": stated_ms}]
    assert post("assign/batch", {"requests": requests})[1][1]["time"] == stated_ms


@pytest.mark.parametrize("age_ms", [7 * DAY_MS + 1, -300_001])
def test_the_age_limits_hold_for_the_corrected_time(post, age_ms):
    sent_at = now_ms() + age_ms
    reply, _ = post("events", {"events": [CLICK | {"time": sent_at - age_ms}], "sent_at": sent_at})
    assert "after sent_at" in problem(reply, 422)["detail"]


def test_an_exposure_that_comes_back_from_interleave_is_corrected_once(post, page):
    before_ms = now_ms()
    reply, _ = post("interleave", page | {"expose": False, "sent_at": now_ms() - DAY_MS})
    _, (record,) = post("events", {"events": [reply.json()["exposure"]], "sent_at": now_ms() - DAY_MS})
    assert before_ms <= record["time"] <= now_ms()


def test_measured_bounds_move_exposures_by_the_lower_and_outcomes_by_the_upper(post):
    stated_ms = now_ms() - 9000
    events = [event | {"time": stated_ms} for event in (EXPOSURE, CLICK)]
    reply, records = post("events", {"events": events, "sent_at": stated_ms, "clock_offset": [4990, 5010]})
    assert [record["time"] - stated_ms for record in records] == [4990, 5010]
    assert stated_ms + 9000 <= reply.json()["received_at"] <= now_ms()


def test_bounds_that_sent_at_disproves_are_passed_over(post):
    stated_ms = now_ms() + DAY_MS
    batch = {"events": [CLICK | {"time": stated_ms}], "sent_at": stated_ms, "clock_offset": [0, 0]}
    reply, (record,) = post("events", batch)
    assert record["time"] == reply.json()["received_at"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        *(({"sent_at": bad}, "sent_at") for bad in (-1, 10**400, 1e300, True, None, "today")),
        *(({"sent_at": 1, "clock_offset": bad}, "clock_offset") for bad in ([], [1], [2, 1], [1, 2, 3], 4)),
        ({"clock_offset": [0, 0]}, "clock_offset"),
    ],
)
def test_a_bad_clock_names_its_field(post, fields, field):
    reply, records = post("events", {"events": [CLICK]} | fields)
    assert (problem(reply, 422)["errors"][0]["field"], records) == (field, [])


def test_a_request_dated_before_a_phase_is_history(_shared, post, page):
    started_ms = _shared.runtime.current.snapshot.version.phase("two-tower").started_ms
    request = {"units": {"user": "u5", "device": "d"}, "attributes": {"country": "DE", "build": 500}}
    answer, enrolled = post("assign", request | {"time": started_ms})
    assert all(record["arms"] and record["linked_arms"] for record in enrolled)
    assert post("interleave", page | {"time": started_ms})[1]
    for time_ms in (started_ms - 1, started_ms - 6 * DAY_MS):
        reply, records = post("assign", request | {"time": time_ms})
        assert reply.json() == answer.json() and len(records) == 2
        assert not any("arms" in record or "linked_arms" in record for record in records)
        assert post("interleave", page | {"time": time_ms})[1] == []
        assert post("interleave", page | {"time": time_ms, "expose": False})[0].json()["exposure"] is None
        believed = EXPOSURE | {"arms": ["two-tower:1:control"], "time": time_ms}
        assert post("events", {"events": [believed]})[1][0]["arms"] == ["two-tower:1:control"]


def test_a_dated_request_enrols_in_the_phases_that_had_begun(tmp_path):
    with running_worker(tmp_path, config=CONFIG) as worker:
        time.sleep(0.002)
        worker.admin.put("/v1/config", content=CONFIG.replace("targeting:", "phase: 2\n        targeting:"))
        started_ms = worker.runtime.current.snapshot.version.phase("grid", 2).started_ms
        request = {"units": {"user": "u5", "device": "d"}, "attributes": {"country": "DE", "build": 500}}
        worker.client.post("/v1/assign", json=request | {"time": started_ms - 1})
        user, device = worker.new_records()
        assert "kept-back:1:everyone_else" in user["arms"] and "arms" not in device
