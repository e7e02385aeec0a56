"""The manual's clients in Go, Java and Node, built from the page and run against a real worker."""

import json

import pytest

from tests.assignment.client import relay as faults
from tests.assignment.client.world import without
from tests.callers.toolchains import build, example, run
from tests.service.api.harness import KEY, running_worker

CONFIG = """
dimensions: [country]
layers:
  ranking:
    defaults: {model: popular}
    experiments:
      personal-ranking:
        traffic: 0.8
        targeting: {country: DE}
        arms: [{name: control}, {name: treatment, params: {model: personal}}]
  banner:
    experiments:
      offers: {kind: bandit, traffic: 1, arms: [{name: a, params: {offer: 1}}, {name: b, params: {offer: 2}}]}
  layout:
    experiments:
      grid: {traffic: 1, arms: [{name: narrow}, {name: wide}], overrides: {alice: wide}}
  devices:
    unit_type: device
"""


@pytest.fixture(scope="module")
def _shared_worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        yield worker


@pytest.fixture
def worker(_shared_worker):
    _shared_worker.new_records()
    return _shared_worker


@pytest.fixture
def relay(worker):
    with faults.Relay(worker.port) as relay:
        yield relay


def batches(relay):
    return [json.loads(body) for path, body, _ in relay.seen if path == "/v1/events"]


def test_an_example_serves_the_arm_and_logs_what_assign_would(patient, worker):
    done = run(patient, EVENHAND_URL=f"http://127.0.0.1:{worker.port}", EVENHAND_API_KEY=KEY)
    assert (done.stdout, done.stderr) == ("personal\n", "")
    exposure, click = worker.new_records()
    assert (click["type"], click["unit"], click["request"]) == ("click", "alice", exposure["id"])
    assert len(exposure["arms"]) == 2 and exposure["propensities"]
    request = {"unit": "alice", "id": exposure["id"], "attributes": {"country": "DE"}}
    worker.client.post("/v1/assign", json=request).raise_for_status()
    [assigned] = worker.new_records()
    # The order of a record's arms means nothing, and Go walks a map in a random order.
    assert sorted(exposure["arms"]) == sorted(assigned["arms"])
    assert without([exposure], "time", "arms") == without([assigned], "time", "arms")


def test_an_example_retries_a_batch_with_the_same_ids_and_a_new_sent_at(patient, relay):
    relay.script.extend([faults.forward, faults.lose_the_reply, faults.answer(503)])
    assert run(patient, EVENHAND_URL=relay.url, EVENHAND_API_KEY=KEY).stderr == ""
    first, again, *_ = batches(relay)
    assert first["events"] == again["events"]
    assert all(event["id"] and event["time"] <= first["sent_at"] for event in first["events"])
    assert first["sent_at"] < again["sent_at"]


def test_an_example_that_is_refused_serves_its_default_and_says_why_without_retrying(patient, relay):
    done = run(patient, EVENHAND_URL=relay.url, EVENHAND_API_KEY="wrong")
    assert done.stdout == "popular\n"
    assert "lost 1 events" in done.stderr and done.stderr.count("needs the API key") == 2
    assert [(path, status) for path, _, status in relay.seen] == [("/v1/assign", 401), ("/v1/events", 401)]


def test_past_its_deadline_an_example_serves_its_default_and_logs_no_exposure(
    language, relay, worker, tmp_path
):
    def drip_an_assignment(handler):
        if handler.path == "/v1/assign":
            handler.ask_upstream()
            faults.drip(handler)
        else:
            faults.forward(handler)

    relay.behaviour = drip_an_assignment
    command = build(language, example(language), tmp_path)
    assert run(command, EVENHAND_URL=relay.url, EVENHAND_API_KEY=KEY).stdout == "popular\n"
    assert [record["type"] for record in worker.new_records()] == ["click"]


def test_an_example_needs_no_key_where_the_server_has_none(patient, tmp_path):
    with running_worker(tmp_path, config=CONFIG, api_key=None) as worker:
        done = run(patient, EVENHAND_URL=f"http://127.0.0.1:{worker.port}")
    assert (done.stdout, done.stderr) == ("personal\n", "")
