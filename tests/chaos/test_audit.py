"""The audit of requests that are answered after a phase began, although they are dated before it."""

import random

import pytest

from tests.chaos.audit import audit, misses
from tests.chaos.fleet import Fleet
from tests.chaos.traffic import Client, Traffic


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path, workers=1) as fleet:
        fleet.configure()
        yield fleet


def assign(traffic, time_ms):
    client = Client(traffic, 0, random.Random(1))
    entries = [{"unit": f"u{number}", "time": time_ms, "id": f"{time_ms}-{number}"} for number in range(50)]
    assert client.attempt("exposure", entries) is traffic.acknowledged
    client.disconnect()
    return [entry | {"type": "exposure"} for entry in entries]


def test_a_request_that_waited_through_the_start_of_a_phase_is_not_lost(fleet):
    traffic, started_ms = Traffic(fleet.nodes, seed=1, rate=1), fleet.version().phase("steady", 1).started_ms
    # Its first attempt went to a worker that was stopping.
    traffic.unanswered.add(assign(traffic, started_ms - 1))
    assign(traffic, started_ms)

    found = audit(fleet, traffic)

    assert misses(found.lossless_rows()) == []
    [steady] = [report for report in found.reports if "c" in report["arms"]]
    assert sum(arm["exposures"] for arm in steady["arms"].values()) == 50


def test_a_record_or_an_arm_that_the_archive_lacks_is_still_lost(fleet):
    traffic, started_ms = Traffic(fleet.nodes, seed=1, rate=1), fleet.version().phase("steady", 1).started_ms
    exposure = {"type": "exposure", "unit": "u0", "time": started_ms, "id": "without-its-arm"}
    client = Client(Traffic(fleet.nodes, seed=1, rate=1), 0, random.Random(1))
    client.attempt("exposure", [{"unit": "u0", "time": started_ms, "id": exposure["id"], "layers": []}])
    client.disconnect()
    traffic.unanswered.add([exposure])
    traffic.acknowledged.add([exposure | {"arms": ["steady:1:a"]}])
    traffic.acknowledged.add(
        [exposure | {"time": started_ms - 1, "id": "never-sent", "arms": ["steady:1:a"]}]
    )

    found = audit(fleet, traffic)

    assert (found.missing, found.surplus) == (2, 0)
    assert found.differences
