"""OFREP, through OpenFeature's own provider and by hand."""

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from evenhand_service.api.routes import openfeature
from tests.assignment.client.world import CONFIG, without
from tests.service.api.harness import KEY, bearer, scrape

FLAGS = "/ofrep/v1/evaluate/flags"
TREATED, CONTROL = EvaluationContext("qa-1"), EvaluationContext("qa-2")


@pytest.fixture
def flags(worker):
    provider = OFREPProvider(f"http://127.0.0.1:{worker.port}", headers_factory=lambda: bearer(KEY))
    provider.session.trust_env = False
    api.set_provider(provider)
    with provider.session:
        yield api.get_client()
    api.shutdown()


def test_the_provider_reads_every_type_of_parameter(flags):
    details = flags.get_string_details("model", "", TREATED)
    assert (details.value, details.variant, details.reason) == ("tower", "treatment", "TARGETING_MATCH")
    assert details.flag_metadata == {
        "layer": "ranking",
        "reason": "override",
        "experiment": "two-tower",
        "phase": 1,
    }
    assert flags.get_integer_value("depth", 0, TREATED) == 3
    assert flags.get_boolean_value("rerank", False, TREATED) is True
    assert flags.get_object_value("weights", {}, TREATED) == {"fresh": [1, 2]}
    assert [flags.get_float_value("boost", 0.0, who) for who in (CONTROL, TREATED)] == [1.0, 1.5]


def test_a_parameter_that_the_arm_does_not_set_gives_the_codes_default_and_is_still_logged(worker, flags):
    details = flags.get_boolean_details("rerank", False, CONTROL)
    assert (details.value, details.error_code, details.reason) == (False, None, "DISABLED")
    assert len(worker.new_records()) == 1


@pytest.mark.parametrize(("key", "layer"), [("depth", "ranking"), ("columns", "layout")])
def test_an_evaluation_decides_and_logs_what_assign_does_for_that_layer(worker, flags, key, layer):
    for number in range(40):
        attributes, units = {"country": "DE", "build": 390 + number}, {"device": f"d{number}"}
        request = {
            "unit": f"u{number}",
            "units": units,
            "attributes": attributes,
            "id": "r",
            "layers": [layer],
        }
        decided = worker.client.post("/v1/assign", json=request).json()["layers"][layer]
        expected = without(worker.new_records(), "time")
        context = attributes | {"units": units, "exposureId": "r", "nested": {"a": []}}
        details = flags.get_integer_details(key, 0, EvaluationContext(f"u{number}", context))
        assert (details.value, details.variant) == (decided["params"][key], decided["arm"] or "default")
        assert without(worker.new_records(), "time") == expected


@pytest.mark.parametrize(
    ("key", "context", "code", "words"),
    [
        ("modle", TREATED, "FLAG_NOT_FOUND", 'Did you mean "model"'),
        ("a/b é", TREATED, "FLAG_NOT_FOUND", "a/b é"),
        ("model", None, "TARGETING_KEY_MISSING", "targetingKey"),
        ("model", EvaluationContext("u" * 257), "INVALID_CONTEXT", "256 bytes"),
        ("model", EvaluationContext("u", {"units": {"user": "v"}}), "INVALID_CONTEXT", "must equal"),
        (
            "model",
            EvaluationContext("u", {"units": {"device": "d" * 257}}),
            "INVALID_CONTEXT",
            "units.device",
        ),
    ],
)
def test_errors_give_the_provider_its_default_and_log_nothing(worker, flags, key, context, code, words):
    details = flags.get_string_details(key, "mine", context)
    assert (details.value, details.error_code) == ("mine", code) and words in details.error_message
    assert worker.new_records() == []


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", "PARSE_ERROR"),
        (b"", "PARSE_ERROR"),
        (b'{"context": 1}', "INVALID_CONTEXT"),
        (b'{"context": {"targetingKey": ""}}', "TARGETING_KEY_MISSING"),
    ],
)
def test_a_bad_body_is_a_400_in_the_protocols_terms(worker, body, code):
    single, bulk = (worker.client.post(path, content=body) for path in (f"{FLAGS}/model", FLAGS))
    assert (single.status_code, bulk.status_code, bulk.json()["errorCode"]) == (400, 400, code)
    assert single.json() == {"key": "model"} | bulk.json()


