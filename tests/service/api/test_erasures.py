"""The erasure routes, on a worker with no consumer: so nothing is ever done, unless the test says so."""

import pytest

from evenhand.protocol.records import unit_key
from evenhand_service.state import erasures
from evenhand_service.state.erasures import ErasureProgress, Node, read_request
from tests.service.api.harness import problem
from tests.support.traces import traces
from tests.support.waiting import eventually

UNIT = "forget-me-please"


def post(worker, *units, key=None, wait=0, **fields):
    headers = {"Idempotency-Key": key} if key else {}
    body = {"units": units, **fields}
    return worker.admin.post("/v1/erasures", json=body, params={"wait": wait}, headers=headers)


def test_an_unfinished_erasure_is_202_names_what_it_awaits_and_stores_only_keys(own_worker, tmp_path, caplog):
    reply = post(own_worker, UNIT, 7, UNIT, key=f"ticket-{UNIT}", wait=0.2, unit_type="device")
    answer, store = reply.json(), own_worker.runtime.store
    assert (reply.status_code, answer["done"], answer["units"], answer["records"]) == (202, False, 2, None)
    assert "consumer of partition 0" in answer["waiting_for"]
    assert own_worker.admin.get(reply.headers["location"]).json() == answer
    assert own_worker.admin.get("/v1/archive/status").json() == {"archive": None, "erasures": [answer]}
    request = read_request(store, answer["id"])
    assert request.keys == tuple(unit_key("device", unit) for unit in (UNIT, "7", UNIT))
    assert not traces(UNIT, tmp_path) and UNIT not in caplog.text + reply.text

    done = ErasureProgress.of(request).model_copy(update={"done": True, "records": 3, "waiting_for": None})
    store.put_note(erasures.PROGRESS, request.id, done.model_dump_json().encode())
    store.drop_note(erasures.REQUESTS, request.id)
    again = post(own_worker, UNIT, 7, UNIT, key=f"ticket-{UNIT}", unit_type="device")
    assert (again.status_code, again.json()["records"]) == (200, 3)
    eventually(lambda: not list(tmp_path.rglob("*.request")))


def test_only_the_same_key_with_the_same_units_is_the_same_erasure(own_worker):
    first = post(own_worker, "a", key="k").json()
    assert post(own_worker, "a", key="k").json() == first
    others = [post(own_worker, "b", key="k"), post(own_worker, "a"), post(own_worker, "a")]
    others += [post(own_worker, "a", key="k", unit_type="device")]
    assert len({first["id"], *(reply.json()["id"] for reply in others)}) == 5


def test_a_request_that_only_a_lost_node_had_is_404_and_can_be_sent_again(own_worker):
    request, store = erasures.ErasureRequest.of("user", ["a"], "k", 0), own_worker.runtime.store
    store.put_note(erasures.PROGRESS, request.id, ErasureProgress.of(request).model_dump_json().encode())
    problem(own_worker.admin.get(f"/v1/erasures/{request.id}"), 404)
    assert post(own_worker, "a", key="k").status_code == 202
    assert read_request(store, request.id).keys == request.keys


def test_the_most_units_are_taken_at_their_longest_and_one_more_is_refused(own_worker):
    units = [f"{number:0256}" for number in range(erasures.MAX_UNITS)]
    assert "at most 100000" in problem(post(own_worker, *units, "u"), 422)["detail"]
    assert not own_worker.runtime.store.note_keys(erasures.REQUESTS)
    assert post(own_worker, *units).json()["units"] == erasures.MAX_UNITS


@pytest.mark.parametrize(
    "body",
    [{}, {"units": []}, {"units": "u1"}, {"units": [""]}, {"units": [1.5]}, {"units": ["u"], "type": "x"}],
)
def test_a_bad_request_erases_nothing(worker, body):
    problem(worker.admin.post("/v1/erasures", json=body), 422)
    assert not worker.runtime.store.note_keys(erasures.REQUESTS)


@pytest.mark.parametrize("id", ["0" * 24, "x" * 300, "%00"])
def test_an_unknown_erasure_is_404(worker, id):
    assert problem(worker.admin.get(f"/v1/erasures/{id}"), 404)["code"] == "not_found"


def test_only_a_node_that_is_down_can_be_forgotten(own_worker):
    store = own_worker.runtime.store
    store.put_note(erasures.NODES, "gone", Node(host="web-3", seen_ms=0).model_dump_json().encode())
    eventually(lambda: "embedded" in erasures.read_nodes(store))
    assert problem(own_worker.admin.delete("/v1/nodes/embedded"), 409)["code"] == "node_running"
    assert own_worker.admin.delete("/v1/nodes/gone").json() == {"node": "gone", "host": "web-3"}
    problem(own_worker.admin.delete("/v1/nodes/gone"), 404)
