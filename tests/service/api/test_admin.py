import json
import re

import pytest

from evenhand.assign.engine import Snapshot
from evenhand.versions.model import Version
from tests.service.api.harness import CONFIG, problem, scrape

DEEPER = CONFIG.replace("depth: 3", "depth: 4")


def ranking(worker):
    return worker.client.post("/v1/assign", json={"unit": "u1"}).json()["layers"]["ranking"]


def test_the_config_as_shown_applies_again_and_changes_nothing(worker):
    shown = worker.admin.get("/v1/config")
    assert shown.json()["layers"]["ranking"]["experiments"]["two-tower"]["buckets"] == [[0, 10_000]]
    done = worker.admin.put("/v1/config", content=shown.content, headers={"If-Match": shown.headers["etag"]})
    assert (done.json()["version"], done.json()["changed"]) == (1, False)


def test_an_apply_is_served_at_once_recorded_with_its_author_and_can_be_rolled_back(own_worker):
    admin = own_worker.admin
    done = admin.put("/v1/config", content=DEEPER, headers={"Evenhand-Author": "Zo%C3%AB%1B"}).json()
    assert (done["version"], done["changed"], ranking(own_worker)["params"]["depth"]) == (2, True, 4)
    assert admin.post("/v1/config/rollback", json={"version": 1}).json()["version"] == 3
    assert ranking(own_worker)["params"]["depth"] == 3
    history = admin.get("/v1/config/history").json()["versions"]
    assert [(each["author"], each["action"]) for each in history] == [
        ("admin", "apply"),
        ("Zoë", "apply"),
        ("admin", "rollback"),
    ]
    assert admin.get("/v1/config/history/2").json()["layers"]["ranking"]["defaults"]["depth"] == 4


def test_a_halt_serves_the_defaults_and_outlasts_the_next_apply(own_worker):
    admin = own_worker.admin
    assert admin.post("/v1/experiments/two-tower/halt", json={"reason": "too slow"}).json()["changed"]
    assert ranking(own_worker)["reason"] == "halted"
    assert not admin.post("/v1/experiments/two-tower/halt").json()["changed"]
    assert admin.put("/v1/config", content=DEEPER).json()["halted"] == ["two-tower"]
    assert "too slow" in admin.get("/v1/config/history").text
    assert "too slow" not in own_worker.client.get("/v1/snapshot").text


@pytest.mark.parametrize(
    ("body", "headers", "status", "line"),
    [
        (CONFIG.replace("traffic: 1", "traffic: 0.5", 1), {}, 409, 10),
        (CONFIG.replace("traffic: 1", "traffic: 2", 1), {}, 422, 10),
        (b"layers: {}\n# caf\xe9", {}, 422, 2),
        ("", {}, 422, None),
        (DEEPER, {"If-Match": '"7"'}, 412, None),
        (DEEPER, {"If-Match": "soon"}, 412, None),
        (DEEPER, {"Content-Encoding": "gzip"}, 415, None),
    ],
    ids=["unsafe", "invalid", "latin-1", "empty", "stale", "bad etag", "compressed"],
)
def test_a_refused_apply_says_where_and_changes_nothing(worker, body, headers, status, line):
    details = problem(worker.admin.put("/v1/config", content=body, headers=headers), status)
    assert line is None or details["errors"][0]["line"] == line
    assert worker.admin.get("/v1/config").json()["version"] == 1


def test_plan_and_explain_change_and_log_nothing(worker):
    assert worker.admin.post("/v1/config/plan", content=DEEPER).json()["changed"]
    explained = worker.admin.post("/v1/explain", json={"unit": "u1"}).json()
    assert explained["config_version"] == 1 and worker.new_records() == []
    assert explained["layers"]["ranking"].pop("steps")
    assert explained["layers"]["ranking"] == ranking(worker)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v1/experiments/two-towr/halt", None, 404, "two-tower"),
        ("POST", "/v1/experiments/two-tower/halt", {"reasn": ""}, 422, "reasn"),
        ("GET", "/v1/experiments/two-towr/results", None, 404, "two-towr"),
        ("GET", "/v1/experiments/two-tower/results?phase=9", None, 404, "9"),
        ("GET", "/v1/experiments/two-tower/results?phase=last", None, 422, "phase"),
        ("GET", "/v1/experiments/two-tower/results?by=colour", None, 404, "colour"),
        ("GET", "/v1/config/history/9", None, 404, "version 9"),
        ("POST", "/v1/config/rollback", {"version": 10**30}, 404, "no version"),
        ("POST", "/v1/config/rollback", {}, 422, "version is required"),
        ("POST", "/v1/explain", {"unit": "u", "layers": ["x"]}, 422, "ranking, layout"),
        ("GET", "/v1/nothing%ff", None, 404, "/docs"),
        ("GET", "/v1/assign", None, 405, "takes POST"),
    ],
)
def test_a_mistake_gets_a_problem_that_names_it(worker, method, path, body, status, words):
    assert words in problem(worker.admin.request(method, path, json=body), status)["detail"]


def test_the_snapshot_decides_as_the_server_does_and_is_sent_only_when_it_changed(own_worker):
    first = own_worker.client.get("/v1/snapshot")
    local = Snapshot(Version.model_validate_json(first.content))
    assert local.decide({"user": "u1"}, {})[0].arm == ranking(own_worker)["arm"]
    cached = {"If-None-Match": f'"other", W/{first.headers["etag"]}'}
    assert own_worker.client.get("/v1/snapshot", headers=cached).status_code == 304
    own_worker.admin.put("/v1/config", content=DEEPER)
    assert own_worker.client.get("/v1/snapshot", headers=cached).json()["version"] == 2


def test_what_callers_send_never_becomes_a_label(worker):
    before = scrape(worker.admin)
    for number in range(20):
        worker.client.get(f"/path-{number}")
        worker.post_events({"type": f"type-{number}", "unit": number})
    after = scrape(worker.admin)
    assert after.keys() == before.keys()
    for series in (
        ("evenhand_http_requests_total", "other", "4xx"),
        ("evenhand_http_requests_total", "events", "2xx"),
        ("evenhand_http_request_duration_seconds_bucket", "+Inf", "events"),
        ("evenhand_records_journalled_total",),
    ):
        assert after[series] - before[series] == 20


def test_a_worker_assigns_while_it_generates_the_openapi_document(worker, monkeypatch):
    def generate():
        return {"status": worker.client.post("/v1/assign", json={"unit": "u", "expose": False}).status_code}

    monkeypatch.setattr(worker.server.config.app, "openapi", generate)
    assert worker.anonymous.get("/openapi.json").json() == {"status": 200}


def test_the_openapi_document_gives_every_body_a_schema_that_resolves(worker):
    spec = worker.anonymous.get("/openapi.json").json()
    schemas = spec["components"]["schemas"]
    assert set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(spec))) <= {
        f"#/components/schemas/{n}" for n in schemas
    }
    bodiless = ("/v1/sign-in-code", "/v1/archive/flush", "/v1/experiments/{name}/ramp/resume")
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            assert "application/problem+json" in operation["responses"]["default"]["content"]
            assert ("requestBody" in operation) == (
                method not in ("get", "delete") and path not in bodiless
            ), path
    assert schemas["Event"]["required"] == ["type"] and "verdict" in schemas["Report"]["properties"]


def test_the_docs_page_loads_everything_from_this_server(worker):
    links = re.findall(r'(?:src|href)="([^"]+)"', worker.anonymous.get("/docs").text)
    assert len(links) == 3
    for link in links:
        assert link.startswith("swagger/")
        assert worker.anonymous.get(link).status_code == 200