def test_the_fast_path_answers_plain_requests_and_the_app_the_rest_alike(worker, monkeypatch):
    through_app, answer_with = [], openfeature.answer_with
    monkeypatch.setattr(openfeature, "answer_with", lambda *a: through_app.append(1) or answer_with(*a))
    counted = scrape(worker.client).get(("evenhand_http_requests_total", "ofrep", "2xx"), 0)
    outcomes = []
    for key, calls in [("model", 0), ("model", 0), ("%6Dodel", 1), ("model?x=1", 2)]:
        reply = worker.client.post(f"{FLAGS}/{key}", json={"context": {"targetingKey": "u5"}})
        outcomes.append((reply.status_code, reply.content, without(worker.new_records(), "time")))
        assert len(through_app) == calls
    assert outcomes == [outcomes[0]] * 4 and len(outcomes[0][2]) == 1
    assert scrape(worker.client)["evenhand_http_requests_total", "ofrep", "2xx"] == counted + 4


def test_bulk_logs_nothing_and_its_etag_covers_the_context_and_the_config(editable, worker):
    def ask(path, user, etag=""):
        body = {"context": {"targetingKey": user}}
        return worker.client.post(path, json=body, headers={"If-None-Match": etag})

    first = ask(FLAGS, "qa-1")
    assert ask(FLAGS, "qa-1", first.headers["etag"]).status_code == 304
    assert ask(FLAGS, "qa-2", first.headers["etag"]).status_code == 200
    assert worker.new_records() == []
    keys = ["boost", "depth", "model", "rerank", "weights", "columns", "searcher"]
    assert first.json()["flags"] == [ask(f"{FLAGS}/{key}", "qa-1").json() for key in keys]
    worker.admin.post("/v1/experiments/two-tower/halt").raise_for_status()
    assert ask(FLAGS, "qa-1", first.headers["etag"]).status_code == 200


@pytest.mark.parametrize(
    "foreign",
    [
        *({"units": units} for units in ("metric", 3, True, None, ["kg"], {})),
        {"units": {"length": {"name": "m"}, "a b": "c", "scale": 0.5, "device": None, "x" * 129: "y"}},
        *({"exposureId": each} for each in (None, "", 0.5, True, {"a": 1})),
        dict.fromkeys(map(str, range(300)), 1),
    ],
    ids=lambda foreign: str(foreign)[:30],
)
def test_a_field_that_cannot_be_ours_changes_nothing(worker, foreign):
    outcomes = []
    for context in ({}, foreign):
        body = {"context": context | {"targetingKey": "u5", "country": "DE"}}
        replies = [worker.client.post(path, json=body) for path in (f"{FLAGS}/model", FLAGS)]
        outcomes.append(
            ([r.raise_for_status().json() for r in replies], without(worker.new_records(), "time"))
        )
    assert outcomes[0] == outcomes[1]


def test_units_that_are_text_are_an_attribute_for_targeting_and_dimensions(editable, worker):
    config = CONFIG.replace("premium]", "units]").replace(
        "build: {gte: 400}}", "units: metric}\n        phase: 2"
    )
    worker.admin.put(
        "/v1/config", content=config.replace("unit_type: device", "unit_type: user")
    ).raise_for_status()
    reasons = {}
    for units in ("metric", "imperial"):
        context = {"targetingKey": "u5", "country": "DE", "units": units}
        reply = worker.client.post(f"{FLAGS}/columns", json={"context": context})
        reasons[units] = reply.json()["metadata"]["reason"]
        assert worker.new_records()[0]["dimensions"] == ["country=DE", f"units={units}"]
    assert reasons == {"metric": "assigned", "imperial": "not_targeted"}


@pytest.mark.parametrize("key", [None, ""])
def test_units_serve_where_a_provider_sends_an_empty_targeting_key(worker, key):
    context = {"targetingKey": key, "units": {"device": "d"}}
    worker.client.post(f"{FLAGS}/columns", json={"context": context}).raise_for_status()
    assert [record["unit"] for record in worker.new_records()] == ["d"]
