"""A bandit through each way of calling a worker, with weights that the test publishes."""

from collections import Counter

import pytest
from scipy import stats

from evenhand import Client
from evenhand.assign.weights import PhaseWeights
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.bandit_weights import WEIGHTS, put_weights
from tests.assignment.client.relay import Relay
from tests.service.api.harness import KEY, problem, running_worker
from tests.support.waiting import eventually

CONFIG = """
dimensions: [country]
layers:
  ranking:
    defaults: {model: old, depth: 3}
    experiments:
      rankers:
        kind: bandit
        traffic: 1
        context: [country]
        arms: [{name: a, params: {model: a}}, {name: b, params: {model: b}}, {name: c, params: {model: c}}]
  layout:
    experiments:
      grid: {traffic: 1, arms: [{name: narrow}, {name: wide}]}
  banner:
    unit_type: device
    defaults: {colour: red, size: 1}
    experiments:
      looks: {kind: bandit, traffic: 1, arms: [{name: x}, {name: y, params: {colour: blue, size: 2}}]}
"""
EXPOSURE = {"type": "exposure", "unit": "u1", "id": "r1"}
ARM = {"experiment": "rankers", "phase": 1, "arm": "b"}


@pytest.fixture(scope="module")
def _shared_worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        yield worker


def publish(worker, *buckets, german=None):
    started_ms = worker.runtime.current.snapshot.version.phase("rankers").started_ms
    contexts = [{"context": ["country=DE"], "buckets": german}] if german else []
    weights = PhaseWeights(started_ms=started_ms, time_ms=now_ms(), buckets=buckets, contexts=contexts)
    put_weights(worker.runtime.store, "rankers:1", weights)
    worker.runtime.current.refresh()


def assign(worker, **request):
    return worker.client.post("/v1/assign", json={"unit": "u1"} | request).raise_for_status().json()


def flag(worker, key, **context):
    return worker.client.post(f"/ofrep/v1/evaluate/flags/{key}", json={"context": context})


def test_the_answer_and_each_units_record_carry_the_propensity_and_a_retry_gets_the_same(worker):
    publish(worker, 1000, 2500, 6500)
    first = assign(worker, units={"device": "d1"})
    assert assign(worker, units={"device": "d1"}, id=first["id"]) == first
    ranking, layout, banner = first["layers"].values()
    assert ranking["propensity"] == {"a": 0.1, "b": 0.25, "c": 0.65}[ranking["arm"]]
    assert "propensity" not in layout
    assert {(each["unit"], each["id"], *each["propensities"]) for each in worker.new_records()} == {
        ("u1", first["id"], f"rankers:1:{ranking['arm']}={ranking['propensity']}"),
        ("d1", first["id"], f"looks:1:{banner['arm']}=0.5"),
    }
    assert assign(worker)["id"] != first["id"]
    assert assign(worker, id='"é\\')["id"] == '"é\\'


def test_a_request_that_draws_nothing_is_answered_and_logged_as_ever(worker):
    assert "id" not in assign(worker, layers=["layout"])
    assert [each.keys() & {"id", "propensities"} for each in worker.new_records()] == [set()]


def test_an_exposure_that_is_sent_later_is_logged_like_one_that_was_not(worker):
    answer = assign(worker, id="r1", layers=["ranking"])["layers"]["ranking"]
    fields = {name: answer[name] for name in ("experiment", "phase", "arm", "propensity")}
    label = f"rankers:1:{answer['arm']}"
    listed = {"arms": [label], "propensities": {label: answer["propensity"]}}
    worker.post_events(EXPOSURE | fields, EXPOSURE | listed).raise_for_status()
    direct, *later = ({**each, "time": 0} for each in worker.new_records())
    assert later == [direct, direct]


@pytest.mark.parametrize(
    ("event", "field"),
    [
        (EXPOSURE | ARM, "propensity"),
        ({"type": "exposure", "unit": "u1", "propensity": 0.5} | ARM, "id"),
        (EXPOSURE | {"arms": ["grid:1:wide"], "propensities": {"grid:1:wide": 0.5}}, "propensities"),
        (EXPOSURE | {"arms": ["rankers:1:a"], "propensities": {"rankers:1:b": 0.5}}, "propensities"),
        (EXPOSURE | {"arms": ["rankers:1:a"], "propensities": {"rankers:1:a": 0}}, "propensities"),
        ({"type": "click", "unit": "u1", "propensities": {"rankers:1:a": 0.5}}, "propensities"),
    ],
)
def test_an_exposure_that_could_not_be_weighted_is_refused(worker, event, field):
    assert f"events[0].{field}" in problem(worker.post_events(event), 422)["detail"]
    assert worker.new_records() == []


