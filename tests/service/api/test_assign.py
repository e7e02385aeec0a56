import json
import time

import pytest

from evenhand.bucketing import bucket
from evenhand.protocol.records import unit_hash
from tests.service.api.harness import CONFIG, problem, running_worker


def arm_of(unit):
    return "control" if bucket(f"arm:two-tower:1:{unit}") < 5000 else "treatment"


def assign(worker, **request):
    return worker.client.post("/v1/assign", json=request).raise_for_status().json()


def test_a_unit_gets_its_arm_over_the_defaults_and_one_exposure_is_logged(worker):
    unit = next(f"u{n}" for n in range(99) if arm_of(f"u{n}") == "treatment")
    before_ms = time.time_ns() // 10**6
    answer = assign(worker, unit=unit, id="req-7")
    inside = {"experiment": "two-tower", "phase": 1, "arm": "treatment", "reason": "assigned"}
    outside = {"experiment": None, "phase": None, "arm": None, "reason": "missing_unit"}
    assert answer == {
        "config_version": 1,
        "layers": {
            "ranking": inside | {"params": {"model": "tower", "depth": 3}},
            "layout": outside | {"params": {"columns": 2}},
        },
    }
    (record,) = worker.new_records()
    assert before_ms <= record.pop("time") <= time.time() * 1000
    assert record == {
        "type": "exposure",
        "unit_type": "user",
        "unit": unit,
        "id": "req-7",
        "arms": ["two-tower:1:treatment"],
        "hash": unit_hash(unit),
    }


def test_the_hash_that_picks_a_partition_is_frozen():
    assert [unit_hash(text) for text in ("hello", "test")] == [0x248BFA47, 0xBA6BD213]


def test_each_unit_type_gets_a_record_with_its_own_arms_even_if_it_has_none(worker):
    answer = assign(worker, unit="u1", units={"device": 7, "session": "s"}, attributes={"country": "DE"})
    assert {(r["unit_type"], r["unit"]): r.get("arms") for r in worker.new_records()} == {
        ("user", "u1"): [f"two-tower:1:{arm_of('u1')}"],
        ("device", "7"): [f"grid:1:{answer['layers']['layout']['arm']}"],
        ("session", "s"): None,
    }


def test_nothing_is_logged_without_expose(worker):
    assert assign(worker, unit="u1", expose=False)["layers"]["ranking"]["arm"] == arm_of("u1")
    assert worker.new_records() == []


def test_an_override_is_served_but_not_labelled(worker):
    assert assign(worker, unit="qa-1")["layers"]["ranking"]["reason"] == "override"
    assert "arms" not in worker.new_records()[0]


def test_only_the_layers_asked_for_are_decided_and_each_once(worker):
    reply = worker.client.post("/v1/assign", json={"unit": "u1", "layers": ["ranking", "ranking"]})
    assert reply.text.count('"ranking"') == 1 and "layout" not in reply.text
    assert len(worker.new_records()[0]["arms"]) == 1


@pytest.mark.parametrize(
    ("attributes", "logged"),
    [
        ({"country": "DE", "email": "a@example.com", "premium": True}, ["country=DE", "premium=true"]),
        ({"country": "é" * 5000, "premium": None}, ["country=" + "é" * 64]),
        ({"country": 3.0, "premium": 10}, ["country=3", "premium=10"]),
        ({"email": "a@example.com"}, None),
    ],
)
def test_only_declared_dimensions_are_logged_and_cut_short(worker, attributes, logged):
    assign(worker, unit="u1", attributes=attributes)
    assert worker.new_records()[0].get("dimensions") == logged


@pytest.mark.parametrize("unit", ['a"b\\c', "line\nbreak\x00", " Zoë ", "用户😀", "é" * 128, "%d %b"])
def test_a_unit_is_taken_as_sent(worker, unit):
    assert assign(worker, unit=unit)["layers"]["ranking"]["arm"] == arm_of(unit)
    assert [record["unit"] for record in worker.new_records()] == [unit]


def test_a_batch_answers_in_order_as_single_requests_do(worker):
    requests = [{"unit": n, "time": int(time.time()) * 1000} for n in (*range(50), 2**70)]
    singles, records = [assign(worker, **request) for request in requests], worker.new_records()
    assert worker.client.post("/v1/assign/batch", json={"requests": requests}).json() == {"results": singles}
    assert worker.new_records() == records and records[-1]["unit"] == str(2**70)


