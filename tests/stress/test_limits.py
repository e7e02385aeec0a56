"""Each kind of input past its limit, at its most costly and as markup, on a server under a memory cap."""

import json
from html import unescape
from urllib.parse import quote

import pytest

from evenhand.config.metrics import MAX_CONDITIONS, MAX_STEPS
from evenhand_service.results.tried_metrics import MAX_TRIED
from tests.assignment.config.test_loading import bomb
from tests.service.api.harness import CONFIG, problem
from tests.service.dashboard.site import MARKUP
from tests.service.history.archives import AWKWARD
from tests.stress.capped import MIB, capped_server, results, send, settle
from tests.support.children import children
from tests.support.waiting import eventually

LARGE_ID = 2**60
RESULTS = "/v1/experiments/two-tower/results"
FORM = {"opened": "1", "step": "plan", "name": "new", "layer": "ranking", "kind": "ab"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("capped") / "data") as server:
        yield server
        assert server.admin.get("/v1/config").json()["version"] == 1


def numbered(pattern, count, value):
    return {pattern.format(number): value for number in range(count)}


def tried(count=1, **metric):
    return {"metric": [f"m{number}: {json.dumps(metric | {'cap': number + 1})}" for number in range(count)]}


PROPERTIES = {
    "at most 20 properties": lambda: numbered("p{}", 9000, 1),
    "at most 256 bytes": lambda: {"p": "x" * 4_000_000},
    "1 to 256 bytes": lambda: {"x" * 4_000_000: 1},
    "must be text": lambda: {"p": json.loads("[" * 100 + "]" * 100)},
}


@pytest.mark.parametrize("words", PROPERTIES)
def test_properties_past_a_limit_get_a_short_error_from_every_route(server, words):
    given = {"unit": "u", "properties": PROPERTIES[words]()}
    page = {"experiment": "two-tower", "request": "r", "rankings": {"control": ["a"], "treatment": ["b"]}}
    for path, body in {
        "/v1/assign": given,
        "/v1/assign/batch": {"requests": [given]},
        "/v1/events": {"events": [given | {"type": "click"}]},
        "/v1/interleave": given | page,
    }.items():
        reply = server.client.post(path, json=body)
        assert words in str(problem(reply, 422)["errors"]) and len(reply.content) < 5000, path


QUERIES = {
    "the limit is 4,096": (RESULTS, tried(count=1, sum="a", where={"a": ["x" * 100] * 50})),
    "the limit is 40": (RESULTS, tried(sum="a", where=numbered("p{}", 41, 1))),
    "48 conditions": (RESULTS, tried(funnel=["a"] * 8, where=numbered("p{}", 3, {"gt": 1, "lt": 3}))),
    "the limit is 5": (RESULTS, tried(6, sum="a")),
    "the limit is 8,192": (RESULTS, {"metric": "m" * 60_000}),
    "aliases expanded": (RESULTS, {"metric": bomb("x", 30)}),
    "nest more than 32": (RESULTS, {"metric": "[" * 500}),
    "at most 256 bytes": (RESULTS, {"by": "property:" + "x" * 60_000}),
    "at most 1000 characters": ("/v1/experiments", {"search": "x" * 60_000}),
}


@pytest.mark.parametrize("words", QUERIES)
def test_a_filter_a_tried_metric_or_a_search_past_a_limit_gets_a_short_error(server, words):
    path, query = QUERIES[words]
    reply = server.admin.get(path, params=query)
    assert words in problem(reply, 422)["detail"] and len(reply.content) < 5000


def answer(server, query):
    def answered():
        report = results(server, "two-tower", **query).json()
        return not report["pending"] and report

    return eventually(answered, timeout_s=200, interval_s=0.5)


def click(server, **properties):
    send(server, "/v1/assign", unit="u1")
    send(server, "/v1/events", events=[{"type": "click", "unit": "u1", "properties": properties}])
    settle(server)


def test_the_longest_list_of_large_ids_is_matched_exactly(server):
    for number in (0, 1, 2):
        click(server, id=LARGE_ID + number)
    query = {"metric": f"m: {{count: click, where: {{id: {list(range(LARGE_ID, LARGE_ID + 400, 2))}}}}}"}
    assert 2 in answer(server, query)["metrics"]["m"]["values"].values()


def test_a_propertys_name_and_value_stay_text_in_queries_and_pages(server):
    text = f"={MARKUP}{AWKWARD}"
    click(server, **{text: text})
    query = {"metric": json.dumps({"m": {"count": "click", "where": {text: text}}}), "by": f"property:{text}"}
    assert 1 in answer(server, query)["metrics"]["m"]["values"].values()
    for path, asked in {
        "/experiments/two-tower": query,
        "/events": {},
        "/config/new-metric": {"tried": query["metric"]},
    }.items():

        def shown(path=path, asked=asked):
            page = server.admin.get(path, params=asked).raise_for_status().text
            assert "<img id=injected" not in page
            return "<img id=injected" in unescape(page)

        eventually(shown, timeout_s=200, interval_s=0.5)


@pytest.mark.calibrate
def test_the_most_costly_tried_metrics_are_answered(server, show):
    where = numbered("p.{}", MAX_CONDITIONS // MAX_STEPS, {"version_gte": "1.2"})
    for _ in range(MAX_STEPS):
        click(server, **dict.fromkeys(where, "2"))
    [history] = children(server, "consumer")[0].children()
    before_s = sum(history.cpu_times()[:2])
    report = answer(server, tried(MAX_TRIED, funnel=["click"] * MAX_STEPS, where=where))
    show(f"{sum(history.cpu_times()[:2]) - before_s:.1f} s of CPU, {history.memory_info().rss >> 20} MiB")
    assert all(1 in report["metrics"][f"m{number}"]["values"].values() for number in range(MAX_TRIED))


RULE = {"targeting.0.attribute": "a", "targeting.0.test": "in"}
FORMS = {
    "over the limit of 1 MiB": lambda: {"description": "x" * MIB},
    "over 5,000 fields": lambda: numbered("f{}", 5001, "x"),
    "over 500 rows": lambda: numbered("guardrails.{}.metric", 4000, "ctr"),
    "the limit in a form is 10,000": lambda: RULE | {"targeting.0.values": "1," * 250_000},
    "is not valid JSON": lambda: {"tags": '"' + "x" * 1_000_000},
    "is not a name, a colon and a value": lambda: {"overrides": "a" + " " * 1_000_000 + "b"},
}


@pytest.mark.parametrize("words", FORMS)
def test_a_form_past_a_limit_is_refused_by_a_page(server, words):
    reply = server.admin.post("/new", data=FORM | FORMS[words]())
    assert reply.status_code < 500 and words in reply.text and 'name="digest"' not in reply.text


def test_an_address_is_held_to_a_forms_limit_on_rows(server):
    reply = server.admin.get("/new", params=FORM | numbered("guardrails.{}.x", 3000, "x"))
    assert reply.status_code == 422 and "over 500 rows" in reply.text


def test_the_config_page_takes_the_largest_config_and_no_more(server):
    def planned(size_bytes):
        text = CONFIG.ljust(size_bytes, "#")
        return server.admin.post("/config", content=f"opened=1&step=plan&text={quote(text)}")

    assert "Nothing to change" in planned(4 * MIB).text
    assert "the config is over 4 MiB" in planned(4 * MIB + 1).text
    assert planned(5 * MIB).status_code == 413