def test_logged_propensities_match_the_shares_across_a_change_from_batches_and_both_clients(worker):
    def visits(count):
        return [
            {"unit": f"u{n % 7}", "attributes": {"country": "DE" if n % 2 else "US"}} for n in range(count)
        ]

    options = {"api_key": KEY, "deadline_s": 30, "poll_interval_s": 0.02}
    url, seen = f"http://127.0.0.1:{worker.port}", Counter()
    with Client(url, local=True, **options) as local, Client(url, **options) as remote:
        for era, (overall, german) in enumerate(
            [((1000, 2500, 6500), (7000, 2000, 1000)), ((5000, 4500, 500), (1500, 3000, 5500))]
        ):
            publish(worker, *overall, german=german)
            expected = {(arm, count / 10_000) for arm, count in zip("abc", overall, strict=True)}

            def is_current(expected=expected):
                drawn = local.assign("u1", expose=False).layers.get("ranking")
                return drawn and (drawn.arm, drawn.propensity) in expected

            eventually(is_current)
            requests = [each | {"id": f"batch-{era}-{n}"} for n, each in enumerate(visits(3000))]
            worker.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()
            for name, client, count in (("local", local, 3000), ("remote", remote, 100)):
                for number, visit in enumerate(visits(count)):
                    client.assign(**visit, id=f"{name}-{era}-{number}")
                assert client.flush(30)
            for record in worker.new_records():
                [entry] = record["propensities"]
                label, _, propensity = entry.partition("=")
                assert label in record["arms"]
                seen[record["id"].rpartition("-")[0], *record["dimensions"], float(propensity)] += 1
        drawn = remote.assign("u1")
        assert drawn.layers == local.assign("u1", id=drawn.id).layers

    groups = {key[:2] for key in seen}
    assert len(groups) == 12 and sum(seen.values()) == 12_200
    for group in groups:
        own = {key[2]: count for key, count in seen.items() if key[:2] == group}
        assert sum(own) == pytest.approx(1)
        assert stats.chisquare(list(own.values()), [p * sum(own.values()) for p in own]).pvalue > 0.001


def test_flags_that_share_an_exposure_id_are_one_draw(worker):
    context = {"units": {"device": "d1"}}
    for id in map(str, range(10)):
        colour, size = (flag(worker, key, **context, exposureId=id).json() for key in ("colour", "size"))
        assert (colour["value"], size["value"]) in {("red", 1), ("blue", 2)}
        assert (colour["metadata"]["propensity"], colour["metadata"]["exposureId"]) == (0.5, id)
    assert all(each["propensities"] for each in worker.new_records())
    refused = flag(worker, "colour", **context).json()
    assert refused["errorCode"] == "INVALID_CONTEXT" and "exposureId" in refused["errorDetails"]


def test_a_lone_flag_without_an_id_is_given_one_and_a_flag_that_no_arm_sets_is_no_draw(worker):
    metadata = flag(worker, "model", targetingKey="u1").json()["metadata"]
    assert flag(worker, "depth", targetingKey="u1").json()["value"] == 3
    drawn, undrawn = worker.new_records()
    assert drawn["id"] == metadata["exposureId"] and drawn["propensities"][0].endswith(
        f"={metadata['propensity']}"
    )
    assert "arms" not in undrawn


def test_weights_outlast_an_emptied_store_a_restart_and_a_server_that_is_gone(tmp_path):
    def propensities(decide):
        return {decide(str(number)) for number in range(40)}

    def served(worker):
        return propensities(lambda id: assign(worker, id=id)["layers"]["ranking"]["propensity"])

    with running_worker(tmp_path, config=CONFIG) as worker, Relay(worker.port) as relay:
        publish(worker, 2000, 3000, 5000)
        local = Client(relay.url, KEY, local=True, poll_interval_s=0.02)
        assert local.wait_until_ready(30)
        store = worker.runtime.store
        store.drop_note(WEIGHTS, "rankers:1")
        eventually(lambda: store.note(WEIGHTS, "rankers:1"))
        store.put_note(WEIGHTS, "rankers:1", b"damaged")
    with local:
        assert propensities(
            lambda id: local.assign("u1", id=id, expose=False).layers["ranking"].propensity
        ) == {0.2, 0.3, 0.5}
    with running_worker(tmp_path, config=None) as worker:
        assert served(worker) == {0.2, 0.3, 0.5}


def test_new_weights_change_their_own_etag_and_not_the_snapshots(worker):
    etags = {path: worker.client.get(path).headers["etag"] for path in ("/v1/snapshot", "/v1/weights")}

    def statuses():
        return [
            worker.client.get(path, headers={"If-None-Match": tag}).status_code for path, tag in etags.items()
        ]

    assert statuses() == [304, 304]
    publish(worker, 1001, 3000, 5999)
    assert statuses() == [304, 200]
    problem(worker.anonymous.get("/v1/weights"), 401)