def test_a_batch_with_an_unknown_layer_names_each_index_and_logs_nothing(worker):
    requests = [{"unit": "a"}, {"unit": "b", "layers": ["rankng"]}, {"unit": "c", "layers": ["x"]}]
    errors = problem(worker.client.post("/v1/assign/batch", json={"requests": requests}), 422)["errors"]
    assert [error["index"] for error in errors] == [1, 2]
    assert '"rankng"' in errors[0]["detail"]
    assert worker.new_records() == []


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        (b"", "body", "valid JSON"),
        (b"[]", "body", "an object"),
        (b"{}", "unit", "is required"),
        (b'{"unit": "\\ud800"}', "body", "valid JSON"),
        (b'{"unit": "\xff"}', "body", "UTF-8"),
        (b'{"unit": ""}', "unit", "1 to 256 bytes"),
        (json.dumps({"unit": "é" * 129}).encode(), "unit", "1 to 256 bytes"),
        (b'{"unit": 1.5}', "unit", "Got 1.5"),
        (b'{"unit": true}', "unit", "Got true"),
        (b'{"unit": ' + b"9" * 300 + b"}", "unit", "1 to 256 bytes"),
        (b'{"unit": ' + b"9" * 100_000 + b"}", "body", "out of range"),
        (b'{"unit": "a", "units": {"user": "b"}}', "unit", "units.user"),
        (b'{"units": {}}', "units", "not be empty"),
        (b'{"units": {"a\\"b": "x"}}', 'units.a"b', "a name"),
        (b'{"unit": "a", "atributes": {}}', "atributes", "spelling"),
        (b'{"unit": "a", "expose": "false"}', "expose", "boolean"),
        (b'{"unit": "a", "attributes": {"x": NaN}}', "attributes.x", "finite"),
        (b'{"unit": "a", "attributes": {"x": 1e999}}', "attributes.x", "finite"),
        (b'{"unit": "a", "attributes": {"x": {"y": 1}}}', "attributes.x", "a string"),
        (b'{"unit": "a", "attributes": ' + b"[" * 100_000, "body", "recursion"),
        (json.dumps({"unit": "a", "attributes": dict.fromkeys(range(101), 1)}).encode(), "attributes", "100"),
        (b'{"unit": "a", "layers": ["nope"]}', "layers", "ranking, layout"),
        (b'{"unit": "a", "time": 1}', "time", "7 days"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_request_is_told_its_field_and_logs_nothing(worker, body, field, words):
    (error,) = problem(worker.client.post("/v1/assign", content=body), 422)["errors"]
    assert error["field"] == field and words in error["detail"] and len(error["detail"]) < 300
    assert worker.new_records() == []


def test_the_holdout_is_labelled_on_the_record_of_its_unit_type(tmp_path):
    with running_worker(tmp_path, config=CONFIG + "holdout: {name: year, traffic: 0.5}") as worker:
        held = [assign(worker, unit=n)["layers"]["ranking"]["reason"] == "holdout" for n in range(20)]
        phase = worker.runtime.current.snapshot.version.phase("year")
        held_label, rest_label = (phase.label(arm.name) for arm in phase.definition.arms)
        assert set(held) == {True, False}
        assert [record["arms"] for record in worker.new_records()] == [
            [held_label] if out else [f"two-tower:1:{arm_of(n)}", rest_label] for n, out in enumerate(held)
        ]


def test_before_the_first_config_a_worker_is_alive_but_not_ready(tmp_path):
    with running_worker(tmp_path, config=None) as worker:
        assert worker.anonymous.get("/healthz").status_code == 200
        for reply in (worker.anonymous.get("/readyz"), worker.client.post("/v1/assign", json={"unit": "a"})):
            assert "config apply" in problem(reply, 503)["detail"]
        assert problem(worker.admin.get("/v1/config"), 404)["code"] == "no_config"
        worker.admin.put("/v1/config", content=CONFIG)
        assert worker.anonymous.get("/readyz").status_code == 200


@pytest.mark.parametrize("holdout", ["", "holdout: {name: year, traffic: 0.3}"])
def test_each_record_links_the_arms_of_the_other_unit_types_by_every_route(tmp_path, holdout):
    with running_worker(tmp_path, config=CONFIG + holdout) as worker:
        for n in range(12):
            about = {"units": {"user": f"u{n}", "device": f"d{n}", "session": "s"}}
            answer = assign(worker, **about, attributes={"country": "DE"})["layers"].values()
            arms = [f"{each['experiment']}:1:{each['arm']}" for each in answer if each["arm"]]
            worker.post_events(about | {"type": "exposure", "arms": arms}).raise_for_status()
            context = about | {"country": "DE"}
            worker.client.post("/ofrep/v1/evaluate/flags/columns", json={"context": context})
            records = worker.new_records()
            assert len(records) == 9
            for request in (records[:3], records[3:6], records[6:]):
                every = {label for record in request for label in record.get("arms", [])}
                assert every
                for record in request:
                    assert set(record.get("linked_arms", [])) == every - set(record.get("arms", []))
                    assert record.get("linked_arms") != [] and "other_unit_types" not in record
